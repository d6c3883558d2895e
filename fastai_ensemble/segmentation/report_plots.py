"""The plots of a segmentation report."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..drawing import PALETTE, axes_grid, axes_or_new, displayable
from .survey import WorstImage

_MARK = (0.9, 0.1, 0.6, 0.75)


def plot_classes(table: pd.DataFrame, ax: Axes | None, figsize: Any) -> Axes:
    ax = axes_or_new(ax, figsize or (7, 1.2 + 0.36 * len(table)))
    rows = np.arange(len(table))
    for slot, (score, label) in enumerate({"precision": "precision", "recall": "recall", "f1": "F1"}.items()):
        ax.barh(rows + (slot - 1) * 0.27, table[score], 0.27, label=label, color=PALETTE[slot])
    shares = table["support"] / table["support"].sum()
    ax.set_yticks(rows, [f"{name} ({share:.1%})" for name, share in zip(table.index, shares)], parse_math=False)
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5), ylabel="class (share of the pixels)", axisbelow=True)
    ax.grid(axis="x", alpha=0.3)
    ax.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax


def plot_confusion(shares: pd.DataFrame, ax: Axes | None, figsize: Any) -> Axes:
    n_rows, n_columns = shares.shape
    ax = axes_or_new(ax, figsize or (2.5 + 0.3 * n_columns, 2.5 + 0.3 * n_rows))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares.to_numpy()):
        if share >= 0.005:
            colour = "white" if share > 0.55 else "black"
            ax.text(column, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=7.5, color=colour)
    ax.set_xticks(range(n_columns), shares.columns, rotation=90, parse_math=False)
    ax.set_yticks(range(n_rows), shares.index, parse_math=False)
    ax.set(xlabel="predicted", ylabel="actual", title="% of each class's pixels")
    return ax


def plot_worst(images: list[WorstImage], ncols: int | None, figsize: Any) -> None:
    height, width = images[0].wrong.shape
    axes = axes_grid(len(images), ncols, figsize, height / width)
    for ax, (error, position, image, wrong) in zip(axes, images):
        extent = (0, wrong.shape[1], wrong.shape[0], 0)
        ax.imshow(displayable(image), cmap="gray", extent=extent)
        ax.imshow(wrong.numpy()[..., None] * np.array(_MARK), extent=extent, interpolation="nearest")
        ax.set_title(f"image {position}: {error:.1%} wrong", fontsize=10)
