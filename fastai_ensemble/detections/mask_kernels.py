"""Sampling patches on a grid, and taking their weighted mean."""

import numpy as np
from numba import float32, int64, uint32, uint64

from .._native.compiling import kernel, subkernel

_FADE = 8.0
"""The pixels over which a patch's weight falls to 0 at a limit."""


@subkernel
def _place(
    axis: int,
    size: np.ndarray,
    matrix: np.ndarray,
    bounds: np.ndarray,
    limits: np.ndarray,
    frame: np.ndarray,
    taps: np.ndarray,
    factors: np.ndarray,
) -> tuple[int, int]:
    """For each cell of a grid along `axis`, the two bytes of a patch that it lies between, how far it is towards the
    second, and its weight. Returns the run of cells that lie within `bounds`."""
    own = axis if abs(matrix[axis, axis]) >= abs(matrix[axis, 1 - axis]) else 1 - axis
    stride, last, n_cells = size[0] if own else 1, size[own] - 1, taps.shape[1]
    step, per_pixel = (frame[axis + 2] - frame[axis]) / n_cells, 1 / matrix[axis, own]
    first, stop = n_cells, int64(0)
    for cell in range(n_cells):
        centre = frame[axis] + (cell + 0.5) * step
        factors[1, cell] = max(0.0, min(1.0, min(centre - limits[axis], limits[axis + 2] - centre) / _FADE))
        if bounds[axis] <= centre < bounds[axis + 2] and last >= 0:
            place = max(0.0, min(float(last), (centre - matrix[axis, 2]) * per_pixel - 0.5))
            before = int64(place)
            taps[0, cell], taps[1, cell] = uint32(before * stride), uint32(min(before + 1, last) * stride)
            factors[0, cell], first, stop = place - before, min(first, cell), cell + 1
    return first, stop


@kernel
def average_patches(
    values: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    matrices: np.ndarray,
    bounds: np.ndarray,
    logit_steps: np.ndarray,
    weights: np.ndarray,
    limits: np.ndarray,
    groups: np.ndarray,
    frames: np.ndarray,
    grid_sizes: np.ndarray,
    out_starts: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
    taps: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Write the mean of the patches `groups[i]` to `groups[i + 1]` to `out`, on a grid over `frames[i]`.

    A patch says no outside its `bounds`, and says nothing outside its `limits`. The buffer `sums` is
    `[2, most cells]`, and `taps` and `factors` are `[2, 2, longest side]`.
    """
    for group in range(len(frames)):
        width, height = grid_sizes[group, 0], grid_sizes[group, 1]
        votes, totals = sums[0, : width * height], sums[1, : width * height]
        for cell in range(len(votes)):
            votes[cell], totals[cell] = 0, 1e-20
        for patch in range(groups[group], groups[group + 1] if len(votes) else 0):
            placing = sizes[patch], matrices[patch], bounds[patch], limits[patch], frames[group]
            left, right = _place(0, *placing, taps[0, :, :width], factors[0, :, :width])
            top, bottom = _place(1, *placing, taps[1, :, :height], factors[1, :, :height])
            befores, afters, fractions, along = taps[0, 0], taps[0, 1], factors[0, 0], factors[0, 1]
            logit_step = logit_steps[patch]
            for y in range(height):
                weight, line, total = (
                    float32(weights[patch] * factors[1, 1, y]),
                    votes[y * width :],
                    totals[y * width :],
                )
                for x in range(width):
                    total[x] += weight * along[x]
                if not top <= y < bottom:
                    continue
                upper, lower = values[starts[patch] + taps[1, 0, y] :], values[starts[patch] + taps[1, 1, y] :]
                down = factors[1, 0, y]
                for x in range(uint64(left), uint64(max(left, right))):
                    first, second = float32(upper[befores[x]]), float32(upper[afters[x]])
                    first += (float32(lower[befores[x]]) - first) * down
                    second += (float32(lower[afters[x]]) - second) * down
                    value = first + (second - first) * fractions[x]
                    if logit_step:
                        value = float32(255) / (float32(1) + np.exp((float32(127.5) - value) * logit_step))
                    line[x] += weight * along[x] * value
        result = out[out_starts[group] :]
        for cell in range(len(votes)):
            result[cell] = np.uint8(min(votes[cell] / totals[cell] + float32(0.501), float32(255)))
