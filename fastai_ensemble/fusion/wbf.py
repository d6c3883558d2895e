"""The default rule: weighted boxes fusion in which a source votes once per object, and only where it could see."""

import numpy as np
from numba import int64

from .._native.compiling import kernel, subkernel
from .cuts import holds
from .index import AFTER, Index, begin_group, build, found, near, remove
from .ranking import GROUP_IMAGE, JOINED, LENT
from .table import LABEL, OVERLAP_PENALTY, RANK, SCORE, SOURCE, TINY, X1, X2, Y1, Y2, Z2, iou
from .visibility import INTERIOR, Visibility


@subkernel
def _could_see(visibility: Visibility, rows: np.ndarray, row: int, source: int, image: int) -> bool:
    windows, starts = visibility.windows, visibility.starts
    if not len(starts):
        return True
    if min(rows[row, X2] - rows[row, X1], rows[row, Y2] - rows[row, Y1]) < visibility.least_sides[source, image]:
        return False
    for window in range(starts[source, image], starts[source, image + 1]):
        if holds(windows, window, INTERIOR, rows, row):
            return True
    return starts[source, image] == starts[source, image + 1]


@subkernel
def _average(rows: np.ndarray, voters: np.ndarray, pulls: np.ndarray, n: int, mean: int) -> float:
    """Put the mean of the `n` voters' boxes in row `mean`, and return the sum of their `pulls`.

    It is taken as offsets from the first, which keeps twins exact.
    """
    total = 0.0
    for slot in range(n):
        total += pulls[slot]
    for column in range(X1, Z2):
        first, offset = rows[voters[0], column], 0.0
        for slot in range(1, n):
            offset += pulls[slot] * (rows[voters[slot], column] - first)
        rows[mean, column] = first + offset / total
    rows[mean, Z2] = 1
    return total


@subkernel
def _decay_overlaps(index: Index, rows: np.ndarray, links: np.ndarray, start: int, stop: int, decay: float) -> None:
    """Lower each fused box by its overlaps with better ones. Of two that tie, the one in the earlier row is better."""
    n = build(index, rows, links[JOINED], start, stop)
    for row in range(start, stop):
        rows[row, OVERLAP_PENALTY] = 0
    for row in range(start, stop):
        if links[JOINED, row] == row:
            for hit in range(near(index, rows, row, 0.0, n, AFTER)):
                other = found(index, hit)
                overlap = iou(rows, row, other)
                rows[other if rows[other, SCORE] <= rows[row, SCORE] else row, OVERLAP_PENALTY] += overlap * overlap
    for row in range(start, stop):
        if rows[row, OVERLAP_PENALTY]:
            rows[row, SCORE] *= np.exp(-decay * rows[row, OVERLAP_PENALTY])


@kernel
def weighted_fusion(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    weights: np.ndarray,
    visibility: Visibility,
    voters: np.ndarray,
    values: np.ndarray,
    iou_thr: float,
    vote_thr: float,
    sharpness: float,
    strictness: float,
    doubt: float,
    decay: float,
) -> None:
    """Fuse each group. `voters` and `values` are `[2, sources]` buffers, and the last row of `rows` is spare."""
    knows, mean = visibility.knows, len(rows) - 1
    whole_power = int64(sharpness)  # Far faster than a float's.
    cluster, slot_of_source, pulls, overlaps = voters[0], voters[1], values[0], values[1]
    for source in range(weights.shape[1]):
        slot_of_source[source] = -1
    for group in range(n_groups):
        image, (start, stop) = groups[GROUP_IMAGE, group], begin_group(index, groups, group)
        own_weights = weights[min(image, len(weights) - 1)]
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for seed in range(start, stop):
            if links[JOINED, seed] != seed:
                continue
            # Each other source sends the box with the best product of overlap and score.
            n, cluster[0], pulls[0], overlaps[0] = int64(1), seed, np.inf, 1
            slot_of_source[int64(rows[seed, SOURCE])] = 0
            for hit in range(near(index, rows, seed, vote_thr, n_indexed, AFTER)):
                row = found(index, hit)
                overlap, source = iou(rows, seed, row), int64(rows[row, SOURCE])
                if overlap <= (vote_thr if links[LENT, row] < 0 else iou_thr):
                    continue
                slot, merit = slot_of_source[source], overlap * (rows[row, SCORE] + TINY)
                if slot < 0:
                    slot, n = n, n + 1
                elif merit < pulls[slot] or (merit == pulls[slot] and row > cluster[slot]):
                    continue
                slot_of_source[source], cluster[slot], pulls[slot], overlaps[slot] = slot, row, merit, overlap

            # The mean by score, then again by score and by agreement with that first mean.
            for slot in range(n):
                pulls[slot] = TINY - rows[cluster[slot], RANK]
            total = _average(rows, cluster, pulls, n, mean)
            if n > 1:
                for slot in range(n):
                    pulls[slot] *= (iou(rows, mean, cluster[slot]) + 1e-3) ** whole_power
                for slot in range(n if sharpness > whole_power else 0):
                    pulls[slot] *= (iou(rows, mean, cluster[slot]) + 1e-3) ** (sharpness - whole_power)
                total = _average(rows, cluster, pulls, n, mean)

            support = electorate = 0.0
            for slot in range(n):
                row = cluster[slot]
                support -= rows[row, RANK] * iou(rows, mean, row)
                if overlaps[slot] > iou_thr or not slot:
                    links[JOINED, row], votes[row, JOINED] = seed, pulls[slot] / total
                    remove(index, row)
                else:  # A near miss has voted, and stays as a runner-up.
                    links[LENT, row], votes[row, LENT] = seed, pulls[slot] / total
            label = min(int64(rows[seed, LABEL]), knows.shape[1] - 1)
            for source in range(weights.shape[1]):
                knows_label = not len(knows) or knows[source, label]
                if slot_of_source[source] >= 0 or (knows_label and _could_see(visibility, rows, mean, source, image)):
                    electorate += own_weights[source]
                slot_of_source[source] = -1

            # The odds of the best score, times the share of the possible support that it won.
            best = rows[seed, SCORE]
            if support < best * electorate * (1 - 1e-12):
                won = (support / (best * electorate)) ** strictness
                rows[seed, SCORE] = best * won / (best * won + 1 - best + doubt * (1 - won) + TINY)
            for column in range(X1, Z2):
                rows[seed, column] = rows[mean, column]
        if decay and stop - start > 1:
            _decay_overlaps(index, rows, links, start, stop, decay)
