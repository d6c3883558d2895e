"""Pictures of detections, and of what fusion did with them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colors, patheffects
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from torch import Tensor

from .detections import Detections, DetectionSet
from .detections.alignment import shared_catalog, source_names
from .detections.vocab import first_class
from .drawing import PALETTE, axes_grid, axes_or_new, displayable
from .evaluation import mean_ap
from .geometry import Size
from .images import open_upright

MIN_SCORE = 0.3
_MAX_BOXES, _MAX_TAGS, _MAX_LEGEND = 2_000, 60, 12
_MAX_SIDE = 1600
_LINE_STYLES = ["-", (0, (4, 1)), (0, (1, 1)), (0, (4, 1, 1, 1))]


def _style(index: int) -> dict[str, Any]:
    """A colour, and once those run out a dash as well."""
    return {"color": PALETTE[index % len(PALETTE)], "linestyle": _LINE_STYLES[index // len(PALETTE) % 4]}


def _backdrop(ax: Axes, image: Any, size: Size | None, boxes: Sequence[Detections]) -> None:
    if image is None:
        corners = np.concatenate([np.ones((1, 4)), *(one.columns.boxes for one in boxes)])
        (left, top), (right, bottom) = ((0, 0), size) if size else (corners.min(0)[:2], corners.max(0)[2:])
        margin = 0 if size else 0.05 * max(right - left, bottom - top, 1e-6)
        ax.set(xlim=(left - margin, right + margin), ylim=(bottom + margin, top - margin), aspect="equal")
        ax.set_axis_on()
        ax.set_facecolor("0.85")
        return
    pixels = displayable(open_upright(image) if isinstance(image, str | os.PathLike) else image)
    (height, width), step = pixels.shape[:2], 1 + max(pixels.shape[:2]) // (2 * _MAX_SIDE)
    ax.imshow(pixels[::step, ::step], cmap="gray", extent=(0, width, height, 0))
    ax.set_axis_off()


def _outline(ax: Axes, found: Detections, color: Any, linewidth: float, linestyle: Any = "-") -> None:
    corners = found.columns.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    halo = [patheffects.withStroke(linewidth=linewidth + 1, foreground="black", alpha=0.45)]
    options = {"linewidths": linewidth, "linestyles": linestyle, "path_effects": halo}
    ax.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=color, **options), autolim=False)


def _tag(ax: Axes, found: Detections, fills: Sequence[Any], with_names: bool) -> None:
    """Write on each box, the best last so that it lies on top."""
    scores = [""] * len(found) if found.scores is None else [f"{score:.2f}" for score in found.scores.tolist()]
    for box, name, score, fill in list(zip(found.boxes.tolist(), found.names, scores, fills))[:_MAX_TAGS][::-1]:
        ink = "black" if np.dot(colors.to_rgb(fill), (0.3, 0.6, 0.1)) > 0.45 else "white"
        text = f"{name} {score}".strip() if with_names else score
        badge = {"facecolor": fill, "edgecolor": "none", "pad": 1}
        ax.text(box[0], box[1], text, color=ink, fontsize=7, va="top", bbox=badge, clip_on=True, parse_math=False)


def _legend(ax: Axes, entries: Sequence[tuple[str, dict[str, Any]]], **options: Any) -> None:
    if not entries:
        return
    halo = [patheffects.withStroke(linewidth=3, foreground="black", alpha=0.6)]
    handles = [Line2D([], [], **{"linewidth": 1.8, "path_effects": halo, **style}) for _, style in entries]
    options = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.06 * ax.axison), "ncols": 4, **options}
    legend = ax.legend(handles, [" "] * len(handles), fontsize=8, frameon=False, columnspacing=1, **options)
    for text, (name, _) in zip(legend.get_texts(), entries):  # Set afterwards: a name with a leading `_` is dropped.
        text.set(text=name, parse_math=False)


def _confident(found: Detections, min_score: float) -> Detections:
    scores = found.columns.scores
    if scores is None:
        return found
    order = (-scores).argsort(kind="stable")
    return found[order[scores[order] >= np.float32(min_score)][:_MAX_BOXES]]


def _show_truth(ax: Axes, truth: Detections | None) -> list[tuple[str, dict[str, Any]]]:
    if truth is None:
        return []
    style: dict[str, Any] = {"color": "white", "linestyle": (0, (2, 2))}
    _outline(ax, truth[~truth.crowd], linewidth=1.2, **style)
    return [("truth", style | {"color": "0.5", "path_effects": []})]  # White would vanish on the page.


def show_detections(
    found: Detections,
    image: Any = None,
    truth: Detections | None = None,
    min_score: float = MIN_SCORE,
    ax: Axes | None = None,
    figsize: Any = None,
    title: str | None = None,
) -> Axes:
    """Draw one image's boxes with their names and scores, coloured by class.

    Args:
        found: The boxes.
        image: A file, PIL image, array or tensor to draw them on.
        truth: True boxes, drawn dashed in white.
        min_score: Fainter boxes are left out.
    """
    ax, found = axes_or_new(ax, figsize), _confident(found, min_score)
    _backdrop(ax, image, found.size, [found])
    entries = _show_truth(ax, truth)
    classes = dict(sorted(zip(found.columns.labels.tolist(), found.names)))
    # Solid lines only, since dashes mean the truth.
    styles = {label: {"color": _style(label - first_class(found.vocab))["color"]} for label in classes}
    for label, style in styles.items():
        _outline(ax, found[found.labels == label], linewidth=1.6, **style)
    # In a crowd the names would hide the boxes, so they go to a legend if one can tell the classes apart.
    has_legend = len(found) > 8 and len({style["color"] for style in styles.values()}) == len(styles)
    _tag(ax, found, [styles[label]["color"] for label in found.columns.labels.tolist()], not has_legend)
    _legend(ax, [(name, styles[label]) for label, name in classes.items() if has_legend] + entries)
    ax.set_title(title or "", fontsize=10, parse_math=False)
    return ax


def picture_of(images: DetectionSet, index: int) -> Any:
    """Image `index` of a set, if it can be found."""
    if images.catalog.pictures is not None:
        return images.catalog.pictures[index]
    item = None if images.items is None else images.items[index]
    if isinstance(item, str | os.PathLike):
        return open_upright(item) if os.path.isfile(item) else None
    return item if isinstance(item, np.ndarray | Tensor) or hasattr(item, "getpixel") else None


def _title_of(images: DetectionSet, index: int) -> str:
    item = None if images.items is None else images.items[index]
    return os.path.basename(item) if isinstance(item, str | os.PathLike) else f"image {index}"


def _show_columns(
    columns: Mapping[str, DetectionSet],
    targs: DetectionSet | None,
    max_n: int,
    ncols: int | None,
    figsize: Any,
    min_score: float,
) -> None:
    """A panel for each of the first images and each of `columns`."""
    sets, names = [*columns.values(), *([] if targs is None else [targs])], [*columns, "`targs`"]
    catalog = shared_catalog(sets, [name or "the predictions" for name in names])
    images = sets[0].described(**vars(catalog))[: max(0, max_n)]
    aspect = max((size[1] / size[0] for size in images.catalog.sizes if size), default=1)
    axes = axes_grid(len(images) * len(columns), ncols, figsize, aspect)
    panels = iter(axes)
    for index in range(len(images)):
        picture, truth = picture_of(images, index), None if targs is None else targs[index]
        for name, preds in columns.items():
            title = f"{_title_of(images, index)} {name}".strip()
            show_detections(preds[index], picture, truth, min_score, next(panels), title=title)


def show_set(
    preds: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 9,
    min_score: float = MIN_SCORE,
    ncols: int | None = None,
    figsize: Any = None,
) -> None:
    """A grid of `show_detections` for the first `max_n` images of a set."""
    _show_columns({"": preds}, targs, max_n, ncols, figsize, min_score)


def show_before_after(
    before: DetectionSet,
    after: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 3,
    min_score: float = MIN_SCORE,
    figsize: Any = None,
) -> None:
    """The first `max_n` images of two sets side by side, such as one view and the fusion of all."""
    _show_columns({"before": before, "after": after}, targs, max_n, 2, figsize, min_score)


def show_fusion(
    sources: Sequence[Detections],
    fused: Detections,
    image: Any = None,
    truth: Detections | None = None,
    names: Sequence[Any] | None = None,
    min_score: float = MIN_SCORE,
    ax: Axes | None = None,
    figsize: Any = None,
) -> Axes:
    """Draw on one image each source's boxes thin in its own colour, the fused boxes bold, and the truth dashed.

    `names` are the sources', such as the `Views` that made them. The rest is as in `show_detections`.
    """
    ax, fused = axes_or_new(ax, figsize or (8, 7)), _confident(fused, min_score)
    _backdrop(ax, image, fused.size, [fused, *sources])
    _outline(ax, fused, "black", 3.5)
    entries = []
    for index, (name, source) in enumerate(zip(source_names(names, len(sources)), sources)):
        if len(shown := _confident(source, min_score)):
            _outline(ax, shown, linewidth=1.3, **_style(index))
            entries.append((name, _style(index)))
    _tag(ax, fused, ["black"] * len(fused), len(fused) <= 8)
    _legend(ax, [*entries[:_MAX_LEGEND], ("fused", {"color": "black"}), *_show_truth(ax, truth)])
    return ax


def show_members(
    sources: Sequence[Detections],
    fused: Detections,
    index: int = 0,
    image: Any = None,
    names: Sequence[Any] | None = None,
    ax: Axes | None = None,
    figsize: Any = None,
) -> Axes:
    """Draw fused box `index` close up, with the input boxes that made it and their scores in the legend."""
    members, texts = fused.members(index), source_names(names, len(sources))
    if fused.origin is not None and fused.origin.counts != [len(source) for source in sources]:
        raise ValueError("`sources` are not those that `fused` was made of; pass the same, in the same order")
    boxes = [sources[source][box] for source, box in members]
    labels = [f"{texts[source]}: {float(one.scores):.2f}" for (source, _), one in zip(members, boxes)]  # type: ignore[arg-type]
    ax = show_fusion(boxes, fused[index], image, None, labels, 0, ax, figsize or (6, 6))
    corners = np.concatenate([one.columns.boxes for one in boxes])
    (left, top), (right, bottom) = corners.min(0)[:2], corners.max(0)[2:]
    margin = 0.2 * max(right - left, bottom - top, 1e-6)
    ax.set(xlim=(left - margin, right + margin), ylim=(bottom + margin, top - margin))
    return ax


def plot_pr_curves(
    preds: DetectionSet | Mapping[str, DetectionSet],
    targs: DetectionSet,
    iou_thr: float = 0.5,
    max_n: int = _MAX_LEGEND,
    ax: Axes | None = None,
    figsize: Any = None,
) -> Axes:
    """Precision against recall: a curve for each class of one set, or the mean curve of each of a dict of sets.

    `iou_thr` is one of COCO's 0.5, 0.55, ..., 0.95. Of many classes, the `max_n` with the most objects are drawn.
    """
    level = round((iou_thr - 0.5) / 0.05)
    if not 0 <= level <= 9 or abs(0.5 + 0.05 * level - iou_thr) > 1e-6:
        raise ValueError(f"`iou_thr` is {iou_thr}; pass one of 0.5, 0.55, ..., 0.95")
    if isinstance(preds, Mapping):
        curves = [(name, mean_ap(one, targs).precision_curves[level].mean(-1)) for name, one in preds.items()]
    else:
        result = mean_ap(preds, targs)
        _, counts = np.unique(targs.columns.labels[~targs.columns.crowd_or_default()], return_counts=True)
        curves = list(zip(result.per_class, result.precision_curves[level].T))
        curves = [curves[index] for index in (-counts).argsort(kind="stable")[:max_n]]
    ax = axes_or_new(ax, figsize or (7, 4.5))
    for index, (_, precision) in enumerate(curves):
        ax.plot(np.linspace(0, 1, len(precision)), precision, **_style(index))
    entries = [(f"{name} ({curve.mean():.3f})", _style(index)) for index, (name, curve) in enumerate(curves)]
    _legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=1, title=f"AP at IoU {iou_thr:g}")
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    ax.grid(alpha=0.3)
    return ax
