"""Precision against recall."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from ..detections import DetectionSet, mean_ap
from .axes import MAX_LEGEND, Figsize, add_legend, axes_or_new, line_style


def plot_pr_curves(
    preds: DetectionSet | Mapping[str, DetectionSet],
    targs: DetectionSet,
    iou_thr: float = 0.5,
    max_n: int = MAX_LEGEND,
    ax: Axes | None = None,
    figsize: Figsize = None,
) -> Axes:
    """Plot precision against recall.

    Args:
        preds: One set, for a curve for each class; or a dict from names to sets, for the mean curve of each.
        targs: The truth for the same images.
        iou_thr: The overlap from which a box has found its object: one of COCO's 0.5, 0.55, ..., 0.95.
        max_n: Of many classes, this many with the most objects are drawn.
    """
    level = round((iou_thr - 0.5) / 0.05)
    if not 0 <= level <= 9 or abs(0.5 + 0.05 * level - iou_thr) > 1e-6:
        raise ValueError(f"`iou_thr` is {iou_thr}; pass one of 0.5, 0.55, ..., 0.95")
    if isinstance(preds, Mapping):
        curves = [(name, mean_ap(one, targs).precision_curves[level].mean(-1)) for name, one in preds.items()]
    else:
        result = mean_ap(preds, targs)
        _, counts = np.unique(targs.columns.labels[~targs.columns.crowd], return_counts=True)
        curves = list(zip(result.per_class, result.precision_curves[level].T))
        curves = [curves[index] for index in (-counts).argsort(kind="stable")[:max_n]]
    ax = axes_or_new(ax, figsize or (7, 4.5))
    for index, (_, precision) in enumerate(curves):
        ax.plot(np.linspace(0, 1, len(precision)), precision, **line_style(index))
    entries = [(f"{name} ({curve.mean():.3f})", line_style(index)) for index, (name, curve) in enumerate(curves)]
    add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=1, title=f"AP at IoU {iou_thr:g}")
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    ax.grid(alpha=0.3)
    return ax
