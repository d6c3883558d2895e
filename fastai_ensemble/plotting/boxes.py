"""Pictures of detections."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colors, patheffects
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.typing import ColorType, LineStyleType
from PIL import Image
from torch import Tensor

from ..detections import Detections, DetectionSet
from ..detections.alignment import common_catalog, in_one_order
from ..detections.vocab import first_class
from ..formats.images import open_upright
from ..formats.paths import File
from ..geometry import Size
from .axes import Figsize, Style, add_legend, axes_grid, axes_or_new, displayable, line_style

Backdrop = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | None
"""An image to draw on, or its file."""
MIN_SCORE = 0.3
_MAX_BOXES, _MAX_TAGS = 2_000, 60
_MAX_SIDE = 1600


def _in_frame_of(image: File | Image.Image, size: Size | None) -> Image.Image:
    """The picture upright, unless boxes for an image of `size` are evidently in its stored pixels."""
    upright = open_upright(image)
    if size is not None and size != upright.size and size[::-1] == upright.size:
        return open_upright(np.asarray(image if isinstance(image, Image.Image) else Image.open(image).convert("RGB")))
    return upright


def draw_backdrop(ax: Axes, image: Backdrop, size: Size | None, boxes: Sequence[Detections]) -> None:
    if image is None:
        corners = np.concatenate([np.ones((1, 4)), *(one.columns.boxes for one in boxes)])
        (left, top), (right, bottom) = ((0, 0), size) if size else (corners.min(0)[:2], corners.max(0)[2:])
        margin = 0 if size else 0.05 * max(right - left, bottom - top, 1e-6)
        ax.set(xlim=(left - margin, right + margin), ylim=(bottom + margin, top - margin), aspect="equal")
        ax.set_axis_on()
        ax.set_facecolor("0.85")
        return
    pixels = displayable(_in_frame_of(image, size) if isinstance(image, str | os.PathLike | Image.Image) else image)
    (height, width), step = pixels.shape[:2], 1 + max(pixels.shape[:2]) // (2 * _MAX_SIDE)
    ax.imshow(pixels[::step, ::step], cmap="gray", extent=(0, width, height, 0))
    ax.set_axis_off()


def draw_outlines(
    ax: Axes, found: Detections, color: ColorType, linewidth: float, linestyle: LineStyleType = "-"
) -> None:
    corners = found.columns.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    halo = [patheffects.withStroke(linewidth=linewidth + 1, foreground="black", alpha=0.45)]
    options: Style = {"linewidths": linewidth, "linestyles": linestyle, "path_effects": halo}
    ax.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=color, **options), autolim=False)


def draw_tags(ax: Axes, found: Detections, fills: Sequence[ColorType], with_names: bool) -> None:
    """Write on each box, the best last so that it lies on top."""
    scores = [""] * len(found) if found.scores is None else [f"{score:.2f}" for score in found.scores.tolist()]
    for box, name, score, fill in list(zip(found.boxes.tolist(), found.names, scores, fills))[:_MAX_TAGS][::-1]:
        ink = "black" if np.dot(colors.to_rgb(fill), (0.3, 0.6, 0.1)) > 0.45 else "white"
        text = f"{name} {score}".strip() if with_names else score
        badge = {"facecolor": fill, "edgecolor": "none", "pad": 1}
        ax.text(box[0], box[1], text, color=ink, fontsize=7, va="top", bbox=badge, clip_on=True, parse_math=False)


def confident(found: Detections, min_score: float) -> Detections:
    scores = found.columns.scores
    if scores is None:
        return found
    order = (-scores).argsort(kind="stable")
    return found[order[scores[order] >= np.float32(min_score)][:_MAX_BOXES]]


def draw_truth(ax: Axes, truth: Detections | None) -> list[tuple[str, Style]]:
    if truth is None:
        return []
    style: Style = {"color": "white", "linestyle": (0, (2, 2))}
    draw_outlines(ax, truth[~truth.crowd], linewidth=1.2, **style)
    return [("truth", style | {"color": "0.5", "path_effects": []})]  # White would vanish on the page.


def show_detections(
    found: Detections,
    image: Backdrop = None,
    ax: Axes | None = None,
    truth: Detections | None = None,
    min_score: float = MIN_SCORE,
    figsize: Figsize = None,
    title: str | None = None,
) -> Axes:
    """Draw one image's boxes with their names and scores, coloured by class.

    Args:
        found: The boxes.
        image: A file, PIL image, array or tensor to draw them on.
        truth: True boxes, drawn dashed in white.
        min_score: Fainter boxes are left out.
    """
    ax, found = axes_or_new(ax, figsize), confident(found, min_score)
    draw_backdrop(ax, image, found.size, [found])
    entries = draw_truth(ax, truth)
    classes = dict(sorted(zip(found.columns.labels.tolist(), found.names)))
    # Solid lines only, since dashes mean the truth.
    styles = {label: {"color": line_style(label - first_class(found.vocab))["color"]} for label in classes}
    for label, style in styles.items():
        draw_outlines(ax, found[found.labels == label], linewidth=1.6, **style)
    # In a crowd the names would hide the boxes, so they go to a legend if one can tell the classes apart.
    has_legend = len(found) > 8 and len({style["color"] for style in styles.values()}) == len(styles)
    draw_tags(ax, found, [styles[label]["color"] for label in found.columns.labels.tolist()], not has_legend)
    add_legend(ax, [(name, styles[label]) for label, name in classes.items() if has_legend] + entries)
    ax.set_title(title or "", fontsize=10, parse_math=False)
    return ax


def _image_of(images: DetectionSet, index: int) -> Backdrop:
    """Image `index` of a set, if it can be found."""
    if images.catalog.images is not None:
        image = images.catalog.images[index]  # As the loader saw it, whatever its orientation says.
        return np.asarray(image) if isinstance(image, Image.Image) else image
    item = None if images.items is None else images.items[index]
    if isinstance(item, str | os.PathLike):
        return item if os.path.isfile(item) else None
    return item if isinstance(item, np.ndarray | Tensor | Image.Image) else None


def _title_of(images: DetectionSet, index: int) -> str:
    item = None if images.items is None else images.items[index]
    return os.path.basename(item) if isinstance(item, str | os.PathLike) else f"image {index}"


def _show_columns(
    columns: Mapping[str, DetectionSet],
    targs: DetectionSet | None,
    max_n: int,
    ncols: int | None,
    figsize: Figsize,
    min_score: float,
) -> None:
    """A panel for each of the first images and each of `columns`."""
    sets, names = in_one_order([*columns.values(), *([] if targs is None else [targs])]), [*columns, "`targs`"]
    catalog = common_catalog(sets, [name or "the predictions" for name in names])
    images = sets[0].with_catalog(catalog)[: max(0, max_n)]
    aspect = max((size[1] / size[0] for size in images.catalog.sizes if size), default=1)
    axes = axes_grid(len(images) * len(columns), ncols, figsize, aspect)
    panels = iter(axes)
    for index in range(len(images)):
        image, truth = _image_of(images, index), None if targs is None else sets[-1][index]
        for name, preds in zip(columns, sets):
            title = f"{_title_of(images, index)} {name}".strip()
            show_detections(preds[index], image, next(panels), truth, min_score, title=title)


def show_set(
    preds: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 9,
    min_score: float = MIN_SCORE,
    ncols: int | None = None,
    figsize: Figsize = None,
) -> None:
    """A grid of `show_detections` for the first `max_n` images of a set."""
    _show_columns({"": preds}, targs, max_n, ncols, figsize, min_score)


def show_before_after(
    before: DetectionSet,
    after: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 3,
    min_score: float = MIN_SCORE,
    figsize: Figsize = None,
) -> None:
    """The first `max_n` images of two sets side by side, such as one view and the fusion of all."""
    _show_columns({"before": before, "after": after}, targs, max_n, 2, figsize, min_score)
