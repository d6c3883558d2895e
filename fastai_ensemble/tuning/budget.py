"""Which views are worth their forward passes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd
from fastprogress.fastprogress import progress_bar
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..detections import DetectionSet
from ..detections.evaluation import IouType
from ..fusion import fuse
from ..fusion.options import OptionsBeyondWeights
from ..plotting.axes import PALETTE, Figsize, axes_or_new
from ..views import SingleView, ViewsLike, as_views
from .scoring import Scorer, as_sources


@dataclass(frozen=True)
class ViewBudget:
    """The outcome of `view_budget`."""

    tried: pd.DataFrame
    """Every combination that was scored: its `passes` an image, `mAP` and `views`."""

    @property
    def table(self) -> pd.DataFrame:
        """The combinations that beat all cheaper ones."""
        return winners(self.tried, "passes", "mAP")

    def best(self, passes: float) -> list[SingleView]:
        """The best views that take at most `passes` forward passes an image, for `tta_wbf(views=...)`."""
        table = self.table
        if passes < table["passes"].min():
            raise ValueError(f"`passes` is {passes}, and the cheapest view takes {table['passes'].min():g}")
        return list(table[table["passes"] <= passes]["views"].iloc[-1])

    def plot(self, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """mAP against forward passes, with the best combinations joined and named by what each adds."""
        ax, table = axes_or_new(ax, figsize or (7.5, 4.5)), self.table
        ax.plot(self.tried["passes"], self.tried["mAP"], ".", color="0.7", label="tried")
        ax.plot(table["passes"], table["mAP"], "o-", color=PALETTE[0], label="best for the budget")
        before: list[SingleView] = []
        for passes, score, views in table.head(10).itertuples(index=False):
            changes = [f"+ {view}" for view in views if view not in before]
            changes += [f"− {view}" for view in before if view not in views]
            options = {"xytext": (-4, 6), "textcoords": "offset points", "ha": "right", "fontsize": 8}
            ax.annotate("\n".join(changes), (passes, score), **options)  # type: ignore[arg-type]
            before = views
        ax.set(xlabel="forward passes an image", ylabel="mAP", xlim=(0, None))
        ax.margins(y=0.1)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.grid(alpha=0.3)
        ax.legend(loc="lower right")
        return ax

    def __repr__(self) -> str:
        formats = {"passes": "{:.4g}".format, "mAP": "{:.4f}".format}
        table = self.table.assign(views=[", ".join(map(str, views)) for views in self.table["views"]])
        return table.to_string(index=False, formatters=formats)


def winners(tried: pd.DataFrame, cost: str, score: str) -> pd.DataFrame:
    """The rows of `tried` that beat all cheaper ones."""
    tried = tried.sort_values([cost, score], ascending=[True, False])
    return tried[tried[score] > tried[score].cummax().shift(fill_value=-np.inf)].reset_index(drop=True)


def greedy_combinations(
    score: Callable[[list[int]], float], costs: list[float], limit: float = np.inf
) -> list[list[int]]:
    """The combinations that are tried in adding, each time, the view that gains most for its cost."""
    chosen: list[int] = []
    tried, reached = [], 0.0
    while left := [
        one for one in range(len(costs)) if one not in chosen and sum(costs[own] for own in [*chosen, one]) <= limit
    ]:
        scores = {one: score([*chosen, one]) for one in left}
        worth = {one: (own - reached) / (costs[one] if own > reached else 1) for one, own in scores.items()}
        tried += [[*chosen, one] for one in left]
        chosen.append(max(worth, key=worth.__getitem__))
        reached = scores[chosen[-1]]
    return tried


def mean_passes(view: SingleView, source: DetectionSet) -> float:
    sizes = [size for size in source.catalog.sizes if size is not None]
    if view.tile is not None and not sizes:
        raise ValueError(f"the source of the view '{view}' has no image sizes, so its tiles cannot be counted")
    return float(np.mean([view.passes(size) for size in sizes])) if sizes else 1.0


def view_budget(
    sources: Iterable[DetectionSet],
    targs: DetectionSet,
    views: ViewsLike = None,
    max_dets: int | None = None,
    iou_type: IouType = "bbox",
    **fusion: Unpack[OptionsBeyondWeights],
) -> ViewBudget:
    """Find the best views for each number of forward passes, by adding the one that gains most for its passes.

    The views are chosen and scored on the same images, so the scores run a little high.

    Args:
        sources: What `tta_preds(views=views)` gave.
        targs: The truth for the same images.
        views: The views of those sources, in their order. Those from `tta_preds` know their own.
        max_dets: As in `mean_ap`.
        iou_type: `'segm'` scores the masks.
        fusion: Options of `fuse`, other than `weights`.
    """
    listed = as_sources(sources, targs)
    views = as_views(([source.view for source in listed if source.view] or None) if views is None else views)
    if len(views) != len(listed):
        raise ValueError(f"`views` has {len(views)} views for {len(listed)} sources; pass those that made them")
    if "weights" in fusion:
        raise TypeError("`weights` belong to one set of views; choose the views first, then tune their weights")
    scorer, costs = Scorer(targs, max_dets=max_dets, iou_type=iou_type), list(map(mean_passes, views, listed))
    listed, tried = scorer.trimmed(listed), []

    bar = iter(progress_bar(range(len(views) * (len(views) + 1) // 2), leave=False))

    def score(positions: list[int]) -> float:
        next(bar)
        value = scorer(fuse([listed[position] for position in positions], **fusion))
        tried.append((sum(costs[one] for one in positions), value, [views[one] for one in positions]))
        return value

    greedy_combinations(score, costs)
    next(bar, None)
    return ViewBudget(pd.DataFrame(tried, columns=["passes", "mAP", "views"]))
