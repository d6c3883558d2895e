"""`fuse`, for one image or for a whole set."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from ..detections import Detections, DetectionSet, checks
from ..detections.alignment import shared_catalog
from ..detections.catalog import Catalog
from ..detections.sets import offsets_of
from ..detections.single import Columns, Origin
from ..detections.vocab import shared_vocab
from ..threads import run_jobs
from .options import Options, check_options
from .sight import ALL_SEEN, with_classes, with_regions

Source = TypeVar("Source", Detections, DetectionSet)

_BOXES_PER_JOB = 16_384
"""A job's table then stays in a core's cache."""
_LEAST_BOXES_PER_JOB = 1_500
_JOBS_PER_WAVE = 64


def fuse(
    sources: Iterable[Source],
    method: str = "wbf",
    weights: Iterable[float] | None = None,
    iou_thr: float | None = None,
    skip_box_thr: float = 0.0,
    *,
    class_agnostic: bool = False,
    max_boxes: int | None = None,
    **settings: Any,
) -> Source:
    """Merge what several views or models found: a list of `Detections` into one, or of `DetectionSet`s into one.

    The result is sorted by score and does not depend on the order of the sources or of their boxes. The input is
    never changed. `result.members(i)` tells which input boxes made fused box `i`.

    Args:
        sources: The predictions for the same image or images.
        method: `'wbf'`, in which a source votes once per object and only where it could see; `'wbf_paper'`, the rule
            of Solovyev et al.; `'nms'`; `'soft_nms'`; or `'nmw'`, non-maximum weighted.
        weights: How much each source counts. Only their ratios matter, and 0 leaves a source out.
        iou_thr: Boxes that overlap by more become one. By default 0.75 for `'wbf'`, 0.55 for `'wbf_paper'` and
            `'nmw'`, and 0.5 for the others.
        skip_box_thr: Input boxes with a lower score are left out.
        class_agnostic: Whether boxes of different labels merge too, under the label of the best.
        max_boxes: Keep only this many of each image's best fused boxes.
        settings: The method's own. `'wbf'`: `reach`, `sharpness`, `strictness`, `doubt` and `decay`, as in
            docs/fusion.md. `'wbf_paper'`: `conf_type` and `allows_overflow`. `'soft_nms'`: `sigma`, `linear` and
            `min_score`.
    """
    if isinstance(sources, Detections) or not isinstance(sources, Iterable):
        raise TypeError(f"`sources` is a {type(sources).__name__}; pass a list of `Detections` or of `DetectionSet`s")
    if isinstance(sources, DetectionSet):
        raise TypeError("`sources` is one `DetectionSet`, whose images would be merged; pass a list of sets")
    listed: list[Any] = list(sources)
    if not listed:
        raise ValueError("`sources` is empty; pass at least one")
    kind = DetectionSet if isinstance(listed[0], DetectionSet) else Detections
    for position, source in enumerate(listed):
        if not isinstance(source, kind):
            raise TypeError(
                f"source {position} is a {type(source).__name__}; pass only `Detections` or only `DetectionSet`s"
            )
        if source.columns.scores is None and len(source.columns.boxes):
            raise ValueError(f"source {position} has no scores, as ground truth has none; fuse predictions")
    common = weights, skip_box_thr, class_agnostic, max_boxes
    options = check_options(len(listed), method, *common, iou_thr=iou_thr, **settings)
    return _fuse_sets(listed, options) if kind is DetectionSet else _fuse_image(listed, options)  # type: ignore[return-value]


def _refuse(culprit: Detections, place: str) -> NoReturn:
    """Say what is wrong with detections that were changed in place after their own checks."""
    try:
        checks.as_scores(culprit.columns.scores, len(checks.as_boxes(culprit.columns.boxes)))
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    raise ValueError(f"{place} holds a box that is not valid")


def _fuse_image(sources: list[Detections], options: Options) -> Detections:
    from .pipeline import InvalidBox, check_size, end_to_end, run_on_image

    size, counts, has_regions = None, [], False
    for position, source in enumerate(sources):
        if size is not None and source.size not in (None, size):
            raise ValueError(
                f"source {position} is of an image of size {source.size}, and an earlier one of {size}; fuse the "
                "detections of one image, in its own pixels"
            )
        size, has_regions = size or source.size, has_regions or source.region_array is not None
        counts.append(len(source.columns.boxes))
    check_size(sum(counts))
    vocab = shared_vocab([source.vocab for source in sources], "source")
    sight = with_regions(ALL_SEEN, [sources], [size]) if has_regions else ALL_SEEN
    try:
        output = run_on_image(end_to_end([one.columns for one in sources]), counts, options, np.float32, sight)
    except InvalidBox as error:
        _refuse(sources[error.args[0]], f"source {error.args[0]}")
    region = _shared_region([source.region_array for source in sources], options) if has_regions else None
    return Detections.wrap(Columns(*output[:3]), size, region, vocab, Origin(output.origins, counts))


def _shared_region(regions: Sequence[Any], options: Options) -> np.ndarray | None:
    """All that the sources looked at, so that a fusion of tiles can be fused again."""
    counted = [region for region, weight in zip(regions, options.weights) if weight]
    return None if any(region is None for region in counted) else np.concatenate(counted)


@dataclass(frozen=True)
class _Origins:
    """Each image's `Origin`, made when asked for."""

    links: np.ndarray
    source_offsets: np.ndarray

    def __getitem__(self, image: int) -> Origin:
        starts, stops = self.source_offsets[:, image], self.source_offsets[:, image + 1]
        return Origin(self.links[starts.sum() : stops.sum()], (stops - starts).tolist())


def _split_into_jobs(input_offsets: np.ndarray) -> list[tuple[int, int]]:
    """Runs of images with about equal numbers of boxes."""
    total, n_threads = int(input_offsets[-1]), torch.get_num_threads()
    n_jobs = max(1, min(total // _LEAST_BOXES_PER_JOB, n_threads * -(-total // (_BOXES_PER_JOB * n_threads))))
    cuts = np.searchsorted(input_offsets, np.arange(1, n_jobs) * (total / n_jobs)).tolist()
    edges = sorted({0, *cuts, len(input_offsets) - 1})
    return list(pairwise(edges))


def _fuse_sets(sources: list[DetectionSet], options: Options) -> DetectionSet:
    from .pipeline import InvalidBox, Output, check_size, end_to_end, run_kernels

    catalog = shared_catalog(sources)
    source_offsets = np.stack([source.offsets for source in sources])
    input_offsets = source_offsets.sum(0)
    input_counts = np.diff(input_offsets)
    if len(input_counts):
        check_size(int(input_counts.max()), int(input_counts.argmax()))
    has_regions = any(source.regions is not None for source in sources)
    all_sight = _class_sight(sources, catalog, options)
    output, counts = Output.empty(int(input_offsets[-1])), np.zeros(len(input_counts), np.int64)

    def work(job: tuple[int, int, int]) -> None:
        first, last, place = job
        bounds = source_offsets[:, first : last + 1]
        parts = [source.columns.take(slice(own[0], own[-1])) for source, own in zip(sources, bounds)]
        starts = bounds + (np.cumsum(bounds[:, -1] - bounds[:, 0]) - bounds[:, -1])[:, None]
        origins = output.origins[input_offsets[first] : input_offsets[last]]
        room = Output._make([*(column[place:] for column in output[:3]), origins])
        sight = all_sight
        if has_regions:
            images = [[source[image] for source in sources] for image in range(first, last)]
            sight = with_regions(sight, images, catalog.sizes[first:last])
        try:
            largest = int(input_counts[first:last].max())
            run_kernels(end_to_end(parts), starts, largest, options, room, counts[first:last], sight)
        except InvalidBox as error:
            source, image = error.args[0], first + error.args[1]
            _refuse(sources[source][image], f"source {source}, image {image}")

    # A job gets room for all its input. Closing the gaps after each wave leaves the spare memory untouched.
    jobs, n_fused = _split_into_jobs(input_offsets), 0
    for start in range(0, len(jobs), _JOBS_PER_WAVE):
        shift = n_fused - input_offsets[jobs[start][0]]
        wave = [(first, last, input_offsets[first] + shift) for first, last in jobs[start : start + _JOBS_PER_WAVE]]
        run_jobs(work, wave)
        for first, last, place in wave:
            n = int(counts[first:last].sum())
            for column in output[:3]:
                column[n_fused : n_fused + n] = column[place : place + n]
            n_fused += n
    for column in output[:3]:
        column.resize((n_fused, *column.shape[1:]), refcheck=False)
    regions = None
    if has_regions:
        per_source = (source.regions or [None] * len(source) for source in sources)
        regions = [_shared_region(own, options) for own in zip(*per_source)]
    origins = _Origins(output.origins, source_offsets)
    return DetectionSet.wrap(Columns(*output[:3]), offsets_of(counts), catalog, regions, origins)


def _class_sight(sources: list[DetectionSet], catalog: Catalog, options: Options) -> Any:
    known = [source.catalog.known_labels for source in sources]
    if options.class_agnostic or all(labels is None for labels in known):
        return ALL_SEEN
    n_labels = 1 + max(len(catalog.vocab or ()), *(int(source.columns.labels.max(initial=0)) for source in sources))
    return with_classes(ALL_SEEN, known, n_labels)
