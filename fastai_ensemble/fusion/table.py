"""The table that the fusion kernels work on: one float64 row per box, and how rows compare."""

import numpy as np

from .._native.compiling import subkernel
from .._native.intrinsics import prefetch

GROUP, RANK, X1, Y1, Z1, X2, Y2, Z2, LABEL, SCORE, SOURCE_WEIGHT, SOURCE, INPUT = range(13)
"""The columns, in the order that breaks ties, so that the order of the input decides nothing but among twins.

`GROUP` is the label, or 0 where labels are ignored. `RANK` is minus the weighted score. Boxes of fewer than three
dimensions span 0 to 1 in the others. A method leaves each fused box and its score in the row of its first member.
"""
N_COLUMNS = 13
BEST_OVERLAP = WEIGHT_SUM = OVERLAP_PENALTY = OUTPUT_ROW = SOURCE_WEIGHT
"""Steps that need the source's weight no more keep their own values in its column, so that a row stays small."""
SCORE_SUM = SCORE
"""The paper's method sums a cluster's weighted scores there until the end."""
AHEAD = 16
"""How many steps before its use a row is prefetched."""
TINY = 1e-150
"""Added to the weights of a mean, so that boxes whose scores are all 0 still have one."""


@subkernel
def prefetch_row(rows: np.ndarray, row: int) -> None:
    """A crowd's table outgrows the cache, and its rows are visited in no order that the processor could guess."""
    for column in (0, N_COLUMNS // 2, N_COLUMNS - 1):
        prefetch(rows, row * N_COLUMNS + column)


@subkernel
def iou(rows: np.ndarray, a: int, b: int) -> float:
    """Intersection over union of two rows. Boxes without area overlap only their twins."""
    common = first = second = 1.0
    for low in range(X1, X2):
        a_low, a_high, b_low, b_high = rows[a, low], rows[a, low + 3], rows[b, low], rows[b, low + 3]
        side = (a_high if a_high < b_high else b_high) - (a_low if a_low > b_low else b_low)
        common *= side if side > 0 else 0.0
        first *= a_high - a_low
        second *= b_high - b_low
    if first + second > 0:
        return common / (first + second - common)
    for column in range(X1, Z2 + 1):
        if rows[a, column] != rows[b, column]:
            return 0.0
    return 1.0


@subkernel
def sort_rows(rows: np.ndarray, keys: np.ndarray, order: np.ndarray, n: int) -> int:
    """Merge-sort the row numbers `order[0, :n]` by `keys[0, :n]`, and where those tie by the columns of `rows`.

    Both arrays have a second line to work in. The result is in the line whose number is returned.
    """
    line, width = 0, 1
    while width < n:
        for start in range(0, n, 2 * width):
            middle = start + width if start + width < n else n
            stop = middle + width if middle + width < n else n
            left, right = start, middle
            for slot in range(start, stop):
                takes_right = left == middle
                if not takes_right and right < stop:
                    takes_right = keys[line, right] < keys[line, left]
                    if keys[line, right] == keys[line, left]:
                        a, b, column = order[line, left], order[line, right], 0
                        while column < INPUT and rows[a, column] == rows[b, column]:
                            column += 1
                        takes_right = rows[b, column] < rows[a, column]
                taken = left + (right - left) * takes_right  # Arithmetic, for this branch cannot be predicted.
                keys[1 - line, slot], order[1 - line, slot] = keys[line, taken], order[line, taken]
                left, right = left + 1 - takes_right, right + takes_right
        line, width = 1 - line, 2 * width
    return line
