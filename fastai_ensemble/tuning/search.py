"""Searching the method, its settings and the source weights, with a gain measured out of fold."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations
from operator import itemgetter
from typing import Any

import numpy as np
from fastprogress.fastprogress import progress_bar

from ..detections import DetectionSet
from ..fusion import fuse
from .scoring import METRICS, Scorer, as_sources

Params = dict[str, Any]
Score = Callable[[Params], np.ndarray]
"""The score of some settings on the images being tuned on, followed by their scores without each fold of those."""

_MIN_IMAGES = 10
# How many standard errors a change must gain to be taken. Dropping a source or a method is seldom right by a little.
_SETTING_ERRORS, _DRASTIC_ERRORS = 0.7, 2.5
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
    """The outcome of `tune_fusion`. Scores are in [0, 1]."""

    params: Params
    """Arguments for `fuse` and `tta_wbf`, made of plain JSON values."""
    metric: str
    gain: float
    """What tuning gains over the default settings, on images that it was not tuned on. 0 if the default was kept."""
    default_score: float
    best_source_score: float

    def __repr__(self) -> str:
        verdict = f"tuning {self.gain:+.4f} out of fold" if self.gain else "nothing beat the default"
        return (
            f"{METRICS[self.metric]}: best source {self.best_source_score:.4f}, default fusion "
            f"{self.default_score:.4f}, {verdict}\nparams = {self.params}"
        )


def _best(score: Score, current: Params, rivals: Iterable[Params], errors: float) -> Params:
    """The rival whose gain over `current` is furthest above that many standard errors, if any is."""

    def sure_gain(params: Params) -> float:
        gain, *jackknife = score(params) - score(current)
        return gain - errors * np.std(jackknife) * np.sqrt(len(jackknife) - 1)

    return max([current, *rivals], key=sure_gain)


def _reweighted(params: Params, source: int, factor: float) -> Params:
    return params | {
        "weights": [weight * factor if own == source else weight for own, weight in enumerate(params["weights"])]
    }


def _search(score: Score, default: Params) -> Params:
    """A short coordinate search. Most trials start from the same point, so that the folds can reuse them."""
    sources = range(len(default["weights"]))
    solo = np.array([score(default | {"weights": [float(own == source) for own in sources]})[0] for source in sources])
    base = default
    for source in solo.argsort(kind="stable")[:-1].tolist():
        base = _best(score, base, [_reweighted(base, source, 0)], _DRASTIC_ERRORS)
    base = _best(score, base, [base | overlap for overlap in _OVERLAPS], _SETTING_ERRORS)

    # Each further setting alone, then all that helped together. Weights follow the sources' own scores.
    shortfall = 1 - solo / max(solo.max(), 1e-9)
    by_merit = [np.maximum(0.1, np.exp(-steepness * shortfall)).round(1) * base["weights"] for steepness in (5, 20)]
    axes: dict[str, list[Any]] = {**_SETTINGS, "weights": [weights.tolist() for weights in by_merit]}
    steps = [
        _best(score, base, [base | {name: one} for one in values], _SETTING_ERRORS) for name, values in axes.items()
    ]
    together = base | {name: step[name] for name, step in zip(axes, steps) if step is not base}
    tuned = _best(score, base, [together, *steps], 0)
    weights = {"weights": base["weights"]}
    return _best(score, tuned, [method | weights for method in _OTHER_METHODS], _DRASTIC_ERRORS)


def tune_fusion(
    sources: Iterable[DetectionSet],
    targs: DetectionSet,
    metric: str = "map",
    score_thr: float = 0.5,
    n_folds: int = 5,
    seed: int = 0,
    max_dets: int | None = None,
) -> TunedFusion:
    """Search the fusion method, its settings and the source weights. Use it as `fuse(sources, **result.params)`.

    The search is repeated without each of `n_folds` parts of the images and scored on that part. That is the gain
    reported, and unless it is above 0 the default settings are returned. A harmful source gets the weight 0.

    Args:
        sources: A set of predictions for each view or model, as `tta_preds` gives them.
        targs: The truth for the same images.
        metric: `'map'`, `'ap50'`, or `'f1'` of the boxes from `score_thr` up, matched at an IoU of 0.5.
        seed: The seed of the split into folds.
        max_dets: As in `mean_ap`.
    """
    listed = as_sources(sources, targs)
    scorer, n_images = Scorer(targs, metric, score_thr, max_dets), len(targs)
    if n_images < _MIN_IMAGES:
        raise ValueError(
            f"`targs` has {n_images} images, too few to tell a gain from chance; pass {_MIN_IMAGES} or more"
        )
    if not isinstance(n_folds, int) or not 3 <= n_folds <= _MIN_IMAGES:
        raise ValueError(f"`n_folds` is {n_folds!r}; pass a whole number from 3 to {_MIN_IMAGES}")
    fold_of_image = np.random.default_rng(seed).permutation(n_images) % n_folds
    # A subset is named by the folds that it lacks: none, one or two to tune on, and all but one to test on.
    folds = frozenset(range(n_folds))
    lacking = {frozenset(some) for size in (0, 1, 2, n_folds - 1) for some in combinations(folds, size)}
    subsets = {some: np.flatnonzero(~np.isin(fold_of_image, list(some))) for some in lacking}
    scored: dict[str, dict[frozenset[int], float]] = {}

    def scores_of(params: Params) -> dict[frozenset[int], float]:
        key = json.dumps(params, sort_keys=True)
        if key not in scored:
            scored[key] = dict(
                zip(subsets, np.nan_to_num(scorer.on_subsets(fuse(listed, **params), [*subsets.values()])))
            )
        return scored[key]

    def search_without(left_out: frozenset[int]) -> Params:
        wanted = [left_out, *(left_out | {fold} for fold in sorted(folds - left_out))]
        return _search(lambda params: np.array(itemgetter(*wanted)(scores_of(params))), default)

    default: Params = {"method": "wbf", "weights": [1.0] * len(listed)}
    rounds = [*(frozenset([fold]) for fold in sorted(folds)), frozenset()]
    *per_fold, fitted = map(search_without, progress_bar(rounds, leave=False))
    # Folds are scored apart: pooled, the slightly different score scales of their settings would count as a loss.
    gains = [scores_of(own)[folds - fold] - scores_of(default)[folds - fold] for fold, own in zip(rounds, per_fold)]
    gain = max(0.0, float(np.mean(gains))) if fitted != default else 0.0
    default_score = float(scores_of(default)[frozenset()])
    return TunedFusion(fitted if gain else default, metric, gain, default_score, max(map(scorer, listed)))
