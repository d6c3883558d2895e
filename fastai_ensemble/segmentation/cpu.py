"""Counting a batch on a CPU: handing its memory to the kernels, a run of pixels to each thread."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .._native import on_first_use
from .._native.threads import run_jobs
from .shapes import Batch

Cuts = tuple[tuple[float, ...], ...]
"""For each channel: two thresholds, and the least and the greatest probability."""
_WORK_PER_JOB = 1 << 21
"""In logits. Less than this is done before another thread has woken."""
_WORK_PER_PIXEL = 16
_JOBS_PER_THREAD = 4
# The integer type of a score's bits, the mask that drops their sign, and the bits of infinity.
_BITS = {
    torch.float32: (torch.int32, np.int32(0x7FFFFFFF), np.int32(0x7F800000)),
    torch.float16: (torch.int16, np.int32(0x7FFF), np.int32(0x7C00)),
    torch.bfloat16: (torch.int16, np.int32(0x7FFF), np.int32(0x7F80)),
    torch.bool: (torch.uint8, np.int32(1), np.int32(1)),
}


def _as_array(values: Tensor) -> np.ndarray:
    array = (values.float() if values.dtype in (torch.float16, torch.bfloat16) else values).numpy()
    return array.view(np.uint8) if array.dtype == bool else array


@lru_cache
def _void_array(void: tuple[int, ...]) -> np.ndarray:
    return np.array([value for value in void if abs(value) < 2**31], np.int32)


def _count_in_runs(
    count: Callable[[int, int, np.ndarray], bool], n_pixels: int, span: int, work: int, shape: tuple[int, ...]
) -> np.ndarray | None:
    """A table of `shape` for every `span` pixels, from `count(start, stop, tables)`, or `None` if that fails."""
    n_jobs = min(1 + work // _WORK_PER_JOB, n_pixels, _JOBS_PER_THREAD * torch.get_num_threads())
    done: list[tuple[int, np.ndarray]] = []

    def run(job: int) -> None:
        start, stop = job * n_pixels // n_jobs, (job + 1) * n_pixels // n_jobs
        tables = np.zeros(((stop - 1) // span - start // span + 1, *shape), np.int64)
        if count(start, stop, tables):
            done.append((start // span, tables))

    run_jobs(run, range(n_jobs))
    if len(done) < n_jobs:
        return None
    if n_jobs == 1:
        return done[0][1]
    total = np.zeros((n_pixels // span, *shape), np.int64)
    for first, tables in done:
        total[first : first + len(tables)] += tables
    return total


def _choose_kernel(batch: Batch) -> tuple[Callable[..., bool], np.ndarray, list[object]]:
    """The kernel for the layout of the predictions, the array that it reads, and its arguments for their type."""
    kernels = on_first_use("segmentation.kernels")
    if batch.holds_masks:
        return kernels.count_masks, _as_array(batch.preds).ravel(), []
    integer, *masks = _BITS[batch.preds.dtype]
    bits, n_channels = batch.preds.view(integer).numpy(), batch.preds.shape[1]
    if bits.strides[1] != bits.itemsize and bits.ndim > 2:
        return kernels.count_planar, np.ascontiguousarray(bits).reshape(len(bits), n_channels, -1), [*masks]
    interleaved = bits.transpose(0, *range(2, bits.ndim), 1).ravel()
    if n_channels <= kernels.FEW_CHANNELS:
        return kernels.count_interleaved_few, interleaved, [*masks, (0,) * n_channels]
    return kernels.count_interleaved, interleaved, [*masks]


def count_classes(batch: Batch, n_classes: int, void: tuple[int, ...], per_image: bool) -> np.ndarray | None:
    """The `[images or 1, classes, 3]` table of masks or of scores' argmax, or `None` if a value is amiss."""
    targets = _as_array(batch.targets).ravel()
    if targets.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            floats, targets = targets, targets.astype(np.int32)
        if not np.array_equal(floats, targets):
            return None
    kernel, values, arguments = _choose_kernel(batch)
    new_scratch = on_first_use("segmentation.kernels").new_scratch
    span, void_values = len(targets) // (len(batch.preds) if per_image else 1), _void_array(void)

    def count(start: int, stop: int, tables: np.ndarray) -> bool:
        return kernel(values, targets, start, stop, span, *arguments, void_values, tables, new_scratch())

    work = values.size + _WORK_PER_PIXEL * len(targets)
    tables = _count_in_runs(count, len(targets), span, work, (3 * (n_classes + 1),))
    return None if tables is None else tables.reshape(len(tables), -1, 3)[:, :n_classes]


def _flat_channels(values: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """`[N, C, ...]` values in a row, and the steps from one channel and from one pixel to the next."""
    n_channels = values.shape[1]
    if n_channels > 1 and values.strides[1] == values.itemsize:
        return values.transpose(0, *range(2, values.ndim), 1).ravel(), (1, n_channels)
    return values.ravel(), (values[0, 0].size, 1)


@lru_cache
def _cut_bits(cuts: Cuts, dtype: torch.dtype) -> np.ndarray:
    """The bits of `cuts`, rounded so that `>` is as in float32."""
    if dtype == torch.bool:
        return np.zeros((len(cuts), 4), np.uint8)
    exact = torch.tensor(cuts, dtype=torch.float32, device="cpu")
    rounded = exact.to(dtype)
    lowered = torch.where(rounded > exact, rounded.nextafter(torch.full_like(rounded, -torch.inf)), rounded)
    return lowered.view(_BITS[dtype][0]).numpy()


def count_above(
    scores: Tensor, targets: Tensor, cuts: Cuts, void: tuple[int, ...], per_image: bool
) -> tuple[np.ndarray, bool] | None:
    """Count `[N, C, ...]` floats or booleans against 0/1 targets, at two thresholds for each channel.

    Returns `[2, images or 1, 2 * C, 3]` tables and whether any score is no probability; `None` if a value is amiss.
    """
    threshold_kernels = on_first_use("segmentation.threshold_kernels")
    integer, sign_mask, infinity = _BITS[scores.dtype]
    values, score_steps = _flat_channels(scores.view(integer).numpy())
    truth, target_steps = _flat_channels(_as_array(targets))
    n_images, n_channels = scores.shape[:2]
    n_pixels = len(values) // n_channels
    span, outside = n_pixels // (n_images if per_image else 1), []
    settings = n_pixels // n_images, span, sign_mask, infinity, _cut_bits(cuts, scores.dtype), _void_array(void)

    def count(start: int, stop: int, tables: np.ndarray) -> bool:
        size = threshold_kernels.BLOCK
        buffers = np.empty(size, values.dtype), np.empty(size, truth.dtype), np.empty(size, np.int32)
        is_counted, is_outside = threshold_kernels.count_above(
            values, score_steps, truth, target_steps, start, stop, *settings, tables, buffers
        )
        outside.append(is_outside)
        return is_counted

    tables = _count_in_runs(count, n_pixels, span, 3 * len(values), (n_channels, 2, 2, 3))
    return None if tables is None else (tables.transpose(2, 0, 1, 3, 4).reshape(2, len(tables), -1, 3), any(outside))
