"""Pictures of what fusion did with its sources' boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..detections import Detections
from ..detections.alignment import source_names
from .axes import MAX_LEGEND, Figsize, Style, add_legend, axes_or_new, line_style
from .boxes import MIN_SCORE, Backdrop, best_overlaps, confident, draw_backdrop, draw_outlines, draw_truth, image_of
from .tags import draw_tags

_FEW, _CLOSE = 24, 0.7
_FADED = (0.5, 0.5, 0.5, 0.3)
_FADED_KEY: Style = {"color": "0.75", "linewidth": 0.8, "path_effects": []}


def _draw_sources(
    ax: Axes, sources: Sequence[Detections], names: Sequence[str], **style: Any
) -> list[tuple[str, Style]]:
    entries = []
    for index, (name, source) in enumerate(zip(names, sources)):
        if len(source):
            draw_outlines(ax, source, **style, **line_style(index))
            entries.append((name, line_style(index)))
    return entries[:MAX_LEGEND]


def show_fusion(
    sources: Sequence[Detections],
    fused: Detections,
    image: Backdrop = None,
    truth: Detections | None = None,
    names: Sequence[object] | None = None,
    min_score: float = MIN_SCORE,
    ax: Axes | None = None,
    figsize: Figsize = None,
    labels: bool = True,
) -> Axes:
    """Draw on one image the fused boxes bold, and each source's boxes thin in a colour of its own.

    Among many boxes, those that agree with a fused one fade, so that those which differ stand out.

    Args:
        sources: The `Detections` of each view or model for this image.
        fused: What `fuse` made of them.
        image: A file, PIL image, array or tensor to draw on. By default, the one that the boxes were found in.
        truth: True boxes, drawn dashed.
        names: The sources' names in the legend. By default, their views.
        min_score: Fainter boxes are left out.
        labels: Whether to write the names and scores on the fused boxes.
    """
    texts = source_names(names, [source.view for source in sources])
    ax, fused = axes_or_new(ax, figsize or (8, 7)), confident(fused, min_score)
    shown, entries = [confident(source, min_score) for source in sources], []
    draw_backdrop(ax, image_of(fused.photo) if image is None else image, fused.size, [fused, *sources])
    is_tangle = sum(map(len, shown)) > _FEW
    if is_tangle:
        flags = [best_overlaps(source, fused) > _CLOSE for source in shown]
        for source, agrees in zip(shown, flags):
            draw_outlines(ax, source[agrees], _FADED, 0.6, halo=None)
        entries = _draw_sources(
            ax, [one[~agrees] for one, agrees in zip(shown, flags)], texts, linewidth=0.7, halo=None
        )
        entries.append(("agrees", _FADED_KEY))
    draw_outlines(ax, fused, "black", 1.5 if is_tangle else 3.5, halo="white")
    entries = entries or _draw_sources(ax, shown, texts, linewidth=1.3)
    entries += [("fused", {"color": "black"}), *draw_truth(ax, truth)]
    if labels and fused.scores is not None:
        named = fused.names if len(fused) <= 8 else [""] * len(fused)
        tags = [f"{name} {score:.2f}".strip() for name, score in zip(named, fused.scores.tolist())]
        draw_tags(ax, fused.columns.boxes, tags, ["black"] * len(fused))
    add_legend(ax, entries)
    return ax


def show_members(
    sources: Sequence[Detections],
    fused: Detections,
    index: int = 0,
    image: Backdrop = None,
    names: Sequence[object] | None = None,
    ax: Axes | None = None,
    figsize: Figsize = None,
) -> Axes:
    """Draw fused box number `index` close up, with the input boxes that made it and their scores in the legend.

    The other arguments are those of `show_fusion`.
    """
    members, texts = fused.members(index), source_names(names, [source.view for source in sources])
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
