"""What all the plots have in common: colours, axes, legends, and images fit for showing."""

import colorsys
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.typing import ColorType
from PIL import Image
from torch import Tensor

from ..formats.depth import own_range, to_8_bits

PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""
_MORE_COLORS = ["#7B3FE4", "#B2FF2E", "#E5004B", "#00F0E0", "#8B4A1F", "#FF4DF0", "#FFD6A5", "#1B2A8C", "#6B7A00"]
_PANEL_INCHES = 4.5
Figsize = tuple[float, float] | None
Style = dict[str, Any]
"""Keywords of a matplotlib line."""
MAX_LEGEND = 12
_LINE_STYLES = ["-", (0, (4, 1)), (0, (1, 1)), (0, (4, 1, 1, 1))]


def line_style(index: int) -> Style:
    """A colour, and once those run out a dash as well."""
    return {"color": PALETTE[index % len(PALETTE)], "linestyle": _LINE_STYLES[index // len(PALETTE) % 4]}


def class_colors(classes: Iterable[int]) -> dict[int, ColorType]:
    """A colour of its own for each class. Each of the first sixteen keeps one from picture to picture."""
    listed, usual = sorted(set(classes)), [*PALETTE, *_MORE_COLORS]
    colors: dict[int, ColorType] = {one: usual[one] for one in listed if 0 <= one < len(usual)}
    # Steps of the golden ratio leave each new hue in the widest gap.
    further = (colorsys.hsv_to_rgb(0.618034 * step % 1, 0.45 + 0.25 * (step % 3), 0.95) for step in itertools.count())
    spare: Iterable[ColorType] = itertools.chain([color for color in usual if color not in colors.values()], further)
    return colors | dict(zip([one for one in listed if one not in colors], spare))


def name_entries(legend: Legend, names: Iterable[str]) -> None:
    """Names that are passed to `legend` itself are read as mathematics, or dropped if they start with `_`."""
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, parse_math=False)


def add_legend(ax: Axes, entries: Sequence[tuple[str, Style]], **options: Any) -> None:
    if not entries:
        return
    halo = [patheffects.withStroke(linewidth=3, foreground="black", alpha=0.6)]
    handles = [Line2D([], [], **{"linewidth": 1.8, "path_effects": halo, **style}) for _, style in entries]
    options = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.06 * ax.axison), "ncols": 4, **options}
    legend = ax.legend(handles, [" "] * len(handles), fontsize=8, frameon=False, columnspacing=1, **options)
    name_entries(legend, (name for name, _ in entries))


def add_figure_legend(ax: Axes, entries: Sequence[tuple[str, ColorType]]) -> None:
    """Names and their colours, below the figure of `ax`."""
    if entries:
        handles = [Patch(facecolor=color, edgecolor="grey") for _, color in entries]
        legend = ax.figure.legend(handles, [" "] * len(handles), loc="outside lower center", ncols=6, frameon=False)
        name_entries(legend, (name for name, _ in entries))


def short_name(name: str) -> str:
    """A file's name that fits above its panel. Roboflow's have a hash of 32 characters."""
    return name if len(name) <= 26 else f"{name[:16]}…{name[-9:]}"


def axes_or_new(ax: Axes | None, figsize: Figsize) -> Axes:
    return plt.subplots(figsize=figsize, layout="compressed")[1] if ax is None else ax


def axes_grid(n: int, ncols: int | None, figsize: Figsize, aspect: float) -> list[Axes]:
    """`n` bare axes for images whose height is `aspect` times their width.

    As in fastai, what draws a grid returns nothing: a notebook would show a returned figure twice.
    """
    if n < 1:
        raise ValueError("there is no image to show; pass at least one, and a `max_n` above 0")
    ncols = ncols or min(n, max(2 if n == 4 else 3, math.isqrt(n)))
    nrows = math.ceil(n / ncols)
    figsize = figsize or (_PANEL_INCHES * ncols, (_PANEL_INCHES * min(aspect, 1.5) + 0.6) * nrows)
    _, axes = plt.subplots(nrows, ncols, figsize=figsize, squeeze=False, layout="compressed")
    for ax in axes.flat:
        ax.set_axis_off()
    return list(axes.flat)[:n]


def displayable(image: Image.Image | np.ndarray | Tensor) -> np.ndarray:
    """A PIL image, a `[H, W, C]` array or a `[C, H, W]` tensor as `imshow` takes it."""
    if isinstance(image, Tensor):
        image = image.as_subclass(Tensor).detach().cpu()
        image = (image.float() if image.is_floating_point() else image).movedim(0, -1) if image.ndim == 3 else image
    array = np.asarray(image)
    if array.ndim == 3:
        array = array[..., :3] if array.shape[2] >= 3 else array[..., 0]
    if array.dtype == np.uint8 or (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1):
        return array
    return to_8_bits(array, own_range(array))
