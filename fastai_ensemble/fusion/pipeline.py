"""One run of the kernels over some images: rank the boxes, apply the method, collect the result."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .index import FAILED_IMAGE, MAX_PAIRS, MAX_PAIRS_PER_BOX, Index, new_index
from .options import Options
from .paper import paper_fusion
from .ranking import GROUP_START, collect_boxes, rank_boxes
from .rescaling import check_rescaled, resize_boxes
from .seams import link_pieces, mend_seams
from .suppression import soft_suppress, suppress
from .table import N_COLUMNS
from .viewing import Viewing
from .visibility import Visibility
from .wbf import weighted_fusion

ANY_LABEL = 2**53
Inputs = Sequence[Sequence[np.ndarray]]
"""Every source's boxes, every source's scores, and every source's labels."""
Work = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int, Index]
"""What every method works on: the table, each row's links and its weights in them, the groups, their number, and the
index."""


class Output(NamedTuple):
    """The fused boxes, and where each input box went. Until it is trimmed, it has a row for each input box."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    """The number of fused boxes in each image."""
    links: np.ndarray
    """`[inputs, 2]`, image by image, as in an `Origin`."""
    weights: np.ndarray


class InvalidBox(Exception):
    """A box, score or label is not finite, or out of range."""

    def __init__(self, source: int, image: int) -> None:
        self.source, self.image = source, image


class Pile(Exception):
    """So many boxes overlap each other that comparing them would take quadratic time."""

    def __init__(self, image: int) -> None:
        self.image = image

    def explain(self, name: str) -> ValueError:
        return ValueError(
            f"{name} has thousands of boxes on one spot: the limit is {MAX_PAIRS:,} overlapping pairs, and "
            f"{MAX_PAIRS_PER_BOX} more for each box. Drop the faint ones with `skip_box_thr`, or thin each source "
            "first with `fuse([source], 'nms', iou_thr=0.7)`"
        )


def _default_rule(work: Work, own: Mapping[str, float], weights: np.ndarray, visibility: Visibility) -> None:
    """`weights` is `[images, sources]`, or has one row for all."""
    (rows, links, _, groups, n_groups, _), n_sources = work, weights.shape[1]
    has_regions = len(visibility.windows) > 0
    if has_regions:
        notes = np.empty((3, len(rows)), np.int64)
        mend_seams(*work, visibility, np.empty((len(rows), 4)), notes, np.full(n_sources, -1))
    voters, values = np.empty((2, n_sources), np.int64), np.empty((2, n_sources))
    rule = own["iou_thr"] * (1 - own["reach"]), own["sharpness"], own["strictness"], own["doubt"], own["decay"]
    weighted_fusion(*work, weights, visibility, voters, values, own["iou_thr"], *rule)
    if has_regions:
        link_pieces(links, notes, groups[GROUP_START, n_groups])


def _other_method(work: Work, options: Options, largest: int) -> None:
    own, weights = options.settings, options.weights
    iou_thr, n_sources = own["iou_thr"], len(weights)
    if options.method == "wbf_paper":
        chains = np.empty(len(work[0]), np.int64), np.empty(n_sources, np.int64)
        paper_fusion(*work, weights, *chains, iou_thr, int(own["conf_type"]), bool(own["allows_overflow"]))
    elif options.method == "soft_nms":
        sigma = 0.0 if own["linear"] else own["sigma"]
        soft_suppress(*work, np.empty(2 * largest, np.int64), np.empty(2 * largest), iou_thr, sigma, own["min_score"])
    else:
        suppress(*work, iou_thr, options.method == "nmw")


def run_kernels(
    inputs: Inputs,
    offsets: np.ndarray,
    largest: int,
    n_labels: int,
    options: Options,
    viewing: Viewing,
    output: Output,
) -> int:
    """Fuse into `output`, whose `counts` must be 0, and return the number of fused boxes.

    Args:
        offsets: `[sources, images + 1]`, whose differences are each source's number of boxes in each image.
        largest: The most boxes that any image has.
        n_labels: Every label must be below this.
    """
    dtype = np.float64 if options.is_lenient else None
    boxes, scores = np.concatenate(inputs[0], dtype=dtype), np.concatenate(inputs[1], dtype=dtype)
    labels, n = np.concatenate(inputs[2], dtype=dtype), len(boxes)
    table, votes = np.empty((n + 1 + largest, N_COLUMNS)), np.empty((n, 2), np.float32)
    rows, staged = table[: n + 1], table[n + 1 :]
    links, groups, index = np.empty((2, n), np.int64), np.empty((2, n + 1), np.int64), new_index(n, largest)
    _, _, keys, order, state = index
    weights = options.weights[None] if viewing.trust is None else options.weights * viewing.trust

    def rank(class_agnostic: bool) -> int:
        filters = weights, options.skip_box_thr, class_agnostic, options.is_lenient, n_labels
        n_groups = rank_boxes(boxes, scores, labels, offsets, *filters, staged, keys, order, rows, links, votes, groups)
        if n_groups < 0:
            raise InvalidBox(*divmod(-1 - n_groups, offsets.shape[1]))
        return n_groups

    if viewing.scales is not None and viewing.sizes is not None:
        renames, factors = check_rescaled(rows, links, groups, rank(True), index, viewing.scales, len(viewing.sizes))
        weights = weights if options.class_agnostic else weights * ~renames
        boxes = resize_boxes(boxes, offsets, factors, viewing.sizes) if (factors != 1).any() else boxes
        state[:] = 0
    n_groups = rank(options.class_agnostic)
    work = rows, links, votes, groups, n_groups, index
    if options.method != "wbf":
        _other_method(work, options, largest)
    elif not options.keeps_all:
        _default_rule(work, options.settings, weights, viewing.visibility)
    if state[FAILED_IMAGE]:
        raise Pile(int(state[FAILED_IMAGE]) - 1)
    return collect_boxes(rows, links, votes, groups, n_groups, options.max_boxes, keys, order, *output)
