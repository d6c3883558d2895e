"""`learn.tta_find`, which is to test-time augmentation what `lr_find` is to training."""

from numbers import Integral, Real

import numpy as np
from fastai.learner import Learner
from fastcore.basics import patch

from ..adapters import Decode
from ..data.internals import Loader
from ..detections import DetectionSet
from ..detections.evaluation import IouType, check_iou_type
from ..tuning.plan import TTAPlan, candidate_views, find_plan
from ..tuning.scoring import Metric, Scorer, check_metric
from ..tuning.trials import MIN_IMAGES, check_images
from ..views import MAX_VIEWS, SingleView, ViewsLike, as_views
from .inference import Inference
from .runs import Errors


def _labelled(targs: DetectionSet | None) -> DetectionSet:
    if targs is None:
        raise ValueError("the images have no labels to score views on; pass `ds_idx=` or `dl=` for some that have")
    return targs


@patch
def tta_find(
    self: Learner,
    max_passes: float = 6,
    ds_idx: int = 1,
    dl: Loader = None,
    views: ViewsLike = None,
    metric: Metric = "map",
    score_thr: float | None = None,
    max_images: int | None = 300,
    show_plot: bool = True,
    decode: Decode | None = None,
    errors: Errors = "raise",
    seed: int = 0,
    iou_type: IouType = "bbox",
) -> TTAPlan:
    """Choose views and fusion settings on labelled images. Use it as `learn.tta_wbf(**plan.params)`.

    Each candidate view is run once. The gain that is reported is measured on folds that the choice did not see, and
    unless it is above 0 the plan is plain inference.

    Args:
        max_passes: The most forward passes that an image may take, on average.
        views: The candidates, besides the plain view. By default, the six of `Views()`, the two upside-down flips, and
            tiles if the model shrinks the images a lot.
        metric: As in `tune_fusion`, with `score_thr`.
        max_images: Of a larger set, this many images are drawn. `None` takes all.
        show_plot: Whether to plot the gain against the seconds.
        seed: The seed for drawing those images, and for splitting them into folds.
        iou_type: `'segm'` scores the masks.

    The other arguments are those of `tta_wbf`.
    """
    if isinstance(max_passes, bool) or not isinstance(max_passes, Real):
        raise TypeError(f"`max_passes` is {max_passes!r}; pass a number")
    if not 1 <= max_passes <= MAX_VIEWS:
        raise ValueError(f"`max_passes` is {max_passes}; pass a number from 1 to {MAX_VIEWS:,}")
    if max_images is not None and (not isinstance(max_images, Integral) or max_images < MIN_IMAGES):
        raise ValueError(f"`max_images` is {max_images!r}; pass a whole number from {MIN_IMAGES} up, or None for all")
    check_metric(metric, score_thr)
    check_iou_type(iou_type)
    plain = Inference(self, ds_idx, dl, decode=decode)
    indices = np.sort(np.random.default_rng(seed).permutation(len(plain.run.source))[:max_images]).tolist()
    check_images(len(indices))

    # A few images first, which show whether there are labels and how far the model shrinks them.
    _, ((first,), targs) = plain.run_all("skip", indices[:3])
    if len(first):
        _labelled(targs)
    if views is None:
        zoom, size = max(((one.zoom or 1, one.size or (1, 1)) for one in first), default=(1, (1, 1)))
        views = candidate_views(max_passes, size, zoom)
    inference = Inference(self, ds_idx, dl, None, list(dict.fromkeys([SingleView(), *as_views(views)])), decode)
    outcome, (sources, targs) = inference.run_all(errors, indices)
    outcome.deliver((sources, targs))
    check_images(len(sources[0]))
    scorer = Scorer(_labelled(targs), metric, score_thr, iou_type=iou_type)
    plan = find_plan(scorer.trimmed(sources), scorer, outcome.seconds, max_passes, seed)
    if show_plot:
        plan.plot()
    return plan
