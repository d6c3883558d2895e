"""The first and last steps of every method: from the sources to a sorted table, and from it to the fused boxes."""

import numpy as np
from numba import int64

from .._native.compiling import kernel
from .table import (
    AHEAD,
    GROUP,
    INPUT,
    LABEL,
    OUTPUT_ROW,
    RANK,
    SCORE,
    SOURCE,
    SOURCE_WEIGHT,
    X1,
    X2,
    prefetch_row,
    sort_rows,
)

JOINED, LENT = range(2)
"""The lines of `links`: the row whose fused box a row became part of, and one that it only voted for. -1 for none.
`votes[row]` holds its weight in each."""
GROUP_IMAGE, GROUP_START = range(2)
"""The lines of `groups`. A group is the rows of one label in one image."""
_WHOLE_WEIGHT = 65535
_FARTHEST = float(np.finfo(np.float32).max)
"""The index holds float32, in which infinity marks an empty place."""


@kernel
def rank_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    skip_box_thr: float,
    class_agnostic: bool,
    is_lenient: bool,
    n_labels: int,
    staged: np.ndarray,
    keys: np.ndarray,
    order: np.ndarray,
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
) -> int:
    """Fill `rows` with the boxes that count, by image, group and falling weighted score, each its own fused box.

    `weights` is `[images, sources]`, or has one row for all. Returns the number of groups, or for a box that is not
    valid, -1 less the flat position of its source and image in `offsets`.
    """
    n_dims = boxes.shape[1] // 2
    n_rows = n_groups = n_seen = 0
    for image in range(offsets.shape[1] - 1):
        n = n_before = int64(0)
        own_weights = weights[min(image, len(weights) - 1)]
        for source in range(len(offsets)):
            shift = n_before - offsets[source, 0]
            n_before += offsets[source, -1] - offsets[source, 0]
            for box in range(shift + offsets[source, image], shift + offsets[source, image + 1]):
                is_label = labels[box] == labels[box] if is_lenient else (labels[box] >= 0) & (labels[box] < n_labels)
                valid, has_area = (scores[box] >= 0) & (scores[box] <= 1) & is_label, True
                for axis in range(3):
                    low, high = (
                        (np.float64(boxes[box, axis]), np.float64(boxes[box, n_dims + axis]))
                        if axis < n_dims
                        else (0.0, 1.0)
                    )
                    if is_lenient and high < low:
                        low, high = high, low
                    staged[n, X1 + axis], staged[n, X2 + axis] = low, high
                    valid, has_area = valid & (-_FARTHEST <= low <= high <= _FARTHEST), has_area & (high > low)
                if not valid:
                    return -1 - source * offsets.shape[1] - image
                n_seen += 1
                # In float32, as the scores are stored: 0.7 there is a little under the float64 0.7.
                is_faint = np.float32(scores[box]) < np.float32(skip_box_thr)
                if is_faint or own_weights[source] == 0 or (is_lenient and not has_area):
                    continue
                group, rank = 0 if class_agnostic else np.int64(labels[box]), -scores[box] * own_weights[source]
                staged[n, GROUP], staged[n, RANK], staged[n, LABEL] = group, rank, labels[box]
                staged[n, SCORE], staged[n, SOURCE_WEIGHT] = scores[box], own_weights[source]
                staged[n, SOURCE], staged[n, INPUT] = source, n_seen - 1
                keys[0, n], order[0, n] = group + rank / 2, n
                n += 1
        line = sort_rows(staged, keys, order, n)
        for slot in range(n):
            if slot + AHEAD < n:
                prefetch_row(staged, order[line, slot + AHEAD])
            for column in range(INPUT + 1):
                rows[n_rows, column] = staged[order[line, slot], column]
            if slot == 0 or rows[n_rows, GROUP] != rows[n_rows - 1, GROUP]:
                groups[GROUP_IMAGE, n_groups], groups[GROUP_START, n_groups] = image, n_rows
                n_groups += 1
            links[JOINED, n_rows], links[LENT, n_rows], votes[n_rows, JOINED] = n_rows, -1, 1
            n_rows += 1
    groups[GROUP_IMAGE, n_groups], groups[GROUP_START, n_groups] = -1, n_rows
    return n_groups


@kernel
def collect_boxes(
    rows: np.ndarray,
    links: np.ndarray,
    votes: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    max_boxes: int,
    keys: np.ndarray,
    order: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    input_links: np.ndarray,
    input_weights: np.ndarray,
) -> int:
    """Write each image's fused boxes by falling score, their `counts`, and where each input box went.

    `counts` must start as 0. Returns the number of fused boxes.
    """
    n_dims = boxes.shape[1] // 2
    n_written = start = 0
    for box in range(len(input_links)):
        input_links[box, JOINED] = input_links[box, LENT] = -1
    for group in range(n_groups):
        image, stop = groups[GROUP_IMAGE, group], groups[GROUP_START, group + 1]
        if groups[GROUP_IMAGE, group + 1] == image:
            continue
        n = int64(0)
        for row in range(start, stop):
            keys[0, n], order[0, n] = -rows[row, SCORE], row
            n += links[JOINED, row] == row
            rows[row, OUTPUT_ROW] = -1
        line = sort_rows(rows, keys, order, n)
        counts[image] = n if n < max_boxes else max_boxes
        for slot in range(counts[image]):
            row = order[line, slot]
            for axis in range(n_dims):
                boxes[n_written, axis], boxes[n_written, n_dims + axis] = rows[row, X1 + axis], rows[row, X2 + axis]
            scores[n_written], labels[n_written], rows[row, OUTPUT_ROW] = rows[row, SCORE], rows[row, LABEL], slot
            n_written += 1
        for row in range(start, stop):
            for link in (JOINED, LENT):
                if links[link, row] >= 0:
                    box = int64(rows[row, INPUT])
                    input_links[box, link] = rows[links[link, row], OUTPUT_ROW]
                    input_weights[box, link] = np.ceil(min(votes[row, link], 1) * _WHOLE_WEIGHT)
        start = stop
    return n_written
