"""Scoring predictions on many subsets of the images, from one matching."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..detections import DetectionSet
from ..detections.alignment import common_catalog, in_one_order
from ..detections.evaluation import Truth

METRICS = {"map": "mAP", "ap50": "AP50", "f1": "F1"}


def as_sources(sources: Iterable[DetectionSet], targs: DetectionSet | None) -> list[DetectionSet]:
    """`sources` as a list, checked to be sets of the images of `targs`, and in its order."""
    listed = [] if isinstance(sources, DetectionSet) else list(sources)
    if not listed or not all(isinstance(source, DetectionSet) for source in listed):
        raise TypeError("`sources` must be a list with a `DetectionSet` for each view or model, as `tta_preds` gives")
    if not isinstance(targs, DetectionSet):
        raise TypeError(f"`targs` is a {type(targs).__name__}; pass the truth for the same images as a `DetectionSet`")
    _, *listed = in_one_order([targs, *listed])
    common_catalog([targs, *listed], ["`targs`", *(f"source {position}" for position in range(len(listed)))])
    return listed


def check_metric(metric: str, score_thr: float) -> None:
    if metric not in METRICS:
        raise ValueError(f"`metric` is {metric!r}; pass one of {list(METRICS)}")
    if not 0 <= score_thr <= 1:
        raise ValueError(f"`score_thr` is {score_thr}; pass a score from 0 to 1")


class Scorer:
    """One of `METRICS`. F1 counts the boxes from `score_thr` up, matched at an IoU of 0.5, over all classes."""

    def __init__(
        self, targs: DetectionSet, metric: str = "map", score_thr: float = 0.5, max_dets: int | None = None
    ) -> None:
        check_metric(metric, score_thr)
        self.truth, self.metric, self.score_thr = Truth(targs, max_dets), metric, score_thr
        self._params: dict[str, object] = {
            "area_rng": [[0, 1e30]],
            "area_rng_lbl": ["all"],
            "max_dets": [self.truth.max_dets],
        }
        if metric != "map":
            self._params["iou_thrs"] = [0.5]

    def __call__(self, preds: DetectionSet) -> float:
        return float(self.on_subsets(preds, [np.arange(len(preds))])[0])

    def on_subsets(self, preds: DetectionSet, subsets: Sequence[np.ndarray]) -> np.ndarray:
        """The score on each array of image positions, or NaN where those hold no object."""
        if self.metric == "f1":
            return self._f1(preds, subsets)
        slices = self.truth.match(preds, params=self._params).slice_by(
            {str(number): self.truth.ranks[subset].tolist() for number, subset in enumerate(subsets)}
        )
        scores = np.array([slices[str(number)]["AP"] for number in range(len(subsets))])
        return np.where(scores < 0, np.nan, scores)

    def _f1(self, preds: DetectionSet, subsets: Sequence[np.ndarray]) -> np.ndarray:
        hits, misses = np.zeros((2, len(preds)))
        for rank, counts in (
            self.truth.match(preds, self.score_thr, self._params).image_diagnostics()["img_summary"].items()
        ):
            hits[rank], misses[rank] = counts["tp"], counts["fp"] + counts["fn"]
        hits, misses = hits[self.truth.ranks], misses[self.truth.ranks]
        if preds.columns.scores is not None:  # The evaluator passes over the classes that the truth lacks.
            strays = (preds.columns.scores >= np.float32(self.score_thr)) & ~np.isin(
                preds.columns.labels, self.truth.labels
            )
            misses += np.bincount(preds.image_of_each_box()[strays], minlength=len(preds))
        return np.array([2 * hits[rows].sum() / max(2 * hits[rows].sum() + misses[rows].sum(), 1) for rows in subsets])
