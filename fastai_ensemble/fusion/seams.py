"""Before the default rule: join the pieces of objects that tiles cut, and drop those of objects that were seen whole.

A side of a box near an inner border of its source's region may be cut. Its `limit` is that border: what lies beyond is
unknown to the box. Two boxes are compared on the ground that both know. A piece that is done away with leaves the
fusion, but stays linked to the box that stands for it.
"""

import numpy as np
from numba import int64

from .._native.compiling import kernel, outlined, subkernel
from .index import AROUND, Index, begin_group, build, found, near
from .ranking import GROUP_IMAGE, JOINED
from .table import RANK, SCORE, SOURCE, SOURCE_WEIGHT, TINY, X1, X2, Y1, Y2, iou
from .visibility import BORDER, CORE, INTERIOR, Visibility

_COLUMNS, _OUTWARDS = (X1, Y1, X2, Y2), (-1.0, -1.0, 1.0, 1.0)
_WHOLE, _NEAR, _TOUCHING, _JOINED = range(4)
"""A box lies in a core; only in an interior; in neither; or was joined from pieces."""
_KIND, _QUEUE, _HEIR = range(3)
"""The lines of `notes`."""
_JOIN_AGREEMENT, _JOIN_SCORE = 0.01, 0.3
"""Pieces join if they agree by this much, and have this share of the best one's score. Those of a slanting or hollow
object agree little."""
_PART_AGREEMENT, _PART_INSIDE, _PART_SCORE = 0.5, 0.8, 0.8
"""A piece is part of a box that it agrees with or lies inside, if that has this share of its score."""
_SAME, _ALIKE = 0.6, 0.4
_SLACK = 0.1
"""How far a side may be off, as a share of its box."""
_LOOSE_END = 0.1
"""What is left of the score of a piece with a cut side that nothing continues or closes."""


@subkernel
def holds(windows: np.ndarray, window: int, zone: int, rows: np.ndarray, row: int) -> bool:
    """Whether a box lies within one of a window's three."""
    holds_x = windows[window, zone, 0] <= rows[row, X1] and rows[row, X2] <= windows[window, zone, 2]
    return holds_x and windows[window, zone, 1] <= rows[row, Y1] and rows[row, Y2] <= windows[window, zone, 3]


@subkernel
def _find_limits(windows: np.ndarray, first: int, last: int, rows: np.ndarray, row: int, limits: np.ndarray) -> int:
    """Fill in a box's limits from windows `first` to `last`, and return its kind."""
    kind = _WHOLE if first == last else _TOUCHING
    for window in range(first, last):
        if holds(windows, window, INTERIOR, rows, row):
            kind = _WHOLE if kind == _WHOLE or holds(windows, window, CORE, rows, row) else _NEAR
    for side in range(4):
        outwards, edge, across = _OUTWARDS[side], rows[row, _COLUMNS[side]], 1 - side % 2
        limits[row, side] = outwards * np.inf
        for window in range(first, first if kind == _WHOLE else last):
            core, border = windows[window, CORE, side], windows[window, BORDER, side]
            is_beside = windows[window, BORDER, across] < rows[row, X2 + across]
            is_beside &= rows[row, X1 + across] < windows[window, BORDER, across + 2]
            is_within = last - first == 1 or (is_beside and outwards * edge <= outwards * border)
            if is_within and outwards * edge > outwards * core:
                limits[row, side] = border
    return kind


@subkernel
def _length(rows: np.ndarray, row: int, side: int) -> float:
    return rows[row, X2 + side % 2] - rows[row, X1 + side % 2]


@subkernel
def _reach(rows: np.ndarray, limits: np.ndarray, row: int, side: int) -> float:
    """A side of a box, moved out to its limit if it is cut."""
    return limits[row, side] if abs(limits[row, side]) < np.inf else rows[row, _COLUMNS[side]]


@outlined
def _agreement(rows: np.ndarray, limits: np.ndarray, a: int, b: int) -> float:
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
def _continues(rows: np.ndarray, limits: np.ndarray, row: int, piece: int) -> bool:
    """Whether a box goes on past a limit of `piece`."""
    goes_on = False
    for side in range(4):
        goes_on |= _OUTWARDS[side] * rows[row, _COLUMNS[side]] > _OUTWARDS[side] * limits[piece, side]
    return goes_on


@subkernel
def _share_inside(rows: np.ndarray, piece: int, row: int) -> float:
    share = 1.0
    for axis in range(2):
        low, high = rows[piece, X1 + axis], rows[piece, X2 + axis]
        share *= max(0.0, min(high, rows[row, X2 + axis]) - max(low, rows[row, X1 + axis])) / (high - low)
    return share


@subkernel
def _is_corner(rows: np.ndarray, piece: int, row: int) -> bool:
    """Whether a box lies in another, and along two of its sides."""
    n_shared = 0
    for side in range(4):
        n_shared += abs(rows[piece, _COLUMNS[side]] - rows[row, _COLUMNS[side]]) <= _SLACK * _length(rows, piece, side)
    return n_shared >= 2 and _share_inside(rows, piece, row) > max(_PART_INSIDE, _share_inside(rows, row, piece))


@outlined
def _neighbours(index: Index, rows: np.ndarray, limits: np.ndarray, piece: int, n_indexed: int) -> int:
    """`near` for a piece, which reaches as far past each limit as another may stop short of it."""
    probe = len(rows) - 1
    for side in range(4):
        edge, reach = rows[piece, _COLUMNS[side]], _reach(rows, limits, piece, side)
        rows[probe, _COLUMNS[side]] = reach + 2 * (reach - edge) + _OUTWARDS[side] * (reach != edge)
    return near(index, rows, probe, 0.0, n_indexed, AROUND)


@outlined
def _close_sides(rows: np.ndarray, limits: np.ndarray, piece: int, witness: int) -> None:
    """Move the limits of `piece` out where another box of its object ends at the same place, and saw further."""
    for side in range(4):
        outwards, edge = _OUTWARDS[side], rows[piece, _COLUMNS[side]]
        further, room = outwards * (rows[witness, _COLUMNS[side]] - edge), outwards * (limits[piece, side] - edge)
        ends_alike = abs(further) <= _SLACK * _length(rows, piece, side) and further <= max(room, 1)
        if ends_alike and outwards * limits[witness, side] > outwards * limits[piece, side]:
            limits[piece, side] = limits[witness, side]


@subkernel
def _has_loose_end(rows: np.ndarray, limits: np.ndarray, row: int) -> bool:
    is_loose = False
    for side in range(4):
        is_loose |= _OUTWARDS[side] * (limits[row, side] - rows[row, _COLUMNS[side]]) <= _SLACK * _length(
            rows, row, side
        )
    return is_loose


@subkernel
def _meet(rows: np.ndarray, a: int, b: int) -> bool:
    """Whether two boxes overlap, or have a gap that is small beside them."""
    meet = True
    for axis in range(2):
        gap = max(rows[a, X1 + axis], rows[b, X1 + axis]) - min(rows[a, X2 + axis], rows[b, X2 + axis])
        meet &= gap <= _SLACK * (_length(rows, a, axis) + _length(rows, b, axis))
    return meet


@subkernel
def _set_score(rows: np.ndarray, row: int, score: float) -> None:
    rows[row, SCORE], rows[row, RANK] = score, -score * rows[row, SOURCE_WEIGHT]


@subkernel
def _gather(
    index: Index, rows: np.ndarray, limits: np.ndarray, notes: np.ndarray, taken: np.ndarray, seed: int, n_indexed: int
) -> int:
    """Queue the pieces of the seed's object, at most one of each source, and return how many they are."""
    head, n, notes[_QUEUE, 0], taken[int64(rows[seed, SOURCE])] = 0, 1, seed, seed
    while head < n:
        piece, best, best_merit = notes[_QUEUE, head], -1, -1.0
        for hit in range(_neighbours(index, rows, limits, piece, n_indexed)):
            row = found(index, hit)
            is_free = row > seed and notes[_HEIR, row] == row and _WHOLE < notes[_KIND, row] < _JOINED
            if (
                not is_free
                or taken[int64(rows[row, SOURCE])] == seed
                or rows[row, SCORE] < _JOIN_SCORE * rows[seed, SCORE]
            ):
                continue
            if (
                _continues(rows, limits, row, piece)
                and _continues(rows, limits, piece, row)
                and _meet(rows, piece, row)
            ):
                agreement = _agreement(rows, limits, piece, row)
                merit = agreement * rows[row, SCORE]
                if agreement > _JOIN_AGREEMENT and (merit > best_merit or (merit == best_merit and row < best)):
                    best, best_merit = row, merit
        if best < 0:
            head += 1
        else:
            notes[_QUEUE, n], notes[_HEIR, best], taken[int64(rows[best, SOURCE])], n = best, seed, seed, n + 1
    return n


@subkernel
def _join(rows: np.ndarray, limits: np.ndarray, notes: np.ndarray, n: int) -> None:
    """Give the first of the `n` queued pieces the box around all, and their mean score by area."""
    seed, total, total_area = notes[_QUEUE, 0], 0.0, 0.0
    for slot in range(n):
        piece = notes[_QUEUE, slot]
        area = _length(rows, piece, 0) * _length(rows, piece, 1) + TINY
        total, total_area = total + area * rows[piece, SCORE], total_area + area
        for side in range(4):
            if _OUTWARDS[side] * (rows[piece, _COLUMNS[side]] - rows[seed, _COLUMNS[side]]) > 0:
                rows[seed, _COLUMNS[side]], limits[seed, side] = rows[piece, _COLUMNS[side]], limits[piece, side]
    for slot in range(1, n):
        _close_sides(rows, limits, seed, notes[_QUEUE, slot])
    notes[_KIND, seed] = _JOINED
    _set_score(rows, seed, total / total_area)


@subkernel
def _hear_witnesses(index: Index, rows: np.ndarray, limits: np.ndarray, piece: int, n_indexed: int) -> None:
    for hit in range(_neighbours(index, rows, limits, piece, n_indexed)):
        row = found(index, hit)
        is_heard = rows[row, SOURCE] != rows[piece, SOURCE] and rows[row, SCORE] >= _JOIN_SCORE * rows[piece, SCORE]
        if is_heard and (
            _agreement(rows, limits, piece, row) > _PART_AGREEMENT or _share_inside(rows, row, piece) > _PART_INSIDE
        ):
            _close_sides(rows, limits, piece, row)


@subkernel
def _find_heir(
    index: Index, rows: np.ndarray, limits: np.ndarray, notes: np.ndarray, piece: int, n_indexed: int
) -> int:
    """The best box that shows more of the piece's object, or else the piece itself."""
    heir, score = len(rows), rows[piece, SCORE]
    for hit in range(_neighbours(index, rows, limits, piece, n_indexed)):
        row = found(index, hit)
        is_own = rows[row, SOURCE] == rows[piece, SOURCE] and max(notes[_KIND, row], notes[_KIND, piece]) < _JOINED
        if row == piece or is_own or notes[_HEIR, row] != row or rows[row, SCORE] < _PART_SCORE * score:
            continue
        is_seen_whole, overlap = notes[_KIND, row] <= _NEAR, iou(rows, piece, row)
        if _continues(rows, limits, row, piece):
            is_part = (
                _agreement(rows, limits, piece, row) > _PART_AGREEMENT or _share_inside(rows, piece, row) > _PART_INSIDE
            )
            gives_way = is_part and (is_seen_whole or not _continues(rows, limits, piece, row))
        elif notes[_KIND, piece] > _NEAR and notes[_KIND, row] == _JOINED and _is_corner(rows, piece, row):
            gives_way = True  # A tip or an arm, which other tiles saw end at a seam.
        else:  # It is all there, and gives way only to a view that had no seam and no less detail.
            is_finer = rows[piece, SOURCE_WEIGHT] > rows[row, SOURCE_WEIGHT] and score >= _PART_SCORE * rows[row, SCORE]
            gives_way = (
                notes[_KIND, piece] > _NEAR
                and is_seen_whole
                and overlap > _ALIKE
                and not (is_finer and overlap > _SAME)
            )
        if gives_way:
            heir = min(heir, row)
    return piece if heir == len(rows) else heir


@kernel
def mend_seams(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    visibility: Visibility,
    limits: np.ndarray,
    notes: np.ndarray,
    taken: np.ndarray,
) -> None:
    """Mend each group. `limits` is a `[rows, 4]` buffer, `notes` a `[3, rows]` one, and `taken` -1 for each source."""
    windows, starts = visibility.windows, visibility.starts
    for group in range(n_groups):
        image, (start, stop) = groups[GROUP_IMAGE, group], begin_group(index, groups, group)
        for row in range(start, stop):
            source = int64(rows[row, SOURCE])
            notes[_KIND, row] = _find_limits(
                windows, starts[source, image], starts[source, image + 1], rows, row, limits
            )
            notes[_HEIR, row] = row

        n_indexed = build(index, rows, notes[_HEIR], start, stop)
        for seed in range(start, stop):
            if notes[_KIND, seed] != _WHOLE and notes[_HEIR, seed] == seed:
                n = _gather(index, rows, limits, notes, taken, seed, n_indexed)
                if n > 1:
                    _join(rows, limits, notes, n)

        n_indexed = build(index, rows, notes[_HEIR], start, stop)
        for piece in range(start, stop):
            if notes[_KIND, piece] != _WHOLE and notes[_HEIR, piece] == piece:
                _hear_witnesses(index, rows, limits, piece, n_indexed)
        for piece in range(start, stop):
            if notes[_KIND, piece] != _WHOLE and notes[_HEIR, piece] == piece:
                notes[_HEIR, piece] = _find_heir(index, rows, limits, notes, piece, n_indexed)

        for row in range(start, stop):
            source = int64(rows[row, SOURCE])
            is_of_one_tile = starts[source, image + 1] - starts[source, image] == 1  # A fusion of tiles has paid.
            if notes[_HEIR, row] != row:
                links[JOINED, row], votes[row, JOINED] = -1, 0
            elif is_of_one_tile and notes[_KIND, row] > _NEAR and _has_loose_end(rows, limits, row):
                _set_score(rows, row, _LOOSE_END * rows[row, SCORE])


@kernel
def link_pieces(links: np.ndarray, notes: np.ndarray, n_rows: int) -> None:
    """After the fusion: make each piece a member, with no weight, of the box that took its place."""
    for row in range(n_rows):
        heir = row
        while notes[_HEIR, heir] != heir:
            heir = notes[_HEIR, heir]
        links[JOINED, row] = links[JOINED, heir]
