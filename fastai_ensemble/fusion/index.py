"""Finding the boxes near a box: a plain scan among few, and a tree of bounding boxes among many.

Boxes lie in blocks of sixteen, which are tested at once. The tree is implicit: entry `k`, counted across the blocks,
bounds block `k + 1`, and the leaves are the boxes along a Z-order curve. Among few boxes there are leaves only, in the
order given. The index knows x and y in float32, and errs towards finding too much; callers test what it finds.
"""

import numpy as np
from numba import int64

from .._native.compiling import outlined, subkernel
from .._native.intrinsics import LANES, lowest_bit, prefetch, reaching
from .ranking import GROUP_IMAGE, GROUP_START
from .table import AHEAD, X1, X2, Y1, Y2, prefetch_row, sort_rows

BEFORE, AROUND, AFTER = np.arange(-1, 2)
"""Where in the table `near` looks. As plain integers, each would compile it anew."""
_MAX_SCANNED = 1024
_CURVE_BITS = 26
_LEAF_ROW, _ROW_LEAF, _FOUND = range(3)
"""The lines of an index's links."""
_FIRST_LEAF, _PAIRS_LEFT, _IMAGE, FAILED_IMAGE = range(4)
"""An index's state. Images are counted from 1 here, so that 0 is none."""
MAX_PAIRS, MAX_PAIRS_PER_BOX = 50_000_000, 100
"""How much `near` may find in one image. After that it finds nothing, and `FAILED_IMAGE` says so."""
_MAX_IN_CELL = 32

Index = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The blocks, the links, the two arrays of a sort, and the state."""


def new_index(n_rows: int, largest_group: int) -> Index:
    """Buffers for indexing any group of a table."""
    n_blocks = largest_group * 9 // 4 // LANES + 2
    links = np.empty((3, max(n_blocks * LANES, n_rows) + 1), np.int32)
    keys, order = np.empty((2, largest_group)), np.empty((2, largest_group), np.int64)
    return np.empty((n_blocks, 4, LANES), np.float32), links, keys, order, np.zeros(4, np.int64)


@subkernel
def _spread_bits(value: int) -> int:
    value = (value | value << 16) & 0x0000FFFF0000FFFF
    value = (value | value << 8) & 0x00FF00FF00FF00FF
    value = (value | value << 4) & 0x0F0F0F0F0F0F0F0F
    value = (value | value << 2) & 0x3333333333333333
    return (value | value << 1) & 0x5555555555555555


@subkernel
def _key_by_position(rows: np.ndarray, keys: np.ndarray, order: np.ndarray, n: int) -> None:
    low, high = np.inf, -np.inf
    for slot in range(n):
        for column in (X1, Y1):
            corner = rows[order[0, slot], column]
            low, high = corner if corner < low else low, corner if corner > high else high
    steps = ((1 << _CURVE_BITS) - 1) / (high - low + 1e-300)
    for slot in range(n):
        x, y = (rows[order[0, slot], X1] - low) * steps, (rows[order[0, slot], Y1] - low) * steps
        keys[0, slot] = _spread_bits(int64(x)) | _spread_bits(int64(y)) << 1


@subkernel
def _has_full_cell(keys: np.ndarray, n: int) -> bool:
    is_full = False
    for slot in range(_MAX_IN_CELL, n):
        is_full |= keys[slot] == keys[slot - _MAX_IN_CELL]
    return is_full


@outlined
def _sort_along_curve(rows: np.ndarray, keys: np.ndarray, order: np.ndarray, n: int, x_ranks: np.ndarray) -> int:
    """Sort `order[0, :n]` by position, and return the line that holds the result.

    A far outlier squeezes the other boxes into a few cells of the curve. Three more sorts then put ranks in the place
    of coordinates: by x, by y, and along the curve again.
    """
    _key_by_position(rows, keys, order, n)
    for step in range(4):
        line = sort_rows(rows, keys, order, n)
        if step == 3 or (step == 0 and not _has_full_cell(keys[line], n)):
            break
        rank, previous = int64(0), np.nan
        for slot in range(n):
            row, key = order[line, slot], keys[line, slot]
            rank, previous, order[0, slot] = rank if key == previous else slot, key, row
            if step == 0:
                keys[0, slot] = rows[row, X1]
            elif step == 1:
                keys[0, slot], x_ranks[row] = rows[row, Y1], rank
            else:
                keys[0, slot] = _spread_bits(int64(x_ranks[row])) | _spread_bits(rank) << 1
    return line


@subkernel
def place(index: Index, rows: np.ndarray, row: int) -> None:
    """Enter the box that `row` now holds, and widen the entries above it."""
    blocks, entry = index[0], int64(index[1][_ROW_LEAF, row])
    x1, y1, x2, y2 = rows[row, X1], rows[row, Y1], rows[row, X2], rows[row, Y2]
    while True:
        block, lane = entry // LANES, entry % LANES
        blocks[block, 0, lane], blocks[block, 1, lane], blocks[block, 2, lane], blocks[block, 3, lane] = x1, y1, x2, y2
        if not (index[4][_FIRST_LEAF] and block):
            return
        entry = block - 1
        block, lane = entry // LANES, entry % LANES
        left, top = blocks[block, 0, lane], blocks[block, 1, lane]
        right, bottom = blocks[block, 2, lane], blocks[block, 3, lane]
        if left <= x1 and top <= y1 and right >= x2 and bottom >= y2:
            return
        x1, y1 = x1 if x1 < left else left, y1 if y1 < top else top
        x2, y2 = x2 if x2 > right else right, y2 if y2 > bottom else bottom


@subkernel
def remove(index: Index, row: int) -> None:
    """Never find `row` again."""
    leaf = index[1][_ROW_LEAF, row]
    index[0][leaf // LANES, 0, leaf % LANES] = np.nan


@subkernel
def build(index: Index, rows: np.ndarray, owner: np.ndarray, start: int, stop: int) -> int:
    """Index those of rows `start` to `stop` that are their own `owner`, and return how many they are."""
    blocks, links, keys, order, state = index
    n = int64(0)  # A plain 0 would compile what it is passed to a second time.
    for row in range(start, stop):
        order[0, n] = row
        n += owner[row] == row
    first_leaf = line = 0
    if n > _MAX_SCANNED:
        line = _sort_along_curve(rows, keys, order, n, links[_ROW_LEAF])
        while (LANES - 1) * first_leaf + LANES < n:
            first_leaf = LANES * (first_leaf + 1)
    for block in range(0 if first_leaf else n // LANES, (first_leaf + n) // LANES + 1):
        for lane in range(LANES):  # Inside out, so that it touches nothing and any box widens it.
            blocks[block, 0, lane] = blocks[block, 1, lane] = np.inf
            blocks[block, 2, lane] = blocks[block, 3, lane] = -np.inf
    state[_FIRST_LEAF] = first_leaf
    for slot in range(n):
        row = order[line, slot]
        if first_leaf and slot + AHEAD < n:
            prefetch_row(rows, order[line, slot + AHEAD])
        links[_LEAF_ROW, first_leaf + slot], links[_ROW_LEAF, row] = row, first_leaf + slot
        place(index, rows, row)
    return n


@subkernel
def begin_group(index: Index, groups: np.ndarray, group: int) -> tuple[int, int]:
    """Allow for the pairs of a group, and return its first row and the one after its last."""
    state, start, stop = index[4], groups[GROUP_START, group], groups[GROUP_START, group + 1]
    if state[_IMAGE] != groups[GROUP_IMAGE, group] + 1:
        state[_IMAGE], state[_PAIRS_LEFT] = groups[GROUP_IMAGE, group] + 1, MAX_PAIRS
    state[_PAIRS_LEFT] += MAX_PAIRS_PER_BOX * (stop - start)
    return start, stop


@subkernel
def near(index: Index, rows: np.ndarray, row: int, iou_thr: float, n: int, side: np.integer) -> int:
    """Count the rows, of the `n` built, that may overlap `row` by more than `iou_thr`. `found` gives them.

    They lie `BEFORE` it, `AFTER` it or `AROUND` it in the table, as `side` says.
    """
    blocks, links, state = index[0], index[1], index[4]
    if state[FAILED_IMAGE]:
        return 0
    # Such a box covers more than `iou_thr` of this one's width and height, so it reaches this far in from each edge.
    inset = 0.999 * iou_thr
    inset_x, inset_y = inset * (rows[row, X2] - rows[row, X1]), inset * (rows[row, Y2] - rows[row, Y1])
    x1, y1 = np.float32(rows[row, X1] + inset_x), np.float32(rows[row, Y1] + inset_y)
    x2, y2 = np.float32(rows[row, X2] - inset_x), np.float32(rows[row, Y2] - inset_y)
    first_leaf, own_block = state[_FIRST_LEAF], links[_ROW_LEAF, row] // LANES
    block = last_block = head = tail = 0
    if not first_leaf:
        block, last_block = own_block if side > 0 else 0, own_block if side < 0 else (n - 1) // LANES
    elif row + AHEAD < links.shape[1]:  # The methods go down the table, so that row's leaves are wanted soon.
        leaf = int64(links[_ROW_LEAF, row + AHEAD])
        prefetch(links, leaf)
        for line in range(-4, 8):
            prefetch(blocks, (leaf // LANES * 4 + line) * LANES)
    while True:  # `_FOUND` is the queue of entries to open, and ends with leaves alone.
        bits = reaching(blocks, block, x1, y1, x2, y2)
        while bits:
            links[_FOUND, tail] = block * LANES + lowest_bit(bits)
            bits, tail = bits & (bits - 1), tail + 1
        if block < last_block:
            block += 1
        elif head < tail and links[_FOUND, head] < first_leaf:
            block, head = links[_FOUND, head] + 1, head + 1
        else:
            break
    state[_PAIRS_LEFT] -= tail
    if state[_PAIRS_LEFT] < 0:
        state[FAILED_IMAGE] = state[_IMAGE]
    n_found = 0
    for slot in range(head, tail):
        other = links[_LEAF_ROW, links[_FOUND, slot]]
        links[_FOUND, n_found] = other
        if first_leaf:
            prefetch_row(rows, other)
        n_found += (other != row) & ((other - row) * side >= 0)
    return n_found


@subkernel
def found(index: Index, hit: int) -> int:
    """One of the rows that the last call of `near` counted."""
    return int64(index[1][_FOUND, hit])
