"""Reading a COCO annotation file."""

from pathlib import Path
from typing import TypeVar

from .annotations import AnnotatedImage, AnnotationFile, ImageFolder, around_turned, as_stated_size
from .json_files import Id, corners, id_key, naming, read_json

Value = TypeVar("Value")


def index_by_id(path: Path, document: dict, section: str) -> dict[str, dict]:
    """The records of `section` by their `id_key`. Some tools repeat a record for each of its uses."""
    if not isinstance(document.get(section), list):
        raise ValueError(f"{path} has no list of {section!r}; pass a COCO annotation file, such as instances.json")
    records: dict[str, dict] = {}
    for position, record in enumerate(document[section]):
        with naming(f"{path}: {section}[{position}]"):
            if records.setdefault(id_key(record["id"]), record) != record:
                raise ValueError(f"the id {record['id']!r} stands twice; give each its own")
    return records


def _look_up(table: dict[str, Value], record: dict, field: str, section: str) -> Value:
    if id_key(record[field]) not in table:
        raise ValueError(f"{field!r} is {record[field]!r}, which is not among the file's {section!r}")
    return table[id_key(record[field])]


def category_name(path: Path, category: dict) -> str:
    name = "" if category.get("name") is None else str(category["name"]).strip()
    if not name:
        raise ValueError(f"{path}: the category {category['id']!r} has no name; give it one")
    return name


def box_of(record: dict) -> list[float]:
    """The `x1, y1, x2, y2` of an annotation or a result."""
    box, attributes = corners(record["bbox"]), record.get("attributes")
    return around_turned(box, attributes.get("rotation")) if isinstance(attributes, dict) else box


def read_coco(path: Path, image_folder: Path) -> AnnotationFile:
    """Every image of `path`, with any boxes and their `crowd`, `area` and `score`. The names keep their order."""
    content = read_json(path)
    document = content if isinstance(content, dict) else {}
    listed, categories = index_by_id(path, document, "images"), index_by_id(path, document, "categories")
    id_of_name = {category_name(path, category): category["id"] for category in categories.values()}
    class_of_name = {name: index for index, name in enumerate(id_of_name)}

    images: dict[str, AnnotatedImage] = {}
    id_of_file: dict[Path, Id] = {}
    folder = ImageFolder(image_folder)
    for key, image in listed.items():
        with naming(place := f"{path}: image {image['id']!r}"):
            file = folder.find(str(image["file_name"]))
            if file in id_of_file:
                raise ValueError(f"image {id_of_file[file]!r} is {file.name} too; list each file once")
            id_of_file[file] = image["id"]
            size = as_stated_size(image.get("width"), image.get("height"))
            images[key] = AnnotatedImage(file, size, [], [], {"crowd": [], "area": [], "score": []}, place)

    for position, record in enumerate(document.get("annotations") or []):
        with naming(f"{path}: annotations[{position}]"):
            category = _look_up(categories, record, "category_id", "categories")
            # Some tools list a name twice, once as an unused parent. Results need the id that is in use.
            name = category_name(path, category)
            id_of_name[name], box = category["id"], box_of(record)
            owner = _look_up(images, record, "image_id", "images")
            owner.boxes.append(box)
            owner.fields["score"].append(1.0 if record.get("score") is None else float(record["score"]))
            owner.classes.append(class_of_name[name])
            owner.fields["crowd"].append(int(record.get("iscrowd") or 0))
            area = float(record.get("area") or 0)  # An object whose area is not positive would be in no score.
            owner.fields["area"].append(area if area > 0 else (box[2] - box[0]) * (box[3] - box[1]))
    return AnnotationFile([*images.values()], [*id_of_name], [*id_of_file.values()], [*id_of_name.values()])
