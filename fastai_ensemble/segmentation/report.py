"""The report on a segmentation model: a table per class, the confused pairs, and plots."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
from fastai.learner import Learner

from . import report_plots
from .metrics import SegmentationMetric
from .scores import ClassCounts
from .shapes import NO_CLASS
from .survey import Survey, WorstImage, run_survey
from .tally import Tally
from .void import Void

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SCORES = ["precision", "recall", "f1", "iou"]
_MAX_ROWS = 200


class SegmentationReport:
    """Where a segmentation model is right and wrong. It shows as a table; `from_learner` makes one."""

    def __init__(
        self,
        counts: ClassCounts,
        codes: list[str] | None,
        confused: Counter[tuple[int, int]],
        worst: list[WorstImage],
        n_pixels: int,
    ) -> None:
        self.counts, self.codes, self.confused, self.worst, self.n_pixels = counts, codes, confused, worst, n_pixels

    @classmethod
    def from_learner(
        cls, learn: Learner, ds_idx: int = 1, dl: Any = None, void: Void = None, codes: Any = None, n_worst: int = 9
    ) -> Self:
        """Make one pass over `dl` or the learner's loader `ds_idx`, keeping counts and the `n_worst` images only.

        `void` and `codes` are those of `MacroF1`. By default they are taken from the learner's own metrics.
        """
        own = next((metric.tally for metric in learn.metrics if isinstance(metric, SegmentationMetric)), Tally())
        tally = Tally(own.void_spec if void is None else void, own.given_codes if codes is None else codes, own.axis)
        survey = Survey(tally, n_worst)
        run_survey(learn, survey, ds_idx, dl)
        if not survey.class_counts.support.any():
            raise ValueError("the loader is empty or all void, so there is nothing to report; pass another as `dl=`")
        return cls(survey.class_counts, tally.codes, survey.confused, survey.worst, survey.n_pixels)

    @property
    def void_share(self) -> float:
        """The share of all pixels whose target is void."""
        return 1 - int(self.counts.support.sum()) / self.n_pixels

    def _name(self, index: int) -> str:
        if index == NO_CLASS:
            return "NaN logits"
        return self.codes[index] if self.codes and 0 <= index < len(self.codes) else str(index)

    def to_dataframe(self, averages: bool = True) -> pd.DataFrame:
        """Precision, recall, F1, IoU and support per class, then the macro and weighted `averages`.

        A class in neither the targets nor the predictions has NaN scores and is in no average.
        """
        counts = self.counts
        names = pd.Index([self._name(index) for index in counts.classes.tolist()], name="class")
        table = pd.DataFrame({score: getattr(counts, score) for score in _SCORES}, index=names)
        table.loc[~counts.present] = float("nan")
        table["support"] = counts.support
        if not averages:
            return table
        means = {
            "macro avg": [counts.macro(score, "skip") for score in _SCORES],
            "weighted avg": [counts.weighted(score, "support") for score in _SCORES],
        }
        rows = pd.DataFrame.from_dict(means, orient="index", columns=_SCORES).assign(support=counts.support.sum())
        return pd.concat([table, rows]).rename_axis("class")

    def most_confused(self, max_n: int = 10) -> pd.DataFrame:
        """The commonest mistakes: the true and predicted class, their pixels, and their share of the true class."""
        support = dict(zip(self.counts.classes.tolist(), self.counts.support.tolist()))
        pairs = sorted(self.confused.items(), key=lambda entry: (-entry[1], entry[0]))[:max_n]
        rows = [(self._name(true), self._name(other), n, n / support[true]) for (true, other), n in pairs]
        return pd.DataFrame(rows, columns=["actual", "predicted", "pixels", "share"])

    def confusion_matrix(self, max_n: int = 40) -> pd.DataFrame:
        """The share of each true class (rows) given to each prediction (columns), for the `max_n` largest classes."""
        counts = self.counts
        rows = sorted((-counts.support).argsort(kind="stable")[: min(max_n, int((counts.support > 0).sum()))])
        true = counts.classes[rows].tolist()
        pixels = {(index, index): hits for index, hits in zip(true, counts.hits[rows].tolist())}
        others: Counter[int] = Counter()
        for (index, other), n in self.confused.items():
            if (index, index) in pixels:
                pixels[index, other] = n
                others[other] += 0 if other in true else n
        columns = true + [other for other, n in others.most_common(max_n // 4 + 1) if n]
        shares = [[pixels.get((index, other), 0) for other in columns] for index in true] / counts.support[rows, None]
        return pd.DataFrame(shares, [*map(self._name, true)], [*map(self._name, columns)])

    def plot_classes(self, max_n: int = 40, ax: "Axes | None" = None, figsize: Any = None) -> "Axes":
        """Bars of precision, recall and F1 for the `max_n` largest classes."""
        table = self.to_dataframe(averages=False).dropna().sort_values("support", ascending=False, kind="stable")
        return report_plots.plot_classes(table.head(max_n), ax, figsize)

    def plot_confusion_matrix(self, max_n: int = 40, ax: "Axes | None" = None, figsize: Any = None) -> "Axes":
        """`confusion_matrix` as a heat map, in percent."""
        return report_plots.plot_confusion(self.confusion_matrix(max_n), ax, figsize)

    def plot_worst(self, max_n: int = 9, ncols: int | None = None, figsize: Any = None) -> None:
        """The images with the largest share of wrong pixels, which are marked."""
        if not self.worst:
            raise ValueError("the report kept no images; it needs masks for targets, and `n_worst` above 0")
        report_plots.plot_worst(self.worst[:max_n], ncols, figsize)

    def _summary(self) -> str:
        accuracy = self.counts.weighted("recall", "support")
        return f"pixel accuracy {accuracy:.3f}; {self.void_share:.1%} of {self.n_pixels:,} pixels are void"

    def _table_style(self) -> dict[str, Any]:
        formats = {"float_format": "{:.3f}".format, "formatters": {"support": "{:,}".format}}
        return {"max_rows": _MAX_ROWS, "na_rep": "-", "index_names": False, **formats}

    def __repr__(self) -> str:
        return f"{self.to_dataframe().to_string(**self._table_style())}\n{self._summary()}"

    def _repr_html_(self) -> str:
        # The two classes keep a notebook from reading `$` in a name as mathematics.
        table = self.to_dataframe().to_html(classes="tex2jax_ignore mathjax_ignore", border=0, **self._table_style())
        return f"{table}<p>{self._summary()}</p>"
