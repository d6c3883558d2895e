"""COCO's results format: a JSON list of `{image_id, category_id, bbox, score}`.

The format has no place for the order of the images, those without detections, their sizes or the class names. They go
under one more key of the first record, which other readers pass over, so that one file holds all. A file without a
single box has no record, and holds that object alone.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from .json_files import Id, corners, id_key, naming, read_json

KEY, VERSION = "fastai_ensemble", 1
_RECORDS_PER_PIECE = 500


class Metadata(TypedDict):
    """What we write beside the records. The lists of images are in their order."""

    sizes: list[list[int] | None]
    items: list[str] | None
    image_ids: list[Id] | None
    vocab: list[str] | None
    category_ids: list[Id | None] | None
    known_labels: list[int] | None
    has_raw_ids: bool
    regions: list[list[list[float]] | None] | None
    view: NotRequired[dict]
    skipped: NotRequired[list[list[str]]]


class Results(NamedTuple):
    """A file's records, column by column."""

    image_ids: list[Id]
    category_ids: list[Id]
    boxes: np.ndarray
    """`[N, 4]` float32 `x1, y1, x2, y2`."""
    scores: np.ndarray
    fields: Mapping[str, np.ndarray]
    metadata: Metadata | None
    """`None` in another framework's file."""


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
        for record, *own in zip(records, *(one[rows].tolist() for one in results.fields.values())) if layouts else ():
            record["fields"] = dict(zip(layouts, own))
        records[0] |= {} if start else entry
        yield ("," if start else "[") + dumps(records)[1:-1]
    yield "]" if len(results.boxes) else dumps(entry)


def write_results(results: Results, path: Path) -> None:
    """Write `results`. If that fails, the old file stays whole."""
    for name, values in results.fields.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the field {name!r} holds NaN or infinity, which JSON cannot; replace them first")
    _write_whole(path, _as_text(results))


def _read_records(path: Path, records: list) -> Results:
    image_ids, category_ids, boxes, scores = [], [], [], []
    position = 0
    with naming(lambda: f"{path}: record {position}"):
        for position, record in enumerate(records):  # noqa: B007
            if not isinstance(record, dict):
                raise ValueError(f"it is {record!r}, and must be an object with image_id, category_id, bbox and score")
            score = float(record["score"])
            if not 0 <= score <= 1:
                raise ValueError(f"'score' is {record['score']!r}, and must lie in [0, 1]")
            id_key(record["image_id"]), id_key(record["category_id"])
            image_ids.append(record["image_id"])
            category_ids.append(record["category_id"])
            boxes.append(corners(record["bbox"]))
            scores.append(score)
    arrays = np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32)
    return Results(image_ids, category_ids, *arrays, {}, None)


def _read_field(path: Path, records: list, name: str, layout: list) -> np.ndarray:
    with naming(f"{path}: the field {name!r} of a record"):
        dtype, shape = np.dtype(layout[0]), (len(records), *layout[1:])
        if dtype.kind not in "biuf":
            raise ValueError(f"its type is {dtype}, and must be a number's")
        return np.array([record["fields"][name] for record in records], dtype).reshape(shape)


def read_results(path: Path) -> Results:
    """The records in `path`, and our metadata if it has any."""
    document = read_json(path)
    if not isinstance(document, list) and not (isinstance(document, dict) and KEY in document):
        raise ValueError(
            f"{path} is not a list of results; an annotation file is read by `DetectionDataLoaders.from_coco`"
        )
    records, holders = (document, document) if isinstance(document, list) else ([], [document])
    entries = [holder[KEY] for holder in holders if isinstance(holder, dict) and KEY in holder]
    if len(entries) != 1:  # Another framework's file, or several of ours joined.
        return _read_records(path, records)
    (entry,) = entries
    with naming(f"{path}: the entry {KEY!r}"):
        if entry["version"] != VERSION:
            raise ValueError(f"its format version is {entry['version']!r}; upgrade fastai_ensemble to read it")
        layouts = dict(entry.get("fields", {}))
    results = _read_records(path, records)
    fields = {name: _read_field(path, records, name, layout) for name, layout in layouts.items()}
    return results._replace(fields=fields, metadata=entry)
