"""Resampling scores, turning them into probabilities and adding them up, a row at a time so that it stays in cache."""

import numpy as np
from numba import float32, int32, int64, uint64

from .._native.compiling import float_kernel, kernel, subkernel
from .._native.intrinsics import as_ordered
from .votes import SIGMOID, SOFTMAX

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
def _resample(source: np.ndarray, line: np.ndarray, step: int, taps: np.ndarray, factors: np.ndarray, at: int) -> None:
    """Fill `line` from one row of scores, for the pixels of an `Axis` from `at` on."""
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
def _softmax(lines: np.ndarray, top: np.ndarray, total: np.ndarray, scales: np.ndarray) -> None:
    """Exponentiate `lines` less their `top`, and divide `scales` by their sum."""
    width = len(scales)
    for x in range(width):
        total[x] = 0
    for channel in range(len(lines)):
        line = lines[channel]
        for x in range(width):
            line[x] = _exp(line[x] - top[x])
            total[x] += line[x]
    for x in range(width):
        scales[x] /= total[x]


@subkernel
def _sigmoid(lines: np.ndarray, width: int) -> None:
    for channel in range(len(lines)):
        line = lines[channel]
        for x in range(width):
            odds = _exp(-abs(line[x]))
            line[x] = (float32(1) if line[x] > 0 else odds) / (float32(1) + odds)


@float_kernel
def add_vote(
    sums: np.ndarray,
    left: int,
    top: int,
    work: np.ndarray,
    activation: int,
    scores: np.ndarray,
    channels: np.ndarray,
    gains: np.ndarray,
    x_start: int,
    x_step: int,
    x_taps: np.ndarray,
    x_factors: np.ndarray,
    y_start: int,
    _: int,
    y_taps: np.ndarray,
    y_factors: np.ndarray,
) -> None:
    """Add a `Vote` to `[classes, h, w]` `sums`, whose corner is the image's pixel `left, top`.

    `work` is `[4, at least max(3, channels), at least w]`.
    """
    first, n_channels = max(left, x_start), channels.shape[1]
    width = min(left + sums.shape[2], x_start + x_taps.shape[1]) - first
    at, lines = first - x_start, work[2, :n_channels]
    highest, total, scales = work[3, 0, :width], work[3, 1, :width], work[3, 2, :width]
    even_row = odd_row = int64(-1)  # The rows of scores that `work[0]` and `work[1]` hold.
    for y in range(max(top, y_start), min(top + sums.shape[1], y_start + y_taps.shape[1]) if width > 0 else 0):
        above, below, fraction = int64(y_taps[0, y - y_start]), int64(y_taps[1, y - y_start]), y_factors[0, y - y_start]
        weights, y_weight = x_factors[1, at:], y_factors[1, y - y_start]
        for x in range(width):
            highest[x], scales[x] = -np.inf, weights[x] * y_weight
        for channel in range(n_channels):
            plane, line = scores[channels[0, channel]], lines[channel, :width]
            if above == below:
                _resample(plane[above], line, x_step, x_taps, x_factors, at)
            else:
                for row in range(above, below + 1):
                    if row != even_row and row != odd_row:
                        _resample(plane[row], work[row % 2, channel, :width], x_step, x_taps, x_factors, at)
                upper, lower = work[above % 2, channel], work[below % 2, channel]
                for x in range(width):
                    line[x] = upper[x] + (lower[x] - upper[x]) * fraction
            for x in range(width):
                highest[x] = line[x] if line[x] > highest[x] else highest[x]
        if above != below:
            even_row, odd_row = (below, above) if above % 2 else (above, below)
        if activation == SOFTMAX:
            _softmax(lines, highest, total, scales)
        elif activation == SIGMOID:
            _sigmoid(lines, width)
        for channel in range(n_channels):
            line, into, gain = lines[channel], sums[channels[1, channel], y - top, first - left :], gains[channel]
            for x in range(width):
                into[x] += line[x] * scales[x] * gain


@kernel
def pick_classes(
    sums: np.ndarray, candidates: np.ndarray, favours: np.ndarray, best: np.ndarray, picked: np.ndarray
) -> None:
    """Write to `picked` the first of `candidates` with the greatest sum times its favour.

    `sums` is `[classes, pixels]`, and `best` a buffer for as many pixels.
    """
    for x in range(len(picked)):
        best[x], picked[x] = -np.inf, candidates[0]
    for candidate in candidates:
        own, favour = sums[candidate], favours[candidate]
        for x in range(len(picked)):
            value, leader = own[x] * favour, picked[x]
            picked[x] = candidate if value > best[x] else leader
            best[x] = value if value > best[x] else best[x]
