"""Counting one batch, under each reading that its scores still allow."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import cpu
from .counts import Counts, add_counts, count_answers
from .decisions import Reading, cut_of, decide, is_thresholded, rules_out_probabilities, yes_scores
from .shapes import Batch

ByReading = dict[Reading | None, Counts]
"""Counts under each reading that a batch allows, or under `None` if they hold for any."""
_OF_SCORES = (Reading.LOGITS, Reading.PROBABILITIES)


class Rules(NamedTuple):
    """How to count."""

    n_classes: int
    """Two, for each channel of a multi-label batch."""
    void: tuple[int, ...]
    """The target values to skip."""
    thresh: tuple[float, ...] | None
    per_image: bool
    overshoot: float
    """How far probabilities may lie outside [0, 1]."""


def _suits_kernels(batch: Batch) -> bool:
    return batch.preds.is_cpu and batch.preds.dtype != torch.float64


def _count_with_torch(batch: Batch, rules: Rules, reading: Reading) -> Counts:
    counts = count_answers(decide(batch, rules.thresh, reading), batch, rules.n_classes, rules.void, rules.per_image)
    if reading is Reading.PROBABILITIES:
        counts.flags[-1] = rules_out_probabilities(batch, rules.overshoot)
    return counts.on_host() if batch.preds.is_cpu else counts


def _count_scores_on_cpu(batch: Batch, rules: Rules, readings: list[Reading]) -> ByReading | None:
    targets = batch.targets if batch.is_multilabel else batch.targets.unsqueeze(1)
    cuts = tuple(
        (cut_of(one, Reading.LOGITS), one, -rules.overshoot, 1 + rules.overshoot) for one in rules.thresh or (0.5,)
    )
    cuts *= targets.shape[1] // len(cuts)

    def count(scores: Tensor) -> tuple[np.ndarray, bool] | None:
        return cpu.count_above(scores, targets, cuts, rules.void, rules.per_image)

    # One pass serves both readings, except of two classes' scores, whose logits are subtracted.
    has_two_classes = batch.preds.shape[1] > targets.shape[1]
    counts: ByReading = {}
    found = None
    for reading in readings:
        if has_two_classes and reading is Reading.PROBABILITIES and rules_out_probabilities(batch, rules.overshoot):
            continue
        found = count(yes_scores(batch, reading)) if has_two_classes or found is None else found
        if found is None:
            return None
        tables, is_outside = found
        if reading is Reading.LOGITS or not is_outside:
            counts[reading] = Counts(tables[_OF_SCORES.index(reading)])
    return counts


def _count_thresholded(batch: Batch, rules: Rules, allowed: Collection[Reading]) -> ByReading:
    readings = [reading for reading in _OF_SCORES if reading in allowed]
    if _suits_kernels(batch) and not {0, 1} & set(rules.void):
        counts = _count_scores_on_cpu(batch, rules, readings)
        if counts is not None:
            return counts
    return {reading: _count_with_torch(batch, rules, reading) for reading in readings}


def _count_plainly(batch: Batch, rules: Rules) -> Counts:
    if _suits_kernels(batch) and not batch.is_multilabel:
        table = cpu.count_classes(batch, rules.n_classes, rules.void, rules.per_image)
        if table is not None:
            return Counts(table)
    elif _suits_kernels(batch) and (batch.preds.dtype == torch.bool or _holds_only_0_and_1(batch.preds)):
        cuts = ((0.0,) * 4,) * batch.preds.shape[1]
        found = cpu.count_above(batch.preds.bool(), batch.targets, cuts, rules.void, rules.per_image)
        if found is not None:
            return Counts(found[0][0])
    return _count_with_torch(batch, rules, Reading.LOGITS)


def _holds_only_0_and_1(masks: Tensor) -> bool:
    array = masks.numpy()
    return bool(array.min() >= 0 and array.max() <= 1)


def count_batch(batch: Batch, rules: Rules, allowed: Collection[Reading]) -> ByReading:
    """Count a batch. What the kernels cannot count, such as a stray target, goes through torch, which tells why."""
    if not batch.targets.numel():
        return {}
    if not batch.is_full_size and batch.preds.is_cpu and len(batch.preds) > 1:
        # An image at a time: the upsampled logits of a batch can take gigabytes.
        images = [count_batch(batch.images(i, i + 1), rules, allowed) for i in range(len(batch.preds))]
        common = [reading for reading in images[0] if all(reading in image for image in images)]
        return {reading: add_counts([image[reading] for image in images], rules.per_image) for reading in common}
    batch = batch.upsampled()
    if is_thresholded(batch, rules.thresh):
        return _count_thresholded(batch, rules, allowed)
    return {None: _count_plainly(batch, rules)}
