"""The Dice score of a binary or multi-label model at every threshold."""

from collections.abc import Callable

import numpy as np
import torch

from ..detections.outcomes import middle_of_best
from .counts import is_void
from .decisions import Reading, cut_of, yes_scores
from .options import Averaging
from .scores import HIT, MISSED, PREDICTED, ClassCounts
from .shapes import Batch

THRESHOLDS = np.arange(1, 100) / 100


def has_threshold(batch: Batch) -> bool:
    return not batch.holds_masks and (batch.is_multilabel or batch.preds.shape[1] <= 2)


def count_at_thresholds(batch: Batch, void: tuple[int, ...], reading: Reading) -> np.ndarray:
    """The `[thresholds, rows, 3]` tables of a full-size batch."""
    scores, n_bins = yes_scores(batch, reading).float(), len(THRESHOLDS) + 1
    targets, n_channels = batch.targets.view(scores.shape), scores.shape[1]
    cuts = scores.new_tensor([cut_of(thresh, reading) for thresh in THRESHOLDS])
    is_true = targets == 1
    bins = torch.where(scores.isnan(), ~is_true * (n_bins - 1), torch.bucketize(scores.contiguous(), cuts))
    channels = torch.arange(n_channels, device=scores.device).view(-1, *[1] * (scores.ndim - 2))
    slots = (bins + n_bins * (2 * channels + is_true))[~is_void(targets, void)]
    histogram = slots.bincount(minlength=2 * n_channels * n_bins).view(n_channels, 2, n_bins).cpu().numpy()
    below = histogram.cumsum(-1).transpose(2, 0, 1)
    no, yes = below[:-1], below[-1] - below[:-1]  # [thresholds, channels, true class]
    table = np.empty((*no.shape, 3), np.int64)
    table[..., HIT] = np.stack([no[..., 0], yes[..., 1]], -1)
    table[..., MISSED] = below[-1] - table[..., HIT]
    table[..., PREDICTED] = np.stack([no.sum(-1), yes.sum(-1)], -1)
    return table.reshape(len(THRESHOLDS), -1, 3)


class Curve:
    """Running sums from which each class's Dice and their mean follow, in memory that no number of images grows."""

    def __init__(self, averaging: Averaging) -> None:
        self.averaging = averaging
        self.sums: np.ndarray | None = None
        """The tables; or per image, the sum and the number of the known scores."""

    def _scores(self, counts: ClassCounts) -> np.ndarray:
        counts, empty = counts.averaged(self.averaging), self.averaging.empty
        scores = np.concatenate([counts.per_class("f1", empty), counts.macro("f1", empty)[..., None]], -1)
        return scores.reshape(len(THRESHOLDS), -1)

    def add(self, table: np.ndarray, read: Callable[[np.ndarray], ClassCounts]) -> None:
        """Take in one image's `count_at_thresholds`, which `read` turns into counts."""
        if self.averaging.per_image:
            scores = self._scores(read(table[None]))
            table = np.stack([np.nan_to_num(scores), ~np.isnan(scores)])
        self.merge(table)

    def merge(self, sums: np.ndarray | None) -> None:
        if sums is not None:
            self.sums = sums if self.sums is None else self.sums + sums

    def scores(self, read: Callable[[np.ndarray], ClassCounts]) -> np.ndarray | None:
        """`[thresholds, classes + 1]`: the Dice of each averaged class, and their mean."""
        if self.sums is None:
            return None
        if not self.averaging.per_image:
            return self._scores(read(self.sums[None]))
        total, n_known = self.sums
        return np.where(n_known > 0, total / np.maximum(n_known, 1), np.nan)


def best_of(scores: np.ndarray) -> float:
    """The threshold with the highest of `scores`; of several, the middle one, and 0.5 if none is known."""
    scores = np.nan_to_num(scores, nan=1)  # A class that is in no image does best where it is never predicted.
    return float(THRESHOLDS[middle_of_best(scores)])
