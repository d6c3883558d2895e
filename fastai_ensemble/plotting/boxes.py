"""Pictures of detections."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.typing import ColorType, LineStyleType
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from ..detections import Detections, DetectionSet
from ..detections.alignment import common_catalog, in_one_order
from ..detections.catalog import Photo
from ..detections.vocab import first_class
from ..formats.images import open_upright
from ..formats.paths import File
from ..geometry import Size
from .axes import PALETTE, Figsize, Style, add_legend, axes_grid, axes_or_new, class_colors, displayable, short_name
from .instances import draw_masks, has_masks
from .tags import draw_tags

Backdrop = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | None
"""An image to draw on, or its file."""
MIN_SCORE = 0.3
_FEW, _MANY, _MAX_BOXES = 8, 60, 2_000
_MAX_SIDE = 1600
_THIN, _BOLD = 0.7, 3.2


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
    ax: Axes,
    found: Detections,
    color: ColorType,
    linewidth: float,
    linestyle: LineStyleType = "-",
    halo: ColorType | None = (0, 0, 0, 0.45),
) -> None:
    corners = found.columns.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    effects = [] if halo is None else [patheffects.withStroke(linewidth=linewidth + 1, foreground=halo)]
    options: Style = {"linewidths": linewidth, "linestyles": linestyle, "path_effects": effects}
    ax.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=color, **options), autolim=False)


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
    objects = truth[~truth.crowd]
    if has_masks(objects):
        draw_masks(ax, objects, ["white"] * len(objects), fill=0)
        style["linestyle"] = "-"
    else:
        draw_outlines(ax, objects, linewidth=1.2, **style)
    return [("truth", style | {"color": "0.5", "path_effects": []})]  # White would vanish on the page.


def image_of(photo: Photo | None) -> Backdrop:
    """The picture, if it is at hand."""
    if photo is None:
        return None
    catalog, index, file = photo.catalog, photo.index, photo.file
    if catalog.images is not None:
        with suppress(FileNotFoundError):
            image = catalog.images[index]  # As the loader saw it, whatever its orientation says.
            return np.asarray(image) if isinstance(image, Image.Image) else image
    if file is not None:
        return file if os.path.isfile(file) else None
    item = catalog.items[index] if catalog.items else None
    return item if isinstance(item, np.ndarray | Tensor | Image.Image) else None


class Panel(NamedTuple):
    """What one image shows."""

    found: Detections
    image: Backdrop = None
    truth: Detections | None = None
    title: str | None = None
    unchanged: Detections | None = None
    """Further boxes, drawn thin, beside which `found` is bold."""


def best_overlaps(found: Detections, others: Detections) -> np.ndarray:
    """Each box's highest IoU with one of `others` that has its class."""
    overlaps = box_iou(found.boxes, others.boxes).nan_to_num() * (found.labels[:, None] == others.labels)
    return overlaps.numpy().max(1, initial=0)


def colors_of(shown: Sequence[Detections]) -> dict[int, ColorType]:
    """The colour of each label in `shown`."""
    first, labels = first_class(shown[0].vocab), {label for one in shown for label in one.columns.labels.tolist()}
    return {index + first: color for index, color in class_colors(label - first for label in labels).items()}


def draw_classes(
    ax: Axes, found: Detections, colors: Mapping[int, ColorType], labels: bool, linewidth: float = 1.6
) -> list[tuple[str, Style]]:
    """Draw boxes in their classes' `colors`, and return the legend that they need."""
    classes = dict(sorted(zip(found.columns.labels.tolist(), found.names)))
    is_crowded, own_colors = len(found) > _FEW, [colors[label] for label in found.columns.labels.tolist()]
    is_masked = has_masks(found)
    if is_masked and is_crowded and len(colors) == 1:  # Colour is free to tell neighbours apart.
        own_colors, colors = [*islice(cycle(PALETTE[1:]), len(found))], dict.fromkeys(classes, PALETTE[1])
    if is_masked:
        draw_masks(ax, found, own_colors, fill=0.35)
    for label in () if is_masked and is_crowded else classes:  # In a crowd, boxes would hide the masks.
        draw_outlines(ax, found[found.labels == label], colors[label], linewidth * (0.6 if len(found) > _MANY else 1))
    if labels and not (is_masked and len(found) > _MANY):
        # In a crowd the names would hide the boxes, so they go to the legend.
        scores = [""] * len(found) if found.scores is None else [f"{score:.2f}" for score in found.scores.tolist()]
        texts = scores if is_crowded else [f"{name} {score}".strip() for name, score in zip(found.names, scores)]
        draw_tags(ax, found.columns.boxes, texts, own_colors)
    return [(name, {"color": colors[label]}) for label, name in classes.items() if is_crowded or not labels]


def _draw_panel(ax: Axes, panel: Panel, colors: Mapping[int, ColorType], labels: bool) -> None:
    found, image, truth, title, unchanged = panel
    draw_backdrop(ax, image_of(found.photo) if image is None else image, found.size, [found])
    entries = draw_truth(ax, truth)
    if unchanged is None:
        entries = draw_classes(ax, found, colors, labels) + entries
    else:
        if has_masks(unchanged):
            draw_masks(ax, unchanged, [colors[label] for label in unchanged.columns.labels.tolist()], fill=0)
        else:
            draw_classes(ax, unchanged, colors, labels and len(unchanged) <= _FEW // 2, _THIN)
        keys: list[tuple[str, Style]] = [
            (name, {"color": "0.4", "linewidth": width, "path_effects": []})
            for name, width in (("changed", _BOLD), ("unchanged", _THIN))
        ]
        entries = draw_classes(ax, found, colors, labels, _BOLD) + keys + entries
    add_legend(ax, entries)
    ax.set_title(title or "", fontsize=10, parse_math=False)


def show_detections(
    found: Detections,
    image: Backdrop = None,
    ax: Axes | None = None,
    truth: Detections | None = None,
    min_score: float = MIN_SCORE,
    figsize: Figsize = None,
    title: str | None = None,
    labels: bool = True,
) -> Axes:
    """Draw one image's boxes and any masks, with their names and scores, coloured by class.

    Args:
        image: A file, PIL image, array or tensor to draw them on. By default, the one that they were found in.
        ax: The axes to draw on. By default, those of a new figure.
        truth: True boxes, drawn dashed in white; or their masks, outlined in white.
        min_score: Fainter boxes are left out.
        figsize: A new figure's width and height in inches.
        title: The text above the picture.
        labels: Whether to write on the boxes. A label that would hide a better box's, or a small box, is left out.
    """
    ax, found = axes_or_new(ax, figsize), confident(found, min_score)
    _draw_panel(ax, Panel(found, image, truth, title), colors_of([found]), labels)
    return ax


def show_panels(
    panels: Sequence[Panel],
    ncols: int | None,
    figsize: Figsize,
    min_score: float,
    labels: bool,
    axes: Sequence[Axes] | None = None,
) -> None:
    """A grid, in all of which a class has one colour."""
    panels = [panel._replace(found=confident(panel.found, min_score)) for panel in panels]
    aspect = max((size[1] / size[0] for panel in panels if (size := panel.found.size)), default=1)
    axes = axes_grid(len(panels), ncols, figsize, aspect) if axes is None else list(np.ravel(axes))  # type: ignore[arg-type]
    colors = colors_of([one for panel in panels for one in (panel.found, panel.unchanged) if one is not None])
    for ax, panel in zip(axes, panels):
        _draw_panel(ax, panel, colors, labels)


def title_of(images: DetectionSet, index: int) -> str:
    file = Photo(images.catalog, index).file
    return f"image {index}" if file is None else short_name(os.path.basename(file))


def of_same_images(sets: Mapping[str, DetectionSet | None]) -> list[DetectionSet]:
    """Those of the named `sets` that are given, in one order, and each with all that any knows of the images."""
    given = {name: one for name, one in sets.items() if one is not None}
    ordered = in_one_order([*given.values()])
    catalog = common_catalog(ordered, [*given])
    return [one.with_catalog(catalog) for one in ordered]


def show_set(
    preds: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 9,
    min_score: float = MIN_SCORE,
    ncols: int | None = None,
    figsize: Figsize = None,
    labels: bool = True,
) -> None:
    """Draw the first images of a set in a grid, each as `Detections.show` does.

    Args:
        targs: The truth for the same images, drawn dashed.
        max_n: The number of images.
        min_score: Fainter boxes are left out.
        ncols: The number of images in a row.
        figsize: The figure's width and height in inches.
        labels: Whether to write the names and scores on the boxes.
    """
    preds, *truth = of_same_images({"the predictions": preds, "`targs`": targs})
    panels = [
        Panel(preds[index], truth=truth[0][index] if truth else None, title=title_of(preds, index))
        for index in range(min(max_n, len(preds)))
    ]
    show_panels(panels, ncols, figsize, min_score, labels)
