"""Searching the method, its settings and the source weights, with a gain measured out of fold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..detections import DetectionSet
from ..detections.evaluation import IouType
from ..fusion import fuse
from .scoring import METRICS, Metric, Scorer, as_sources
from .trials import TRIED_THRESHOLDS, Judge, Params, Trials

# How many standard errors a change must gain to be taken. Dropping a source or a method is seldom right by a little.
_SETTING_ERRORS, _DRASTIC_ERRORS = 1.5, 2.5
_TOTAL_ERRORS = 2.0
"""What all the changes together must gain. It is high since they are the best of many tries."""
# Each keeps the least overlap for a vote near 0.6. The higher `iou_thr`, the more voters stay as runners-up.
_OVERLAPS: list[Params] = [
    {"iou_thr": 0.55, "reach": 0.2},
    {"iou_thr": 0.85, "reach": 0.3},
    {"iou_thr": 0.95, "reach": 0.37},
    {"iou_thr": 0.99, "reach": 0.4},
]
_SETTINGS: dict[str, list[Any]] = {"doubt": [0.01, 0.1], "strictness": [1, 3], "sharpness": [24], "decay": [0.7, 2.5]}
_OTHER_METHODS: list[Params] = [
    {"method": "wbf_paper", "iou_thr": 0.55},
    {"method": "wbf_paper", "iou_thr": 0.7},
    {"method": "wbf_paper", "iou_thr": 0.55, "conf_type": "max"},
    {"method": "soft_nms", "sigma": 0.5},
    {"method": "soft_nms", "sigma": 1.0},
    {"method": "nmw", "iou_thr": 0.55},
    {"method": "nms", "iou_thr": 0.6},
]


@dataclass(frozen=True)
class TunedFusion:
    """The outcome of `tune_fusion`. Scores are in [0, 1], unless the metric is your own."""

    params: Params
    """Arguments for `fuse`, `tta_wbf` and `ensemble_wbf`, made of plain JSON values."""
    metric: str
    gain: float
    """What tuning gains over the default settings, on images that it was not tuned on. 0 if the default was kept."""
    default_score: float
    """The score of `fuse` at its defaults."""
    best_source_score: float
    """The score of the best source alone."""

    def __repr__(self) -> str:
        verdict = f"tuning {self.gain:+.4f} out of fold" if self.gain else "no sure gain from tuning"
        return (
            f"{METRICS.get(self.metric, self.metric)}: best source {self.best_source_score:.4f}, default fusion "
            f"{self.default_score:.4f}, {verdict}\nparams = {self.params}"
        )


def _reweighted(params: Params, source: int, factor: float) -> Params:
    return params | {
        "weights": [weight * factor if own == source else weight for own, weight in enumerate(params["weights"])]
    }


def _score_scales(sources: list[DetectionSet]) -> list[float] | None:
    """What brings each source's highest scores up to those of the most confident, if any is far below it."""
    scores = [source.columns.predicted_scores("a source") for source in sources]
    tops = np.array(
        [np.sort(own)[-1 - len(source) // 10 :][0] if own.any() else 0 for own, source in zip(scores, sources)]
    )
    scales = [round(float(tops.max() / top), 2) if 0 < top < 0.8 * tops.max() else 1.0 for top in tops]
    return scales if max(scales) > 1 else None


def search_settings(judge: Judge, default: Params, sources: list[DetectionSet]) -> Params:
    """A short coordinate search. Most trials start from the same point, so that the folds can reuse them."""
    positions, default = range(len(sources)), judge.thresholded(default)
    base = default
    solo = np.array([judge.score(base | {"weights": [float(own == one) for own in positions]}) for one in positions])
    if scales := _score_scales(sources):
        base = judge.best(base, [base | {"score_scales": scales}], _SETTING_ERRORS)
    for source in solo.argsort(kind="stable")[:-1].tolist():
        base = judge.best(base, [_reweighted(base, source, 0)], _DRASTIC_ERRORS)
    mended = base
    base = judge.best(base, [base | overlap for overlap in _OVERLAPS], _SETTING_ERRORS)

    # Each further setting alone, then all that helped together. Weights follow the sources' own scores.
    shortfall = 1 - solo / max(solo.max(), 1e-9)
    by_merit = [np.maximum(0.1, np.exp(-steepness * shortfall)).round(1) * base["weights"] for steepness in (5, 20)]
    axes: dict[str, list[Any]] = {**_SETTINGS, "weights": [weights.tolist() for weights in by_merit]}
    steps = [judge.best(base, [base | {name: one} for one in values], _SETTING_ERRORS) for name, values in axes.items()]
    together = base | {name: step[name] for name, step in zip(axes, steps) if step is not base}
    tuned = judge.best(base, [together, *steps], 0)
    tuned = judge.thresholded(judge.best(tuned, [mended | method for method in _OTHER_METHODS], _DRASTIC_ERRORS))
    mended = judge.best(default, [mended], _TOTAL_ERRORS)
    return judge.best(mended, [tuned], _TOTAL_ERRORS)


def for_any_models(params: Params, sources: list[DetectionSet]) -> Params:
    """`params`, marked as being for each view if they treat views differently, and so fit for an ensemble too."""
    views = [source.view for source in sources]
    are_alike = len(set(params["weights"])) == 1 and "score_scales" not in params
    return params if are_alike or None in views or len(set(views)) < len(views) else params | {"per_view": True}


def tune_fusion(
    sources: Iterable[DetectionSet],
    targs: DetectionSet,
    metric: Metric = "map",
    score_thr: float | None = None,
    n_folds: int = 5,
    seed: int = 0,
    max_dets: int | None = None,
    iou_type: IouType = "bbox",
) -> TunedFusion:
    """Search the fusion method, its settings and the source weights. Use it as `fuse(sources, **result.params)`.

    The search is repeated without each of `n_folds` parts of the images and scored on that part. That is the gain
    reported, and unless it is above 0 the default settings are returned. A harmful source gets the weight 0.

    Args:
        sources: A set of predictions for each view or model, as `tta_preds` gives them.
        targs: The truth for the same images.
        metric: `'map'`, `'ap50'`, `'f1'` at an IoU of 0.5, or a function of `(preds, targs)` that is higher for better
            boxes. That is called some thousand times, on parts of the images.
        score_thr: `'f1'` and a function get the boxes from this score up. By default the best threshold is found too,
            and is the `min_score` of `params`.
        n_folds: The number of those parts, from 3 to 10.
        seed: The seed of the split into folds.
        max_dets: As in `mean_ap`.
        iou_type: `'segm'` scores the masks.
    """
    listed = as_sources(sources, targs)
    scorer = Scorer(targs, metric, score_thr, max_dets, iou_type)
    listed, default = scorer.trimmed(listed), {"method": "wbf", "weights": [1.0] * len(listed)}
    trials = Trials(lambda params: fuse(listed, **params), scorer, n_folds, seed)
    fitted, per_fold = trials.cross_validate(lambda judge: search_settings(judge, default, listed))
    judge = Judge(trials, n_folds)
    baseline = judge.thresholded(default)
    gain = max(0.0, trials.held_out_gain(per_fold, default)) if fitted != baseline else 0.0
    alone = [
        source.filter(one) for source in listed for one in (TRIED_THRESHOLDS if scorer.tries_thresholds else [None])
    ]
    params = for_any_models(judge.finished(fitted if gain else baseline), listed)
    return TunedFusion(params, scorer.name, gain, judge.score(baseline), float(np.nanmax([*map(scorer, alone)])))
