"""Writing on boxes so that no label hides another, or a small object."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colors
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text
from matplotlib.typing import ColorType

_MAX_TAGS, _PAD_POINTS = 60, 1
_SMALL = 4
"""No tag lies on a box of less than this many times its area."""
_INWARD = np.array([1, 1, -1, -1])
# The edges of a box that a tag's corner lies on, and which corner that is: inside the box first, then outside.
_PLACES = [
    (x_edge, y_edge, side, level)
    for levels in (("top", "bottom"), ("bottom", "top"))
    for y_edge, level in zip((1, 3), levels)
    for x_edge, side in ((0, "left"), (2, "right"))
]


def _covers(frame: np.ndarray, others: np.ndarray) -> bool:
    return bool(((frame[:2] < others[:, 2:]) & (frame[2:] > others[:, :2])).all(1).any())


class _TagLayout(Artist):
    """Places the tags just before they are drawn, since only then is the picture's size known."""

    def __init__(self, ax: Axes, tags: dict[int, Text], boxes: np.ndarray) -> None:
        super().__init__()
        self.ax, self.tags, self.boxes = ax, tags, boxes
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        taken, pad = np.empty((0, 4)), _PAD_POINTS * self.ax.figure.dpi / 72
        frame = self.ax.bbox.padded(2 * pad).extents
        corners = self.ax.transData.transform(self.boxes.reshape(-1, 2)).reshape(-1, 2, 2)
        on_screen = np.hstack([corners.min(1), corners.max(1)])
        areas = (on_screen[:, 2:] - on_screen[:, :2]).prod(1)
        for row, tag in self.tags.items():
            tag.set_visible(True)
            width, height = tag.get_window_extent(renderer).size
            tag.set_visible(False)
            small = on_screen[areas < _SMALL * width * height]
            for x_edge, y_edge, side, level in _PLACES:
                x, y = corners[row, x_edge // 2, 0], corners[row, y_edge // 2, 1]
                left, bottom = x - width * (side == "right"), y - height * (level == "top")
                own = np.array([left - pad, bottom - pad, left + width + pad, bottom + height + pad])
                is_inside = (own[:2] >= frame[:2]).all() and (own[2:] <= frame[2:]).all()
                if is_inside and not _covers(own, taken) and not _covers(own + 2 * pad * _INWARD, small):
                    tag.set(position=self.boxes[row, [x_edge, y_edge]], ha=side, va=level, visible=True)
                    taken = np.vstack([taken, own])
                    break


def draw_tags(ax: Axes, boxes: np.ndarray, texts: Sequence[str], fills: Sequence[ColorType]) -> None:
    """Write each text at a free corner of its box, the first ones first. One that finds no room is left out."""
    rows, tags = [row for row, text in enumerate(texts) if text][:_MAX_TAGS], {}
    (left, right), (top, bottom) = sorted(ax.get_xlim()), sorted(ax.get_ylim())
    for row in rows:
        ink = "black" if np.dot(colors.to_rgb(fills[row]), (0.3, 0.6, 0.1)) > 0.45 else "white"
        badge = {"facecolor": fills[row], "edgecolor": "none", "pad": _PAD_POINTS}
        tags[row] = ax.text(left, top, texts[row], color=ink, fontsize=7, bbox=badge, in_layout=False, parse_math=False)
    ax.add_artist(_TagLayout(ax, tags, boxes.clip([left, top] * 2, [right, bottom] * 2)))
