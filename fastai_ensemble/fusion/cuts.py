"""The geometry of boxes that a tile may have cut.

A side of a box near an inner border of its source's region may be cut. That border is its limit: what lies beyond is
unknown to the box. `limits` is `[rows, 4]`, and infinite for the other sides.
"""

import numpy as np

from .._native.compiling import outlined, subkernel
from .index import AROUND, Index, near
from .table import X1, X2, Y1, Y2
from .visibility import BORDER, CORE, INTERIOR

COLUMNS, OUTWARDS = (X1, Y1, X2, Y2), (-1.0, -1.0, 1.0, 1.0)
"""For each side."""
WHOLE, NEAR, TOUCHING = range(3)
"""The kinds of box: one that lies in a window's core; only in an interior; in neither."""
INSIDE = 0.8
"""The share of a box that must lie in another."""
_SLACK = 0.1
"""How far a side may be off, as a share of its box."""


@subkernel
def holds(windows: np.ndarray, window: int, zone: int, rows: np.ndarray, row: int) -> bool:
    """Whether a box lies within one of a window's three."""
    holds_x = windows[window, zone, 0] <= rows[row, X1] and rows[row, X2] <= windows[window, zone, 2]
    return holds_x and windows[window, zone, 1] <= rows[row, Y1] and rows[row, Y2] <= windows[window, zone, 3]


@subkernel
def find_limits(windows: np.ndarray, first: int, last: int, rows: np.ndarray, row: int, limits: np.ndarray) -> int:
    """Fill in a box's limits from windows `first` to `last`, and return its kind."""
    kind = WHOLE if first == last else TOUCHING
    for window in range(first, last):
        if holds(windows, window, INTERIOR, rows, row):
            kind = WHOLE if kind == WHOLE or holds(windows, window, CORE, rows, row) else NEAR
    for side in range(4):
        outwards, edge, across = OUTWARDS[side], rows[row, COLUMNS[side]], 1 - side % 2
        limits[row, side] = outwards * np.inf
        for window in range(first, first if kind == WHOLE else last):
            core, border = windows[window, CORE, side], windows[window, BORDER, side]
            is_beside = windows[window, BORDER, across] < rows[row, X2 + across]
            is_beside &= rows[row, X1 + across] < windows[window, BORDER, across + 2]
            is_within = last - first == 1 or (is_beside and outwards * edge <= outwards * border)
            if is_within and outwards * edge > outwards * core:
                limits[row, side] = border
    return kind


@subkernel
def length_along(rows: np.ndarray, row: int, side: int) -> float:
    return rows[row, X2 + side % 2] - rows[row, X1 + side % 2]


@subkernel
def _reach(rows: np.ndarray, limits: np.ndarray, row: int, side: int) -> float:
    """A side of a box, moved out to its limit if it is cut."""
    return limits[row, side] if abs(limits[row, side]) < np.inf else rows[row, COLUMNS[side]]


@outlined
def agreement(rows: np.ndarray, limits: np.ndarray, a: int, b: int) -> float:
    """The IoU of two boxes within the limits of both."""
    common = first = second = 1.0
    for axis in range(2):
        low, high = max(limits[a, axis], limits[b, axis]), min(limits[a, axis + 2], limits[b, axis + 2])
        a_low, a_high = max(low, _reach(rows, limits, a, axis)), min(high, _reach(rows, limits, a, axis + 2))
        b_low, b_high = max(low, _reach(rows, limits, b, axis)), min(high, _reach(rows, limits, b, axis + 2))
        side = min(a_high, b_high) - max(a_low, b_low)
        if side <= 0:
            return 0.0
        common, first, second = common * side, first * (a_high - a_low), second * (b_high - b_low)
    return common / (first + second - common)


@outlined
def continues(rows: np.ndarray, limits: np.ndarray, row: int, piece: int) -> bool:
    """Whether a box goes on past a limit of `piece`."""
    goes_on = False
    for side in range(4):
        goes_on |= OUTWARDS[side] * rows[row, COLUMNS[side]] > OUTWARDS[side] * limits[piece, side]
    return goes_on


@subkernel
def share_inside(rows: np.ndarray, piece: int, row: int) -> float:
    share = 1.0
    for axis in range(2):
        low, high = rows[piece, X1 + axis], rows[piece, X2 + axis]
        share *= max(0.0, min(high, rows[row, X2 + axis]) - max(low, rows[row, X1 + axis])) / (high - low)
    return share


@subkernel
def is_corner(rows: np.ndarray, piece: int, row: int) -> bool:
    """Whether a box lies in another, and along two of its sides."""
    n_shared = 0
    for side in range(4):
        n_shared += abs(rows[piece, COLUMNS[side]] - rows[row, COLUMNS[side]]) <= _SLACK * length_along(
            rows, piece, side
        )
    return n_shared >= 2 and share_inside(rows, piece, row) > max(INSIDE, share_inside(rows, row, piece))


@subkernel
def meet(rows: np.ndarray, a: int, b: int) -> bool:
    """Whether two boxes overlap, or have a gap that is small beside them."""
    meet = True
    for axis in range(2):
        gap = max(rows[a, X1 + axis], rows[b, X1 + axis]) - min(rows[a, X2 + axis], rows[b, X2 + axis])
        meet &= gap <= _SLACK * (length_along(rows, a, axis) + length_along(rows, b, axis))
    return meet


@subkernel
def has_loose_end(rows: np.ndarray, limits: np.ndarray, row: int) -> bool:
    is_loose = False
    for side in range(4):
        gap = OUTWARDS[side] * (limits[row, side] - rows[row, COLUMNS[side]])
        is_loose |= gap <= _SLACK * length_along(rows, row, side)
    return is_loose


@outlined
def close_sides(rows: np.ndarray, limits: np.ndarray, piece: int, witness: int) -> None:
    """Move the limits of `piece` out where another box of its object ends at the same place, and saw further."""
    for side in range(4):
        outwards, edge = OUTWARDS[side], rows[piece, COLUMNS[side]]
        further, room = outwards * (rows[witness, COLUMNS[side]] - edge), outwards * (limits[piece, side] - edge)
        ends_alike = abs(further) <= _SLACK * length_along(rows, piece, side) and further <= max(room, 1)
        if ends_alike and outwards * limits[witness, side] > outwards * limits[piece, side]:
            limits[piece, side] = limits[witness, side]


@outlined
def neighbours(index: Index, rows: np.ndarray, limits: np.ndarray, piece: int, n_indexed: int) -> int:
    """`near` for a piece, which reaches as far past each limit as another may stop short of it."""
    probe = len(rows) - 1
    for side in range(4):
        edge, reach = rows[piece, COLUMNS[side]], _reach(rows, limits, piece, side)
        rows[probe, COLUMNS[side]] = reach + 2 * (reach - edge) + OUTWARDS[side] * (reach != edge)
    return near(index, rows, probe, 0.0, n_indexed, AROUND)
