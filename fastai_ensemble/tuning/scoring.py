"""Scoring predictions on many subsets of the images, from one matching."""

from collections.abc import Callable, Iterable, Sequence
from typing import SupportsFloat

import numpy as np

from ..detections import DetectionSet
from ..detections.alignment import common_catalog, in_one_order
from ..detections.evaluation import ANY_AREA, IouType, Truth, check_targs, count_objects, has_objects
from ..detections.outcomes import THRESHOLDS, f1_of

METRICS = {"map": "mAP", "ap50": "AP50", "f1": "F1"}
Metric = str | Callable[[DetectionSet, DetectionSet], SupportsFloat]
"""One of `METRICS`, or a function of `(preds, targs)` that is higher for better boxes."""


def as_sources(sources: Iterable[DetectionSet], targs: DetectionSet) -> list[DetectionSet]:
    """`sources` as a list, checked to be sets of the images of `targs`, and in its order."""
    listed = [] if isinstance(sources, DetectionSet) else list(sources)
    if not listed or not all(isinstance(source, DetectionSet) for source in listed):
        raise TypeError("`sources` must be a list with a `DetectionSet` for each view or model, as `tta_preds` gives")
    check_targs(targs)
    _, *listed = in_one_order([targs, *listed])
    common_catalog([targs, *listed], ["`targs`", *(f"source {position}" for position in range(len(listed)))])
    return listed


def check_metric(metric: Metric, score_thr: float | None) -> None:
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"`metric` is {metric!r}; pass one of {list(METRICS)}, or a function of `(preds, targs)`")
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise ValueError(f"`score_thr` is {score_thr}; pass a score from 0 to 1")


class Scorer:
    """One of `METRICS`, or a function. F1 counts boxes from a threshold up, matched at an IoU of 0.5, over all classes.

    Without a `score_thr`, that threshold is to be found.
    """

    def __init__(
        self,
        targs: DetectionSet,
        metric: Metric = "map",
        score_thr: float | None = None,
        max_dets: int | None = None,
        iou_type: IouType = "bbox",
    ) -> None:
        check_metric(metric, score_thr)
        self.truth, self.metric, self.score_thr = Truth(targs, max_dets, iou_type=iou_type), metric, score_thr
        self.name = getattr(metric, "__name__", "score") if callable(metric) else metric
        self.thresholds = THRESHOLDS if metric == "f1" and score_thr is None else np.array([score_thr or 0])
        """Those that `on_subsets` scores at."""
        self.tries_thresholds = callable(metric) and score_thr is None
        """Whether each threshold takes a trial of its own."""

    def __call__(self, preds: DetectionSet) -> float:
        """The score on all the images, at the best of the `thresholds`."""
        return float(self.on_subsets(preds, [np.arange(len(preds))]).max())

    def trimmed(self, sources: Iterable[DetectionSet]) -> list[DetectionSet]:
        """`sources` without their masks, unless this scores those. Fusing them would be most of a trial's time."""
        if callable(self.metric) or self.truth.iou_type == "segm":
            return list(sources)
        return [one.wrap(one.columns.with_masks(None), one.offsets, one.catalog, one.regions) for one in sources]

    def on_subsets(self, preds: DetectionSet, subsets: Sequence[np.ndarray]) -> np.ndarray:
        """`[subsets, thresholds]` scores on arrays of image positions, or NaN where those hold no object."""
        if callable(self.metric):
            preds = preds.filter(self.score_thr)
            return np.array([[self._call(self.metric, preds, np.sort(subset))] for subset in subsets])
        if self.metric == "f1":
            return self._f1(preds, subsets)
        params = {
            **ANY_AREA,
            "max_dets": [self.truth.max_dets],
            **({} if self.metric == "map" else {"iou_thrs": [0.5]}),
        }
        slices = self.truth.match(preds, params=params).slice_by(
            {str(number): self.truth.ranks[subset].tolist() for number, subset in enumerate(subsets)}
        )
        scores = np.array([[slices[str(number)]["AP"]] for number in range(len(subsets))])
        return np.where(scores < 0, np.nan, scores)

    def _call(self, metric: Callable[..., SupportsFloat], preds: DetectionSet, subset: np.ndarray) -> float:
        targs = self.truth.targs[subset]
        if not has_objects(targs):
            return np.nan
        score = metric(preds[subset], targs)
        if not isinstance(score, SupportsFloat) or np.ndim(score):  # type: ignore[arg-type]
            raise TypeError(f"`metric` gave {score!r:.80}; it must give one number, which is higher for better boxes")
        if len(subset) == len(preds) and not np.isfinite(float(score)) and len(preds.columns.boxes):
            raise ValueError(f"`metric` gave {score} for all the images; it must give a finite number")
        return float(score)

    def _f1(self, preds: DetectionSet, subsets: Sequence[np.ndarray]) -> np.ndarray:
        targs, outcomes = self.truth.targs, self.truth.outcomes(preds.filter(self.score_thr), 0.5)
        hits, found = outcomes.counts(outcomes.images, len(targs), self.thresholds)
        n_objects = count_objects(targs)
        return np.array([f1_of(hits[rows].sum(0), found[rows].sum(0), n_objects[rows].sum()) for rows in subsets])
