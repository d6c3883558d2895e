"""The report on a detector: a table per class, the best thresholds, its confusions and errors, and the worst images."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from fastai.learner import Learner
from hotcoco import COCOeval
from matplotlib.axes import Axes

from ..data.internals import Loader
from ..detections import DetectionSet
from ..detections.alignment import common_catalog
from ..detections.evaluation import ALL_DETS, IouType, Truth, at_one_overlap, count_objects
from ..detections.filtering import MinScore
from ..detections.outcomes import THRESHOLDS, f1_of, share
from ..plotting import reports
from ..plotting.axes import Figsize
from ..plotting.boxes import Panel, show_panels, title_of
from ..views import ViewsLike

_ALL, _BACKGROUND = "micro avg", "background"
_BARS = {"ap": "AP", "precision": "precision", "recall": "recall", "f1": "F1"}
_KINDS = {
    "Cls": "wrong class",
    "Loc": "poor box",
    "Both": "wrong class and box",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}
_TOUCHING = 0.1
"""The least IoU at which a box is a poor one of an object, and not background."""


class DetectionReport(reports.ShownAsTable):
    """Where a detector is right and wrong. It shows as a table.

    Args:
        preds: The predictions, with their faint boxes, which AP and the search for a threshold need.
        targs: The truth for the same images. Predictions inside its crowd boxes count for nothing.
        iou_thr: The overlap from which a box has found its object, in all but AP.
        min_score: The threshold for all but AP: one, or one for each class. By default, `best_threshold`.
        iou_type: What overlaps are measured on: the boxes, `'bbox'`, or the masks, `'segm'`.
    """

    def __init__(
        self,
        preds: DetectionSet,
        targs: DetectionSet,
        iou_thr: float = 0.5,
        min_score: MinScore | None = None,
        iou_type: IouType = "bbox",
    ) -> None:
        if not 0 < iou_thr < 1:
            raise ValueError(f"`iou_thr` is {iou_thr}; pass an overlap between 0 and 1")
        truth = Truth(targs, iou_type=iou_type)
        preds = truth.aligned(preds)
        catalog = common_catalog([preds, targs])
        self.preds, self.targs, self.iou_thr = preds.with_catalog(catalog), targs.with_catalog(catalog), iou_thr
        self.mean_ap, self._scored_labels = truth.summarize(truth.match(preds)), truth.labels
        self._truth = Truth(targs, ALL_DETS, np.unique(preds.columns.labels), iou_type)
        self._labels, objects = self._truth.labels, targs.columns.labels[~targs.columns.crowd]
        self._names = [catalog.vocab[label] if catalog.vocab else str(label) for label in self._labels.tolist()]
        self._support = np.bincount(self._labels.searchsorted(objects), minlength=len(self._labels))
        self._n_objects = len(objects)
        self._outcomes = self._truth.outcomes(preds, iou_thr)
        self.min_score = self.best_threshold if min_score is None else min_score
        self._kept = self.preds.filter(self.min_score)
        self._kept_outcomes = self._truth.outcomes(self._kept, iou_thr)

    @classmethod
    def from_learner(
        cls,
        learn: Learner,
        ds_idx: int = 1,
        dl: Loader = None,
        views: ViewsLike = 1,
        iou_thr: float = 0.5,
        min_score: MinScore | None = None,
        iou_type: IouType = "bbox",
        **kwargs: Any,
    ) -> Self:
        """Run a detector on labelled images, and report on it.

        Args:
            learn: The learner.
            ds_idx: Its loader to run on: 1 for validation, 0 for training.
            dl: A loader to run on instead.
            views: As in `tta_wbf`. The default, 1, is plain inference.
            kwargs: The other options of `tta_wbf`.

        `iou_thr`, `min_score` and `iou_type` are those of `DetectionReport`.
        """
        preds, targs = learn.tta_wbf(ds_idx, dl, views=views, **kwargs)
        if targs is None:
            raise ValueError("the images have no labels to report on; pass `ds_idx=` or `dl=` for some that have")
        return cls(preds, targs, iou_thr, min_score, iou_type)

    @cached_property
    def best_threshold(self) -> float:
        """The `min_score` with the highest F1 over all the boxes, or 0.5 if none is right."""
        best = self._outcomes.best_threshold(self._n_objects)
        return 0.5 if best is None else best

    @cached_property
    def best_thresholds(self) -> pd.Series:
        """The best threshold of each class, to pass as `min_score`. One without a right box has the overall one."""
        order = self._outcomes.labels.argsort(kind="stable")
        per_class = np.split(order, self._outcomes.labels[order].searchsorted(self._labels[1:]))
        best = [self._outcomes.take(rows).best_threshold(n) for rows, n in zip(per_class, self._support.tolist())]
        index = pd.Index(self._names if self.preds.vocab else self._labels, name="class")
        return pd.Series([self.best_threshold if one is None else one for one in best], index, name="threshold")

    def threshold_curve(self) -> pd.DataFrame:
        """The F1 of each class, and over all the boxes, at each threshold from 0 to 0.99."""
        hits, found = self._outcomes.counts(
            self._labels.searchsorted(self._outcomes.labels), len(self._labels), THRESHOLDS
        )
        curves = np.vstack(
            [f1_of(hits, found, self._support[:, None]), f1_of(hits.sum(0), found.sum(0), self._n_objects)]
        )
        return pd.DataFrame(curves.T, pd.Index(THRESHOLDS, name="threshold"), [*self._names, _ALL])

    def to_dataframe(self, averages: bool = True) -> pd.DataFrame:
        """AP, AP50, precision, recall, F1 and the number of objects per class, then their `averages`.

        The macro and weighted ones are over the classes that have objects. The micro one counts all the boxes.
        """
        outcomes, support = self._kept_outcomes, self._support
        hits, found = outcomes.counts(self._labels.searchsorted(outcomes.labels), len(support), np.zeros(1))[..., 0]
        curves, ap = self.mean_ap.precision_curves, np.full((2, len(support)), np.nan)
        ap[:, self._labels.searchsorted(self._scored_labels)] = curves.mean((0, 1)), curves[0].mean(0)

        def scores(hits: np.ndarray, found: np.ndarray, support: np.ndarray | int) -> dict[str, np.ndarray]:
            precision = np.where((found == 0) & (support > 0), 0, share(hits, found))
            return {"precision": precision, "recall": share(hits, support), "f1": f1_of(hits, found, support)}

        table = pd.DataFrame({"ap": ap[0], "ap50": ap[1], **scores(hits, found, support)}, self._names)
        if not averages:
            return table.assign(support=support).rename_axis("class")
        present = table[support > 0]
        means = {
            _ALL: pd.Series(scores(hits.sum(), found.sum(), self._n_objects), dtype=float),
            "macro avg": present.mean(),
            "weighted avg": present.mul(support[support > 0], axis=0).sum() / support.sum(),
        }
        rows = pd.DataFrame(means).T.assign(support=support.sum())
        return pd.concat([table.assign(support=support), rows]).rename_axis("class")

    def _matched(self, preds: DetectionSet) -> COCOeval:
        return self._truth.match(preds, params=at_one_overlap(self.iou_thr))

    @cached_property
    def _confusions(self) -> np.ndarray:
        # The evaluator would count the boxes inside crowds.
        counted = self._kept.with_rows(np.isin(np.arange(self._kept.offsets[-1]), self._kept_outcomes.rows))
        return self._matched(counted).confusion_matrix(self.iou_thr)["matrix"].astype(np.int64)

    def confusion_matrix(self, max_n: int | None = None) -> pd.DataFrame:
        """How many objects of each class (rows) were given each class (columns), for the `max_n` commonest or all.

        The last column has the objects that were missed, and the last row the boxes on no object. Here the best box
        takes an object whatever its class, so the diagonal may hold fewer than the table's hits.
        """
        counts = self._confusions
        sizes = (counts.sum(0) + counts.sum(1))[:-1]
        shown = [*np.sort((-sizes).argsort(kind="stable")[:max_n]), len(sizes)]
        names = np.array([*self._names, f"({_BACKGROUND})" if _BACKGROUND in self._names else _BACKGROUND])[shown]
        return pd.DataFrame(
            counts[np.ix_(shown, shown)], pd.Index(names, name="actual"), pd.Index(names, name="predicted")
        )

    def most_confused(self, max_n: int = 10) -> pd.DataFrame:
        """The `max_n` commonest mistakes of one class for another, as boxes and as a share of the true class."""
        counts = self._confusions[:-1, :-1]
        pairs = [(true, other) for true, other in np.argwhere(counts).tolist() if true != other]
        rows = [
            (self._names[true], self._names[other], counts[true, other], counts[true, other] / self._support[true])
            for true, other in sorted(pairs, key=lambda pair: -counts[pair])[:max_n]
        ]
        return pd.DataFrame(rows, columns=["actual", "predicted", "boxes", "share"])

    def errors(self) -> pd.DataFrame:
        """The `count` of each of TIDE's kinds of error at the threshold, and the `ap_lost` to it at any score.

        An object that has a poor box, or one of a wrong class, is not also missed.
        """
        touching = min(_TOUCHING, self.iou_thr / 2)
        kept, every = (self._matched(one).tide_errors(self.iou_thr, touching) for one in (self._kept, self.preds))
        rows = {name: (kept["counts"].get(kind, 0), every["delta_ap"].get(kind, 0)) for kind, name in _KINDS.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["count", "ap_lost"]).rename_axis("error")

    def worst_images(self, max_n: int | None = 9) -> pd.DataFrame:
        """The `max_n` images with the most errors, by position in `targs`: `item`, `hits`, `false`, `missed`, `f1`."""
        outcomes, targs = self._kept_outcomes, self.targs
        hits, found = outcomes.counts(outcomes.images, len(targs), np.zeros(1))[..., 0]
        n_objects = count_objects(targs)
        f1, items = np.nan_to_num(f1_of(hits, found, n_objects), nan=1), targs.items or [None] * len(targs)
        table = {
            "item": np.fromiter(items, object),
            "hits": hits,
            "false": found - hits,
            "missed": n_objects - hits,
            "f1": f1,
        }
        return pd.DataFrame(table).rename_axis("image").iloc[np.lexsort((f1, 2 * hits - found - n_objects))[:max_n]]

    def plot_classes(self, max_n: int = 40, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """Bars of AP, precision, recall and F1 for the `max_n` commonest classes."""
        table = self.to_dataframe(averages=False).sort_values("support", ascending=False, kind="stable")
        table = table[table["support"] > 0].head(max_n)
        table.index = pd.Index([f"{name} ({n:,})" for name, n in table["support"].items()], name="class (objects)")
        return reports.plot_bars(table[[*_BARS]].rename(columns=_BARS), ax, figsize)

    def plot_confusion_matrix(self, max_n: int = 20, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """`confusion_matrix` as a heat map, shaded by the share of each row."""
        counts = self.confusion_matrix(max_n)
        return reports.plot_confusion(counts.div(counts.sum(axis=1).clip(1), axis=0), counts, "boxes", ax, figsize)

    def plot_thresholds(self, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """`threshold_curve`, with `best_threshold` marked."""
        counts = self._outcomes.counts(np.zeros_like(self._outcomes.images), 1, np.array([self.best_threshold]))
        best = f1_of(counts[0, 0, 0], counts[1, 0, 0], self._n_objects)
        curve = self.threshold_curve().rename(columns={_ALL: "all boxes"})
        return reports.plot_thresholds(curve, self.best_threshold, float(best), "F1", ax, figsize)

    def plot_errors(self, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """`errors` as bars."""
        return reports.plot_errors(self.errors(), ax, figsize)

    def plot_worst(
        self, max_n: int = 9, ncols: int | None = None, figsize: Figsize = None, labels: bool = True
    ) -> None:
        """Draw the `max_n` `worst_images`, with the truth dashed. `labels` says whether to write on the boxes."""
        panels = [
            Panel(
                self._kept[image],
                None,
                self.targs[image],
                f"{title_of(self.targs, image)}: {false} false, {missed} missed",
            )
            for image, false, missed in self.worst_images(max(0, max_n))[["false", "missed"]].itertuples()
        ]
        show_panels(panels, ncols, figsize, 0, labels)

    def _summary(self) -> str:
        kind = "mask " * (self._truth.iou_type == "segm")
        threshold = (
            f"{self.min_score:g}" if isinstance(self.min_score, int | float | np.floating) else "each class's threshold"
        )
        return (
            f"{kind}mAP {self.mean_ap.map:.3f} on {len(self.targs):,} images; precision, recall and F1 are at an "
            f"IoU of {self.iou_thr:g}, for scores from {threshold} up; best threshold {self.best_threshold:g}"
        )
