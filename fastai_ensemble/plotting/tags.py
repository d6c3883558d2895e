"""Writing on boxes so that no label hides another."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colors
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text
from matplotlib.typing import ColorType

_MAX_TAGS, _PAD_POINTS = 60, 1
# The edges of a box that a tag's corner lies on, and which corner that is: inside the box first, then outside.
_PLACES = [
    (x_edge, y_edge, side, level)
    for levels in (("top", "bottom"), ("bottom", "top"))
    for y_edge, level in zip((1, 3), levels)
    for x_edge, side in ((0, "left"), (2, "right"))
]


class _TagLayout(Artist):
    """Places the tags just before they are drawn, since only then is the picture's size known."""

    def __init__(self, ax: Axes, tags: list[Text], boxes: np.ndarray) -> None:
        super().__init__()
        self.ax, self.tags, self.boxes = ax, tags, boxes
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        taken, pad = np.empty((0, 4)), _PAD_POINTS * self.ax.figure.dpi / 72
        frame = self.ax.bbox.padded(2 * pad).extents
        for tag, box in zip(self.tags, self.boxes):
            tag.set_visible(True)
            width, height = tag.get_window_extent(renderer).size
            tag.set_visible(False)
            for x_edge, y_edge, side, level in _PLACES:
                x, y = self.ax.transData.transform((box[x_edge], box[y_edge]))
                left, bottom = x - width * (side == "right"), y - height * (level == "top")
                own = np.array([left - pad, bottom - pad, left + width + pad, bottom + height + pad])
                is_inside = (own[:2] >= frame[:2]).all() and (own[2:] <= frame[2:]).all()
                if is_inside and not ((own[:2] < taken[:, 2:]) & (own[2:] > taken[:, :2])).all(1).any():
                    tag.set(position=(box[x_edge], box[y_edge]), ha=side, va=level, visible=True)
                    taken = np.vstack([taken, own])
                    break


def draw_tags(ax: Axes, boxes: np.ndarray, texts: Sequence[str], fills: Sequence[ColorType]) -> None:
    """Write each text at a free corner of its box, the first ones first. One that finds no room is left out."""
    rows, tags = [row for row, text in enumerate(texts) if text][:_MAX_TAGS], []
    (left, right), (top, bottom) = sorted(ax.get_xlim()), sorted(ax.get_ylim())
    corners = boxes[rows].clip([left, top] * 2, [right, bottom] * 2)
    for row, box in zip(rows, corners):
        ink = "black" if np.dot(colors.to_rgb(fills[row]), (0.3, 0.6, 0.1)) > 0.45 else "white"
        badge = {"facecolor": fills[row], "edgecolor": "none", "pad": _PAD_POINTS}
        tags.append(
            ax.text(box[0], box[1], texts[row], color=ink, fontsize=7, bbox=badge, in_layout=False, parse_math=False)
        )
    ax.add_artist(_TagLayout(ax, tags, corners))
