"""The CPU pass that finds each pixel's class and counts it while the logits are still in the cache.

Floats arrive as the integers of their bits. That orders them as well, and serves fp16 and bf16, which numba lacks.
"""

import numpy as np

from ..native import kernel, subkernel

BLOCK = 4096
"""Pixels at a time: their best logits and classes stay in the nearest cache."""
_NAN = np.int32(2**31 - 1)
_LOWEST = np.int32(-(2**31))

MISSED, HIT, PREDICTED = range(3)
"""The columns of a table. With C classes it has C + 2 rows: a NaN predicts C, and a void that is no class C + 1."""


@subkernel
def _rank(bits: np.int32, sign_mask: np.int32, infinity: np.int32) -> np.int32:
    """An integer that orders as the float does, with NaN above all."""
    magnitude = np.int32(bits & sign_mask)
    signed = np.int32(-magnitude) if bits < 0 else magnitude
    return _NAN if magnitude > infinity else signed


@subkernel
def _holds(values: np.ndarray, wanted: np.int64) -> bool:
    found = False
    for index in range(len(values)):
        found |= values[index] == wanted
    return found


@subkernel
def _tally(classes: np.ndarray, targets: np.ndarray, skipped: np.ndarray, void: np.ndarray, table: np.ndarray) -> bool:
    """Count a run of pixels into the flat `table`. False if a target is neither a class nor void."""
    n_classes = np.uint64(len(skipped))
    for pixel in range(len(targets)):
        target = np.uint64(np.int64(targets[pixel]))  # Unsigned: one comparison also finds the negative ones.
        if target >= n_classes:
            if not _holds(void, np.int64(target)):
                return False
        elif not skipped[target]:
            predicted = np.uint64(classes[pixel])
            table[target * np.uint64(3) + np.uint64(predicted == target)] += 1
            if predicted == n_classes:  # A NaN costs the true class its precision as well as its recall.
                predicted = target
            table[predicted * np.uint64(3) + np.uint64(PREDICTED)] += 1
    return True


@kernel
def count_planar(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    sign_mask: np.int32,
    infinity: np.int32,
    skipped: np.ndarray,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Count pixels `start` to `stop` of flat `targets`, against `[N, C, pixels]` logits."""
    n_channels, n_pixels = logits.shape[1], logits.shape[2]
    best, classes = scratch[0], scratch[1]
    last, shift = n_channels - 1, len(skipped) - n_channels  # One channel: class 1 against a logit of 0.
    while start < stop:
        image, first = start // n_pixels, start % n_pixels
        size = min(BLOCK, n_pixels - first, stop - start)
        for pixel in range(size):
            best[pixel], classes[pixel] = 0 if shift else _LOWEST, 0
        for channel in range(0, n_channels, 4):  # Four streams at once keep the memory busy.
            a = logits[image, channel, first:]
            b = logits[image, min(channel + 1, last), first:]
            c = logits[image, min(channel + 2, last), first:]
            d = logits[image, min(channel + 3, last), first:]
            label = np.int32(channel + shift)
            for pixel in range(size):
                top, winner = best[pixel], classes[pixel]
                rank = _rank(np.int32(a[pixel]), sign_mask, infinity)
                top, winner = max(top, rank), label if rank > top else winner
                rank = _rank(np.int32(b[pixel]), sign_mask, infinity)
                top, winner = max(top, rank), np.int32(label + 1) if rank > top else winner
                rank = _rank(np.int32(c[pixel]), sign_mask, infinity)
                top, winner = max(top, rank), np.int32(label + 2) if rank > top else winner
                rank = _rank(np.int32(d[pixel]), sign_mask, infinity)
                top, winner = max(top, rank), np.int32(label + 3) if rank > top else winner
                best[pixel], classes[pixel] = top, np.int32(len(skipped)) if top == _NAN else winner
        if not _tally(classes, targets[start : start + size], skipped, void, table):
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
    skipped: np.ndarray,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """The same against `[pixels, C]` logits, as channels-last models and classifiers give them."""
    n_channels, classes = logits.shape[1], scratch[1]
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        for pixel in range(size):
            row = logits[first + pixel]
            top = np.int64(_LOWEST) << 32
            for channel in range(n_channels):  # With the class in its low bits, a plain maximum finds both.
                top = max(top, np.int64(_rank(np.int32(row[channel]), sign_mask, infinity)) << 32 | _NAN - channel)
            classes[pixel] = n_channels if top >> 32 == _NAN else _NAN - (top & _NAN)
        if not _tally(classes, targets[first : first + size], skipped, void, table):
            return False
    return True


@kernel
def count_masks(
    masks: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    skipped: np.ndarray,
    void: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """The same against flat predicted `masks`. False also if one of those is neither a class nor void."""
    n_classes, classes = len(skipped), scratch[1]
    for first in range(start, stop, BLOCK):
        size = min(BLOCK, stop - first)
        for pixel in range(size):
            predicted = np.int64(masks[first + pixel])
            if not 0 <= predicted < n_classes:
                if not _holds(void, predicted):
                    return False
                predicted = n_classes + 1
            classes[pixel] = predicted
        if not _tally(classes, targets[first : first + size], skipped, void, table):
            return False
    return True
