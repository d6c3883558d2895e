"""Reading a COCO annotation file."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from ..messages import naming, warn
from .annotations import AnnotationFile, as_stated_size
from .boxes import Place, around_turned, first_invalid, to_corners
from .coco_masks import Segmentation, as_segmentation, box_of
from .folders import ImageFolder
from .ids import Id, id_key
from .json_files import read_json

_LEAST_SHARE, _MOST_ASTRAY = 0.05, 1 / 3
"""A mask must span this share of its box. Real sets have a few that do not."""


# There are millions of these records, and none is in a cycle, so the garbage collector need not know of them.
class _WithAttributes(Struct, kw_only=True, gc=False):
    attributes: Any = None


class Boxed(_WithAttributes, gc=False):
    """What an annotation and a result both have."""

    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]


class Annotation(Boxed, gc=False):
    iscrowd: int | bool | str | None = None
    area: float | str | None = None
    score: float | None = None
    file_name: Any = None


class MaskedAnnotation(Annotation, gc=False):
    bbox: tuple[float, float, float, float] | None = None  # type: ignore[assignment]
    segmentation: Any = None


class ListedImage(Struct, gc=False):
    id: Id
    file_name: Any = None
    width: Any = None
    height: Any = None


class Category(Struct):
    id: Id
    name: Any = None
    supercategory: Any = None


class Document(Struct):
    images: list[ListedImage] | None = None
    categories: list[Category] | None = None
    annotations: list[Annotation] | None = None


class MaskedDocument(Document):
    """Outlines are most of a file, so they are decoded only on request."""

    annotations: list[MaskedAnnotation] | None = None  # type: ignore[assignment]


def index_by_id[Listed: (ListedImage, Category)](path: Path, records: list[Listed], section: str) -> dict[str, Listed]:
    """The records of `section` by their `id_key`. Some tools repeat a record for each of its uses."""
    indexed: dict[str, Listed] = {}
    for position, record in enumerate(records):
        if indexed.setdefault(id_key(record.id), record) != record:
            raise ValueError(f"{path}: {section}[{position}]: the id {record.id!r} stands twice; give each its own")
    return indexed


def category_name(path: Path, category: Category) -> str:
    name = "" if category.name is None else str(category.name).strip()
    if not name:
        raise ValueError(f"{path}: the category {category.id!r} has no name; give it one")
    return name


def boxes_of(records: Sequence[Boxed], place: Place) -> np.ndarray:
    """`[N, 4]` `x1, y1, x2, y2` of annotations or results."""
    boxes: list[Any] = [one.bbox for one in records]
    try:
        values = np.fromiter(chain.from_iterable(boxes), float, 4 * len(records))
    except TypeError:
        raise ValueError(f"{place(boxes.index(None))} lacks 'bbox'") from None
    corners = to_corners(values.reshape(-1, 4), "xywh")
    if (row := first_invalid(corners)) is not None:
        raise ValueError(
            f"{place(row)}: 'bbox' is [{', '.join(f'{one:g}' for one in records[row].bbox)}]; its numbers must be "
            "finite, and its width and height not negative"
        )
    attributes = [one.attributes for one in records]
    for row, own in enumerate(attributes if any(attributes) else ()):
        if isinstance(own, dict) and own.get("rotation"):
            with naming(place(row)):
                corners[row] = around_turned(corners[row].tolist(), own["rotation"])
    return corners


def masks_of(records: Sequence[Any], place: Place) -> list[Segmentation | None]:
    """The `segmentation` of each annotation or result. One that has no box, or one of zeros, is given its mask's."""
    masks: list[Segmentation | None] = []
    with naming(lambda: f"{place(len(masks))}: 'segmentation'"):
        masks.extend(as_segmentation(one.segmentation) for one in records)
    for record, mask in zip(records, masks):
        if mask is not None and not any(record.bbox or ()):
            record.bbox = box_of(mask)
    return masks


def _check_masks(masks: list[Segmentation | None], corners: np.ndarray, is_crowd: np.ndarray, place: Place) -> None:
    if bare := [row for row, one in enumerate(masks) if one is None and not is_crowd[row]]:
        raise ValueError(
            f"{place(bare[0])} has no 'segmentation', as {len(bare):,} of the {len(masks):,} have none, and "
            "`masks=True` needs one for every object"
        )
    around = to_corners(np.array([box_of(one or ()) for one in masks], float).reshape(-1, 4), "xywh")
    common = (np.minimum(around[:, 2:], corners[:, 2:]) - np.maximum(around[:, :2], corners[:, :2])).clip(0).prod(1)
    is_astray = (common < _LEAST_SHARE * (corners[:, 2:] - corners[:, :2]).prod(1)) & ~is_crowd
    if is_astray.any():
        text = (
            f"{place(int(is_astray.argmax()))} has a 'segmentation' that is empty or misses its box, as "
            f"{is_astray.sum():,} of the {len(masks):,} have. Polygons must be in pixels, as the boxes are"
        )
        if is_astray.mean() > _MOST_ASTRAY:
            raise ValueError(text)
        warn(text)


def _positions(ids: list[Id], listed: Mapping[str, object], field: str, section: str, place: Place) -> np.ndarray:
    position_of_key = {key: position for position, key in enumerate(listed)}
    position_of_id = {value: position_of_key.get(id_key(value), -1) for value in set(ids)}
    positions = np.fromiter(map(position_of_id.__getitem__, ids), np.int64, len(ids))
    if (positions < 0).any():
        row = int(positions.argmin())
        raise ValueError(f"{place(row)}: {field!r} is {ids[row]!r}, which is not among the file's {section!r}")
    return positions


def _find_images(path: Path, images: list[ListedImage], image_folder: Path) -> tuple[list[Path], list]:
    """The file and the stated size of each."""
    id_of_file: dict[Path, Id] = {}
    folder, sizes = ImageFolder(image_folder), []
    with naming(lambda: f"{path}: image {image.id!r}"):
        for image in images:
            if image.file_name is None:
                raise KeyError("file_name")
            file = folder.find(str(image.file_name))
            if id_of_file.setdefault(file, image.id) != image.id:
                raise ValueError(f"image {id_of_file[file]!r} is {file.name} too; list each file once")
            sizes.append(as_stated_size(image.width, image.height))
    return list(id_of_file), sizes


def _fields_of(records: list[Annotation], corners: np.ndarray) -> dict[str, np.ndarray]:
    areas = np.array([one.area or 0 for one in records], float)  # An object of no area would be in no score.
    return {
        "crowd": np.array([one.iscrowd or 0 for one in records], float) > 0,
        "area": np.where(areas > 0, areas, (corners[:, 2:] - corners[:, :2]).prod(1)),
        "score": np.array([1.0 if one.score is None else one.score for one in records]),
    }


def read_coco(path: Path, image_folder: Path, with_masks: bool = False, keeps_parents: bool = True) -> AnnotationFile:
    """Every image of `path`, with any boxes and their `crowd`, `area` and `score`. The names keep their order.

    Without `keeps_parents`, a category that is only the `supercategory` of others is no class.
    """
    document = read_json(path, (MaskedDocument if with_masks else Document) | list[Any])
    for section in ("images", "categories"):
        if getattr(document, section, None) is None:
            raise ValueError(f"{path} has no list of {section!r}; pass a COCO annotation file, such as instances.json")
    images, records = index_by_id(path, document.images, "images"), document.annotations or []
    categories = index_by_id(path, document.categories, "categories")
    files, sizes = _find_images(path, [*images.values()], image_folder)

    def place(row: int) -> str:
        return f"{path}: annotations[{row}]"

    kinds = _positions([one.category_id for one in records], categories, "category_id", "categories", place)
    owners = _positions([one.image_id for one in records], images, "image_id", "images", place)
    masks = masks_of(records, place) if with_masks else None
    listed, corners = [*categories.values()], boxes_of(records, place)
    names, used = [category_name(path, category) for category in listed], np.unique(kinds).tolist()
    parents = [] if keeps_parents else [one.supercategory for one in listed if one.supercategory != one.name]
    id_of_name = {name: one.id for kind, (name, one) in enumerate(zip(names, listed)) if name not in parents}
    # Some tools list a name twice, once as an unused parent. Results need the id that is in use.
    id_of_name |= {names[kind]: listed[kind].id for kind in used}
    class_of_name = {name: index for index, name in enumerate(id_of_name)}
    classes = np.array([class_of_name.get(name, -1) for name in names], np.int64)[kinds]
    ids = [image.id for image in images.values()], [*id_of_name.values()]
    with naming(f"{path}: the 'area' or 'iscrowd' of an annotation"):
        fields = _fields_of(records, corners)
    if masks is not None:
        _check_masks(masks, corners, fields["crowd"], place)
    return AnnotationFile(files, sizes, corners, owners, classes, [*id_of_name], fields, *ids, masks=masks)
