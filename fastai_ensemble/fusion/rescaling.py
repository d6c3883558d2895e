"""Before the default rule: check an image's rescaled views against its plain one, for a model may not bear rescaling.

A model that knows a class by its size renames it in a rescaled view. One that has seen its objects at one size alone
draws their boxes towards that size.
"""

import numpy as np
from numba import int64

from .._native.compiling import kernel, subkernel
from .index import AROUND, Index, begin_group, build, found, near
from .ranking import GROUP_IMAGE, JOINED
from .table import LABEL, SCORE, SOURCE, X1, X2, Y1, Y2, iou
from .viewing import PLAIN

_N_SURE, _N_RENAMED, _N_MATCHED, _LOG_RATIOS = range(4)
"""The lines of a survey: the plain view's sure boxes, those that rescaling renamed, those that a source found too, and
the sum of the logarithms of its boxes' sides over theirs."""
_OWN, _OTHER, _OTHER_LABEL, _MERIT, _MATCH = range(5)
"""What a source has in the place of a box: its best score for that label and for another, and its best match."""
_SURE, _FAINT = 0.5, 0.1
"""As shares of the plain view's best score."""
_SAME_OBJECT, _SAME_BOX = 0.5, 0.6
_MOST_RENAMED = 0.3
_SMALL_BIAS, _BIAS_OF_ONE_BOX = 0.02, 0.12
"""What is left as it is: a bias that does no harm, and twice the noise in the sides of a box."""


@subkernel
def _look_around(index: Index, rows: np.ndarray, seed: int, n_indexed: int, best: np.ndarray) -> None:
    """Fill `best` with what each source has in the place of a box."""
    for source in range(best.shape[1]):
        best[_OWN, source] = best[_OTHER, source] = best[_MERIT, source] = 0
    for hit in range(near(index, rows, seed, _SAME_OBJECT, n_indexed, AROUND)):
        row = found(index, hit)
        source, overlap, score = int64(rows[row, SOURCE]), iou(rows, seed, row), rows[row, SCORE]
        if overlap <= _SAME_OBJECT:
            continue
        if rows[row, LABEL] != rows[seed, LABEL]:
            if score > best[_OTHER, source]:
                best[_OTHER, source], best[_OTHER_LABEL, source] = score, rows[row, LABEL]
            continue
        best[_OWN, source] = max(best[_OWN, source], score)
        if overlap > _SAME_BOX and overlap * score > best[_MERIT, source]:
            best[_MERIT, source], best[_MATCH, source] = overlap * score, row


@subkernel
def _hangs_on_size(rows: np.ndarray, seed: int, scales: np.ndarray, best: np.ndarray) -> bool:
    """Whether all the views on one side of scale 1 rename a box, no unscaled one does, and the sides do not agree.

    A view that is far surer than the plain one corrects it, and does not count as renaming.
    """
    all_smaller = all_larger = True
    smaller_label = larger_label = -1.0
    for source in range(len(scales)):
        scale, other, own = abs(scales[source]), best[_OTHER, source], rows[seed, SCORE]
        renames = other > 2 * best[_OWN, source] and own / 2 < other < 2 * own and source != rows[seed, SOURCE]
        if scale < 1:
            all_smaller, smaller_label = (
                all_smaller and renames,
                best[_OTHER_LABEL, source] if renames else smaller_label,
            )
        elif scale > 1:
            all_larger, larger_label = all_larger and renames, best[_OTHER_LABEL, source] if renames else larger_label
        elif scale == 1 and renames:
            return False
    return smaller_label != larger_label and (
        (all_smaller and smaller_label >= 0) or (all_larger and larger_label >= 0)
    )


@subkernel
def _area(rows: np.ndarray, row: int) -> float:
    return (rows[row, X2] - rows[row, X1]) * (rows[row, Y2] - rows[row, Y1])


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
            if scales[int64(rows[seed, SOURCE])] != PLAIN or rows[seed, SCORE] < _SURE * top or not _area(rows, seed):
                continue
            _look_around(index, rows, seed, n_indexed, best)
            survey[_N_SURE, image, 0] += 1
            survey[_N_RENAMED, image, 0] += _hangs_on_size(rows, seed, scales, best)
            for source in range(len(scales)):
                if best[_MERIT, source]:
                    ratio = _area(rows, int64(best[_MATCH, source])) / _area(rows, seed)
                    survey[_N_MATCHED, image, source] += 1
                    survey[_LOG_RATIOS, image, source] += np.log(ratio) / 2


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
    _survey(rows, links, groups, n_groups, index, scales, np.empty((5, len(scales))), survey)
    is_rescaled, n_matched = (scales > 0) & (scales != 1), np.maximum(survey[_N_MATCHED], 1)
    renames = survey[_N_RENAMED, :, :1] > _MOST_RENAMED * survey[_N_SURE, :, :1]
    bias, slack = survey[_LOG_RATIOS] / n_matched, _SMALL_BIAS + _BIAS_OF_ONE_BOX / np.sqrt(n_matched)
    bias -= np.where(scales == PLAIN, 0, bias)[:, abs(scales) == 1].mean(1, keepdims=True)
    # Boxes that keep their size in the input grow by the inverse of the scale. Any other bias has another cause.
    most = -np.log(np.where(is_rescaled, scales, 1))
    excess = (bias - bias.clip(-slack, slack)).clip(np.minimum(most, 0), np.maximum(most, 0))
    return renames & is_rescaled, np.exp(-excess)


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
