"""The calls of the ensemble-boxes package on our kernels: change the import, and keep the rest.

Each takes, for one image, a list with every model's boxes, one with their scores and one with their labels, and returns
arrays of boxes, scores and labels. docs/fusion.md lists the faults of that package that these calls do not share.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from .detections import checks
from .detections.checks import Numbers
from .fusion.jobs import fuse_images, one_image
from .fusion.options import MAX, RESCALED_MAX, Options, as_weights, make_options
from .fusion.pipeline import InvalidBox

__all__ = [
    "nms",
    "non_maximum_weighted",
    "soft_nms",
    "weighted_boxes_fusion",
    "weighted_boxes_fusion_1d",
    "weighted_boxes_fusion_3d",
]

PerModel = Sequence[Numbers]
Weights = Sequence[float] | None
Settings = dict[str, object]
Fused = tuple[np.ndarray, np.ndarray, np.ndarray]

_LEAST_WEIGHT = 1e-100
"""ensemble-boxes keeps the boxes of a model of weight 0, and counts them as votes."""


def _options(n_models: int, method: str, weights: Weights, settings: Settings, skip_box_thr: float = 0.0) -> Options:
    if not n_models:
        raise ValueError("the lists are empty; pass the boxes of at least one model")
    if weights is not None:
        weights = [weight or _LEAST_WEIGHT for weight in as_weights(weights, n_models)]
    return make_options(n_models, method, weights, settings, skip_box_thr, is_lenient=True)


def _read_model(model: int, boxes: Numbers, scores: Numbers, labels: Numbers, width: int) -> Fused:
    if not (type(boxes) is np.ndarray and type(scores) is np.ndarray and type(labels) is np.ndarray):
        named = zip((boxes, scores, labels), ("boxes", "scores", "labels"))
        boxes, scores, labels = (checks.as_array(values, f"{name} of model {model}") for values, name in named)
    if not boxes.size:
        boxes = boxes.reshape(0, width)
    if boxes.shape[1:] != (width,) or not scores.shape == labels.shape == boxes.shape[:1]:
        raise ValueError(
            f"model {model} has boxes of shape {boxes.shape}, scores of shape {scores.shape} and labels of shape "
            f"{labels.shape}; pass [N, {width}] boxes with a score and a label each"
        )
    return boxes, scores, labels


def _refuse(model: int, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> NoReturn:
    checks.as_scores(scores, len(scores), f"scores_list[{model}]")
    if np.isnan(labels).any():
        raise ValueError(f"`labels_list[{model}]` holds NaN; pass whole numbers")
    row = np.isfinite(boxes.astype(np.float32)).all(1).argmin()
    raise ValueError(
        f"`boxes_list[{model}][{row}]` is {boxes[row].tolist()}; remove the boxes that hold NaN or infinity"
    )


def _run(boxes_list: PerModel, scores_list: PerModel, labels_list: PerModel, options: Options, width: int = 4) -> Fused:
    if not len(boxes_list) == len(scores_list) == len(labels_list):
        raise ValueError(
            f"there are boxes for {len(boxes_list)} models, scores for {len(scores_list)} and labels for "
            f"{len(labels_list)}; give the three lists one entry per model"
        )
    models = [_read_model(model, *own, width) for model, own in enumerate(zip(boxes_list, scores_list, labels_list))]
    inputs = list(zip(*models))
    offsets, starts = one_image(list(map(len, inputs[0])))
    try:
        return fuse_images(inputs, offsets, starts, options)[:3]
    except InvalidBox as error:
        _refuse(error.source, *models[error.source])


def _paper(
    lists: tuple[PerModel, PerModel, PerModel],
    width: int,
    weights: Weights,
    iou_thr: float,
    skip_box_thr: float,
    conf_type: str,
    allows_overflow: bool,
) -> Fused:
    settings: Settings = {"iou_thr": iou_thr, "conf_type": conf_type, "allows_overflow": allows_overflow}
    options = _options(len(lists[0]), "wbf_paper", weights, settings, skip_box_thr)
    if width == 6 and options.settings["conf_type"] == MAX:  # In 3D alone, ensemble-boxes rescales this by the votes.
        options = options._replace(settings={**options.settings, "conf_type": RESCALED_MAX})
    boxes, scores, labels = _run(*lists, options, width)
    return boxes, scores, labels.astype(np.float64)


def weighted_boxes_fusion(
    boxes_list: PerModel,
    scores_list: PerModel,
    labels_list: PerModel,
    weights: Weights = None,
    iou_thr: float = 0.55,
    skip_box_thr: float = 0.0,
    conf_type: str = "avg",
    allows_overflow: bool = False,
) -> Fused:
    """Weighted boxes fusion of one image, as in the paper. Returns arrays of boxes, scores and labels, best first.

    Args:
        boxes_list: For each model, its `[N, 4]` boxes `x1, y1, x2, y2`, in any unit.
        scores_list: For each model, its `[N]` scores.
        labels_list: For each model, its `[N]` labels.
        weights: How much each model counts.
        iou_thr: Boxes that overlap by more become one.
        skip_box_thr: Boxes with a lower score are left out.
        conf_type: How a fused box is scored: `'avg'`, `'max'`, `'box_and_model_avg'` or `'absent_model_aware_avg'`.
        allows_overflow: Whether more boxes than models in a cluster can take its score past 1.
    """
    return _paper((boxes_list, scores_list, labels_list), 4, weights, iou_thr, skip_box_thr, conf_type, allows_overflow)


def weighted_boxes_fusion_1d(
    boxes_list: PerModel,
    scores_list: PerModel,
    labels_list: PerModel,
    weights: Weights = None,
    iou_thr: float = 0.55,
    skip_box_thr: float = 0.0,
    conf_type: str = "avg",
    allows_overflow: bool = False,
) -> Fused:
    """`weighted_boxes_fusion` of spans `x1, x2`."""
    return _paper((boxes_list, scores_list, labels_list), 2, weights, iou_thr, skip_box_thr, conf_type, allows_overflow)


def weighted_boxes_fusion_3d(
    boxes_list: PerModel,
    scores_list: PerModel,
    labels_list: PerModel,
    weights: Weights = None,
    iou_thr: float = 0.55,
    skip_box_thr: float = 0.0,
    conf_type: str = "avg",
    allows_overflow: bool = False,
) -> Fused:
    """`weighted_boxes_fusion` of boxes `x1, y1, z1, x2, y2, z2`."""
    return _paper((boxes_list, scores_list, labels_list), 6, weights, iou_thr, skip_box_thr, conf_type, allows_overflow)


def non_maximum_weighted(
    boxes_list: PerModel,
    scores_list: PerModel,
    labels_list: PerModel,
    weights: Weights = None,
    iou_thr: float = 0.55,
    skip_box_thr: float = 0.0,
) -> Fused:
    """Keep the best box's score, and average its cluster's boxes by their scores and their overlaps with it.

    The arguments are those of `weighted_boxes_fusion`.
    """
    options = _options(len(boxes_list), "nmw", weights, {"iou_thr": iou_thr}, skip_box_thr)
    boxes, scores, labels = _run(boxes_list, scores_list, labels_list, options)
    return boxes, scores, labels.astype(np.float64)


def _suppress(lists: tuple[PerModel, PerModel, PerModel], method: str, weights: Weights, settings: Settings) -> Fused:
    options = _options(len(lists[0]), method, weights, settings)
    if weights is not None:  # These two divide the weights among the models.
        options = options._replace(weights=options.weights / options.weights.sum())
    boxes, scores, labels = _run(*lists, options)
    by_label = labels.argsort(kind="stable")
    return boxes[by_label], scores[by_label], labels[by_label]


def nms(boxes: PerModel, scores: PerModel, labels: PerModel, iou_thr: float = 0.5, weights: Weights = None) -> Fused:
    """Non-maximum suppression, sorted by label and then by score.

    `boxes`, `scores` and `labels` have an entry for each model. The rest is as in `weighted_boxes_fusion`.
    """
    return _suppress((boxes, scores, labels), "nms", weights, {"iou_thr": iou_thr})


def soft_nms(
    boxes: PerModel,
    scores: PerModel,
    labels: PerModel,
    method: int = 2,
    iou_thr: float = 0.5,
    sigma: float = 0.5,
    thresh: float = 0.001,
    weights: Weights = None,
) -> Fused:
    """Soft-NMS, which lowers the scores of overlapping boxes where `nms` drops them.

    Args:
        method: 1 for linear decay above `iou_thr`, 2 for Gaussian decay, or 3 for plain NMS.
        sigma: The width of the Gaussian.
        thresh: Boxes whose scores decay to this are dropped.

    `boxes`, `scores`, `labels` and `weights` are as in `nms`.
    """
    if method not in (1, 2, 3):
        raise ValueError(f"`method` is {method!r}; pass 1 for linear decay, 2 for Gaussian, or 3 for plain NMS")
    if method == 3:
        return nms(boxes, scores, labels, iou_thr, weights)
    settings: Settings = {"iou_thr": iou_thr, "linear": method == 1, "sigma": sigma, "min_score": thresh}
    return _suppress((boxes, scores, labels), "soft_nms", weights, settings)
