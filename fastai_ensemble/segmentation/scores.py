"""From the counts of a whole data set to its scores."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

MISSED, HIT, PREDICTED = range(3)
"""The columns of a table of counts, which has a row per class."""
Absent = Literal["skip", "zero"]
Weights = Literal["support", "predicted"]


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}; pass {' or '.join(map(repr, choices))}")


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


@dataclass(frozen=True)
class ClassCounts:
    """The pixels of each class that is not void."""

    classes: np.ndarray
    hits: np.ndarray
    support: np.ndarray
    predicted: np.ndarray

    @classmethod
    def from_table(cls, table: np.ndarray, void: tuple[int, ...]) -> "ClassCounts":
        classes = np.setdiff1d(np.arange(len(table)), np.array(void, np.int64), assume_unique=True)
        rows = table[classes]
        return cls(classes, rows[:, HIT], rows[:, HIT] + rows[:, MISSED], rows[:, PREDICTED])

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.hits, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.hits, self.support)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self.hits, self.support + self.predicted)

    @property
    def iou(self) -> np.ndarray:
        return _ratio(self.hits, self.support + self.predicted - self.hits)

    @property
    def present(self) -> np.ndarray:
        """Whether each class is in the targets or the predictions."""
        return self.support + self.predicted > 0

    def macro(self, score: str, absent: Absent) -> float | None:
        """The plain mean of a score over the classes."""
        return self._average(score, self.present | (absent == "zero"))

    def weighted(self, score: str, weights: Weights) -> float | None:
        """The mean of a score, with each class weighted by its pixels."""
        return self._average(score, getattr(self, weights))

    def _average(self, score: str, weights: np.ndarray) -> float | None:
        if not self.support.any():
            return None
        return float((getattr(self, score) * weights).sum() / max(weights.sum(), 1))
