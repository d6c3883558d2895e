"""The CPU pass that finds each pixel's class and counts it while the logits are still in the cache.

Floats arrive as the integers of their bits. That orders them as well, and serves fp16 and bf16, which numba lacks.
Each `count_` kernel counts the pixels `start` to `stop` of the flat `targets`, with buffers from `new_scratch`. Every
`span` pixels have a flat table of their own in `tables`, whose last row takes what does not count. A kernel returns
False if it meets a NaN, or a value that is neither a class nor void.
"""

import numpy as np

from .._native.compiling import kernel, subkernel
from .._native.intrinsics import argmax_of_four, as_ordered, prefetch
from .scores import HIT, MISSED, PREDICTED

BLOCK = 2048
"""Pixels at a time: their best logits and classes stay in the nearest cache."""
FEW_CHANNELS = 8
_PIECE = 128
_LINE_BYTES = 64
_FEW_CLASSES = 12
"""Up to here, a vector loop for each class beats adding each pixel to the table."""


Scratch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Lines of int32 for classes and slots, a line for the best logits, and two lines of int16."""


def new_scratch() -> Scratch:
    return np.empty((4, 2 * BLOCK + _PIECE), np.int32), np.empty(BLOCK, np.float32), np.empty((2, BLOCK), np.int16)


@subkernel
def _to_rows(values: np.ndarray, void: np.ndarray, n_classes: np.int32, rows: np.ndarray, narrow: np.ndarray) -> bool:
    """Put each value's row of the table in `rows`. Each loop is plain enough to be vectorised."""
    overflow, highest = np.uint64(0), np.uint32(0)
    for pixel in range(len(values)):
        overflow |= np.uint64(np.int64(values[pixel]) + 2**31)
        value = np.uint32(values[pixel])
        narrow[pixel], rows[pixel] = value, np.int32(value) if value < np.uint32(n_classes) else np.int32(-1)
        highest = max(highest, value)
    if overflow >> np.uint64(32):
        return False
    has_others, signs = highest >= n_classes, np.int32(0)
    for index in range(len(void)):
        skipped, signs = void[index], np.int32(0)
        for pixel in range(len(values) if has_others or 0 <= skipped <= highest else 0):
            rows[pixel] = n_classes if narrow[pixel] == skipped else rows[pixel]
            signs = np.int32(signs | rows[pixel])
    return bool(signs >= 0 and (len(void) or not has_others))


@subkernel
def _tally_by_class(true: np.ndarray, predicted: np.ndarray, table: np.ndarray, narrow: np.ndarray) -> None:
    n_classes, own, other = np.int32(len(table) // 3 - 1), narrow[0], narrow[1]
    for pixel in range(len(true)):
        own[pixel], other[pixel] = true[pixel], n_classes if true[pixel] == n_classes else predicted[pixel]
    for row in range(n_classes):
        label, support, hits, guesses = np.int16(row), np.int16(0), np.int16(0), np.int16(0)
        for pixel in range(len(true)):
            is_true, is_predicted = own[pixel] == label, other[pixel] == label
            support, guesses = np.int16(support + is_true), np.int16(guesses + is_predicted)
            hits = np.int16(hits + (is_true & is_predicted))
        table[3 * row + MISSED] += support - hits
        table[3 * row + HIT] += hits
        table[3 * row + PREDICTED] += guesses


@subkernel
def _to_slots(true: np.ndarray, predicted: np.ndarray, n_classes: np.int32, slots: np.ndarray) -> None:
    """The two entries that each pixel adds to, in a flat table. The second ones start halfway through `slots`."""
    seconds = slots[len(slots) // 2 :]
    for pixel in range(len(true)):
        own, other = true[pixel], predicted[pixel]
        slots[pixel] = 3 * own + (own == other)
        seconds[pixel] = 3 * (own if own == n_classes else other) + PREDICTED


@subkernel
def _add_slots(slots: np.ndarray, start: int, stop: int, table: np.ndarray) -> None:
    for pixel in range(start, stop):
        table[np.uint32(slots[np.uint64(pixel)])] += 1
        table[np.uint32(slots[np.uint64(len(slots) // 2 + pixel)])] += 1


@subkernel
def _tally(targets: np.ndarray, void: np.ndarray, table: np.ndarray, scratch: Scratch) -> bool:
    """Count `targets` against the classes in the second line of `scratch`."""
    size, n_classes = len(targets), np.int32(len(table) // 3 - 1)
    true, predicted = scratch[0][0, :size], scratch[0][1, :size]
    if not _to_rows(targets, void, n_classes, true, scratch[0][2]):
        return False
    if n_classes <= _FEW_CLASSES:
        _tally_by_class(true, predicted, table, scratch[2])
    else:
        _to_slots(true, predicted, n_classes, scratch[0][2])
        _add_slots(scratch[0][2], 0, size, table)
    return True


@subkernel
def _argmax(bits: np.ndarray, sign_mask: np.int32, infinity: np.int32) -> int:
    """The class of one pixel's logits, or -1 if any is NaN."""
    winner = 0
    for channel in range(len(bits)):
        if bits[channel] & sign_mask > infinity:
            return -1
        winner = channel if as_ordered(bits[channel]) > as_ordered(bits[winner]) else winner
    return winner


@subkernel
def _challenge(
    channels: tuple[np.ndarray, ...], label: int, best: np.ndarray, classes: np.ndarray, sign_mask: np.int32
) -> np.int32:
    """Let `channels`, the first of which is `label`, take the pixels that they win.

    Returns the bits of the largest magnitude among them.
    """
    largest = np.int32(0)
    for pixel in range(len(channels[0])):
        top, winner = best[pixel], classes[pixel]
        for offset in range(len(channels)):
            bits = channels[offset][pixel]
            rival, own = as_ordered(bits), np.int32(label + offset)
            top, winner = rival if rival > top else top, own if rival > top else winner
            largest = max(largest, np.int32(bits & sign_mask))
        best[pixel], classes[pixel] = top, winner
    return largest


@kernel
def count_planar(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    span: int,
    sign_mask: np.int32,
    infinity: np.int32,
    void: np.ndarray,
    tables: np.ndarray,
    scratch: Scratch,
) -> bool:
    """For `[N, C, pixels]` logits. With many, each block is added to its table while the next one's logits arrive."""
    n_channels, n_pixels, last = logits.shape[1], logits.shape[2], logits.shape[1] - 1
    best, classes, first_table = scratch[1], scratch[0][1], start // span
    slots, table, n_waiting, n_per_piece = scratch[0][3], tables[0], 0, 1 + 4 * _PIECE // n_channels
    while start < stop:
        image, first = start // n_pixels, start % n_pixels
        size, largest = min(BLOCK, n_pixels - first, stop - start), np.int32(0)
        for pixel in range(size):
            best[pixel], classes[pixel] = -np.inf, 0
        for channel in range(0, n_channels, 4):
            # Runs this short end before the processor's own prefetching gets going, so ask for the next four.
            is_last = channel + 4 > last
            upcoming = image * n_channels * n_pixels + first + (size if is_last else (channel + 4) * n_pixels)
            for piece in range(0, size, _PIECE):
                for stream in range(min(4, n_channels if is_last else last - channel - 3)):
                    for pixel in range(0, _PIECE, _LINE_BYTES // logits.itemsize):
                        prefetch(logits, upcoming + stream * n_pixels + piece + pixel)
                if not channel:
                    for pixel in range(0, _PIECE, _LINE_BYTES // targets.itemsize):
                        prefetch(targets, start + piece + pixel)
                low, high = first + piece, first + min(piece + _PIECE, size)
                a, b = logits[image, channel, low:high], logits[image, min(channel + 1, last), low:]
                if channel + 2 > last:
                    found = _challenge((a, b), channel, best[piece:], classes[piece:], sign_mask)
                else:
                    c, d = logits[image, channel + 2, low:], logits[image, min(channel + 3, last), low:]
                    found = _challenge((a, b, c, d), channel, best[piece:], classes[piece:], sign_mask)
                largest = max(largest, found)
                _add_slots(slots, max(0, n_waiting - n_per_piece), n_waiting, table)
                n_waiting = max(0, n_waiting - n_per_piece)
        _add_slots(slots, 0, n_waiting, table)
        true, table = scratch[0][0, :size], tables[start // span - first_table]
        if largest > infinity or not _to_rows(
            targets[start : start + size], void, np.int32(n_channels), true, scratch[0][2]
        ):
            return False
        if n_channels <= _FEW_CLASSES:
            _tally_by_class(true, classes, table, scratch[2])
        else:
            _to_slots(true, classes, np.int32(n_channels), slots)
            n_waiting = size
        start += size
    _add_slots(slots, 0, n_waiting, table)
    return True


@subkernel
def _argmax_of_few(bits: np.ndarray, n_channels: int, classes: np.ndarray, sign_mask: np.int32) -> np.int32:
    """Vectorised across the pixels where `n_channels` is a constant. Returns the largest magnitude's bits."""
    largest = np.int32(0)
    for pixel in range(len(classes)):
        top, winner = np.float32(-np.inf), np.int32(0)
        for channel in range(n_channels):
            own = bits[np.uint64(pixel * n_channels + channel)]
            top, winner = (as_ordered(own), np.int32(channel)) if as_ordered(own) > top else (top, winner)
            largest = max(largest, np.int32(own & sign_mask))
        classes[pixel] = winner
    return largest


@kernel
def count_interleaved_few(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    span: int,
    sign_mask: np.int32,
    infinity: np.int32,
    channels: tuple[int, ...],
    void: np.ndarray,
    tables: np.ndarray,
    scratch: Scratch,
) -> bool:
    """For flat `[pixels, C]` logits with `C` up to `FEW_CHANNELS`, which is compiled in as `len(channels)`."""
    n_channels, first_table = len(channels), start // span
    while start < stop:
        size = min(BLOCK, span - start % span, stop - start)
        bits, classes = logits[start * n_channels :], scratch[0][1, :size]
        if _argmax_of_few(bits, n_channels, classes, sign_mask) > infinity:
            return False
        if not _tally(targets[start : start + size], void, tables[start // span - first_table], scratch):
            return False
        start += size
    return True


@kernel
def count_interleaved(
    logits: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    span: int,
    sign_mask: np.int32,
    infinity: np.int32,
    void: np.ndarray,
    tables: np.ndarray,
    scratch: Scratch,
) -> bool:
    """For flat `[pixels, C]` logits, as channels-last models and classifiers give them.

    Each piece is added to its table amid the next one's argmax, which uses other parts of the processor.
    """
    n_channels, classes, slots = np.int32(tables.shape[1] // 3 - 1), scratch[0][1], scratch[0][3, : 2 * _PIECE]
    last_safe, first_table, n_waiting, table = len(logits) - 4 * n_channels - 8, start // span, 0, tables[0]
    while start < stop:
        size = min(_PIECE, span - start % span, stop - start)
        for first in range(0, size, 4):
            position = (start + first) * n_channels
            prefetch(targets, start + first + 2 * _PIECE)
            if position > last_safe or not argmax_of_four(logits, position, n_channels, infinity, classes, first):
                for pixel in range(first, min(first + 4, size)):
                    classes[pixel] = _argmax(logits[position : position + n_channels], sign_mask, infinity)
                    if classes[pixel] < 0:
                        return False
                    position += n_channels
            if n_waiting >= 4:
                n_waiting -= 4
                _add_slots(slots, n_waiting, n_waiting + 4, table)
        _add_slots(slots, 0, n_waiting, table)
        if not _to_rows(targets[start : start + size], void, n_channels, scratch[0][0], scratch[0][2]):
            return False
        _to_slots(scratch[0][0, :size], classes, n_channels, slots)
        table, n_waiting = tables[start // span - first_table], size
        start += size
    _add_slots(slots, 0, n_waiting, table)
    return True


@kernel
def count_masks(
    masks: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    span: int,
    void: np.ndarray,
    tables: np.ndarray,
    scratch: Scratch,
) -> bool:
    """For flat predicted masks."""
    n_classes, first_table = np.int32(tables.shape[1] // 3 - 1), start // span
    while start < stop:
        last = start + min(BLOCK, span - start % span, stop - start)
        if not _to_rows(masks[start:last], void, n_classes, scratch[0][1], scratch[0][2]):
            return False
        if not _tally(targets[start:last], void, tables[start // span - first_table], scratch):
            return False
        start = last
    return True
