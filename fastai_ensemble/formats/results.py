"""COCO's results format: a JSON list of `{image_id, category_id, bbox, score}`, to which we add `file_name`.

The format has no place for the order of the images, those without detections, their sizes or the class names. They go
under one more key of the first record, which other readers pass over, so that one file holds all. A file without a
single box has no record, and holds that object alone.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from ..geometry import Size
from .annotations import as_stated_size
from .coco import box_of, category_name, index_by_id
from .json_files import Id, id_key, naming, read_json

KEY, VERSION = "fastai_ensemble", 2
_RECORDS_PER_PIECE = 500
_NAMES_A_FORMAT = re.compile(r"\.[a-z][a-z0-9]*")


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


def _as_json(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the id {value!r} cannot be saved; ids are numbers or text")


def _write_whole(path: Path, pieces: Iterable[str]) -> None:
    """Write beside the file and rename, so that it is either the old one or the new."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _as_text(results: Results) -> Iterator[str]:
    """The file, a few records at a time: a dict for every box at once would keep the garbage collector busy."""
    dumps = partial(json.dumps, separators=(",", ":"), allow_nan=False, default=_as_json)
    layouts = {name: [one.dtype.name, *one.shape[1:]] for name, one in results.fields.items()}
    entry = {KEY: {"version": VERSION} | dict(results.metadata or ()) | ({"fields": layouts} if layouts else {})}
    for start in range(0, len(results.boxes), _RECORDS_PER_PIECE):
        rows = slice(start, start + _RECORDS_PER_PIECE)
        boxes = results.boxes[rows].astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        values = zip(results.image_ids[rows], results.category_ids[rows], boxes.tolist(), results.scores[rows].tolist())
        records = [
            {"image_id": image, "category_id": category, "bbox": box, "score": score}
            for image, category, box, score in values
        ]
        for record in records if results.file_names else ():
            if name := results.file_names.get(record["image_id"]):
                record["file_name"] = name
        for record, position in zip(records, (results.positions or [])[rows]):
            record["position"] = position
        for record, *own in zip(records, *(one[rows].tolist() for one in results.fields.values())) if layouts else ():
            record["fields"] = dict(zip(layouts, own))
        records[0] |= {} if start else entry
        yield ("," if start else "[") + dumps(records)[1:-1]
    yield "]" if len(results.boxes) else dumps(entry)


def write_results(results: Results, path: Path) -> None:
    """Write `results`. If that fails, the old file stays whole."""
    if path.suffix.lower() != ".json" and _NAMES_A_FORMAT.fullmatch(path.suffix.lower()):
        raise ValueError(
            f"`save` writes JSON, which {path.name} would not be taken for; end the name in .json, or write a table "
            "with `to_dataframe().to_csv(path)`"
        )
    for name, values in results.fields.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the field {name!r} holds NaN or infinity, which JSON cannot; replace them first")
    _write_whole(path, _as_text(results))


def _read_records(path: Path, records: list) -> Results:
    image_ids, category_ids, scores = [], [], []
    boxes: list[float] = []
    file_names: dict[Id, str] = {}
    position = 0
    with naming(lambda: f"{path}: record {position}"):
        for position, record in enumerate(records):  # noqa: B007
            if not isinstance(record, dict):
                raise ValueError(f"it is {record!r}, and must be an object with image_id, category_id, bbox and score")
            score = float(record["score"])
            if not 0 <= score <= 1:
                raise ValueError(f"'score' is {record['score']!r}, and must lie in [0, 1]")
            image, category = record["image_id"], record["category_id"]
            if type(image) not in (int, str) or type(category) is not int:
                id_key(image), id_key(category)
            if (name := record.get("file_name")) and file_names.setdefault(image, str(name)) != str(name):
                raise ValueError(
                    f"its 'image_id' {image!r} is {name!r} here, and {file_names[image]!r} in an earlier record"
                )
            image_ids.append(image)
            category_ids.append(category)
            boxes += box_of(record)
            scores.append(score)
    arrays = np.array(boxes, np.float64).reshape(-1, 4), np.array(scores, np.float32)
    return Results(image_ids, category_ids, *arrays, {}, None, file_names)


def _read_field(path: Path, records: list, name: str, layout: list) -> np.ndarray:
    with naming(f"{path}: the field {name!r} of a record"):
        dtype, shape = np.dtype(layout[0]), (len(records), *layout[1:])
        if dtype.kind not in "biuf":
            raise ValueError(f"its type is {dtype}, and must be a number's")
        return np.array([record["fields"][name] for record in records], dtype).reshape(shape)


def _read_document(path: Path, document: dict) -> Results:
    """A whole COCO document whose annotations have scores."""
    records = document.get("annotations")
    if not isinstance(records, list) or (records and not any(isinstance(r, dict) and "score" in r for r in records)):
        raise ValueError(
            f"{path} holds no scored boxes; an annotation file is read by `DetectionDataLoaders.from_coco`"
        )
    images, categories = (
        index_by_id(path, document, section) if section in document else {} for section in ("images", "categories")
    )
    results = _read_records(path, records)
    ids = {*results.image_ids, *(image["id"] for image in images.values())}  # 7 in one list may be '7' in the other.
    file_names = {own: str(name) for own in ids if (name := images.get(id_key(own), {}).get("file_name"))}
    class_names = {category["id"]: category_name(path, category) for category in categories.values()}
    with naming(f"{path}: the size of an image"):
        stated = {key: as_stated_size(image.get("width"), image.get("height")) for key, image in images.items()}
    sizes = {own: size for own in ids if (size := stated.get(id_key(own)))}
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
    document = read_json(path)
    if not isinstance(document, list) and not (isinstance(document, dict) and KEY in document):
        return _read_document(path, document if isinstance(document, dict) else {})
    records, holders = (document, document) if isinstance(document, list) else ([], [document])
    entries = [holder[KEY] for holder in holders if isinstance(holder, dict) and KEY in holder]
    results = _read_records(path, records)
    if len(entries) != 1:  # Another framework's file, or several of ours joined.
        return results
    with naming(f"{path}: the entry {KEY!r}"):
        entry = _as_current(entries[0])
        layouts = dict(entry.get("fields", {}))
        positions = [int(record["position"]) for record in records] if records and "position" in records[0] else None
    fields = {name: _read_field(path, records, name, layout) for name, layout in layouts.items()}
    return results._replace(fields=fields, metadata=cast(Metadata, entry), positions=positions)
