"""The methods that keep the best box of an object: NMS, non-maximum weighted, and Soft-NMS."""

import numpy as np

from ..native import kernel, subkernel
from .index import AFTER, AROUND, Index, build, found, near, remove
from .ranking import GROUP_START, JOINED
from .table import RANK, SCORE, TINY, WEIGHT, X1, Z2, iou


@kernel
def suppress(
    rows: np.ndarray,
    links: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    iou_thr: float,
    averages: bool,
) -> None:
    """NMS. If it `averages`, each box pulls the kept box that it overlaps most, by its score times that overlap."""
    for group in range(n_groups):
        start, stop = groups[GROUP_START, group], groups[GROUP_START, group + 1]
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            rows[row, SCORE], rows[row, WEIGHT] = -rows[row, RANK], iou_thr  # `WEIGHT`: the best overlap so far.
        for kept in range(start, stop):
            if links[JOINED, kept] != kept:
                continue
            for hit in range(near(index, rows, kept, iou_thr, n_indexed, AFTER)):
                row = found(index, hit)
                overlap = iou(rows, kept, row)
                if overlap > rows[row, WEIGHT]:
                    links[JOINED, row], rows[row, WEIGHT] = kept, overlap
                    if not averages:
                        remove(index, row)
        for row in range(start, stop if averages else start):
            kept, share = links[JOINED, row], TINY + rows[row, SCORE]
            if kept == row:
                rows[row, WEIGHT] = share  # For a kept box: the sum of its members' shares.
                continue
            share *= rows[row, WEIGHT]
            rows[kept, WEIGHT] += share
            for column in range(X1, Z2):
                rows[kept, column] += (rows[row, column] - rows[kept, column]) * share / rows[kept, WEIGHT]


@subkernel
def _play(rows: np.ndarray, bracket: np.ndarray, node: int) -> None:
    """The better of a node's two children, by the scores in `WEIGHT`, goes on."""
    left, right = bracket[2 * node], bracket[2 * node + 1]
    tie = rows[left, WEIGHT] == rows[right, WEIGHT]
    bracket[node] = left if rows[left, WEIGHT] > rows[right, WEIGHT] or (tie and left < right) else right


@kernel
def soft_suppress(
    rows: np.ndarray,
    links: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    bracket: np.ndarray,
    iou_thr: float,
    sigma: float,
    min_score: float,
) -> None:
    """Soft-NMS: Gaussian with a `sigma` above 0, else linear. `bracket` is room for twice the largest group.

    A knock-out tournament finds the best box left. A decayed box replays its matches only once it has won.
    """
    for group in range(n_groups):
        start, stop = groups[GROUP_START, group], groups[GROUP_START, group + 1]
        n = build(index, rows, links[JOINED], start, stop)
        for row in range(start, stop):
            rows[row, SCORE] = rows[row, WEIGHT] = -rows[row, RANK]
            links[JOINED, row], bracket[n + row - start] = -1, row
        for node in range(n - 1, 0, -1):
            _play(rows, bracket, node)
        while rows[bracket[1], WEIGHT] > min_score:
            best = bracket[1]
            if rows[best, WEIGHT] == rows[best, SCORE]:
                links[JOINED, best], rows[best, WEIGHT] = best, -np.inf
                remove(index, best)
                for hit in range(near(index, rows, best, 0.0 if sigma else iou_thr, n, AROUND)):
                    row = found(index, hit)
                    overlap = iou(rows, best, row)
                    rows[row, SCORE] *= (
                        np.exp(-overlap * overlap / sigma) if sigma else 1 - overlap * (overlap > iou_thr)
                    )
            else:
                rows[best, WEIGHT] = rows[best, SCORE]
            node = (n + best - start) // 2
            while node:
                _play(rows, bracket, node)
                node //= 2
