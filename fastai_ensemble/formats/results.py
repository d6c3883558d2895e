"""COCO's results format: a JSON list of `{image_id, category_id, bbox, score, segmentation}`. We add `file_name`.

The format has no place for the order of the images, those without detections, their sizes or the class names. They go
under one more key of the first record, which other readers pass over, so that one file holds all. A file without a
single box has no record, and holds that object alone.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

import msgspec
import numpy as np

from ..geometry import Size
from ..messages import naming
from .annotations import as_stated_size
from .boxes import check_scores, from_corners
from .coco import Boxed, Document, MaskedDocument, boxes_of, category_name, index_by_id, masks_of
from .coco_masks import RunLengths, Segmentation
from .ids import Id, id_key
from .json_files import read_json
from .writing import write_whole

KEY, VERSION = "fastai_ensemble", 2
_RECORDS_PER_PIECE = 20_000


class Metadata(TypedDict):
    """What we write beside the records. The lists of images are in their order."""

    sizes: list[list[int] | None]
    items: list[str | None] | None
    image_ids: list[Id]
    """Those of the records."""
    has_own_ids: bool
    """Whether they are a data set's, and not made from the files' names."""
    vocab: list[str] | None
    category_ids: list[Id | None] | None
    known_labels: list[int] | None
    has_raw_ids: bool
    regions: list[list[list[float]] | None] | None
    turns: NotRequired[list[dict | None]]
    view: NotRequired[dict]
    zooms: NotRequired[list[float | None]]
    skipped: NotRequired[list[list[str]]]


class Results(NamedTuple):
    """A file's records, column by column."""

    image_ids: list[Id]
    category_ids: list[Id]
    boxes: np.ndarray
    """`[N, 4]` `x1, y1, x2, y2`."""
    scores: np.ndarray
    fields: Mapping[str, np.ndarray]
    metadata: Metadata | None
    """`None` in another framework's file."""
    file_names: Mapping[Id, str]
    """The file of each image id, as far as the records or the document tell."""
    class_names: Mapping[Id, str] = {}
    """The name of each category id, in a whole COCO document."""
    sizes: Mapping[Id, Size] = {}
    """The stated size of each image id, in such a document."""
    positions: list[int] | None = None
    """Each record's image, where the set holds one id twice."""
    frame: Literal["upright", "stored"] | None = None
    """That of the boxes on photos that were annotated on their stored pixels, where the format tells it."""
    masks: Sequence[Segmentation | None] | None = None


class _Record(msgspec.Struct, omit_defaults=True, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, float, float, float] | None = None
    """Results for masks may have none."""
    file_name: Any = None
    segmentation: Any = None
    attributes: Any = None
    position: int | None = None
    fields: Any = None
    fastai_ensemble: Any = None


class _Document(MaskedDocument):
    fastai_ensemble: Any = None


def _as_json(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the id {value!r} cannot be saved; ids are numbers or text")


def _encoded(value: object) -> msgspec.Raw:
    """In ASCII, since pycocotools opens a file in the system's own encoding."""
    return msgspec.Raw(json.dumps(value, separators=(",", ":"), allow_nan=False, default=_as_json))


def _as_bytes(results: Results) -> Iterator[bytes]:
    """The file, some records at a time."""
    layouts = {name: [one.dtype.name, *one.shape[1:]] for name, one in results.fields.items()}
    entry = {"version": VERSION} | dict(results.metadata or ()) | ({"fields": layouts} if layouts else {})
    ids: dict[Id, Any] = {value: _encoded(value) for value in {*results.image_ids, *results.category_ids}}
    names = {value: _encoded(name) for value, name in results.file_names.items() if name}
    for start in range(0, len(results.boxes), _RECORDS_PER_PIECE):
        rows = slice(start, start + _RECORDS_PER_PIECE)
        boxes = zip(*from_corners(results.boxes[rows], "xywh").T.tolist())
        values = zip(results.image_ids[rows], results.category_ids[rows], boxes, results.scores[rows].tolist())
        records = [_Record(ids[image], ids[kind], score, box, names.get(image)) for image, kind, box, score in values]
        for record, position in zip(records, (results.positions or [])[rows]):
            record.position = position
        for record, mask in zip(records, (results.masks or [])[rows]):
            record.segmentation = cast(RunLengths, mask).as_json()
        for record, *own in zip(records, *(one[rows].tolist() for one in results.fields.values())) if layouts else ():
            record.fields = _encoded(dict(zip(layouts, own)))
        records[0].fastai_ensemble = None if start else _encoded(entry)
        yield (b"," if start else b"[") + msgspec.json.encode(records)[1:-1]
    yield b"]" if len(results.boxes) else bytes(_encoded({KEY: entry}))


def write_results(results: Results, path: Path) -> None:
    """Write `results`. If that fails, the old file stays whole."""
    for name, values in results.fields.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the field {name!r} holds NaN or infinity, which JSON cannot; replace them first")
    write_whole(path, _as_bytes(results))


def _file_names(path: Path, records: Sequence[_Record], image_ids: list[Id]) -> dict[Id, str]:
    names, file_names = [record.file_name for record in records], dict[Id, str]()
    for position, (image, name) in enumerate(zip(image_ids, names) if any(names) else ()):
        if name and file_names.setdefault(image, str(name)) != str(name):
            raise ValueError(
                f"{path}: record {position}: its 'image_id' {image!r} is {name!r} here, and {file_names[image]!r} in "
                "an earlier record"
            )
    return file_names


def _read_records(path: Path, records: Sequence[_Record]) -> Results:
    def place(row: int) -> str:
        return f"{path}: record {row}"

    image_ids, category_ids = [one.image_id for one in records], [one.category_id for one in records]
    scores = np.array([one.score for one in records], float)
    check_scores(scores, place)
    masks = masks_of(records, place) if any(map(attrgetter("segmentation"), records)) else []
    boxes = boxes_of(cast(list[Boxed], records), place)
    file_names = _file_names(path, records, image_ids)
    results = Results(image_ids, category_ids, boxes, scores.astype(np.float32), {}, None, file_names)
    return results._replace(masks=masks) if masks.count(None) < len(masks) else results


def _read_field(path: Path, records: Sequence[_Record], name: str, layout: list) -> np.ndarray:
    with naming(f"{path}: the field {name!r} of a record"):
        dtype, shape = np.dtype(layout[0]), (len(records), *layout[1:])
        if dtype.kind not in "biuf":
            raise ValueError(f"its type is {dtype}, and must be a number's")
        return np.array([(record.fields or {})[name] for record in records], dtype).reshape(shape)


def _read_document(path: Path, document: Document) -> Results:
    """A whole COCO document whose annotations have scores."""
    annotations = document.annotations
    if annotations is None or (annotations and all(one.score is None for one in annotations)):
        raise ValueError(
            f"{path} holds no scored boxes; an annotation file is read by `DetectionDataLoaders.from_coco`"
        )
    if (unscored := next((row for row, one in enumerate(annotations) if one.score is None), None)) is not None:
        raise ValueError(f"{path}: record {unscored} lacks 'score'")
    images = index_by_id(path, document.images or [], "images")
    categories = index_by_id(path, document.categories or [], "categories")
    results = _read_records(path, cast(list[_Record], annotations))
    ids = {*results.image_ids, *(image.id for image in images.values())}  # 7 in one list may be '7' in the other.
    listed = {own: images[id_key(own)] for own in ids if id_key(own) in images}
    file_names = {own: str(image.file_name) for own, image in listed.items() if image.file_name}
    class_names = {category.id: category_name(path, category) for category in categories.values()}
    with naming(f"{path}: the size of an image"):
        sizes = {own: size for own, image in listed.items() if (size := as_stated_size(image.width, image.height))}
    return results._replace(file_names={**results.file_names, **file_names}, class_names=class_names, sizes=sizes)


def _as_current(entry: dict) -> dict:
    """Our entry in the current format. In version 1, an image without an id went by its position."""
    if entry["version"] == 1:
        ids = entry["image_ids"]
        return entry | {
            "has_own_ids": ids is not None,
            "image_ids": [*range(len(entry["sizes"]))] if ids is None else ids,
        }
    if entry["version"] != VERSION:
        raise ValueError(f"its format version is {entry['version']!r}; upgrade fastai_ensemble to read it")
    return entry


def read_results(path: Path) -> Results:
    """The records in `path`, and our metadata if it has any."""
    document = read_json(path, list[_Record] | _Document)
    if isinstance(document, _Document) and document.fastai_ensemble is None:
        return _read_document(path, document)
    records, holders = (document, document) if isinstance(document, list) else ([], [document])
    entries = [holder.fastai_ensemble for holder in holders if holder.fastai_ensemble is not None]
    results = _read_records(path, records)
    if len(entries) != 1:  # Another framework's file, or several of ours joined.
        return results
    with naming(f"{path}: the entry {KEY!r}"):
        entry = _as_current(entries[0])
        layouts = dict(entry.get("fields", {}))
        positions = (
            [int(record.position) for record in records] if records and records[0].position is not None else None
        )
    fields = {name: _read_field(path, records, name, layout) for name, layout in layouts.items()}
    return results._replace(fields=fields, metadata=cast(Metadata, entry), positions=positions)
