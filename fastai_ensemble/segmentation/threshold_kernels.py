"""The CPU pass that counts the scores above a threshold, channel by channel. Floats arrive as in `kernels`."""

import numpy as np

from .._native.compiling import kernel, subkernel
from .._native.intrinsics import as_ordered
from .scores import HIT, MISSED, PREDICTED

BLOCK = 2048
"""Pixels at a time. Their number must fit in the low half of a weight."""
_TRUE = 1 << 16


@subkernel
def _copy(values: np.ndarray, step: int, buffer: np.ndarray) -> None:
    for pixel in range(len(buffer)):
        buffer[pixel] = values[np.uint64(pixel * step)]


@subkernel
def _gather(values: np.ndarray, step: int, buffer: np.ndarray) -> None:
    """Fill `buffer` with every `step`th of `values`, unless they are in a row already. A constant step vectorises."""
    if step == 3:
        _copy(values, 3, buffer)
    elif step == 4:
        _copy(values, 4, buffer)
    elif step > 1:
        _copy(values, step, buffer)


@subkernel
def _sum_above(
    bits: np.ndarray, weights: np.ndarray, cut: np.float32, sign_mask: np.int32
) -> tuple[np.int32, np.int32]:
    """The weights of the scores above `cut`, and the largest magnitude's bits."""
    above, largest = np.int32(0), np.int32(0)
    for pixel in range(len(bits)):
        weight = weights[pixel]
        above = np.int32(above + (weight if as_ordered(bits[pixel]) > cut else 0))
        largest = max(largest, np.int32(bits[pixel] & sign_mask))
    return above, largest


@subkernel
def _any_below(bits: np.ndarray, least: np.float32) -> bool:
    n_below = np.int32(0)
    for pixel in range(len(bits)):
        n_below = np.int32(n_below + (as_ordered(bits[pixel]) < least))
    return bool(n_below)


@subkernel
def _weigh(targets: np.ndarray, void: np.ndarray, weights: np.ndarray) -> int:
    """Give each target a weight whose low half counts it and whose high half counts it if true. Returns their sum."""
    total = np.int32(0)
    for pixel in range(len(targets)):
        weights[pixel] = _TRUE + 1 if targets[pixel] == 1 else targets[pixel] == 0
        total = np.int32(total + weights[pixel])
    n_known = total % _TRUE
    for index in range(len(void) if n_known < len(targets) else 0):
        for pixel in range(len(targets)):
            n_known += targets[pixel] == void[index]
    return int(total) if n_known == len(targets) else -1


@subkernel
def _add_two_classes(table: np.ndarray, total: int, above: np.int32) -> None:
    """Add sums of `_weigh`'s weights, over all pixels and over those predicted true, to a `[2, 3]` table."""
    n_true, hits, n_above = total // _TRUE, above // _TRUE, above % _TRUE
    n_false, false_alarms = total % _TRUE - n_true, n_above - hits
    table[0, MISSED] += false_alarms
    table[0, HIT] += n_false - false_alarms
    table[0, PREDICTED] += n_false + n_true - n_above
    table[1, MISSED] += n_true - hits
    table[1, HIT] += hits
    table[1, PREDICTED] += n_above


@kernel
def count_above(
    scores: np.ndarray,
    score_steps: tuple[int, int],
    targets: np.ndarray,
    target_steps: tuple[int, int],
    start: int,
    stop: int,
    n_pixels: int,
    span: int,
    sign_mask: np.int32,
    infinity: np.int32,
    cuts: np.ndarray,
    void: np.ndarray,
    tables: np.ndarray,
    buffers: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> tuple[bool, bool]:
    """For flat scores and 0/1 targets of images with `n_pixels` and `C` channels, each channel on its own.

    The steps are those from one channel and from one pixel to the next. `cuts` is `[C, 4]` bits: two thresholds, and
    the least and greatest probability. `tables` is `[spans, C, 2 thresholds, 2 classes, 3]`, and `void` lacks 0 and 1.
    Returns whether all was counted, which a NaN prevents too, and whether any score is no probability, in which
    case the second threshold's counts are incomplete.
    """
    n_channels, first_table, is_outside = len(cuts), start // span, False
    own_scores, own_targets, weights = buffers
    while start < stop:
        origin, first = start // n_pixels * n_pixels * n_channels, start % n_pixels
        size = min(BLOCK, n_pixels - first, stop - start)
        for channel in range(n_channels):
            truth = targets[origin + channel * target_steps[0] + first * target_steps[1] :]
            bits = scores[origin + channel * score_steps[0] + first * score_steps[1] :]
            _gather(truth, target_steps[1], own_targets[:size])
            _gather(bits, score_steps[1], own_scores[:size])
            truth, bits = truth if target_steps[1] == 1 else own_targets, bits if score_steps[1] == 1 else own_scores
            total = _weigh(truth[:size], void, weights)
            above, largest = _sum_above(bits[:size], weights, as_ordered(cuts[channel, 0]), sign_mask)
            if total < 0 or largest > infinity:
                return False, False
            own_tables = tables[start // span - first_table, channel]
            _add_two_classes(own_tables[0], total, above)
            is_outside = (
                is_outside or largest > cuts[channel, 3] or _any_below(bits[:size], as_ordered(cuts[channel, 2]))
            )
            if not is_outside:
                above, _ = _sum_above(bits[:size], weights, as_ordered(cuts[channel, 1]), sign_mask)
                _add_two_classes(own_tables[1], total, above)
        start += size
    return True, is_outside
