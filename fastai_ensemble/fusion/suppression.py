"""The methods that keep the best box of an object: NMS, non-maximum weighted, and Soft-NMS."""

import numpy as np

from .._native.compiling import kernel, subkernel
from .._native.intrinsics import prefetch
from .index import AFTER, AROUND, Index, begin_group, build, found, near, remove
from .ranking import JOINED
from .table import BEST_OVERLAP, RANK, SCORE, TINY, WEIGHT_SUM, X1, Z2, iou, prefetch_row

_CACHED = 4096
"""Up to so many boxes, a tournament stays in the cache."""


@kernel
def suppress(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    iou_thr: float,
    averages: bool,
) -> None:
    """NMS. If it `averages`, each box pulls the kept box that it overlaps most, by its score times that overlap."""
    for group in range(n_groups):
        start, stop = begin_group(index, groups, group)
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            rows[row, SCORE], rows[row, BEST_OVERLAP] = -rows[row, RANK], iou_thr
        for kept in range(start, stop):
            if links[JOINED, kept] != kept:
                continue
            for hit in range(near(index, rows, kept, iou_thr, n_indexed, AFTER)):
                row = found(index, hit)
                overlap = iou(rows, kept, row)
                if overlap > rows[row, BEST_OVERLAP]:
                    links[JOINED, row], rows[row, BEST_OVERLAP], votes[row, JOINED] = kept, overlap, 0
                    if not averages:
                        remove(index, row)
        for row in range(start, stop if averages else start):
            kept, pull = links[JOINED, row], TINY + rows[row, SCORE]
            if kept == row:
                rows[row, WEIGHT_SUM] = pull
                continue
            pull *= rows[row, BEST_OVERLAP]
            rows[kept, WEIGHT_SUM] += pull
            for column in range(X1, Z2):
                rows[kept, column] += (rows[row, column] - rows[kept, column]) * pull / rows[kept, WEIGHT_SUM]
        for row in range(start, stop if averages else start):
            kept, pull = links[JOINED, row], TINY + rows[row, SCORE]
            votes[row, JOINED] = pull * (1 if kept == row else rows[row, BEST_OVERLAP]) / rows[kept, WEIGHT_SUM]


@subkernel
def _play(bracket: np.ndarray, entered: np.ndarray, node: int) -> None:
    """The better of a node's two children goes on."""
    left, right = 2 * node, 2 * node + 1
    wins_tie = (entered[right] == entered[left]) & (bracket[right] < bracket[left])
    winner = left + ((entered[right] > entered[left]) | wins_tie)
    bracket[node], entered[node] = bracket[winner], entered[winner]


@kernel
def soft_suppress(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    bracket: np.ndarray,
    entered: np.ndarray,
    iou_thr: float,
    sigma: float,
    min_score: float,
) -> None:
    """Soft-NMS: Gaussian with a `sigma` above 0, else linear.

    A knock-out tournament finds the best box left, and a decayed box replays its matches only once it has won.
    `bracket` and `entered` are buffers of twice the largest group: each match's winner, and the score it entered with.
    """
    for group in range(n_groups):
        start, stop = begin_group(index, groups, group)
        n = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            rows[row, SCORE] = entered[n + row - start] = -rows[row, RANK]
            links[JOINED, row], bracket[n + row - start] = -1, row
        for node in range(n - 1, 0, -1):
            _play(bracket, entered, node)
        while entered[1] > min_score:
            best = bracket[1]
            node = n + best - start
            for rival in range(4, 8 if n > _CACHED else 0):  # One of the semi-finalists is next.
                prefetch_row(rows, bracket[rival])
                for level in range(6):
                    prefetch(entered, (n + bracket[rival] - start) >> level)
                    prefetch(bracket, (n + bracket[rival] - start) >> level)
            if entered[1] == rows[best, SCORE]:
                links[JOINED, best], entered[node] = best, -np.inf
                remove(index, best)
                for hit in range(near(index, rows, best, 0.0 if sigma else iou_thr, n, AROUND)):
                    row = found(index, hit)
                    overlap = iou(rows, best, row)
                    linear = 1 - overlap * (overlap > iou_thr)
                    rows[row, SCORE] *= np.exp(-overlap * overlap / sigma) if sigma else linear
            else:
                entered[node] = rows[best, SCORE]
            while node > 1:
                node //= 2
                _play(bracket, entered, node)
