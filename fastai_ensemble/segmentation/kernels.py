"""The CPU pass that finds each pixel's class and counts it while the logits are still in the cache.

Floats arrive as the integers of their bits. That orders them as well, and serves fp16 and bf16, which numba lacks.
Each kernel counts the pixels `start` to `stop` of the flat `targets` into the flat `table`, with room from
`new_scratch`, and returns False if it meets a value that is neither a class nor void. The table's last row
takes what does not count.
"""

import numpy as np

from ..intrinsics import LANES, first_greatest, prefetch
from ..native import kernel, subkernel
from .scores import PREDICTED

BLOCK = 2048
"""Pixels at a time: their best logits and classes stay in the nearest cache."""
_PIECE = 128
_LINE_BYTES = 64
_NAN = np.int32(2**31 - 1)
_LOWEST = np.int32(-(2**31))


def new_scratch(n_classes: int) -> np.ndarray:
    return np.empty((2, max(BLOCK, n_classes + LANES)), np.int32)


@subkernel
def _rank(bits: np.int32, sign_mask: np.int32, infinity: np.int32) -> np.int32:
    """An integer that orders as the float does, with NaN above all."""
    magnitude = np.int32(bits & sign_mask)
    signed = np.int32(-magnitude) if bits < 0 else magnitude
    return _NAN if magnitude > infinity else signed


@subkernel
def _to_rows(values: np.ndarray, void: np.ndarray, n_classes: np.int32, rows: np.ndarray) -> bool:
    """Put each value's row of the table in `rows`. Each loop is plain enough to be vectorised."""
    for pixel in range(len(values)):
        is_class = np.uint64(np.int64(values[pixel])) < np.uint64(n_classes)
        rows[pixel] = np.int32(values[pixel]) if is_class else np.int32(-1)
    for index in range(len(void)):
        value = void[index]
        for pixel in range(len(values)):
            rows[pixel] = n_classes if np.int64(values[pixel]) == value else rows[pixel]
    signs = np.int32(0)
    for pixel in range(len(values)):
        signs = np.int32(signs | rows[pixel])
    return bool(signs >= 0)


@subkernel
def _tally(targets: np.ndarray, void: np.ndarray, table: np.ndarray, scratch: np.ndarray) -> bool:
    """Count `targets` against the classes in `scratch[1]`, where -1 stands for a NaN."""
    true, predicted, n_classes = scratch[0], scratch[1], np.int32(len(table) // 3 - 1)
    if not _to_rows(targets, void, n_classes, true):
        return False
    for pixel in range(len(targets)):
        own, other = true[pixel], predicted[pixel]
        true[pixel] = 3 * own + (own == other)
        # A NaN costs the true class its precision as well as its recall.
        predicted[pixel] = 3 * (own if (other < 0) | (own == n_classes) else other) + PREDICTED
    for pixel in range(len(targets)):
        table[np.uint32(true[pixel])] += 1
        table[np.uint32(predicted[pixel])] += 1
    return True


@kernel
def count_planar(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    sign_mask: np.int32,
    infinity: np.int32,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """For `[N, C, pixels]` logits."""
    n_channels, n_pixels = logits.shape[1], logits.shape[2]
    last, shift = n_channels - 1, n_channels == 1  # One channel: class 1 against a logit of 0.
    while start < stop:
        image, first = start // n_pixels, start % n_pixels
        size = min(BLOCK, n_pixels - first, stop - start)
        for pixel in range(size):
            scratch[0, pixel], scratch[1, pixel] = 0 if shift else _LOWEST, 0
        for channel in range(0, n_channels, 4):
            label = np.int32(channel + shift)
            # Runs this short end before the processor's own prefetching gets going, so ask for the next four.
            upcoming = (
                image * n_channels * n_pixels + first + ((channel + 4) * n_pixels if channel + 4 <= last else size)
            )
            n_upcoming = min(4, last - channel - 3 if channel + 4 <= last else n_channels)
            for piece in range(0, size, _PIECE):
                for stream in range(n_upcoming):
                    for pixel in range(0, _PIECE, _LINE_BYTES // logits.itemsize):
                        prefetch(logits, upcoming + stream * n_pixels + piece + pixel)
                if not channel:
                    for pixel in range(0, _PIECE, _LINE_BYTES // targets.itemsize):
                        prefetch(targets, start + piece + pixel)
                best, classes = scratch[0, piece:], scratch[1, piece:]
                a = logits[image, channel, first + piece :]
                b = logits[image, min(channel + 1, last), first + piece :]
                c = logits[image, min(channel + 2, last), first + piece :]
                d = logits[image, min(channel + 3, last), first + piece :]
                for pixel in range(min(_PIECE, size - piece)):
                    top, winner = best[pixel], classes[pixel]
                    rank = _rank(np.int32(a[pixel]), sign_mask, infinity)
                    top, winner = max(top, rank), label if rank > top else winner
                    rank = _rank(np.int32(b[pixel]), sign_mask, infinity)
                    top, winner = max(top, rank), np.int32(label + 1) if rank > top else winner
                    rank = _rank(np.int32(c[pixel]), sign_mask, infinity)
                    top, winner = max(top, rank), np.int32(label + 2) if rank > top else winner
                    rank = _rank(np.int32(d[pixel]), sign_mask, infinity)
                    top, winner = max(top, rank), np.int32(label + 3) if rank > top else winner
                    best[pixel], classes[pixel] = top, np.int32(-1) if top == _NAN else winner
        if not _tally(targets[start : start + size], void, table, scratch):
            return False
        start += size
    return True


@kernel
def count_interleaved(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    sign_mask: np.int32,
    infinity: np.int32,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """For flat `[pixels, C]` logits, as channels-last models and classifiers give them."""
    n_channels, ranks, classes = len(table) // 3 - 1, scratch[0], scratch[1]
    step = max(1, 4 * _PIECE // n_channels)
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        for piece in range(0, size, step):
            n_own, position = min(step, size - piece), (first + piece) * n_channels
            bits = logits[position : position + n_own * n_channels]
            for index in range(0, len(bits), _LINE_BYTES // logits.itemsize):
                prefetch(logits, position + index + BLOCK)
            for index in range(len(bits)):
                ranks[index] = _rank(np.int32(bits[index]), sign_mask, infinity)
            for pixel in range(n_own):
                top, winner = first_greatest(ranks, pixel * n_channels, n_channels)
                classes[piece + pixel] = -1 if top == _NAN else winner
        if not _tally(targets[first : first + size], void, table, scratch):
            return False
    return True


@kernel
def count_masks(
    masks: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """For flat predicted masks."""
    for first in range(start, stop, BLOCK):
        last = min(first + BLOCK, stop)
        if not _to_rows(masks[first:last], void, np.int32(len(table) // 3 - 1), scratch[1]):
            return False
        if not _tally(targets[first:last], void, table, scratch):
            return False
    return True
