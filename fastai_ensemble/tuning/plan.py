"""Choosing views and fusion settings together, within a number of passes."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..detections import DetectionSet
from ..fusion import fuse
from ..geometry import Size
from ..plotting.axes import PALETTE, Figsize, axes_or_new
from ..views import SingleView, Views, as_views, best_views
from .budget import greedy_combinations, mean_passes, winners
from .scoring import METRICS, Scorer
from .search import for_any_models, search_settings
from .trials import Judge, Params, Trials

_VIEW_ERRORS = 1.0
"""How many standard errors other views must gain over those that are best in general."""
_NO_GAIN = 5e-4


@dataclass(frozen=True)
class TTAPlan:
    """The outcome of `tta_find`. Scores are in [0, 1]."""

    params: Params
    """Arguments for `tta_wbf`, made of plain JSON values."""
    metric: str
    plain_score: float
    """The score without test-time augmentation."""
    gain: float
    """What the plan gains over that, on images that the choice did not see."""
    seconds: float
    """The time that the model takes for an image with `params`."""
    tried: pd.DataFrame = field(compare=False)
    """Every combination that was scored, at the default settings: `passes`, `seconds`, `gain` and `views`."""

    @property
    def views(self) -> list[SingleView]:
        """The views that were chosen."""
        return as_views(self.params["views"])

    @property
    def table(self) -> pd.DataFrame:
        """The combinations that beat all faster ones."""
        return winners(self.tried, "seconds", "gain")

    def plot(self, ax: Axes | None = None, figsize: Figsize = None) -> Axes:
        """The gain against the seconds that an image takes, with the choice marked."""
        ax, table = axes_or_new(ax, figsize or (7.5, 4.5)), self.table
        ax.plot(self.tried["seconds"], self.tried["gain"], ".", color="0.7", label="tried")
        ax.plot(table["seconds"], table["gain"], "o-", color=PALETTE[0], label="best for the time")
        ax.plot(self.seconds, self.gain, "*", color=PALETTE[1], markersize=16, label="chosen, scored on unseen images")
        ax.axhline(0, color="black", linewidth=0.8)
        ax.set(xlabel="seconds an image", ylabel=f"gain in {METRICS.get(self.metric, self.metric)}", xlim=(0, None))
        ax.grid(alpha=0.3)
        ax.legend()
        return ax

    def __repr__(self) -> str:
        return (
            f"{METRICS.get(self.metric, self.metric)}: plain {self.plain_score:.4f}, {self.gain:+.4f} out of fold, "
            f"in {self.seconds:.3g} s an image, with {', '.join(map(str, self.views))}\nparams = {self.params}"
        )


def candidate_views(max_passes: float, size: Size, zoom: float) -> list[SingleView]:
    """The default six, both other flips, and tiles if the model shrinks an image of `size` much and passes allow."""
    views = [*Views(), SingleView("v"), SingleView("hv")]
    n_across = min(math.isqrt(int(max_passes) - 1), round(1 / zoom))
    if n_across > 1:
        width, height = (math.ceil(side / (1 + (n_across - 1) * (1 - SingleView().overlap))) + 1 for side in size)
        views.append(SingleView(tile=(width, height)))
    return views


def _default(positions: list[int]) -> Params:
    return {"views": sorted(positions), "method": "wbf", "weights": [1.0] * len(positions)}


def find_plan(
    sources: list[DetectionSet], scorer: Scorer, seconds: list[float], max_passes: float, seed: int
) -> TTAPlan:
    """The plan from each view's source and its `seconds` an image. One of them must be the plain view's."""
    views = as_views([source.view for source in sources if source.view])
    costs, plain = list(map(mean_passes, views, sources)), [views.index(SingleView())]
    general = [best_views(n) for n in range(1, min(int(max_passes), len(views)) + 1)]
    usual = [[views.index(view) for view in own] for own in general if set(own) <= set(views)]
    tried: dict[tuple[int, ...], None] = {}

    def predict(params: Params) -> DetectionSet:
        options = params.copy()
        return fuse([sources[position] for position in options.pop("views")], **options)

    def option(judge: Judge, positions: list[int]) -> Params:
        """A function's threshold is found once, for the usual views: each trial of it is slow."""
        return judge.thresholded(_default(usual[-1])) | _default(positions)

    def search(judge: Judge) -> Params:
        found = greedy_combinations(lambda own: judge.score(option(judge, own)), costs, max_passes)
        options = [option(judge, own) for own in sorted(usual + found, key=lambda own: sum(costs[one] for one in own))]
        tried.update(dict.fromkeys(tuple(one["views"]) for one in options))
        best = judge.best(option(judge, usual[-1]), options, _VIEW_ERRORS)
        enough = judge.score(best) - _NO_GAIN
        cheaper = [option(judge, own) for own in usual if len(own) < len(best["views"])]
        best = next((one for one in cheaper if judge.score(one) >= enough), best)
        chosen = [sources[position] for position in best["views"]]
        return judge.thresholded(best) if len(chosen) == 1 else search_settings(judge, best, chosen)

    trials = Trials(predict, scorer, 5, seed)
    (fitted, per_fold), judge = trials.cross_validate(search), Judge(trials, trials.n_folds)
    baseline = judge.thresholded(_default(plain))
    gain, plain_score = trials.held_out_gain(per_fold, _default(plain)), judge.score(baseline)
    if gain <= 0 or fitted == baseline:
        fitted, gain = baseline, 0.0
    fitted = for_any_models(judge.finished(fitted), [sources[position] for position in fitted["views"]])
    counts = np.array(fitted["weights"]) > 0  # A silenced view need not be run.
    params = {
        name: np.array(value)[counts].tolist() if isinstance(value, list) else value for name, value in fitted.items()
    }

    def total(values: list[float], positions: list[int]) -> float:
        return sum(values[position] for position in positions)

    rows = [
        (
            total(costs, own),
            total(seconds, own),
            judge.score(option(judge, own)) - plain_score,
            [views[one] for one in own],
        )
        for own in map(list, tried)
    ]
    return TTAPlan(
        params | {"views": [views[position].as_json() for position in params["views"]]},
        scorer.name,
        plain_score,
        gain,
        total(seconds, params["views"]),
        pd.DataFrame(rows, columns=["passes", "seconds", "gain", "views"]),
    )
