"""From counts of pixels to scores."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from .codes import indices_of
from .options import Averaging

MISSED, HIT, PREDICTED = range(3)
"""The columns of a table of counts, which has a row per class, or two per channel of a multi-label model."""
Score = Literal["precision", "recall", "f1", "iou"]
Absent = Literal["skip", "zero"]
Weights = Literal["support", "predicted"]


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


def mean_of_known(scores: np.ndarray, axis: int | tuple[()] | None = None) -> np.ndarray:
    """The mean of the scores that are not NaN, or NaN if all are."""
    n_known = (~np.isnan(scores)).sum(axis)
    return np.where(n_known > 0, _ratio(np.nansum(scores, axis), n_known), np.nan)


@dataclass(frozen=True)
class ClassCounts:
    """The pixels of each class that is not void.

    The counts are `[..., classes]`, with images first where they are kept apart. Scores keep the leading axes, and are
    NaN where there is nothing to score.
    """

    classes: np.ndarray
    hits: np.ndarray
    support: np.ndarray
    predicted: np.ndarray
    labelled: np.ndarray
    """The pixels that are not void."""
    codes: list[str] | None
    is_multilabel: bool

    @classmethod
    def from_table(cls, table: np.ndarray, void: tuple[int, ...], codes: list[str] | None, is_multilabel: bool) -> Self:
        """Read `[..., rows, 3]` counts."""
        true = table[..., HIT] + table[..., MISSED]
        if is_multilabel:
            hits, support = table[..., 1::2, HIT], true[..., 1::2]
            predicted, labelled = hits + table[..., 0::2, MISSED], support + true[..., 0::2]
        else:
            hits, support, predicted = table[..., HIT], true, table[..., PREDICTED]
            labelled = np.broadcast_to(true.sum(-1, keepdims=True), true.shape)
        classes = np.arange(hits.shape[-1])
        return cls(classes, hits, support, predicted, labelled, codes, is_multilabel).keep(~np.isin(classes, void))

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ("hits", "support", "predicted", "labelled")}

    def _replace(self, classes: np.ndarray, columns: dict[str, np.ndarray]) -> Self:
        return type(self)(classes, **columns, codes=self.codes, is_multilabel=self.is_multilabel)

    def keep(self, kept: np.ndarray) -> Self:
        """The classes that the boolean `kept` marks."""
        return self._replace(self.classes[kept], {name: one[..., kept] for name, one in self._columns().items()})

    def pooled(self) -> Self:
        """The sum over the images."""
        return self._replace(self.classes, {name: one.sum(0) for name, one in self._columns().items()})

    def averaged(self, averaging: Averaging) -> Self:
        """The counts that an average is taken over: its classes, of each image or of all together."""
        kept = ~np.isin(self.classes, indices_of(averaging.exclude or (), self.codes, "exclude"))
        if averaging.classes is not None:
            kept &= np.isin(self.classes, indices_of(averaging.classes, self.codes, "classes"))
        return (self if averaging.per_image else self.pooled()).keep(kept)

    @property
    def present(self) -> np.ndarray:
        """Whether each class is in the targets or the predictions."""
        return self.support + self.predicted > 0

    def _ratios(self, score: Score) -> np.ndarray:
        if score == "f1":
            return _ratio(2 * self.hits, self.support + self.predicted)
        if score == "iou":
            return _ratio(self.hits, self.support + self.predicted - self.hits)
        return _ratio(self.hits, self.predicted if score == "precision" else self.support)

    def per_class(self, score: Score, empty: float | None = None) -> np.ndarray:
        """The score of each class, which is `empty` for one in neither the targets nor the predictions."""
        scores = np.where(self.present, self._ratios(score), np.nan if empty is None else empty)
        return np.where(self.labelled > 0, scores, np.nan)

    def macro(self, score: Score, empty: float | None = None) -> np.ndarray:
        """The plain mean of a score over the classes."""
        return mean_of_known(self.per_class(score, empty), -1)

    def weighted(self, score: Score, weights: Weights, empty: float | None = None) -> np.ndarray:
        """The mean of a score, with each class weighted by its pixels."""
        pixels = getattr(self, weights)
        mean = _ratio((self._ratios(score) * pixels).sum(-1), pixels.sum(-1))
        return np.where(self.present.any(-1), mean, self.macro(score, empty))

    def accuracy(self, empty: float | None = None) -> np.ndarray:
        """The share of the classes' true pixels that are found; with several labels, of all yeses and noes."""
        if not self.is_multilabel:
            return self.weighted("recall", "support", empty)
        wrong, labelled = (self.support + self.predicted - 2 * self.hits).sum(-1), self.labelled.sum(-1)
        return np.where(labelled > 0, _ratio(labelled - wrong, labelled), np.nan)
