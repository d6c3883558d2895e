"""Finding the images and the classes that another framework's results mean."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..formats.ids import Id, id_key, number_key
from ..formats.paths import File, FileIndex, as_posix, short_names, stem_of
from ..formats.results import Results
from ..messages import naming
from . import checks
from .alignment import check_contents
from .catalog import Catalog
from .columns import by_image
from .ids import sort_key
from .turns import STATE_THE_FRAME, Frame, evident_frame
from .vocab import BACKGROUND, first_class, match_names

By = Literal["id", "file", "position"]
ClassNames = Sequence[str | None] | Mapping[Id, str | None]
"""The name of each `category_id`, or `None` to leave its boxes out."""
DROPPED = -2
Reading = dict[Id, int]
"""The position that each id in a file stands for, or -1."""


class Hints(NamedTuple):
    """What the user says of a file. See `DetectionSet.load`."""

    by: By | None
    classes: ClassNames | None
    frame: Frame | None


class Matched(NamedTuple):
    """A catalog, each record's image and label in it, and the frame of the boxes on its turned photos."""

    catalog: Catalog
    images: np.ndarray
    labels: np.ndarray
    frame: Frame


def read_ids(ids: Sequence[Id], known: Sequence[Id | None]) -> Reading:
    """Where `ids` stand in `known`."""
    position_of_key = {id_key(value): position for position, value in enumerate(known) if value is not None}
    return {value: position_of_key.get(id_key(value), -1) for value in set(ids)}


def positions_in(reading: Reading, ids: Sequence[Id], explain: Callable[[int], str]) -> np.ndarray:
    """The position for each record. `explain(record)` tells of the first that has none."""
    positions = np.fromiter(map(reading.__getitem__, ids), np.int64, len(ids))
    if (positions == -1).any():
        raise ValueError(explain(int((positions == -1).argmax())))
    return positions


def _read_as_files(results: Results, files: list[File | None]) -> Reading:
    """By each record's `file_name`, or else by its id taken for a file's name or stem."""
    by_name = FileIndex(files)
    by_stem = FileIndex(None if file is None else os.path.splitext(as_posix(file))[0] for file in files)
    by_number = FileIndex(None if file is None else number_key(stem_of(file)) for file in files)

    @cache
    def by_short_name() -> dict[str, list[int]]:
        """The names that our own files give. By its tail alone, `a.jpg` would fit `y/a.jpg` too."""
        positions: dict[str, list[int]] = {}
        for image, name in enumerate(short_names(files)):
            for spelling in {name, os.path.splitext(name)[0]}:
                positions.setdefault(spelling, []).append(image)
        return positions

    def position(value: Id) -> int:
        name = results.file_names.get(value) or id_key(value)
        found = by_name.find(name) or by_stem.find(name) or by_number.find(number_key(name))
        found = found if len(found) < 2 else by_short_name().get(name, found)
        return found[0] if len(found) == 1 else -1

    reading = {value: position(value) for value in set(results.image_ids)}
    # Two files of one name, of which the set has one, cannot both be it.
    claims = Counter({results.file_names.get(value) or id_key(value): own for value, own in reading.items()}.values())
    return {value: own if claims[own] == 1 else -1 for value, own in reading.items()}


def find_images(results: Results, like: Catalog, by: By | None, path: Path) -> tuple[np.ndarray, Reading]:
    """The image of each record, and of each id."""
    ids, files = results.image_ids, like.image_files()
    readings: dict[str, Reading] = {}
    if like.image_ids is not None and (by == "id" or (by is None and not (files and results.file_names))):
        readings["id"] = read_ids(ids, like.image_ids)
    if files and by in ("file", None):
        readings["file"] = _read_as_files(results, files)
    if by == "position" or (by is None and not readings):
        readings["position"] = read_ids(ids, range(len(like.sizes)))
    if not readings:
        raise ValueError(f"`by` is {by!r}, but `like` knows no image's {by}")
    fitting = [reading for reading in readings.values() if -1 not in reading.values()]
    if len(fitting) > 1 and fitting[0] != fitting[1]:
        example = next(value for value in ids if fitting[0][value] != fitting[1][value])
        raise ValueError(
            f"{path}: the image_id {example!r} is the id of one image and the file's stem of another, and all fit "
            "both ways; pass `by='id'`, or `by='file'` for results that go by stems, as Ultralytics' do"
        )
    best = min(readings.values(), key=lambda reading: list(reading.values()).count(-1))

    def explain(record: int) -> str:
        name = results.file_names.get(ids[record])
        return (
            f"{path}: record {record} has the image_id {ids[record]!r}, {f'of {name}, ' * bool(name)}which is no one "
            f"image of the data set by {' or '.join(readings)}; pass as `like` a set with all the file's images, "
            "or say what the ids are with `by='id'`, `'file'` or `'position'`"
        )

    return positions_in(best, ids, explain), best


def _labels_like(results: Results, like: Catalog, names: Mapping[Id, str | None], path: Path) -> np.ndarray:
    ids, vocab = results.category_ids, like.vocab
    if vocab is None:
        with naming(f"{path} needs `like`, a set that knows the categories"):
            return checks.as_labels(ids, len(ids), "category_id")
    name_of_key = {id_key(value): name for value, name in names.items()}
    reading = read_ids(ids, [] if names else like.category_ids or range(len(vocab)))
    unknown = [value for value, label in reading.items() if label < 0]
    texts = [name_of_key.get(id_key(value), value if isinstance(value, str) else BACKGROUND) for value in unknown]
    reading |= zip(unknown, match_names([text or BACKGROUND for text in texts], vocab))
    reading = {value: -1 if label < first_class(vocab) else label for value, label in reading.items()}
    reading |= {value: DROPPED for value, text in zip(unknown, texts) if text is None}

    def explain(record: int) -> str:
        name = name_of_key.get(id_key(ids[record]))
        return (
            f"{path}: record {record} has the category_id {ids[record]!r}, {f'{name!r}, ' * bool(name)}which is no "
            "class of the data set; pass `classes=`, a list or a dict with the vocab's name for each of the file's "
            "ids, or None for those to leave out"
        )

    return positions_in(reading, ids, explain)


def _check_images(results: Results, like: Catalog, reading: Reading, path: Path) -> None:
    """Refuse results whose files or stated sizes show that they are of other images than `like`'s."""
    files = like.image_files() or [None] * len(like.sizes)
    pairs = [(results.file_names.get(value), files[image]) for value, image in reading.items()]
    check_contents(
        (str(path), "`like`"), [(theirs, own) for theirs, own in pairs if theirs and own and os.path.isabs(theirs)]
    )
    for value, image in reading.items():
        stated, size, turn = results.sizes.get(value), like.sizes[image], like.turns and like.turns[image]
        if stated and size and stated not in (size, turn.turned_size(size) if turn else size):
            raise ValueError(
                f"{path} says that image {value!r} is {stated[0]}×{stated[1]}, but in `like` it is "
                f"{size[0]}×{size[1]}; rescale its boxes, and correct the size"
            )


def _frame_of(results: Results, like: Catalog, images: np.ndarray, path: Path) -> Frame:
    """Where photos were annotated on their stored pixels, results may be in those or upright."""
    if not like.turns or not len(images):
        return "upright"
    order, frames = by_image(images), set()
    for rows in np.split(order, np.flatnonzero(np.diff(images[order])) + 1):
        value, size, turn = results.image_ids[rows[0]], like.sizes[images[rows[0]]], like.turns[images[rows[0]]]
        if size is not None and turn is not None:
            frames.add(evident_frame(f"image {value!r}", results.boxes[rows], results.sizes.get(value), size, turn))
    evident = [frame for frame in frames if frame is not None]
    if frames and len(evident) != 1:
        raise ValueError(f"{path} has boxes on turned photos, and they do not show in which frame; {STATE_THE_FRAME}")
    return evident[0] if evident else "upright"


def _own_catalog(results: Results, names: Mapping[Id, str | None]) -> Catalog:
    """All that the file itself tells."""
    ids = [*{id_key(value): value for value in dict.fromkeys((*results.image_ids, *results.file_names))}.values()]
    ids.sort(key=sort_key)
    files: list[object] = [Path(results.file_names[value]) for value in ids if value in results.file_names]
    catalog = Catalog(
        [results.sizes.get(value) for value in ids], files if files and len(files) == len(ids) else None, ids
    )
    if not names:
        return replace(catalog, has_raw_ids=True)
    id_of_name = {BACKGROUND: None} | {name: value for value, name in names.items() if name is not None}
    return replace(catalog, vocab=list(id_of_name), category_ids=list(id_of_name.values()))


def match_results(results: Results, like: Catalog | None, hints: Hints, path: Path) -> Matched:
    """The records in the images and classes of `like`, or else in their own."""
    by, classes, frame = hints
    names: Mapping[Id, str | None] = results.class_names
    if classes is not None:
        names = classes if isinstance(classes, Mapping) else dict(enumerate(classes))
    catalog = _own_catalog(results, names) if like is None else replace(like, known_labels=None, view=None, skipped=())
    images, reading = find_images(results, catalog, "id" if like is None else by, path)
    if like is not None:
        _check_images(results, like, reading, path)
    labels = _labels_like(results, catalog, names, path)
    return Matched(catalog, images, labels, frame or results.frame or _frame_of(results, catalog, images, path))
