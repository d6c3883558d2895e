"""Drawing the masks of objects."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.typing import ColorType
from scipy import ndimage

from ..detections import Detections

_SIDE = 900
"""About as many cells are drawn along the longer side, whatever the image's size."""


def _owners(found: Detections) -> np.ndarray:
    """The object at each cell, from 1. Where several overlap, the first."""
    width, height = found.size or (1, 1)
    step = 1 + max(width, height) // (2 * _SIDE)
    owners = np.zeros((-(-height // step), -(-width // step)), np.int32)
    for number, (left, top, flags) in enumerate(found.cropped_masks(), 1):
        inside = flags.numpy()[-top % step :: step, -left % step :: step]
        window = owners[-(-top // step) :, -(-left // step) :][: len(inside), : inside.shape[1]]
        window[inside & (window == 0)] = number
    times = max(1, _SIDE // max(owners.shape))  # So that an outline is thinner than a small image's pixels.
    return owners.repeat(times, 0).repeat(times, 1)


def has_masks(found: Detections) -> bool:
    return found.columns.masks is not None and found.size is not None


def draw_masks(ax: Axes, found: Detections, colors: Sequence[ColorType], fill: float) -> None:
    """Outline each mask in its colour, and fill it at that opacity."""
    if not len(found) or found.size is None:
        return
    owners = _owners(found)
    reach = 1 + 2 * max(1, max(owners.shape) // (_SIDE // 2 if fill else _SIDE))
    is_edge = (ndimage.maximum_filter(owners, reach) != owners) | (ndimage.minimum_filter(owners, reach) != owners)
    layer = np.vstack([np.zeros(4), to_rgba_array(colors)]).astype(np.float32)[owners]
    layer[..., 3] *= np.where(is_edge, 1, fill)
    ax.imshow(
        layer, extent=(0, found.size[0], found.size[1], 0), interpolation_stage="rgba", zorder=0.5 if fill else 0.6
    )
