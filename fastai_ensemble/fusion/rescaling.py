"""Before the default rule: check an image's rescaled views against its plain one, for a model may not bear rescaling.

A model that knows a class by its size renames it in a rescaled view. One that has seen its objects at one size alone
draws their boxes towards that size.
"""

import numpy as np
from numba import int64

from .._native.compiling import kernel
from .index import AROUND, Index, begin_group, build, found, near
from .ranking import GROUP_IMAGE, JOINED
from .table import LABEL, SCORE, SOURCE, X1, X2, Y1, Y2, iou
from .viewing import PLAIN

_N_SURE, _N_RENAMED, _N_MATCHED, _LOG_RATIOS = range(4)
"""The lines of a survey: the plain view's sure boxes, those that rescaling renamed, those that a source found too, and
the sum of the logarithms of its boxes' sides over theirs."""
_OWN, _OTHER, _MERIT, _MATCH = range(4)
_SURE, _FAINT = 0.5, 0.1
"""As shares of the plain view's best score."""
_SAME_OBJECT, _SAME_BOX = 0.5, 0.6
_MOST_RENAMED = 0.3
_SMALL_BIAS, _BIAS_OF_ONE_BOX = 0.02, 0.12
"""What is left as it is: a bias that does no harm, and twice the noise in the sides of a box."""


@kernel
def _survey(
    rows: np.ndarray,
    links: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    scales: np.ndarray,
    best: np.ndarray,
    survey: np.ndarray,
) -> None:
    for group in range(n_groups):
        image, (start, stop), top = groups[GROUP_IMAGE, group], begin_group(index, groups, group), 0.0
        for row in range(start, stop):
            top = max(top, rows[row, SCORE] * (scales[int64(rows[row, SOURCE])] == PLAIN))
        for row in range(start, stop):
            links[JOINED, row] = row if rows[row, SCORE] >= _FAINT * top else -1
        n_indexed = build(index, rows, links[JOINED], start, stop)
        for seed in range(start, stop if top else start):
            if scales[int64(rows[seed, SOURCE])] != PLAIN or rows[seed, SCORE] < _SURE * top:
                continue
            for source in range(len(scales)):
                best[_OWN, source] = best[_OTHER, source] = best[_MERIT, source] = 0
            for hit in range(near(index, rows, seed, _SAME_OBJECT, n_indexed, AROUND)):
                row = found(index, hit)
                source, overlap = int64(rows[row, SOURCE]), iou(rows, seed, row)
                line = _OWN if rows[row, LABEL] == rows[seed, LABEL] else _OTHER
                best[line, source] = max(best[line, source], rows[row, SCORE] * (overlap > _SAME_OBJECT))
                if line == _OWN and overlap > _SAME_BOX and overlap * rows[row, SCORE] > best[_MERIT, source]:
                    best[_MERIT, source], best[_MATCH, source] = overlap * rows[row, SCORE], row

            # A class that hangs on size is renamed by all the views on one side of scale 1, and by no other.
            n_smaller = n_larger = n_renaming = direction = 0
            area = (rows[seed, X2] - rows[seed, X1]) * (rows[seed, Y2] - rows[seed, Y1])
            for source in range(len(scales)):
                scale = abs(scales[source])
                n_smaller, n_larger = n_smaller + (scale < 1), n_larger + (scale > 1)
                renames = best[_OTHER, source] > max(2 * best[_OWN, source], _SURE * rows[seed, SCORE])
                if renames and scale == scale and source != rows[seed, SOURCE]:
                    n_renaming, direction = n_renaming + 1, direction + (scale > 1) - (scale < 1)
                if best[_MERIT, source] and area:
                    row = int64(best[_MATCH, source])
                    own_area = (rows[row, X2] - rows[row, X1]) * (rows[row, Y2] - rows[row, Y1])
                    survey[_N_MATCHED, image, source] += 1
                    survey[_LOG_RATIOS, image, source] += np.log(own_area / area) / 2
            survey[_N_SURE, image, 0] += 1
            is_one_side = n_renaming == abs(direction) == (n_larger if direction > 0 else n_smaller)
            survey[_N_RENAMED, image, 0] += n_renaming > 0 and is_one_side


def check_rescaled(
    rows: np.ndarray,
    links: np.ndarray,
    groups: np.ndarray,
    n_groups: int,
    index: Index,
    scales: np.ndarray,
    n_images: int,
) -> tuple[np.ndarray, np.ndarray]:
    """`[images, sources]` flags for the views that name classes by size, and the factors that mend their boxes' sides.

    The table must be ranked with no regard to labels. `scales` is that of `Viewing`.
    """
    survey = np.zeros((4, n_images, len(scales)))
    _survey(rows, links, groups, n_groups, index, scales, np.empty((4, len(scales))), survey)
    is_rescaled, n_matched = (scales > 0) & (scales != 1), np.maximum(survey[_N_MATCHED], 1)
    bias, slack = survey[_LOG_RATIOS] / n_matched, _SMALL_BIAS + _BIAS_OF_ONE_BOX / np.sqrt(n_matched)
    renames = survey[_N_RENAMED, :, :1] > _MOST_RENAMED * survey[_N_SURE, :, :1]
    return renames & is_rescaled, np.exp((bias.clip(-slack, slack) - bias) * is_rescaled)


def resize_boxes(boxes: np.ndarray, offsets: np.ndarray, factors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sources' `boxes`, end to end, with their sides scaled by `[images, sources]` `factors`.

    An edge at that of its image, of `[images, 2]` `sizes`, is the image's doing and stays.
    """
    counts = np.diff(offsets).ravel()
    ends = np.tile(sizes, (len(offsets), 2)).repeat(counts, 0)
    centres = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
    resized = (centres + (boxes - centres) * factors.T.ravel().repeat(counts)[:, None]).clip(0, ends)
    stays = (boxes < 1) | (boxes > ends - 1) | (factors.T.ravel() == 1).repeat(counts)[:, None]
    resized = np.where(stays, boxes, resized).astype(boxes.dtype)
    return np.where((resized[:, 2:] >= resized[:, :2]).all(1, keepdims=True), resized, boxes)
