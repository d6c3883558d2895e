"""Which predictions are hits, and so precision, recall and F1 at any threshold."""

import math
from typing import NamedTuple

import numpy as np

THRESHOLDS = np.arange(100) / 100


class Outcomes(NamedTuple):
    """The predictions that count, which leaves out those inside crowds. A threshold changes no outcome above it."""

    rows: np.ndarray
    """Where each stands in its set."""
    images: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    is_hit: np.ndarray

    def take(self, rows: np.ndarray) -> Outcomes:
        return Outcomes(*(column[rows] for column in self))

    def counts(self, groups: np.ndarray, n_groups: int, thresholds: np.ndarray) -> np.ndarray:
        """`[2, n_groups, thresholds]`: the hits and all the predictions, from each of the rising `thresholds` up."""
        width = len(thresholds) + 1
        cells = groups * width + np.searchsorted(thresholds.astype(np.float32), self.scores, "right")
        tables = np.stack([np.bincount(own, minlength=n_groups * width) for own in (cells[self.is_hit], cells)])
        return tables.reshape(2, n_groups, width)[..., :0:-1].cumsum(-1)[..., ::-1]

    def best_threshold(self, n_objects: int) -> float | None:
        """The threshold with the highest F1, as a short number amid the gap between two scores. `None` without hits."""
        if not self.is_hit.any():
            return None
        thresholds, groups = np.unique(self.scores), np.zeros(len(self.scores), int)
        hits, found = self.counts(groups, 1, thresholds)[:, 0]
        best = int(f1_of(hits, found, n_objects).argmax())
        low, high = float(thresholds[best - 1]) if best else 0.0, float(thresholds[best])
        shortest = (round((low + high) / 2, digits) for digits in range(2, 10))
        return next((one for one in shortest if low < np.float32(one) <= high), high)


def middle_of_best(scores: np.ndarray) -> int:
    """The position of the highest of `scores`; of several, the middle one, which is the safest threshold."""
    best = np.flatnonzero(scores >= scores.max() - 1e-12)
    return int(best[len(best) // 2])


def share(part: np.ndarray, whole: np.ndarray | int) -> np.ndarray:
    """NaN where `whole` is 0."""
    return np.where(whole > 0, part / np.maximum(whole, 1), math.nan)


def f1_of(hits: np.ndarray, found: np.ndarray, n_objects: np.ndarray | int) -> np.ndarray:
    return share(2 * hits, found + n_objects)
