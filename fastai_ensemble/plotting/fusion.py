"""Pictures of what fusion did with its sources' boxes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ..detections import Detections
from ..detections.alignment import source_names
from .axes import MAX_LEGEND, Figsize, add_legend, axes_or_new, line_style
from .boxes import MIN_SCORE, Backdrop, confident, draw_backdrop, draw_outlines, draw_tags, draw_truth


def show_fusion(
    sources: Sequence[Detections],
    fused: Detections,
    image: Backdrop = None,
    truth: Detections | None = None,
    names: Sequence[object] | None = None,
    min_score: float = MIN_SCORE,
    ax: Axes | None = None,
    figsize: Figsize = None,
) -> Axes:
    """Draw on one image each source's boxes thin in its own colour, the fused boxes bold, and the truth dashed.

    `names` are the sources', by default the views that made them. The rest is as in `show_detections`.
    """
    ax, fused = axes_or_new(ax, figsize or (8, 7)), confident(fused, min_score)
    draw_backdrop(ax, image, fused.size, [fused, *sources])
    draw_outlines(ax, fused, "black", 3.5)
    entries = []
    for index, (name, source) in enumerate(zip(source_names(names, [source.view for source in sources]), sources)):
        if len(shown := confident(source, min_score)):
            draw_outlines(ax, shown, linewidth=1.3, **line_style(index))
            entries.append((name, line_style(index)))
    draw_tags(ax, fused, ["black"] * len(fused), len(fused) <= 8)
    add_legend(ax, [*entries[:MAX_LEGEND], ("fused", {"color": "black"}), *draw_truth(ax, truth)])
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
    """Draw fused box `index` close up, with the input boxes that made it and their scores in the legend."""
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
