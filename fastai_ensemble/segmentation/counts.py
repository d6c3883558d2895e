"""Tables of counts: making one in plain torch on any device, with no host sync, and adding them up."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .scores import PREDICTED
from .shapes import NO_CLASS, Batch

NOT_WHOLE = torch.iinfo(torch.int64).max
"""The stray value that stands for a fraction among the targets."""
NO_FLAGS = np.zeros(5, np.int64)


class Counts(NamedTuple):
    """Arrays on the host, or tensors still on their device."""

    table: np.ndarray | Tensor
    """`[images or 1, rows, 3]` int64 counts of missed, hit and predicted pixels."""
    flags: np.ndarray | Tensor = NO_FLAGS
    """What is checked once the host may wait for it; all 0 if nothing is amiss. They add up by their maximum.

    The first two are the least (negated) and the greatest target that is neither a class nor void, the next two are
    the same of predicted masks, and the last is 1 if the scores cannot be read as they were.
    """

    def on_host(self) -> Counts:
        return Counts(*(part.cpu().numpy() if isinstance(part, Tensor) else part for part in self))

    def strays(self) -> tuple[int, int]:
        """A target and a predicted value that are neither a class nor void, or 0."""
        low_target, high_target, low_pred, high_pred, _ = self.flags.tolist()
        return high_target or -low_target, high_pred or -low_pred

    def is_ruled_out(self) -> bool:
        return bool(self.flags[-1])


def is_void(values: Tensor, void: tuple[int, ...]) -> Tensor:
    """`torch.isin`, without copying `void` to the device."""
    mask = torch.zeros_like(values, dtype=torch.bool)
    for index in void:
        mask |= values == index
    return mask


def as_indices(targets: Tensor) -> Tensor:
    """Targets of any type as int64."""
    whole = targets.long()
    return whole.masked_fill_(whole != targets, NOT_WHOLE) if targets.is_floating_point() else whole


def _stray_flags(values: Tensor, skipped: Tensor, n_classes: int) -> list[Tensor]:
    least, greatest = values.masked_fill(skipped, 0).aminmax()
    return [(-least).clamp(min=0), greatest * (greatest >= n_classes)]


def count_answers(answers: Tensor, batch: Batch, n_classes: int, void: tuple[int, ...], per_image: bool) -> Counts:
    """Count the int64 `answers` to a batch. Each channel of a multi-label batch has two classes."""
    n_images, n_channels = len(answers) if per_image else 1, answers.shape[1] if batch.is_multilabel else 1
    n_groups = len(answers) * n_channels if per_image or batch.is_multilabel else 1
    answers, targets = answers.reshape(n_groups, -1), as_indices(batch.targets).reshape(n_groups, -1)
    skipped, hit = is_void(targets, void), answers == targets
    flags = _stray_flags(targets, skipped, n_classes)
    zero = flags[0].new_zeros(())
    if batch.holds_masks:
        flags += _stray_flags(answers, is_void(answers, void), n_classes)
        answers = answers.masked_fill(answers < 0, n_classes)
    else:
        flags += [zero, zero]
        answers = torch.where(answers == NO_CLASS, targets, answers)
    slots = torch.stack([hit.add(targets, alpha=3), answers.mul(3).add_(PREDICTED)], 1)
    slots = slots.masked_fill_(skipped[:, None], 3 * n_classes).clamp_(0, 3 * n_classes)
    # Several copies of each table, so that atomic adds seldom wait on one another.
    n_slots = 3 * n_classes + 1
    n_copies = int(np.gcd(2 * targets.shape[1], 1 << max(0, 17 - (n_groups * n_slots).bit_length())))
    slots = slots.view(n_groups, -1, n_copies)
    table = slots.new_zeros(n_groups, n_slots, n_copies).scatter_add_(1, slots, slots.new_ones(()).expand_as(slots))
    table = table.sum(2)[:, :-1].reshape(n_images, -1, n_channels * n_classes, 3).sum(1)
    return Counts(table, torch.stack([*flags, zero]))


def add_counts(parts: list[Counts], per_image: bool) -> Counts:
    """Some batches as one, which stays on their device if they are all alike."""
    tables = [part.table for part in parts if isinstance(part.table, Tensor)]
    flags = [part.flags for part in parts if isinstance(part.flags, Tensor)]
    if len(tables) == len(parts) and len({(table.device, table.shape[1]) for table in tables}) == 1:
        joined = torch.cat(tables)
        return Counts(joined if per_image else joined.sum(0, keepdim=True), torch.stack(flags).amax(0))
    parts = [part.on_host() if isinstance(part.table, Tensor) else part for part in parts]
    n_rows = max((part.table.shape[1] for part in parts), default=0)  # Masks without codes show more in some batches.
    total, start = np.zeros((sum(len(part.table) for part in parts) if per_image else 1, n_rows, 3), np.int64), 0
    for table, _ in parts:
        total[start : start + len(table), : table.shape[1]] += table
        start += len(table) if per_image else 0
    return Counts(total, np.max([NO_FLAGS, *(part.flags for part in parts)], 0))
