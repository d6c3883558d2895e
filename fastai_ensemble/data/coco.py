"""Reading a COCO annotation file."""

from pathlib import Path
from typing import Any

from ..detections import BACKGROUND, DetectionSet
from ..json_files import corners, id_key, naming, read_json
from .annotations import find_image, make_truth


def _index_by_id(path: Path, document: Any, section: str) -> dict[str, dict[str, Any]]:
    if not isinstance(document, dict) or not isinstance(document.get(section), list):
        raise ValueError(f"{path} has no list of {section!r}; pass a COCO annotation file, such as instances.json")
    records: dict[str, dict[str, Any]] = {}
    for position, record in enumerate(document[section]):
        with naming(f"{path}: {section}[{position}]"):
            if records.setdefault(id_key(record["id"]), record) is not record:
                raise ValueError(f"the id {record['id']!r} stands twice; give each its own")
    return records


def _look_up(table: dict[str, Any], record: dict[str, Any], field: str, section: str) -> Any:
    if id_key(record[field]) not in table:
        raise ValueError(f"{field!r} is {record[field]!r}, which is not among the file's {section!r}")
    return table[id_key(record[field])]


def _name_of(path: Path, category: dict[str, Any]) -> str:
    name = "" if category.get("name") is None else str(category["name"]).strip()
    if not name:
        raise ValueError(f"{path}: the category {category['id']!r} has no name; give it one")
    return name


def read_coco(path: Path, image_folder: Path) -> DetectionSet:
    """The truth for every image of `path`, with or without boxes. The vocab keeps the file's order."""
    document = read_json(path)
    images, categories = _index_by_id(path, document, "images"), _index_by_id(path, document, "categories")
    id_of_name = {BACKGROUND: None} | {_name_of(path, category): category["id"] for category in categories.values()}
    label_of_name = {name: label for label, name in enumerate(id_of_name)}

    rows: dict[str, list[tuple[Any, ...]]] = {key: [] for key in images}
    for position, record in enumerate(document.get("annotations") or []):
        with naming(f"{path}: annotations[{position}]"):
            category = _look_up(categories, record, "category_id", "categories")
            # Some tools list a name twice, once as an unused parent. Results need the id that is in use.
            id_of_name[_name_of(path, category)] = category["id"]
            box = corners(record["bbox"])
            area = float(record.get("area") or (box[2] - box[0]) * (box[3] - box[1]))
            row = box, label_of_name[_name_of(path, category)], int(record.get("iscrowd") or 0), area
            _look_up(rows, record, "image_id", "images").append(row)

    files: dict[Path, Any] = {}
    truths = []
    for key, image in images.items():
        with naming(f"{path}: image {image['id']!r}"):
            file = find_image(image_folder, str(image["file_name"]))
            if file in files:
                raise ValueError(f"image {files[file]!r} is {file.name} too; list each file once")
            files[file] = image["id"]
            boxes, labels, crowd, areas = zip(*rows[key]) if rows[key] else [()] * 4
            size = image.get("width"), image.get("height")
            truths.append(make_truth(file, size, boxes, labels, crowd=crowd, area=areas))
    return DetectionSet(truths, files, id_of_name, image_ids=files.values(), category_ids=id_of_name.values())
