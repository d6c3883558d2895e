"""One run of the kernels over some images: rank the boxes, apply the method, collect the result."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .index import new_index
from .options import Options
from .paper import paper_fusion
from .ranking import collect_boxes, rank_boxes
from .sight import ALL_SEEN, Sight
from .suppression import soft_suppress, suppress
from .table import N_COLUMNS
from .wbf import weighted_fusion

MAX_BOXES = 2_000_000
"""The most boxes that one image may have, over all its sources."""


Inputs = list[np.ndarray]
"""The boxes, scores and labels of all the sources, end to end and in float64."""


def end_to_end(sources: Iterable[Sequence[Any]]) -> Inputs:
    """`Inputs` from each source's boxes, scores and labels. A source without boxes may have `None` for scores."""
    boxes, scores, labels, *_ = zip(*sources)
    scores = tuple(() if own is None else own for own in scores)
    return [np.concatenate(column, dtype=np.float64) for column in (boxes, scores, labels)]


class Output(NamedTuple):
    """Room for the fused boxes, with a row for each input box."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    origins: np.ndarray
    """For each input box, image by image: the fused box that it joined, and one that it voted for as a near miss."""

    @classmethod
    def empty(cls, n: int, width: int = 4, dtype: Any = np.float32) -> "Output":
        return cls(np.empty((n, width), dtype), np.empty(n, dtype), np.empty(n, np.int64), np.empty((n, 2), np.int32))


class InvalidBox(Exception):
    """A box or score is not finite, or out of range. Its arguments are the source and the image."""


def check_size(n_boxes: int, image: int | None = None) -> None:
    if n_boxes > MAX_BOXES:
        raise ValueError(
            f"{'the image' if image is None else f'image {image}'} has {n_boxes:,} boxes, and the limit is "
            f"{MAX_BOXES:,}; drop those with low scores first, as in `found[found.scores > 0.01]`"
        )


def _apply_method(work: tuple[Any, ...], options: Options, sight: Sight, largest: int) -> None:
    own, weights = options.own, options.weights
    iou_thr, n_sources = own["iou_thr"], len(weights)
    if options.method == "wbf":
        room = np.empty((2, n_sources), np.int64), np.empty((2, n_sources))
        rule = iou_thr * (1 - own["reach"]), int(own["sharpness"]), own["strictness"], own["doubt"], own["decay"]
        weighted_fusion(*work, weights, sight, *room, iou_thr, *rule)
    elif options.method == "wbf_paper":
        chains = np.empty(len(work[0]), np.int64), np.empty(n_sources, np.int64)
        paper_fusion(*work, weights, *chains, iou_thr, own["conf_type"], own["allows_overflow"])
    elif options.method == "soft_nms":
        sigma = 0.0 if own["linear"] else own["sigma"]
        soft_suppress(*work, np.empty(2 * largest, np.int64), np.empty(2 * largest), iou_thr, sigma, own["min_score"])
    else:
        suppress(*work, iou_thr, options.method == "nmw")


def run_kernels(
    inputs: Inputs,
    starts: np.ndarray,
    largest: int,
    options: Options,
    output: Output,
    counts: np.ndarray,
    sight: Sight = ALL_SEEN,
) -> int:
    """Fuse into `output`, and return the number of fused boxes. `counts`, all 0, gets each image's.

    Source `s` has the float64 boxes `starts[s, i]` to `starts[s, i + 1]` for image `i`, which has at most `largest`.
    """
    n = len(inputs[0])
    table = np.empty((n + 1 + largest, N_COLUMNS))
    rows, staged = table[: n + 1], table[n + 1 :]
    links, groups = np.empty((2, n), np.int64), np.empty((2, n + 1), np.int64)
    index = new_index(n, largest)
    filters, sorting = (options.weights, options.skip_box_thr, options.class_agnostic, options.is_lenient), index[2:]
    n_groups = rank_boxes(*inputs, starts, *filters, staged, *sorting, rows, links, groups)
    if n_groups < 0:
        source, image = np.argwhere(starts[:, 1:] > -1 - n_groups)[0].tolist()
        raise InvalidBox(source, image)
    if not options.keeps_all:
        _apply_method((rows, links, groups, n_groups, index), options, sight, largest)
    output.origins.fill(-1)
    return collect_boxes(rows, links, groups, n_groups, options.max_boxes, *sorting, *output[:3], counts, output[3])


def run_on_image(
    inputs: Inputs,
    counts: list[int],
    options: Options,
    dtype: Any,
    sight: Sight = ALL_SEEN,
) -> Output:
    """Fuse one image, whose sources lie end to end with `counts` boxes each."""
    bounds: list[int] = []
    total = 0
    for count in counts:
        bounds += total, (total := total + count)
    output, starts = Output.empty(total, inputs[0].shape[1], dtype), np.array(bounds).reshape(-1, 2)
    n = run_kernels(inputs, starts, total, options, output, np.zeros(1, np.int64), sight)
    return Output(output.boxes[:n], output.scores[:n], output.labels[:n], output.origins)
