"""Resampling scores, turning them into probabilities and adding them up, in blocks that stay in a core's cache."""

import numpy as np
from numba import float32, int32, int64, uint64

from .._native.compiling import float_kernel, kernel, subkernel
from .._native.intrinsics import as_ordered, larger, prefetch
from ..geometry import Window
from .blending import Axis
from .votes import SIGMOID, SOFTMAX, UNOPPOSED

_LIMIT = 50.0
"""Past this exponent, a probability times its weight could be a denormal number, which is slow."""
_LOG2_E, _LN_2 = 1 / np.log(2), np.log(2)


@subkernel
def _exp(value: float) -> float:
    """Right to a millionth. The C library's is called for one value at a time, and this one is vectorised."""
    value = value if value > float32(-_LIMIT) else float32(-_LIMIT)
    power = np.rint(value * float32(_LOG2_E))
    rest = value - power * float32(_LN_2)
    series = float32(1 / 24) + rest * (float32(1 / 120) + rest * float32(1 / 720))
    series = float32(1) + rest * (float32(1) + rest * (float32(1 / 2) + rest * (float32(1 / 6) + rest * series)))
    return series * as_ordered(int32((int32(power) + 127) << 23))


@subkernel
def _resample_row(source: np.ndarray, line: np.ndarray, xs: Axis, at: int) -> None:
    """Fill `line` from one row of scores, for the pixels of `xs` from its `at`th on."""
    _, step, taps, factors = xs
    first = uint64(taps[0, at])
    if step > 0:
        for x in range(len(line)):
            line[x] = source[first + uint64(x)]
    elif step < 0:
        for x in range(len(line)):
            line[x] = source[first - uint64(x)]
    else:
        befores, afters, fractions = taps[0, at:], taps[1, at:], factors[0, at:]
        for x in range(len(line)):
            before = source[befores[x]]
            line[x] = before + (source[afters[x]] - before) * fractions[x]


@subkernel
def _resample(
    scores: np.ndarray, channel: int, out: np.ndarray, rows: np.ndarray, block: Window, xs: Axis, ys: Axis
) -> None:
    """Fill the flat `out`, for the pixels of `block` that the axes cover. `rows` is a buffer for two."""
    (left, top, right, bottom), (x_start, x_step, x_taps, _), (y_start, _, y_taps, y_factors) = block, xs, ys
    first, plane = max(left, x_start), scores[channel]
    width, at = min(right, x_start + x_taps.shape[1]) - first, first - x_start
    even_row = odd_row = int64(-1)  # The rows of scores that `rows` holds.
    for y in range(max(top, y_start), min(bottom, y_start + y_taps.shape[1]) if width > 0 else 0):
        above, below, fraction = int64(y_taps[0, y - y_start]), int64(y_taps[1, y - y_start]), y_factors[0, y - y_start]
        line = out[(y - top) * (right - left) + first - left :][:width]
        if above == below:
            # The processor cannot guess that the next channel's row is wanted, which lies far off.
            ahead = ((channel + 1) * scores.shape[1] + above) * scores.shape[2] + int64(x_taps[0, at])
            for x in range(0, width if x_step else 0, 16):
                prefetch(scores, ahead + x * x_step)
            _resample_row(plane[above], line, xs, at)
            continue
        for row in range(above, below + 1):
            if row != even_row and row != odd_row:
                _resample_row(plane[row], rows[row % 2, :width], xs, at)
        even_row, odd_row = (below, above) if above % 2 else (above, below)
        upper, lower = rows[above % 2], rows[below % 2]
        for x in range(width):
            line[x] = upper[x] + (lower[x] - upper[x]) * fraction


@subkernel
def _weigh(weights: np.ndarray, block: Window, xs: Axis, ys: Axis) -> None:
    """Fill the flat `weights` of the pixels of `block`, with 0 for those that the axes do not cover."""
    (left, top, right, bottom), (x_start, _, _, x_factors), (y_start, _, _, y_factors) = block, xs, ys
    first, stop = max(left, x_start), min(right, x_start + x_factors.shape[1])
    for x in range(len(weights)):
        weights[x] = 0
    for y in range(max(top, y_start), min(bottom, y_start + y_factors.shape[1])):
        line, along = weights[(y - top) * (right - left) + first - left :], x_factors[1, first - x_start :]
        for x in range(stop - first):
            line[x] = along[x] * y_factors[1, y - y_start]


@subkernel
def _softmax(planes: np.ndarray, highest: np.ndarray, total: np.ndarray, weights: np.ndarray) -> None:
    """Exponentiate `planes`, and divide `weights` by their sum."""
    for x in range(len(weights)):
        highest[x], total[x] = -np.inf, 0
    for channel in range(len(planes)):
        plane = planes[channel]
        for x in range(len(weights)):
            highest[x] = larger(highest[x], plane[x])
    for channel in range(len(planes)):
        plane = planes[channel]
        for x in range(len(weights)):
            plane[x] = _exp(plane[x] - highest[x])
            total[x] += plane[x]
    for x in range(len(weights)):
        weights[x] /= total[x]


@subkernel
def _sigmoid(planes: np.ndarray, n_pixels: int) -> None:
    for channel in range(len(planes)):
        plane = planes[channel]
        for x in range(n_pixels):
            odds = _exp(-abs(plane[x]))
            plane[x] = (float32(1) if plane[x] > 0 else odds) / (float32(1) + odds)


@float_kernel
def add_vote(
    sums: np.ndarray,
    block: Window,
    work: np.ndarray,
    activation: int,
    scores: np.ndarray,
    channels: np.ndarray,
    gains: np.ndarray,
    xs: Axis,
    ys: Axis,
) -> None:
    """Add a `Vote` to the `[classes, pixels]` `sums` of `block`.

    `work` is `[channels + 3, at least pixels]`, and finite: where the vote does not reach, it counts with weight 0.
    """
    n_pixels, n_channels = sums.shape[1], channels.shape[1]
    planes, weights, spare = work[:n_channels], work[n_channels, :n_pixels], work[n_channels + 1 :]
    for channel in range(n_channels):
        out = sums[channels[1, channel]] if activation == UNOPPOSED else planes[channel]
        _resample(scores, int64(channels[0, channel]), out, spare, block, xs, ys)
    if activation == UNOPPOSED:
        return
    _weigh(weights, block, xs, ys)
    if activation == SOFTMAX:
        _softmax(planes, spare[0], spare[1], weights)
    elif activation == SIGMOID:
        _sigmoid(planes, n_pixels)
    for channel in range(n_channels):
        plane, into, gain = planes[channel], sums[channels[1, channel]], gains[channel]
        for x in range(n_pixels):
            into[x] += plane[x] * weights[x] * gain


@kernel
def pick_classes(
    sums: np.ndarray, candidates: np.ndarray, favours: np.ndarray, best: np.ndarray, picked: np.ndarray
) -> None:
    """Write to `picked` the first of `candidates` with the greatest sum times its favour.

    `candidates` ascend, `sums` is `[classes, pixels]`, and `best` a buffer for as many pixels.
    """
    for x in range(len(picked)):
        best[x], picked[x] = -np.inf, 0
    for candidate in candidates:
        own, favour = sums[candidate], favours[candidate]
        for x in range(len(picked)):
            value, top = own[x] * favour, best[x]
            best[x] = larger(top, value)
            picked[x] = max(picked[x], candidate if value > top else int32(0))  # No masked store either.
