"""Kaggle's submissions: a row for each image, whose `PredictionString` has some words for each of its boxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..messages import naming
from .boxes import BoxFormat, check_corners, check_scores, from_corners, to_corners
from .csv_files import CsvFile, as_cell, from_cell, write_csv
from .ids import Id
from .results import Results
from .table_columns import plain_name

COLUMN = "PredictionString"
_BOX_WORDS: dict[BoxFormat, list[str]] = {
    "xyxy": ["x1", "y1", "x2", "y2"],
    "xywh": ["x", "y", "w", "h"],
    "cxcywh": ["cx", "cy", "w", "h"],
}


class Layout(NamedTuple):
    """The words for one box."""

    words: list[str]
    box_format: BoxFormat

    @classmethod
    def parse(cls, text: str) -> Layout:
        words = text.split() if isinstance(text, str) else []
        rest = sorted(word for word in words if word not in ("score", "id", "name"))
        found = [box_format for box_format, own in _BOX_WORDS.items() if sorted(own) == rest]
        if not found or len(set(words)) < len(words):
            raise ValueError(
                f"`layout` is {text!r}; pass the words for one box in the competition's order, such as 'score x y w h' "
                "or 'id score x1 y1 x2 y2'. The box may be 'cx cy w h' too, and the class its `name`"
            )
        return cls(words, found[0])


def _as_words(values: np.ndarray, decimals: int | None) -> list[str]:
    """By default with as many digits as bring a float32 back."""
    pattern = "%.12g" if decimals is None else f"%.{decimals}f"
    return [pattern % value for value in values.tolist()]


def write_submission(
    path: Path,
    ids: Sequence[str],
    offsets: np.ndarray,
    corners: np.ndarray,
    scores: np.ndarray,
    classes: Mapping[str, list[str]],
    layout: Layout,
    id_col: str,
    empty: str,
    decimals: int | None,
) -> None:
    """`classes` has each box's `id` and `name`, as far as `layout` needs them."""
    corners = corners if decimals is None else corners.astype(np.float64).round(decimals)
    boxes = (_as_words(values, decimals) for values in from_corners(corners, layout.box_format).T)
    words = {**classes, "score": scores.astype(str).tolist(), **dict(zip(_BOX_WORDS[layout.box_format], boxes))}
    texts = [*map(" ".join, zip(*(words[word] for word in layout.words)))]
    cells = [" ".join(texts[start:stop]) or empty for start, stop in zip(offsets.tolist(), offsets[1:].tolist())]
    write_csv(pd.DataFrame({as_cell(id_col): [*map(as_cell, ids)], COLUMN: [*map(as_cell, cells)]}), path)


def is_submission(file: CsvFile) -> bool:
    return plain_name(COLUMN) in map(plain_name, file.names)


def read_submission(file: CsvFile, layout: Layout, only_class: str | None) -> Results:
    """A layout without a class has boxes of `only_class`, and one without a score has scores of 1."""
    column = [*map(plain_name, file.names)].index(plain_name(COLUMN))
    if len(file.names) < 2:
        raise ValueError(f"{file.path} has no column for the images' ids")
    table = file.read(range(len(file.names))).dropna(how="all").fillna("")
    ids = [from_cell(cell.strip()) for cell in table.iloc[:, int(column == 0)]]
    cells = [from_cell(cell).split() for cell in table.iloc[:, column]]
    counts, rests = np.divmod(np.array([*map(len, cells)], int), len(layout.words))
    if rests.any():
        row = int((rests > 0).argmax())
        raise ValueError(
            f"{file.path}: row {table.index[row]} has {len(cells[row])} words, no multiple of {layout.words}"
        )
    flat, owners = [word for cell in cells for word in cell], np.arange(len(ids)).repeat(counts)
    words = {word: flat[start :: len(layout.words)] for start, word in enumerate(layout.words)}

    def place(box: int) -> str:
        return f"{file.path}: row {table.index[owners[box]]}"

    with naming(f"{file.path} does not fit the layout {layout.words}"):
        boxes = np.array([[*map(float, words[word])] for word in _BOX_WORDS[layout.box_format]]).T
        scores = np.array([*map(float, words.get("score", [1] * len(owners)))])
    check_corners(corners := to_corners(boxes, layout.box_format), place)
    check_scores(scores, place)
    classes = words.get("name", words.get("id"))
    if classes is None and only_class is None:
        raise ValueError(f"the layout {layout.words} has no class; pass a `like` of one class, or `classes=[name]`")
    classes = [only_class or ""] * len(owners) if classes is None else classes
    names: dict[Id, str] = (
        {} if "id" in words and "name" not in words else {name: name for name in sorted(set(classes))}
    )
    images = np.array(ids, object)[owners].tolist()
    return Results(images, [*classes], corners, scores.astype(np.float32), {}, None, dict(zip(ids, ids)), names)
