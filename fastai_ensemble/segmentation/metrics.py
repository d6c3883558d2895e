"""The segmentation metrics."""

import re
from collections.abc import Iterator
from typing import TypedDict, Unpack, cast, get_args

import numpy as np
from fastai.learner import Learner, Metric
from fastcore.basics import camel2snake
from fastcore.meta import delegates

from .codes import Classes, Codes, as_class_spec
from .options import Averaging, Counting, Thresh, check_choice
from .refusals import check_averaging, check_false_positives_count
from .scores import Absent, ClassCounts, Score, Weights, mean_of_known
from .shapes import main_output
from .tally import Tally


class OptionsBeyondCodes(TypedDict, total=False):
    axis: int
    classes: Classes
    exclude: Classes
    per_image: bool
    empty: float | None
    multilabel: bool | None
    thresh: Thresh


class Options(OptionsBeyondCodes, total=False):
    """The keywords of every metric."""

    codes: Codes


class _NamedOptions(Options, total=False):
    name: str | None


class SegmentationMetric(Metric):
    """The base of the segmentation metrics, whose arguments `seg_metrics` explains.

    Each also works without a learner: `metric(preds, targs)` scores one batch, and after some calls of `update`,
    `metric.value` is the score of all their batches.
    """

    score: Score

    def __init__(
        self,
        void: Classes = None,
        *,
        codes: Codes = None,
        axis: int = 1,
        classes: Classes = None,
        exclude: Classes = None,
        per_image: bool = False,
        empty: float | None = None,
        multilabel: bool | None = None,
        thresh: Thresh = None,
        name: str | None = None,
    ) -> None:
        self.averaging, self._name = Averaging.checked(classes, exclude, per_image, empty), name
        self.counting = Counting.checked(void, codes, axis, multilabel, thresh)
        self.tally, self._n_batches = Tally(self.counting, per_image), 0

    def reset(self) -> None:
        self.tally.first_output = None  # Its pass is over, so no metric may join it.
        self.tally, self._n_batches = Tally(self.counting, self.averaging.per_image), 0

    def _common_tally(self, learn: Learner) -> Tally:
        """The tally that another of the learner's metrics has begun on this batch, if it counts alike, or a new one."""
        others = [metric for metric in getattr(learn, "metrics", ()) if isinstance(metric, SegmentationMetric)]
        output, per_image = main_output(learn.pred), any(metric.averaging.per_image for metric in [self, *others])
        begun = [one.tally for one in others if one.tally.first_output and one.tally.first_output() is output]
        begun = [tally for tally in begun if tally.per_image >= self.averaging.per_image]
        common = next((tally for tally in begun if tally.counting == self.counting), None)
        if common is None:  # Other options may still come to the same, as a name and its index do.
            own = Tally(self.counting, per_image, learn)
            common = next((tally for tally in begun if tally.reader == own.reader), own)
        common.serves_several = common in begun
        return common

    def accumulate(self, learn: Learner) -> None:
        is_first = not self._n_batches
        if is_first:
            self.tally = self._common_tally(learn)
        self._n_batches += 1
        if self.tally.n_batches < self._n_batches:  # The first metric to see a batch counts it for all.
            self.tally.add_from(learn)
        if is_first and self.tally.n_classes is not None:
            self._check(self.tally, self.tally.n_classes)  # Now, and not after the epoch.

    def update(self, preds: object, targs: object) -> None:
        """Add a batch to the running counts. `preds` and `targs` are as in `seg_scores`."""
        self.tally = self.tally.copy() if self.tally.serves_several else self.tally
        self.tally.add(preds, targs)
        self._n_batches = self.tally.n_batches

    def __call__(self, preds: object, targs: object) -> float | None:
        """The value for these predictions and targets alone. The running counts stay as they are."""
        tally = Tally(self.counting, self.averaging.per_image)
        tally.add(preds, targs)
        return self.compute(tally)

    def _check(self, tally: Tally, n_classes: int) -> None:
        check_averaging(self.averaging, tally.codes, tally.n_classes, tally.reader.void)
        if self.score != "recall" and not tally.is_multilabel:
            check_false_positives_count(n_classes, tally.reader.void, tally.codes)

    def compute(self, tally: Tally) -> float | None:
        """The metric for all that `tally` has counted, or `None` if there is nothing to score."""
        counts = tally.counts()
        if not counts.labelled.any():
            return None
        self._check(tally, tally.n_classes or max(2, counts.classes[-1] + 1))
        value = mean_of_known(self._average(counts.averaged(self.averaging)))
        return None if np.isnan(value) else float(value)

    def _average(self, counts: ClassCounts) -> np.ndarray:
        """The score over the classes, for each image or for all."""
        raise NotImplementedError

    @property
    def value(self) -> float | None:
        return self.compute(self.tally)

    def _kind(self) -> str:
        return camel2snake(type(self).__name__)

    @property
    def name(self) -> str:
        if self._name:
            return self._name
        averaging, thresh = self.averaging, self.counting.thresh
        words = [self._kind(), *(averaging.classes or ()), *(f"no_{one}" for one in averaging.exclude or ())]
        words += ["per_image"] if averaging.per_image else []
        words += [] if averaging.empty is None else [f"empty_{averaging.empty:g}"]
        words += [f"at_{thresh[0]:g}" if len(thresh) == 1 else "at_each"] if thresh else []
        # fastai writes the name into a page as it is.
        return re.sub(r"[^\w.]+", "_", "_".join(map(str, words)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(void={self.counting.void}, name={self.name!r})"

    def __setstate__(self, state: dict) -> None:
        # Release 0.1.0 kept the counting options in the tally alone, and had none for averaging.
        self.__dict__.update({"counting": state["tally"].counting, "averaging": Averaging(), **state})
        self.reset()


class _Macro(SegmentationMetric):
    @delegates(SegmentationMetric.__init__)
    def __init__(self, void: Classes = None, absent: Absent = "skip", **kwargs: Unpack[_NamedOptions]) -> None:
        """`absent='zero'` scores a class in neither targets nor predictions as 0."""
        check_choice("absent", absent, get_args(Absent))
        if absent == "zero" and kwargs.get("empty"):
            raise ValueError("`absent='zero'` and `empty` both give the score of an empty class; pass one of them")
        super().__init__(void, **kwargs)
        self.absent = absent

    def _average(self, counts: ClassCounts) -> np.ndarray:
        return counts.macro(self.score, 0 if self.absent == "zero" else self.averaging.empty)

    def _kind(self) -> str:
        return super()._kind().replace("io_u", "iou") + "_zero" * (self.absent == "zero")


class _Weighted(SegmentationMetric):
    @delegates(SegmentationMetric.__init__)
    def __init__(self, void: Classes = None, weights: Weights = "support", **kwargs: Unpack[_NamedOptions]) -> None:
        """`weights` is a class's true pixels, `'support'`, or its `'predicted'` ones."""
        check_choice("weights", weights, get_args(Weights))
        super().__init__(void, **kwargs)
        self.weights = weights

    def _average(self, counts: ClassCounts) -> np.ndarray:
        return counts.weighted(self.score, self.weights, self.averaging.empty)

    def _kind(self) -> str:
        return super()._kind() + "_predicted" * (self.weights == "predicted")


class MacroPrecision(_Macro):
    """The mean over classes of the share of a class's predicted pixels that are right. See `seg_metrics`."""

    score = "precision"


class MacroRecall(_Macro):
    """The mean over classes of the share of a class's true pixels that are found. See `seg_metrics`."""

    score = "recall"


class MacroF1(_Macro):
    """The mean over classes of F1, the harmonic mean of precision and recall. See `seg_metrics`."""

    score = "f1"


class MeanDice(_Macro):
    """The mean over classes of the Dice coefficient, which is F1 by its medical name. See `seg_metrics`."""

    score = "f1"


class MeanIoU(_Macro):
    """The mean over classes of intersection over union. See `seg_metrics`."""

    score = "iou"


class WeightedPrecision(_Weighted):
    """Precision, averaged over classes by their pixels. See `seg_metrics`."""

    score = "precision"


class WeightedRecall(_Weighted):
    """Recall, averaged over classes by their pixels. See `seg_metrics`."""

    score = "recall"


class WeightedF1(_Weighted):
    """F1, averaged over classes by their pixels. See `seg_metrics`."""

    score = "f1"


class PixelAccuracy(SegmentationMetric):
    """The share of labelled pixels that are right; with several labels, of all yeses and noes. See `seg_metrics`."""

    score = "recall"

    def _average(self, counts: ClassCounts) -> np.ndarray:
        return counts.accuracy(self.averaging.empty)


@delegates(SegmentationMetric.__init__, but=["name"])
def seg_metrics(
    void: Classes = None, absent: Absent = "skip", weights: Weights = "support", **kwargs: Unpack[Options]
) -> list[SegmentationMetric]:
    """Eight metrics: macro precision, recall and F1, the same three weighted, pixel accuracy and mean IoU.

    Counts are summed over the whole data set, so a value does not depend on the batch size. A learner's metrics share
    one pass over each batch. Each metric alone takes these arguments too, and a `name` for its column.

    Args:
        void: The pixels that count for nothing: a class name, an index (in range or not), or several; `()` for none.
            By default, classes named like "void", "unlabelled" or "ignore", and what the loss ignores.
        absent: For macro averages: `'zero'` scores a class in neither targets nor predictions as 0.
        weights: For weighted averages: a class's true pixels, `'support'`, or its `'predicted'` ones.
        codes: The class names, where the learner's data has none or there is no learner.
        axis: The class axis of the logits.
        classes: The only classes to average, by name or index.
        exclude: Classes to leave out of the average, such as the background. Their pixels still count.
        per_image: Whether to score each image alone, and average the scores.
        empty: The score of a class in neither the truth nor the prediction. `None` skips it.
        multilabel: Whether each channel is a label of its own. By default the learner's loss and the shapes tell.
        thresh: The probability above which a binary or multi-label model says yes, or one for each channel.
            By default the loss's own, or else 0.5.
    """
    # Any of these may be an iterator, which only the first metric could read.
    common = {name: list(value) if isinstance(value, Iterator) else value for name, value in kwargs.items()}
    options, void = cast(Options, common), as_class_spec(void, "void")
    metrics = [
        *(metric(void, absent, **options) for metric in (MacroPrecision, MacroRecall, MacroF1)),
        *(metric(void, weights, **options) for metric in (WeightedPrecision, WeightedRecall, WeightedF1)),
        PixelAccuracy(void, **options),
        MeanIoU(void, absent, **options),
    ]
    for metric in metrics:
        metric._name = metric._kind()  # What all eight have in common tells none apart.
    return metrics


@delegates(seg_metrics)
def seg_scores(
    preds: object,
    targs: object,
    void: Classes = None,
    absent: Absent = "skip",
    weights: Weights = "support",
    **kwargs: Unpack[Options],
) -> dict[str, float | None]:
    """The eight values of `seg_metrics` by name, without a learner.

    Args:
        preds: Logits or probabilities `[N, classes, ...]`, predicted masks `[N, ...]`, or a `MaskSet`.
        targs: The true masks.

    The other arguments are those of `seg_metrics`.
    """
    metrics = seg_metrics(void, absent, weights, **kwargs)
    metrics[0].update(preds, targs)
    return {metric.name: metric.compute(metrics[0].tally) for metric in metrics}
