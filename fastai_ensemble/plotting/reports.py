"""What the reports on detection and on segmentation have in common: their table, bars, matrix and curves."""

import html

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .axes import PALETTE, Figsize, axes_or_new, name_entries

_MAX_ROWS = 200
_TABLE_STYLE = {
    "max_rows": _MAX_ROWS,
    "na_rep": "-",
    "index_names": False,
    "float_format": "{:.3f}".format,
    "formatters": {"support": "{:,}".format},
}


class ShownAsTable:
    """A report that prints as its table and a line of summary."""

    def to_dataframe(self) -> pd.DataFrame:
        raise NotImplementedError

    def _summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.to_dataframe().to_string(**_TABLE_STYLE)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        # The two classes keep a notebook from reading `$` in a name as mathematics.
        table = self.to_dataframe().to_html(classes="tex2jax_ignore mathjax_ignore", border=0, **_TABLE_STYLE)
        return f"{table}<p class='tex2jax_ignore mathjax_ignore'>{html.escape(self._summary())}</p>"


def plot_bars(table: pd.DataFrame, ax: Axes | None, figsize: Figsize) -> Axes:
    """A group of bars for each row, from its four scores."""
    ax = axes_or_new(ax, figsize or (7, 1.2 + 0.45 * len(table)))
    rows = np.arange(len(table))
    for slot, (label, scores) in enumerate(table.items()):
        ax.barh(rows + (slot - 1.5) * 0.21, scores, 0.21, label=label, color=PALETTE[slot])
    ax.set_yticks(rows, table.index, parse_math=False)
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5), ylabel=table.index.name, axisbelow=True)
    ax.grid(axis="x", alpha=0.3)
    ax.legend(ncols=table.shape[1], loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax


def plot_confusion(
    shares: pd.DataFrame, counts: pd.DataFrame | None, title: str, ax: Axes | None, figsize: Figsize
) -> Axes:
    """A heat map of `shares`, with the `counts` written in it, or else percentages."""
    (n_rows, n_columns), inches = shares.shape, 0.3 if counts is None else 0.38
    ax = axes_or_new(ax, figsize or (2.5 + inches * n_columns, 2.5 + inches * n_rows))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares.to_numpy()):
        if number := round(100 * share) if counts is None else counts.iat[row, column]:
            colour = "white" if share > 0.55 else "black"
            ax.text(column, row, str(number), ha="center", va="center", fontsize=7.5, color=colour)
    ax.set_xticks(range(n_columns), shares.columns, rotation=90, parse_math=False)
    ax.set_yticks(range(n_rows), shares.index, parse_math=False)
    ax.set(xlabel="predicted", ylabel="actual", title=title)
    return ax


def plot_thresholds(
    curve: pd.DataFrame, best: float, best_score: float, score_name: str, ax: Axes | None, figsize: Figsize
) -> Axes:
    """`curve` has a column for each class, and last one for all."""
    ax = axes_or_new(ax, figsize or (6.5, 4))
    names, (*classes, overall) = list(curve.columns), curve.to_numpy().T
    lines, labels = ax.plot(curve.index, overall, color="black", linewidth=2), [names[-1 if len(classes) > 1 else 0]]
    if 1 < len(classes) <= len(PALETTE):
        lines += [ax.plot(curve.index, one, color=color, linewidth=1)[0] for one, color in zip(classes, PALETTE)]
        labels += names[:-1]
    ax.axvline(best, color="grey", linestyle=":")
    title = f"best threshold {best:g}: {score_name} {best_score:.3f}"
    ax.set(xlim=(0, 1), xlabel="threshold", ylabel=score_name, title=title)
    ax.grid(alpha=0.3)
    name_entries(ax.legend(lines, [" "] * len(lines), frameon=False), labels)
    return ax


def plot_errors(errors: pd.DataFrame, ax: Axes | None, figsize: Figsize) -> Axes:
    """A bar for the `count` of each kind, with its `ap_lost` beside it."""
    ax = axes_or_new(ax, figsize or (7, 3.2))
    bars = ax.barh(errors.index, errors["count"], color=PALETTE[0])
    ax.bar_label(bars, [f" {n:,}: {100 * lost:.1f} points of AP" for n, lost in errors.itertuples(index=False)])
    ax.set(
        xlabel="errors at the threshold, and the AP that each kind costs", xlim=(0, 1.5 * max(1, errors["count"].max()))
    )
    ax.invert_yaxis()
    return ax
