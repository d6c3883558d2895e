"""Before the default rule: join the pieces of objects that tiles cut, and drop those of objects that were seen whole.

A piece that is done away with leaves the fusion, but stays linked to its heir, the box that stands for it.
"""

import numpy as np
from numba import int64

from .._native.compiling import kernel, subkernel
from .cuts import (
    COLUMNS,
    INSIDE,
    NEAR,
    OUTWARDS,
    TOUCHING,
    WHOLE,
    agreement,
    close_sides,
    continues,
    find_limits,
    has_loose_end,
    is_corner,
    length_along,
    meet,
    neighbours,
    share_inside,
)
from .index import Index, begin_group, build, found
from .ranking import GROUP_IMAGE, JOINED
from .table import RANK, SCORE, SOURCE, SOURCE_WEIGHT, TINY, iou
from .visibility import Visibility

_JOINED = TOUCHING + 1
"""The kind of a box that was joined from pieces."""
_KIND, _QUEUE, _HEIR = range(3)
"""The lines of `notes`."""
_JOIN_AGREEMENT, _JOIN_SCORE = 0.01, 0.3
"""Pieces join if they agree by this much, and have this share of the best one's score. Those of a slanting or hollow
object agree little."""
_PART_AGREEMENT, _PART_SCORE = 0.5, 0.8
"""A piece is part of a box that it agrees with or lies inside, if that has this share of its score."""
_SAME_IOU, _ALIKE_IOU = 0.6, 0.4
_LOOSE_END = 0.1
"""What is left of the score of a piece with a cut side that nothing continues or closes."""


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
        for hit in range(neighbours(index, rows, limits, piece, n_indexed)):
            row = found(index, hit)
            if row <= seed or notes[_HEIR, row] != row or notes[_KIND, row] == WHOLE:
                continue
            if taken[int64(rows[row, SOURCE])] == seed or rows[row, SCORE] < _JOIN_SCORE * rows[seed, SCORE]:
                continue
            is_mutual = continues(rows, limits, row, piece) and continues(rows, limits, piece, row)
            overlap = agreement(rows, limits, piece, row) if is_mutual and meet(rows, piece, row) else 0.0
            merit = overlap * rows[row, SCORE]
            if overlap > _JOIN_AGREEMENT and (merit > best_merit or (merit == best_merit and row < best)):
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
        area = length_along(rows, piece, 0) * length_along(rows, piece, 1) + TINY
        total, total_area = total + area * rows[piece, SCORE], total_area + area
        for side in range(4):
            if OUTWARDS[side] * (rows[piece, COLUMNS[side]] - rows[seed, COLUMNS[side]]) > 0:
                rows[seed, COLUMNS[side]], limits[seed, side] = rows[piece, COLUMNS[side]], limits[piece, side]
    for slot in range(1, n):
        close_sides(rows, limits, seed, notes[_QUEUE, slot])
    notes[_KIND, seed] = _JOINED
    _set_score(rows, seed, total / total_area)


@subkernel
def _is_part(rows: np.ndarray, limits: np.ndarray, piece: int, row: int) -> bool:
    return agreement(rows, limits, piece, row) > _PART_AGREEMENT or share_inside(rows, piece, row) > INSIDE


@subkernel
def _hear_witnesses(index: Index, rows: np.ndarray, limits: np.ndarray, piece: int, n_indexed: int) -> None:
    """Close the cut sides at which other sources saw the piece's object end."""
    for hit in range(neighbours(index, rows, limits, piece, n_indexed)):
        row = found(index, hit)
        is_heard = rows[row, SOURCE] != rows[piece, SOURCE] and rows[row, SCORE] >= _JOIN_SCORE * rows[piece, SCORE]
        if is_heard and _is_part(rows, limits, row, piece):
            close_sides(rows, limits, piece, row)


@subkernel
def _gives_way(rows: np.ndarray, limits: np.ndarray, kinds: np.ndarray, piece: int, row: int) -> bool:
    """Whether a box shows the piece's object better."""
    is_seen_whole = kinds[row] <= NEAR
    if continues(rows, limits, row, piece):
        return _is_part(rows, limits, piece, row) and (is_seen_whole or not continues(rows, limits, piece, row))
    if kinds[piece] <= NEAR:
        return False
    if kinds[row] == _JOINED:
        return is_corner(rows, piece, row)  # A tip or an arm, which other tiles saw end at a seam.
    # The piece is all there, and gives way only to a view that had no seam and no less detail.
    is_finer = rows[piece, SOURCE_WEIGHT] > rows[row, SOURCE_WEIGHT]
    is_as_sure, overlap = rows[piece, SCORE] >= _PART_SCORE * rows[row, SCORE], iou(rows, piece, row)
    return is_seen_whole and overlap > _ALIKE_IOU and not (is_finer and is_as_sure and overlap > _SAME_IOU)


@subkernel
def _find_heir(index: Index, rows: np.ndarray, limits: np.ndarray, notes: np.ndarray, piece: int, n: int) -> int:
    """The best box that the piece gives way to, or else the piece itself."""
    heir, kinds = piece, notes[_KIND]
    for hit in range(neighbours(index, rows, limits, piece, n)):
        row = found(index, hit)
        is_own = rows[row, SOURCE] == rows[piece, SOURCE] and max(kinds[row], kinds[piece]) < _JOINED
        if row == piece or is_own or notes[_HEIR, row] != row or rows[row, SCORE] < _PART_SCORE * rows[piece, SCORE]:
            continue
        if (heir == piece or row < heir) and _gives_way(rows, limits, kinds, piece, row):
            heir = row
    return heir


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
            first, last = starts[source, image], starts[source, image + 1]
            notes[_KIND, row], notes[_HEIR, row] = find_limits(windows, first, last, rows, row, limits), row

        n_indexed = build(index, rows, notes[_HEIR], start, stop)
        for seed in range(start, stop):
            if notes[_KIND, seed] != WHOLE and notes[_HEIR, seed] == seed:
                n = _gather(index, rows, limits, notes, taken, seed, n_indexed)
                if n > 1:
                    _join(rows, limits, notes, n)

        n_indexed = build(index, rows, notes[_HEIR], start, stop)
        for piece in range(start, stop):
            if notes[_KIND, piece] != WHOLE and notes[_HEIR, piece] == piece:
                _hear_witnesses(index, rows, limits, piece, n_indexed)
        for piece in range(start, stop):
            source = int64(rows[piece, SOURCE])
            is_of_one_tile = starts[source, image + 1] - starts[source, image] == 1  # A fusion of tiles has paid.
            if is_of_one_tile and notes[_KIND, piece] > NEAR and has_loose_end(rows, limits, piece):
                _set_score(rows, piece, _LOOSE_END * rows[piece, SCORE])
        for piece in range(start, stop):
            if notes[_KIND, piece] != WHOLE and notes[_HEIR, piece] == piece:
                notes[_HEIR, piece] = _find_heir(index, rows, limits, notes, piece, n_indexed)
            if notes[_HEIR, piece] != piece:
                links[JOINED, piece], votes[piece, JOINED] = -1, 0


@kernel
def link_pieces(links: np.ndarray, notes: np.ndarray, n_rows: int) -> None:
    """After the fusion: make each piece a member, with no weight, of the box that took its place."""
    for row in range(n_rows):
        heir = row
        while notes[_HEIR, heir] != heir:
            heir = notes[_HEIR, heir]
        links[JOINED, row] = links[JOINED, heir]
