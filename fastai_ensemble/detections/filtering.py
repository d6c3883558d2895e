"""Choosing boxes by their score, their class and their rank."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import numpy as np
import pandas as pd
from torch import Tensor

from . import checks
from .columns import BoxColumns, offsets_of
from .vocab import match_names, preview

type MinScore = float | Mapping[str, float] | Mapping[int, float] | pd.Series
"""One threshold, or one for each of some classes."""
Chosen = str | int | Iterable[str | int]
"""Classes, by name or by label."""


def _as_labels(classes: Iterable[str | int], vocab: list[str] | None, argument: str) -> list[int]:
    labels, names = [], [str(one) for one in classes]
    for one, found in zip(classes, match_names(names, vocab or [])):
        label = int(one) if isinstance(one, Integral) else found
        if label < 0 or (vocab is not None and label >= len(vocab)):
            raise ValueError(f"`{argument}` holds {one!r}, but the classes are {preview(vocab or [], 12) or 'unnamed'}")
        labels.append(label)
    return labels


def _as_threshold(value: object) -> np.float32:
    value = value.item() if isinstance(value, Tensor | np.ndarray) and not value.ndim else value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`min_score` is {value!r}; pass a score, or a dict with one for each class")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"`min_score` is {value}; pass a score from 0 to 1")
    return np.float32(value)


def check_min_score(min_score: MinScore | None) -> None:
    """As far as that can be done without the classes."""
    for one in dict(min_score.items()).values() if isinstance(min_score, Mapping | pd.Series) else [min_score or 0]:
        _as_threshold(one)


def _thresholds(min_score: MinScore, labels: np.ndarray, vocab: list[str] | None) -> np.ndarray | np.float32:
    if not isinstance(min_score, Mapping | pd.Series):
        return _as_threshold(min_score)
    given = dict(min_score.items())
    of_label = dict(zip(_as_labels([*given], vocab, "min_score"), map(_as_threshold, given.values())))
    present, places = np.unique(labels, return_inverse=True)
    return np.array([of_label.get(label, 0) for label in present.tolist()], np.float32)[places]


def kept_rows(
    columns: BoxColumns,
    offsets: np.ndarray,
    vocab: list[str] | None,
    min_score: MinScore | None,
    classes: Chosen | None,
    max_boxes: int | None,
) -> np.ndarray:
    """`[N]` flags for the boxes that `filter` keeps, of the images that start at `offsets`."""
    kept = np.ones(len(columns.boxes), bool)
    if min_score is not None:
        kept &= columns.predicted_scores("this set") >= _thresholds(min_score, columns.labels, vocab)
    if classes is not None:
        classes = classes.tolist() if isinstance(classes, Tensor | np.ndarray) else classes
        listed = [*classes] if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
        kept &= np.isin(columns.labels, _as_labels(listed, vocab, "classes"))
    if max_boxes is not None:
        rows, starts = np.flatnonzero(kept), offsets_of(kept)[offsets]
        images = np.arange(len(offsets) - 1).repeat(np.diff(starts))
        by_rank = rows[np.lexsort((-columns.predicted_scores("this set")[rows], images))]
        kept[by_rank[np.arange(len(rows)) - starts[images] >= checks.as_cap(max_boxes)]] = False
    return kept
