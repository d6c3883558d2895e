"""`fuse`, for one image or for a whole set."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Unpack

import numpy as np

from .._native import on_first_use
from ..detections import Detections, DetectionSet
from ..detections.alignment import common_catalog, in_one_order
from ..detections.columns import BoxColumns, Fields, offsets_of
from ..detections.filtering import MinScore
from ..detections.painting import NO_LIMITS
from ..detections.single import Origin
from ..detections.vocab import common_vocab
from ..messages import naming
from .fields import fused_fields
from .options import Options, Settings, as_weights, make_options, of_each_source
from .viewing import Viewing, scales_of, viewing_of
from .visibility import ALL_VISIBLE, of_classes

if TYPE_CHECKING:
    from .pipeline import Output

_NO_SCORES = np.empty(0, np.float32)


def fuse[Source: (Detections, DetectionSet)](
    sources: Iterable[Source],
    method: str = "wbf",
    weights: Iterable[float] | None = None,
    iou_thr: float | None = None,
    skip_box_thr: float = 0.0,
    *,
    class_agnostic: bool = False,
    max_boxes: int | None = None,
    score_scales: Iterable[float] | None = None,
    min_score: MinScore | None = None,
    per_view: bool = False,
    **settings: Unpack[Settings],
) -> Source:
    """Merge what several views or models found: a list of `Detections` into one, or of `DetectionSet`s into one.

    The result is sorted by score and does not depend on the order of the sources or of their boxes. The input is
    never changed. `result.members(i)` tells which input boxes made fused box `i`, and `member_weights(i)` how much each
    counted. A field that all sources have is taken from the heaviest member. A mask is the members' weighted vote, on
    which sources without masks are silent; `'nms'` and `'soft_nms'` keep that of the box that they keep.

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
        score_scales: What each source's scores are first multiplied by, if some are on another scale.
        min_score: Fused boxes with a lower score are left out, as by `filter`. `'soft_nms'` has 0.001 by default.
        per_view: Whether `weights` and `score_scales` are one for each distinct view, in the order that they first
            appear, and so serve any number of models that were run on those views.
        settings: The method's own. `'wbf'`: `reach`, `sharpness`, `strictness`, `doubt` and `decay`, as in
            docs/fusion.md. `'wbf_paper'`: `conf_type` and `allows_overflow`. `'soft_nms'`: `sigma` and `linear`.
    """
    if type(sources) is not list:
        _check_collection(sources)
    listed = list(sources)
    if not listed:
        raise ValueError("`sources` is empty; pass at least one")
    kind = Detections if isinstance(listed[0], Detections) else DetectionSet
    for position, source in enumerate(listed):
        if not isinstance(source, kind):
            raise TypeError(
                f"source {position} is a {type(source).__name__}; pass only `Detections` or only `DetectionSet`s"
            )
        if source.columns.scores is None and len(source.columns.boxes):
            raise ValueError(f"source {position} has no scores, as ground truth has none; fuse predictions")
    if per_view:
        views = [source.view for source in listed]
        weights = of_each_source(weights, views, "weights")
        score_scales = of_each_source(score_scales, views, "score_scales")
    own: dict[str, object] = {"iou_thr": iou_thr, **settings}
    if method == "soft_nms" and isinstance(min_score, Real):
        own["min_score"] = min_score
    options = make_options(len(listed), method, weights, own, skip_box_thr, class_agnostic, max_boxes)
    if score_scales is not None:
        listed = list(map(_with_scaled_scores, listed, as_weights(score_scales, len(listed), "score_scales")))
    fused = _fuse_sets(listed, options) if kind is DetectionSet else _fuse_image(listed, options)  # type: ignore[arg-type]
    return fused if min_score is None else fused.filter(min_score)  # type: ignore[return-value]


def _check_collection(sources: object) -> None:
    if isinstance(sources, Detections) or not isinstance(sources, Iterable):
        raise TypeError(f"`sources` is a {type(sources).__name__}; pass a list of `Detections` or of `DetectionSet`s")
    if isinstance(sources, DetectionSet):
        raise TypeError("`sources` is one `DetectionSet`, whose images would be merged; pass a list of sets")


def _with_scaled_scores[Source: (Detections, DetectionSet)](source: Source, scale: float) -> Source:
    scaled, scores = copy.copy(source), source.columns.predicted_scores("a source")
    scaled.columns = source.columns._replace(scores=np.minimum(scores * np.float32(scale), 1))
    return scaled


def _outer_regions(sources: Sequence[Detections] | Sequence[DetectionSet]) -> np.ndarray | None:
    """`[sources, images, 4]`: the box around all that each looked at, unless all saw their images whole."""
    regions = [
        [one.region_array] if isinstance(one, Detections) else one.regions or [None] * len(one) for one in sources
    ]
    if all(own is None for of_source in regions for own in of_source):
        return None
    return np.array(
        [[NO_LIMITS if own is None else [*own[:, :2].min(0), *own[:, 2:].max(0)] for own in one] for one in regions]
    )


def _fuse(
    sources: Sequence[Detections] | Sequence[DetectionSet],
    offsets: np.ndarray,
    starts: list[int],
    vocab: list[str] | None,
    options: Options,
    viewing: Callable[[int, int], Viewing] | None,
) -> tuple[BoxColumns, Output]:
    jobs = on_first_use("fusion.jobs")
    parts = [source.columns for source in sources]
    boxes, scores, labels, fields = zip(*parts)
    inputs = boxes, [_NO_SCORES if own is None else own for own in scores], labels
    try:
        output = jobs.fuse_images(inputs, offsets, starts, options, viewing, len(vocab) if vocab else jobs.ANY_LABEL)
    except jobs.InvalidBox as error:  # It was changed in place after its own checks.
        source, image = error.source, error.image
        place = f"source {source}" + f", image {image}" * isinstance(sources[0], DetectionSet)
        with naming(place):
            parts[source].take(slice(*offsets[source, image : image + 2])).check(vocab)
        raise ValueError(f"{place} holds a label of 2**53 or more") from None
    own_fields: Fields = {}
    if any(fields):
        regions = _outer_regions(sources) if any(part.masks is not None for part in parts) else None
        own_fields = fused_fields(parts, regions, options, offsets, output.boxes, *output[3:])
    return BoxColumns(output.boxes, output.scores, output.labels, own_fields), output


def _joint_region(regions: Sequence[np.ndarray | None], options: Options) -> np.ndarray | None:
    """All that the sources looked at, so that a fusion of tiles can be fused again."""
    counted = [region for region, weight in zip(regions, options.weights) if weight]
    partial = [region for region in counted if region is not None]
    return np.concatenate(partial) if len(partial) == len(counted) else None


def _fuse_image(sources: list[Detections], options: Options) -> Detections:
    size, counts, has_regions, is_rescaled = None, [], False, False
    for position, source in enumerate(sources):
        if size is not None and source.size not in (None, size):
            raise ValueError(
                f"source {position} is of an image of size {source.size}, and an earlier one of {size}; fuse the "
                "detections of one image, in its own pixels"
            )
        size, has_regions = size or source.size, has_regions or source.region_array is not None
        is_rescaled = is_rescaled or (source.view is not None and source.view.scale != 1)
        counts.append(len(source.columns.boxes))
    vocab = common_vocab([source.vocab for source in sources], "source")
    offsets, starts = on_first_use("fusion.jobs").one_image(counts)

    def viewing(*_: int) -> Viewing:
        scales = scales_of([source.view for source in sources], options.weights)
        return viewing_of(ALL_VISIBLE, [sources] if has_regions else None, [size], scales, options.weights)

    columns, output = _fuse(sources, offsets, starts, vocab, options, viewing if has_regions or is_rescaled else None)
    region = _joint_region([source.region_array for source in sources], options) if has_regions else None
    origin = Origin(output.links, counts, output.weights)
    return Detections.wrap(columns, size, region, vocab, origin, None, None, sources[0].photo)


@dataclass(frozen=True)
class _Origins:
    """Each image's `Origin`, made when asked for."""

    links: np.ndarray
    source_offsets: np.ndarray
    weights: np.ndarray | None = None

    def __getitem__(self, image: int) -> Origin:
        starts, stops = self.source_offsets[:, image], self.source_offsets[:, image + 1]
        rows = slice(starts.sum(), stops.sum())
        return Origin(self.links[rows], (stops - starts).tolist(), None if self.weights is None else self.weights[rows])


def _fuse_sets(sources: list[DetectionSet], options: Options) -> DetectionSet:
    sources = in_one_order(sources)
    catalog, offsets = common_catalog(sources), np.stack([source.offsets for source in sources])
    has_regions = any(source.regions is not None for source in sources)
    known = [source.catalog.known_labels for source in sources]
    by_class = ALL_VISIBLE if options.class_agnostic or all(own is None for own in known) else of_classes(known)
    scales = scales_of([source.view for source in sources], options.weights)

    def viewing(first: int, last: int) -> Viewing:
        images = [[source[image] for source in sources] for image in range(first, last)] if has_regions else None
        return viewing_of(by_class, images, catalog.sizes[first:last], scales, options.weights)

    columns, output = _fuse(sources, offsets, offsets.sum(0).tolist(), catalog.vocab, options, viewing)
    per_source = (source.regions or [None] * len(source) for source in sources)
    regions = [_joint_region(own, options) for own in zip(*per_source)] if has_regions else None
    origins = _Origins(output.links, offsets, output.weights)
    return DetectionSet.wrap(columns, offsets_of(output.counts), catalog, regions, origins)
