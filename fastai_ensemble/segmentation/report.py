"""The report on a segmentation model: a table per class, the confused pairs, the best threshold, and plots."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Self, Unpack, cast, get_args

import pandas as pd
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastcore.meta import delegates
from matplotlib.axes import Axes

from ..plotting import reports
from ..plotting.axes import Figsize
from ..views import ViewsLike
from . import report_plots
from .codes import Classes, Codes
from .mask_set import MaskSet
from .metrics import MacroF1, Options, OptionsBeyondCodes, SegmentationMetric
from .options import CountingOptions
from .runs import MaskRun
from .scores import ClassCounts, Score, mean_of_known
from .shapes import NO_CLASS
from .survey import Survey
from .surveying import survey_batches, survey_masks, survey_views
from .thresholds import THRESHOLDS, best_of

_SCORES: tuple[Score, ...] = get_args(Score)
_BARS = {"precision": "precision", "recall": "recall", "f1": "F1", "iou": "IoU"}
_MEAN = "macro avg"


def _options_of(learn: Learner) -> dict[str, object]:
    """How the learner's first metric counts, and those ways of averaging that all its metrics agree on."""
    metrics = [metric for metric in learn.metrics if isinstance(metric, SegmentationMetric)]
    if not metrics:
        return {}
    averagings = [asdict(replace(metric.averaging, classes=None)) for metric in metrics]
    agreed = {name: value for name, value in averagings[0].items() if all(one[name] == value for one in averagings)}
    return asdict(metrics[0].counting) | agreed


class SegmentationReport(reports.ShownAsTable):
    """Where a segmentation model is right and wrong. It shows as a table; `from_learner` and `from_masks` make one."""

    def __init__(self, survey: Survey) -> None:
        self._all_counts, self.averaging, self._findings = survey.tally.counts(), survey.averaging, survey.findings
        self._curve = survey.findings.curve.scores(survey.read_table)
        self._n_classes = survey.tally.n_classes or 0
        self.counts, self.codes = self._all_counts.pooled(), survey.tally.codes
        self.worst, self.n_pixels = survey.findings.worst, survey.n_pixels

    @classmethod
    @delegates(SegmentationMetric.__init__, but=["name"])
    def from_learner(
        cls,
        learn: Learner,
        ds_idx: int = 1,
        dl: DataLoader | None = None,
        void: Classes = None,
        codes: Codes = None,
        n_worst: int = 9,
        views: ViewsLike = None,
        **kwargs: Unpack[OptionsBeyondCodes],
    ) -> Self:
        """Make one pass over labelled images, without augmentation, and report on it.

        Args:
            learn: The learner.
            ds_idx: Its loader to run on: 1 for validation, 0 for training.
            dl: A loader to run on instead.
            n_worst: The number of images to keep for `plot_worst`. Of the others, only counts are kept.
            views: If given, the report is on the masks of `tta_masks`, at the images' own sizes. 1 is the plain view.

        The other arguments are those of `seg_metrics`. By default they are taken from the learner's own metrics.
        """
        given = {name: value for name, value in {"void": void, "codes": codes}.items() if value is not None}
        metric = MacroF1(**cast(Options, _options_of(learn) | given | kwargs))
        survey = Survey(metric.counting, metric.averaging, n_worst)
        if views is None:
            survey_batches(survey, learn, ds_idx, dl)
        else:
            own = {name: value for name, value in (given | kwargs).items() if name in asdict(metric.counting)}
            survey_views(survey, MaskRun([learn], [views], None, ds_idx, dl, None, cast(CountingOptions, own)))
        return cls._checked(survey, metric)

    @classmethod
    @delegates(SegmentationMetric.__init__, but=["name"])
    def from_masks(
        cls, preds: MaskSet, targs: MaskSet, void: Classes = None, n_worst: int = 9, **kwargs: Unpack[Options]
    ) -> Self:
        """Report on the `preds` and `targs` of `tta_masks` or `ensemble_masks`. With `probs`, it finds thresholds too.

        The other arguments are those of `from_learner` and `seg_metrics`, such as `n_worst`.
        """
        if not isinstance(preds, MaskSet):
            raise TypeError(f"`preds` is a {type(preds).__name__}; pass a `MaskSet`, as `tta_masks` gives")
        metric = MacroF1(void, **kwargs)
        survey_masks(survey := Survey(metric.counting, metric.averaging, n_worst), preds, targs)
        return cls._checked(survey, metric)

    @classmethod
    def _checked(cls, survey: Survey, metric: SegmentationMetric) -> Self:
        if not survey.tally.counts().labelled.any():
            raise ValueError("the loader is empty or all void, so there is nothing to report; pass another as `dl=`")
        metric.compute(survey.tally)  # The report refuses what a metric would.
        return cls(survey)

    @property
    def void_share(self) -> float:
        """The share of all targets that are void."""
        labelled = self.counts.labelled
        if self.counts.is_multilabel:
            return 1 - float(labelled.mean()) * self._n_classes / self.n_pixels
        return 1 - int(labelled[0]) / self.n_pixels

    def _name(self, index: int) -> str:
        if index == NO_CLASS:
            return "NaN logits"
        return self.codes[index] if self.codes and 0 <= index < len(self.codes) else str(index)

    def _names(self, counts: ClassCounts) -> list[str]:
        return [self._name(index) for index in counts.classes.tolist()]

    def to_dataframe(self, averages: bool = True) -> pd.DataFrame:
        """Precision, recall, F1, IoU and support per class, then the macro and weighted `averages`.

        An excluded class has its row, and is in no average. So is a class in neither the targets nor the predictions,
        whose scores are NaN, unless `empty` gives them.
        """
        empty, over_images = self.averaging.empty, 0 if self.averaging.per_image else ()
        shown = self._all_counts.averaged(replace(self.averaging, exclude=None))
        columns = {score: mean_of_known(shown.per_class(score, empty), over_images) for score in _SCORES}
        table = pd.DataFrame(columns, index=pd.Index(self._names(shown), name="class"))
        table["support"] = shown.support.sum(over_images)
        if not averages:
            return table
        counts = self._all_counts.averaged(self.averaging)
        means = {
            _MEAN: [float(mean_of_known(counts.macro(score, empty))) for score in _SCORES],
            "weighted avg": [float(mean_of_known(counts.weighted(score, "support", empty))) for score in _SCORES],
        }
        rows = pd.DataFrame.from_dict(means, orient="index", columns=_SCORES).assign(support=counts.support.sum())
        return pd.concat([table, rows]).rename_axis("class")

    def _of_one_label(self) -> ClassCounts:
        if self.counts.is_multilabel:
            raise ValueError("a multi-label model says yes or no to each class, and mistakes none for another")
        return self.counts

    def most_confused(self, max_n: int = 10) -> pd.DataFrame:
        """The `max_n` commonest mistakes of one class for another, as pixels and as a share of the true class."""
        counts = self._of_one_label()
        support = dict(zip(counts.classes.tolist(), counts.support.tolist()))
        pairs = sorted(self._findings.confused.items(), key=lambda entry: (-entry[1], entry[0]))[:max_n]
        rows = [(self._name(true), self._name(other), n, n / support[true]) for (true, other), n in pairs]
        return pd.DataFrame(rows, columns=["actual", "predicted", "pixels", "share"])

    def confusion_matrix(self, max_n: int = 40) -> pd.DataFrame:
        """The share of each true class (rows) given to each prediction (columns), for the `max_n` largest classes."""
        counts = self._of_one_label()
        rows = sorted((-counts.support).argsort(kind="stable")[: min(max_n, int((counts.support > 0).sum()))])
        true = counts.classes[rows].tolist()
        pixels = {(index, index): hits for index, hits in zip(true, counts.hits[rows].tolist())}
        others: Counter[int] = Counter()
        for (index, other), n in self._findings.confused.items():
            if (index, index) in pixels:
                pixels[index, other] = n
                others[other] += 0 if other in true else n
        columns = true + [other for other, n in others.most_common(max_n // 4 + 1) if n]
        shares = [[pixels.get((index, other), 0) for other in columns] for index in true] / counts.support[rows, None]
        return pd.DataFrame(shares, [*map(self._name, true)], [*map(self._name, columns)])

    def threshold_curve(self) -> pd.DataFrame:
        """The Dice score of each averaged class, and their mean, at each threshold from 0.01 to 0.99."""
        if self._curve is None:
            raise ValueError("only the scores of a binary or multi-label model have a threshold")
        names = self._names(self._all_counts.averaged(self.averaging))
        return pd.DataFrame(self._curve, pd.Index(THRESHOLDS, name="threshold"), [*names, _MEAN])

    @property
    def best_threshold(self) -> float:
        """The `thresh` at which a binary or multi-label model has the highest macro F1, which is its mean Dice."""
        return best_of(self.threshold_curve().to_numpy()[:, -1])

    @property
    def best_thresholds(self) -> pd.Series:
        """The best threshold of each channel of a multi-label model on its own, to pass as `thresh`."""
        if not self.counts.is_multilabel:
            raise ValueError("only a multi-label model has a threshold for each class; see `best_threshold`")
        classes = self._all_counts.averaged(self.averaging).classes.tolist()
        best = dict(zip(classes, map(best_of, self.threshold_curve().to_numpy().T)))
        channels = range(self._n_classes)
        return pd.Series([best.get(index, 0.5) for index in channels], [*map(self._name, channels)], name="threshold")

    def plot_classes(self, max_n: int = 40, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """Bars of precision, recall, F1 and IoU for the `max_n` largest classes."""
        table = self.to_dataframe(averages=False).dropna().sort_values("support", ascending=False, kind="stable")
        shares = table["support"] / self.counts.labelled.max()
        table.index = pd.Index(
            [f"{name} ({share:.1%})" for name, share in shares.items()], name="class (share of the pixels)"
        )
        return reports.plot_bars(table.head(max_n)[[*_BARS]].rename(columns=_BARS), ax, figsize)

    def plot_confusion_matrix(self, max_n: int = 40, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """`confusion_matrix` as a heat map, in percent."""
        return reports.plot_confusion(self.confusion_matrix(max_n), None, "% of each class's pixels", ax, figsize)

    def plot_thresholds(self, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """`threshold_curve`, with `best_threshold` marked."""
        curve = self.threshold_curve().rename(columns={_MEAN: "mean"})
        return reports.plot_thresholds(
            curve, self.best_threshold, curve.loc[self.best_threshold].iloc[-1], "Dice", ax, figsize
        )

    def plot_worst(self, max_n: int = 9, ncols: int | None = None, figsize: Figsize = None) -> None:
        """The `max_n` worst images, `ncols` to a row, each beside its truth, its prediction and its errors.

        Those with a wholly missed object come first, and then those with the lowest mean IoU.
        """
        if not self.worst or max_n < 1:
            raise ValueError("there is no image to show; the report needs masks, and `n_worst` and `max_n` above 0")
        is_binary = self.counts.is_multilabel or self._n_classes == 2
        report_plots.plot_worst(self.worst[:max_n], self._name, is_binary, ncols or 1, figsize)

    def _summary(self) -> str:
        accuracy = self.counts.accuracy()
        n_pixels = self.n_pixels // (self._n_classes if self.counts.is_multilabel else 1)
        parts = [f"pixel accuracy {accuracy:.3f}", f"{self.void_share:.1%} of {n_pixels:,} pixels are void"]
        if self.averaging.per_image:
            parts.append("scores are means over the images")
        if self.averaging.exclude:
            excluded = [one if isinstance(one, str) else self._name(one) for one in self.averaging.exclude]
            parts.append(f"the averages leave out {', '.join(excluded)}")
        if self._curve is not None:
            parts.append(f"best threshold {self.best_threshold:g}")
        return "; ".join(parts)
