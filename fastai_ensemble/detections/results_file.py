"""COCO's results format: a JSON list of `{image_id, category_id, bbox, score}`.

The format has no place for the order of the images, those without detections, their sizes or the class names. They go
under one more key of the first record, which other readers pass over, so that one file holds all. A set without a
single box has no record, and is written as that object alone.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..json_files import corners, id_key, naming, read_json
from . import checks
from .alignment import shared_catalog
from .catalog import Catalog
from .sets import DetectionSet, offsets_of
from .single import Columns

KEY, VERSION = "fastai_ensemble", 1
_RECORDS_PER_PIECE = 500


def _image_ids(catalog: Catalog) -> list[Any]:
    return list(range(len(catalog.sizes))) if catalog.image_ids is None else catalog.image_ids


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) or hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the id {value!r} cannot be saved; ids are numbers or text")


def _describe(preds: DetectionSet) -> dict[str, Any]:
    catalog, items = preds.catalog, preds.items
    has_names = items is not None and all(isinstance(item, str | os.PathLike) for item in items)
    return {
        "version": VERSION,
        "sizes": catalog.sizes,
        "items": [os.fspath(item) for item in items or ()] if has_names else None,
        "image_ids": catalog.image_ids,
        "vocab": catalog.vocab,
        "category_ids": catalog.category_ids,
        "known_labels": catalog.known_labels,
        "has_raw_ids": catalog.has_raw_ids,
        "regions": preds.regions,
    }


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


def write_results(preds: DetectionSet, path: Path) -> None:
    boxes, scores, labels = preds.columns[:3]
    if scores is None and len(boxes):
        raise ValueError("this set has no scores, and COCO's results format holds predictions only")
    checks.as_boxes(boxes)
    categories = labels.tolist()
    if (category_ids := preds.catalog.category_ids) is not None:
        categories = [category_ids[label] for label in categories]
        if None in categories:
            name = (preds.vocab or [])[labels[categories.index(None)]]
            raise ValueError(
                f"the class {name!r} has boxes but no category id; pass `category_ids` for the whole vocab"
            )
    _write_whole(path, _as_text(preds, categories))


def _as_text(preds: DetectionSet, categories: list[Any]) -> Iterator[str]:
    """The file, a few records at a time: a dict for every box at once would keep the garbage collector busy."""
    dumps = partial(json.dumps, separators=(",", ":"), allow_nan=False, default=_as_json)
    image_ids, images, description = _image_ids(preds.catalog), preds.image_of_each_box(), {KEY: _describe(preds)}
    for start in range(0, len(images), _RECORDS_PER_PIECE):
        rows = slice(start, start + _RECORDS_PER_PIECE)
        columns: Any = preds.columns.take(rows)
        values = zip(images[rows].tolist(), categories[rows], columns.xywh().tolist(), columns.scores.tolist())
        records = [
            {"image_id": image_ids[image], "category_id": category, "bbox": box, "score": score}
            for image, category, box, score in values
        ]
        records[0] |= {} if start else description
        yield ("," if start else "[") + dumps(records)[1:-1]
    yield "]" if len(images) else dumps(description)


def _read_description(description: dict[str, Any]) -> DetectionSet:
    """A set without boxes that knows what `_describe` wrote."""
    if description["version"] != VERSION:
        raise ValueError(f"its format version is {description['version']!r}; upgrade fastai_ensemble to read it")
    sizes = [None if size is None else checks.as_size(size) for size in description["sizes"]]
    for name in ("items", "image_ids", "regions"):
        if description[name] is not None and len(description[name]) != len(sizes):
            raise ValueError(f"it has {len(description[name])} {name} for {len(sizes)} images")
    items = description["items"] and [Path(item) for item in description["items"]]
    facts = (description[name] for name in ("image_ids", "vocab", "category_ids", "known_labels", "has_raw_ids"))
    regions = description["regions"] and [one and checks.as_region(one) for one in description["regions"]]
    nothing = DetectionSet([]).columns
    return DetectionSet.wrap(nothing, np.zeros(len(sizes) + 1, np.int64), Catalog(sizes, items, *facts), regions)


def _read_records(path: Path, records: list[Any]) -> tuple[list[Any], list[Any], np.ndarray, np.ndarray]:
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
    return image_ids, category_ids, np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32)


def _positions(path: Path, field: str, ids: list[Any], known: list[Any]) -> np.ndarray:
    """Where each record's id stands in `known`."""
    position_of_key = {id_key(value): position for position, value in enumerate(known) if value is not None}
    position_of_id = {value: position_of_key.get(id_key(value), -1) for value in set(ids)}
    positions = np.array([position_of_id[value] for value in ids], np.int64)
    if (positions < 0).any():
        record = int(positions.argmin())
        raise ValueError(
            f"{path}: record {record} has the {field} {ids[record]!r}, which the data set lacks; pass as `like` a set "
            "with all the file's images and classes"
        )
    return positions


def _assemble(path: Path, records: list[Any], frame: DetectionSet | None) -> DetectionSet:
    """The records, in the images and classes of `frame`, or else in the order of their ids."""
    image_ids, category_ids, boxes, scores = _read_records(path, records)
    if frame is None:
        seen = sorted({id_key(one): one for one in image_ids}.values(), key=lambda one: (isinstance(one, str), one))
        catalog = Catalog([None] * len(seen), image_ids=seen, has_raw_ids=True)
    else:
        catalog = frame.catalog
    images = _positions(path, "image_id", image_ids, _image_ids(catalog))
    if catalog.category_ids is not None or catalog.vocab is not None:
        known = catalog.category_ids or list(range(len(catalog.vocab or ())))
        labels = _positions(path, "category_id", category_ids, known)
    else:
        with naming(f"{path} needs `like`, a set that knows the categories"):
            labels = checks.as_labels(category_ids, len(boxes), "category_id")
    columns = Columns(boxes, scores, labels).take(images.argsort(kind="stable"))
    return DetectionSet.wrap(columns, offsets_of(np.bincount(images, minlength=len(catalog.sizes))), catalog)


def _rearranged(saved: DetectionSet, like: DetectionSet, path: Path) -> DetectionSet:
    """One of our own files in the order and vocab of `like`."""
    for keys in (
        lambda one: one.items and [Path(str(item)).name for item in one.items],
        lambda one: one.catalog.image_ids,
    ):
        own, wanted = keys(saved), keys(like)
        if own and wanted and len(set(own)) == len(own) and set(wanted) <= set(own):
            position = {key: position for position, key in enumerate(own)}
            saved = saved[[position[key] for key in wanted]]
            break
    if saved.vocab is not None and like.vocab is not None and saved.vocab != like.vocab:
        saved = saved.with_vocab(like.vocab)
    catalog = shared_catalog([like, saved], ["`like`", str(path)])
    return saved.described(**{**vars(catalog), "known_labels": saved.catalog.known_labels})


def read_results(path: Path, like: DetectionSet | None) -> DetectionSet:
    document = read_json(path)
    if not isinstance(document, list) and not (isinstance(document, dict) and KEY in document):
        raise ValueError(
            f"{path} is not a list of results; an annotation file is read by `DetectionDataLoaders.from_coco`"
        )
    records, holders = (document, document) if isinstance(document, list) else ([], [document])
    descriptions = [holder[KEY] for holder in holders if isinstance(holder, dict) and KEY in holder]
    if len(descriptions) != 1:  # Another framework's file, or several of ours joined.
        return _assemble(path, records, like and like.described(known_labels=None))
    with naming(f"{path}: the entry {KEY!r}"):
        frame = _read_description(descriptions[0])
    saved = _assemble(path, records, frame)
    saved.regions = frame.regions
    return saved if like is None else _rearranged(saved, like, path)
