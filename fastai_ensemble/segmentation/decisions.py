"""From a model's scores to its answer at each pixel, in plain torch."""

import math
from enum import Enum, auto

import torch
from torch import Tensor

from .shapes import NO_CLASS, Batch

ROUNDING = 0.01
"""How far probabilities may lie outside [0, 1], since averages in 16 bits overshoot."""


class Reading(Enum):
    """What floats may be, from the least demanding to the most. Of those that a whole pass allows, the last holds."""

    LOGITS = auto()
    PROBABILITIES = auto()
    MASKS = auto()


def cut_of(thresh: float, reading: Reading) -> float:
    """The score that stands for the probability `thresh`."""
    return math.log(thresh / (1 - thresh)) if reading is Reading.LOGITS else thresh


def is_thresholded(batch: Batch, thresh: tuple[float, ...] | None) -> bool:
    """Whether the answers come from comparing scores with a threshold, and not with each other."""
    return not batch.holds_masks and (batch.is_multilabel or batch.preds.shape[1] == 1 or thresh is not None)


def yes_scores(batch: Batch, reading: Reading) -> Tensor:
    """`[N, C, ...]` scores for a yes. Two classes have one such channel, for class 1."""
    preds = batch.preds
    if batch.is_multilabel or preds.shape[1] == 1:
        return preds
    preds = _widened(preds)
    return preds[:, 1:] - preds[:, :1] if reading is Reading.LOGITS else preds[:, 1:]


def _widened(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def rules_out_probabilities(batch: Batch, overshoot: float) -> Tensor:
    """A boolean on the batch's device: whether a score lies outside [0, 1], or two classes' do not sum to 1."""
    preds = batch.preds
    is_outside = ((preds < -overshoot) | (preds > 1 + overshoot)).any()
    if batch.is_multilabel or preds.shape[1] == 1:
        return is_outside
    return is_outside | ((preds.sum(1) - 1).abs() > overshoot).any()


def decide(batch: Batch, thresh: tuple[float, ...] | None, reading: Reading) -> Tensor:
    """The int64 answer at each target of a full-size batch, or `NO_CLASS` where a score is NaN."""
    if batch.holds_masks:
        return batch.preds.long()
    if not is_thresholded(batch, thresh):
        best, classes = batch.preds.max(1)
        return classes.masked_fill_(best.isnan(), NO_CLASS)
    scores, cuts = _widened(yes_scores(batch, reading)), [cut_of(one, reading) for one in thresh or (0.5,)]
    channels = [scores] if len(cuts) == 1 else scores.split(1, 1)
    answers = torch.cat([channel > cut for channel, cut in zip(channels, cuts)], 1)
    return answers.long().masked_fill_(scores.isnan(), NO_CLASS).view(batch.targets.shape)
