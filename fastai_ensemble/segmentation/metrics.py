"""The eight segmentation metrics."""

from typing import Any, get_args

from fastai.learner import Learner, Metric
from fastcore.basics import camel2snake

from .scores import Absent, ClassCounts, Weights, check_choice
from .tally import Tally
from .void import Void, as_codes, as_void_spec

_ARGUMENTS = """

    Counts are summed over the whole data set, and pixels whose target is void count for nothing.

    Args:
        void: A class name, an index (in range or not), or several; `()` for none. By default, the class named
            "void" in any letter case, and the loss function's `ignore_index`.{option}
        codes: The class names, where the learner's data has none or there is no learner.
        axis: The class axis of the logits.
        name: The column's name, to tell apart two metrics of one kind.
    """


class SegmentationMetric(Metric):
    """What the eight share. Each also works without a learner: call it on a batch, or `update` it and read `value`."""

    score: str
    _option_doc = ""

    def __init_subclass__(cls) -> None:
        if "score" in vars(cls):
            cls.__doc__ = (cls.__doc__ or "") + _ARGUMENTS.format(option=cls._option_doc)

    def __init__(self, void: Void = None, *, codes: Any = None, axis: int = 1, name: str | None = None) -> None:
        self.tally, self._name = Tally(void, codes, axis), name

    def reset(self) -> None:
        self.tally.reset()

    def accumulate(self, learn: Learner) -> None:
        self.tally.add_from(learn)

    def update(self, preds: Any, targs: Any) -> None:
        """Add a batch of logits or predicted masks, and its targets."""
        self.tally.add(preds, targs)

    def __call__(self, preds: Any, targs: Any) -> float | None:
        """The value for these predictions and targets alone. The running counts stay as they are."""
        tally = Tally(self.tally.void_spec, self.tally.given_codes, self.tally.axis)
        tally.add(preds, targs)
        return self.compute(tally.counts())

    def compute(self, counts: ClassCounts) -> float | None:
        """The metric for `counts`."""
        raise NotImplementedError

    @property
    def value(self) -> float | None:
        return self.compute(self.tally.counts())

    def _default_name(self) -> str:
        return camel2snake(type(self).__name__)

    @property
    def name(self) -> str:
        return self._name or self._default_name()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(void={self.tally.void_spec}, name={self.name!r})"


class _Macro(SegmentationMetric):
    _option_doc = """
        absent: For a class in neither targets nor predictions: `'skip'` leaves it out, and `'zero'` counts it as 0."""

    def __init__(
        self, void: Void = None, absent: Absent = "skip", *, codes: Any = None, axis: int = 1, name: str | None = None
    ) -> None:
        check_choice("absent", absent, get_args(Absent))
        super().__init__(void, codes=codes, axis=axis, name=name)
        self.absent = absent

    def compute(self, counts: ClassCounts) -> float | None:
        return counts.macro(self.score, self.absent)

    def _default_name(self) -> str:
        return super()._default_name().replace("io_u", "iou") + "_zero" * (self.absent == "zero")


class _Weighted(SegmentationMetric):
    _option_doc = """
        weights: `'support'` weights a class by its true pixels, and `'predicted'` by its predicted ones."""

    def __init__(
        self,
        void: Void = None,
        weights: Weights = "support",
        *,
        codes: Any = None,
        axis: int = 1,
        name: str | None = None,
    ) -> None:
        check_choice("weights", weights, get_args(Weights))
        super().__init__(void, codes=codes, axis=axis, name=name)
        self.weights = weights

    def compute(self, counts: ClassCounts) -> float | None:
        return counts.weighted(self.score, self.weights)

    def _default_name(self) -> str:
        return super()._default_name() + "_predicted" * (self.weights == "predicted")


class MacroPrecision(_Macro):
    """The mean over classes of the share of a class's predicted pixels that are right."""

    score = "precision"


class MacroRecall(_Macro):
    """The mean over classes of the share of a class's true pixels that are found."""

    score = "recall"


class MacroF1(_Macro):
    """The mean over classes of F1, which is also the Dice coefficient."""

    score = "f1"


class WeightedPrecision(_Weighted):
    """Precision, averaged over classes by their pixels."""

    score = "precision"


class WeightedRecall(_Weighted):
    """Recall, averaged over classes by their pixels."""

    score = "recall"


class WeightedF1(_Weighted):
    """F1, averaged over classes by their pixels."""

    score = "f1"


class PixelAccuracy(SegmentationMetric):
    """The share of labelled pixels that are right."""

    score = "recall"

    def compute(self, counts: ClassCounts) -> float | None:
        return counts.weighted(self.score, "support")


class MeanIoU(_Macro):
    """The mean over classes of intersection over union."""

    score = "iou"


def seg_metrics(
    void: Void = None, absent: Absent = "skip", weights: Weights = "support", *, codes: Any = None, axis: int = 1
) -> list[SegmentationMetric]:
    """All eight metrics: macro precision, recall and F1, the same three weighted, pixel accuracy and mean IoU.

    They share one pass over each batch. The arguments are those of `MacroF1` and `WeightedF1`.
    """
    shared: dict[str, Any] = {"void": as_void_spec(void), "codes": as_codes(codes), "axis": axis}
    return [
        *(metric(absent=absent, **shared) for metric in (MacroPrecision, MacroRecall, MacroF1)),
        *(metric(weights=weights, **shared) for metric in (WeightedPrecision, WeightedRecall, WeightedF1)),
        PixelAccuracy(**shared),
        MeanIoU(absent=absent, **shared),
    ]


def seg_scores(
    preds: Any,
    targs: Any,
    void: Void = None,
    absent: Absent = "skip",
    weights: Weights = "support",
    *,
    codes: Any = None,
    axis: int = 1,
) -> dict[str, float | None]:
    """The eight values of `seg_metrics` by name, for logits or predicted masks and their targets, with no learner."""
    metrics = seg_metrics(void, absent, weights, codes=codes, axis=axis)
    metrics[0].update(preds, targs)
    counts = metrics[0].tally.counts()
    return {metric.name: metric.compute(counts) for metric in metrics}
