"""What all the plots share: colours, axes, and images fit for showing."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""
_PANEL_INCHES = 4.5
Figsize = tuple[float, float] | None


def axes_or_new(ax: Axes | None, figsize: Figsize) -> Axes:
    return plt.subplots(figsize=figsize, layout="constrained")[1] if ax is None else ax


def axes_grid(n: int, ncols: int | None, figsize: Figsize, aspect: float) -> list[Axes]:
    """`n` bare axes for images whose height is `aspect` times their width.

    As in fastai, what draws a grid returns nothing: a notebook would show a returned figure twice.
    """
    if n < 1:
        raise ValueError("there is no image to show; pass at least one, and a `max_n` above 0")
    ncols = ncols or min(n, max(2 if n == 4 else 3, math.isqrt(n)))
    nrows = math.ceil(n / ncols)
    figsize = figsize or (_PANEL_INCHES * ncols, (_PANEL_INCHES * min(aspect, 1.5) + 0.3) * nrows)
    _, axes = plt.subplots(nrows, ncols, figsize=figsize, squeeze=False, layout="constrained")
    for ax in axes.flat:
        ax.set_axis_off()
    return list(axes.flat)[:n]


def displayable(image: Any) -> np.ndarray:
    """A PIL image, a `[H, W, C]` array or a `[C, H, W]` tensor as `imshow` takes it."""
    if isinstance(image, Tensor):
        image = image.as_subclass(Tensor).detach().cpu()
        image = (image.float() if image.is_floating_point() else image).movedim(0, -1) if image.ndim == 3 else image
    array = np.asarray(image)
    if array.ndim == 3:
        array = array[..., :3] if array.shape[2] >= 3 else array[..., 0]
    if array.dtype == np.uint8 or (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1):
        return array
    return (array - array.min()) / max(np.ptp(array), 1e-12)
