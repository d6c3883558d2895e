"""The worst images of a segmentation report."""

import itertools
import math
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb

from ..plotting.axes import PALETTE, Figsize, add_figure_legend, axes_grid, displayable, short_name
from .worst import VOID, WorstImage

_PANELS = 4
_PANEL_INCHES = 3.0
_MAX_LEGEND = 40
_DARK, _WHITE = (0.12, 0.12, 0.12), (1.0, 1.0, 1.0)
_WRONG, _MISSED, _FALSE = (0.95, 0.1, 0.6), to_rgb(PALETTE[5]), to_rgb(PALETTE[4])
Color = tuple[float, float, float]


def _class_colors(images: list[WorstImage], is_binary: bool) -> dict[int, Color]:
    """A colour for each class that the images show, the most distinct ones for the largest."""
    masks = [mask[one.truth != VOID] for one in images for mask in (one.truth, one.predicted)]
    classes, sizes = np.unique(np.concatenate(masks), return_counts=True)
    many = [matplotlib.colormaps[name](index)[:3] for name in ("tab20b", "Set3") for index in range(20)]
    palette = itertools.cycle(dict.fromkeys([*map(to_rgb, PALETTE), *many[0:20:2], *many[20:32], *many[1:20:2]]))
    colors = dict(zip(classes[np.argsort(-sizes, kind="stable")].tolist(), palette))
    return colors | {0: _DARK, 1: to_rgb(PALETTE[6])} if is_binary else colors


def _painted(mask: np.ndarray, colors: dict[int, Color]) -> np.ndarray:
    values, places = np.unique(mask, return_inverse=True)
    return np.array([colors.get(value, _WHITE) for value in values.tolist()])[places.reshape(mask.shape)]


def _errors(one: WorstImage, is_binary: bool) -> np.ndarray:
    """The wrong pixels in colour, on a veil that dims the image."""
    overlay, wrong = np.full((*one.truth.shape, 4), (0, 0, 0, 0.55)), one.wrong
    overlay[wrong] = (*(_FALSE if is_binary else _WRONG), 1)
    if is_binary:
        overlay[wrong & (one.truth == 1)] = (*_MISSED, 1)
    return overlay


def _caption(one: WorstImage, name_of: Callable[[int], str]) -> str:
    missed = ", ".join(map(name_of, one.missed[:1])) + ", ..." * (len(one.missed) > 1)
    return f"errors: mean IoU {one.iou:.2f}" + (f"\nobject missed: {missed}" if missed else "")


def plot_worst(
    images: list[WorstImage], name_of: Callable[[int], str], is_binary: bool, ncols: int, figsize: Figsize
) -> None:
    colors, aspect = _class_colors(images, is_binary), images[0].truth.shape[0] / images[0].truth.shape[1]
    legend = {} if images[0].channel is not None else {index: name_of(index) for index in colors}
    entries = [(name, colors[index]) for index, name in legend.items()][:_MAX_LEGEND]
    entries += [("void", _WHITE)] * any((one.truth == VOID).any() for one in images)
    entries += [("missed", _MISSED), ("false positive", _FALSE)] if is_binary else [("wrong", _WRONG)]
    height = (_PANEL_INCHES * min(aspect, 1.5) + 0.6) * math.ceil(len(images) / ncols) + 0.3 * (1 + len(entries) // 6)
    axes = axes_grid(
        _PANELS * len(images), _PANELS * ncols, figsize or (_PANEL_INCHES * _PANELS * ncols, height), aspect
    )
    for start, one in zip(itertools.count(0, _PANELS), images):
        extent, label = (0, one.truth.shape[1], one.truth.shape[0], 0), one.channel
        photo, suffix = displayable(one.image), "" if label is None else f": {name_of(label)}"
        panels = [
            (short_name(one.name), [photo]),
            (f"truth{suffix}", [_painted(one.truth, colors)]),
            (f"prediction{suffix}", [_painted(one.predicted, colors)]),
            (_caption(one, name_of), [photo, _errors(one, is_binary)]),
        ]
        for ax, (title, layers) in zip(axes[start:], panels):
            for layer in layers:
                ax.imshow(layer, cmap="gray", extent=extent, interpolation="nearest" if layer is not photo else None)
            ax.set_title(title, fontsize=10, parse_math=False)
    add_figure_legend(axes[0], entries)
