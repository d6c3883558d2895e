"""Counting one batch: the compiled pass on a CPU, and plain torch with no host sync on other devices."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..threads import run_jobs
from .scores import PREDICTED
from .shapes import NO_CLASS, predicted_classes, upsampled

MAX_CLASSES = 10_000_000
_WORK_PER_JOB = 1 << 21
"""In logits. Less than this is done before another thread has woken."""
_WORK_PER_PIXEL = 16
_JOBS_PER_THREAD = 4
# The integer type of a float's bits, the mask that drops their sign, and the bits of infinity.
_FLOAT_BITS = {
    torch.float32: (torch.int32, np.int32(0x7FFFFFFF), np.int32(0x7F800000)),
    torch.float16: (torch.int16, np.int32(0x7FFF), np.int32(0x7C00)),
    torch.bfloat16: (torch.int16, np.int32(0x7FFF), np.int32(0x7F80)),
}


class BatchCounts(NamedTuple):
    table: Any
    """`[classes, 3]` int64 counts of missed, hit and predicted pixels: an array, or a tensor still on its device."""
    extremes: Tensor | None = None
    """From a device: the least and greatest non-void value, to check once the host may wait for them."""


def check_range(values: Any, n_classes: int, void: tuple[int, ...], what: str = "targets") -> None:
    """Refuse a value that is neither a class nor void."""
    for value in values:
        if not 0 <= value < n_classes and value not in void:
            raise ValueError(
                f"the {what} hold {value}, which is neither one of the {n_classes} classes nor void (void is "
                f"{list(void) or 'nothing'}). If it marks unlabelled pixels, pass `void={value}`; otherwise check "
                "that the masks hold class indices and that the model has an output for each"
            )


def _void_mask(values: Tensor, void: tuple[int, ...]) -> Tensor:
    mask = torch.zeros_like(values, dtype=torch.bool)
    for index in void:
        mask |= values == index
    return mask


def _extremes(values: Tensor, void: tuple[int, ...]) -> Tensor:
    values = values.long()
    return torch.stack(values.masked_fill(_void_mask(values, void), 0).aminmax())


def classes_in_masks(masks: Tensor, targets: Tensor, void: tuple[int, ...]) -> int:
    """The number of classes that predicted masks and their targets need, where nothing else tells it."""
    highest = max(int(_extremes(values, void)[1]) for values in (masks, targets)) if masks.numel() else 0
    check_range([highest], MAX_CLASSES, void, "masks")
    return highest + 1


def _flat_array(values: Tensor) -> np.ndarray:
    array = values.numpy().ravel()
    return array.view(np.uint8) if array.dtype == bool else array


def _choose_kernel(preds: Tensor) -> tuple[Any, np.ndarray, tuple[Any, ...]]:
    """The kernel for the layout of `preds`, the array that it reads, and its arguments for their type."""
    from . import kernels

    if not preds.is_floating_point():
        return kernels.count_masks, _flat_array(preds), ()
    integer, *bit_masks = _FLOAT_BITS[preds.dtype]
    bits, n_channels = preds.view(integer).numpy(), preds.shape[1]
    if n_channels > 1 and (bits.strides[1] == bits.itemsize or bits.ndim == 2):
        return kernels.count_interleaved, bits.transpose(0, *range(2, bits.ndim), 1).ravel(), tuple(bit_masks)
    return kernels.count_planar, np.ascontiguousarray(bits).reshape(len(bits), n_channels, -1), tuple(bit_masks)


def _count_on_cpu(preds: Tensor, targets: Tensor, n_classes: int, void: tuple[int, ...]) -> np.ndarray:
    from . import kernels

    if preds.is_floating_point() and preds.shape[2:] != targets.shape[1:]:
        # An image at a time: the upsampled logits of a batch can take gigabytes.
        images = zip(preds.split(1), targets.split(1))
        return np.sum([_count_on_cpu(upsampled(one, own.shape[1:]), own, n_classes, void) for one, own in images], 0)
    count, values, bit_masks = _choose_kernel(preds)
    flat_targets, void_values = _flat_array(targets), np.array(void, np.int64)
    n_pixels = len(flat_targets)
    n_jobs = min(1 + (values.size + _WORK_PER_PIXEL * n_pixels) // _WORK_PER_JOB, n_pixels)
    n_jobs = min(n_jobs, _JOBS_PER_THREAD * torch.get_num_threads())
    tables, faults = [], []

    def work(job: int) -> None:
        table, scratch = np.zeros(3 * (n_classes + 1), np.int64), kernels.new_scratch(n_classes)
        start, stop = job * n_pixels // n_jobs, (job + 1) * n_pixels // n_jobs
        if not count(values, flat_targets, start, stop, *bit_masks, void_values, table, scratch):
            faults.append(job)
        tables.append(table)

    run_jobs(work, range(n_jobs))
    if faults:
        check_range(_extremes(targets, void).tolist(), n_classes, void)
        check_range(_extremes(preds, void).tolist(), n_classes, void, "predicted masks")
    return sum(tables[1:], tables[0]).reshape(-1, 3)[:n_classes]


def count_with_torch(preds: Tensor, targets: Tensor, n_classes: int, void: tuple[int, ...]) -> BatchCounts:
    """The counts on any device, with no operation whose result the host must wait for."""
    predicted, targets = predicted_classes(preds, targets.shape[1:]).flatten(), targets.long().flatten()
    skipped = _void_mask(targets, void)
    targets = targets.masked_fill(skipped, 0)
    extremes, hit = torch.stack(targets.aminmax()), predicted == targets
    if preds.is_floating_point():
        predicted = torch.where(predicted == NO_CLASS, targets, predicted)
    else:
        extremes = torch.cat([extremes, _extremes(predicted, void)])
        predicted = predicted.masked_fill(predicted < 0, n_classes)
    slots = torch.stack([hit.add(targets, alpha=3), predicted.mul(3).add_(PREDICTED)])
    slots = slots.masked_fill_(skipped, 3 * n_classes).clamp_(0, 3 * n_classes)
    # Several copies of the table, so that atomic adds seldom wait on one another.
    n_slots = 3 * n_classes + 1
    n_copies = int(np.gcd(slots.numel(), 1 << max(0, 17 - n_slots.bit_length())))
    slots = slots.view(-1, n_copies)
    table = slots.new_zeros(n_slots, n_copies).scatter_add_(0, slots, slots.new_ones(()).expand_as(slots))
    return BatchCounts(table.sum(1)[:-1].view(-1, 3), extremes)


def count_batch(preds: Tensor, targets: Tensor, void: tuple[int, ...], n_named: int | None = None) -> BatchCounts:
    """Count predictions and targets as `align` gives them. `n_named` is the number of codes, if there are any."""
    if preds.is_floating_point():
        n_classes = max(preds.shape[1], 2)
    else:
        n_classes = n_named or classes_in_masks(preds, targets, void)
    if not targets.numel():
        return BatchCounts(np.zeros((n_classes, 3), np.int64))
    if preds.is_cpu and preds.dtype != torch.float64:
        return BatchCounts(_count_on_cpu(preds, targets, n_classes, void))
    counts = count_with_torch(preds, targets, n_classes, void)
    return BatchCounts(settle(counts, void)) if preds.is_cpu else counts


def settle(counts: BatchCounts, void: tuple[int, ...]) -> np.ndarray:
    """The table on the host, once it is known to be of valid targets."""
    if counts.extremes is None:
        return counts.table
    extremes = counts.extremes.tolist()
    check_range(extremes[:2], len(counts.table), void)
    check_range(extremes[2:], len(counts.table), void, "predicted masks")
    return counts.table.cpu().numpy()


def add_counts(batches: list[BatchCounts], void: tuple[int, ...]) -> BatchCounts:
    """The sum of some batches, which stays on their device if they are all alike."""
    kinds = {None if one.extremes is None else (one.table.device, len(one.table), len(one.extremes)) for one in batches}
    if len(kinds) == 1 and None not in kinds:
        lowest, highest = torch.stack([one.extremes for one in batches]).aminmax(dim=0)  # type: ignore[misc]
        extremes = torch.stack([lowest[::2], highest[1::2]], 1).flatten()
        return BatchCounts(torch.stack([one.table for one in batches]).sum(0), extremes)
    total = np.zeros((max((len(one.table) for one in batches), default=0), 3), np.int64)
    for one in batches:  # Masks without codes may show more classes in one batch than in another.
        total[: len(one.table)] += settle(one, void)
    return BatchCounts(total)
