"""Pictures of masks that give each pixel a class, or several labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgba

from ..detections.catalog import Photo
from .axes import Figsize, add_figure_legend, axes_grid, class_colors
from .boxes import draw_backdrop, image_of

_MAX_SIDE, _MAX_LEGEND = 1600, 40


class MaskPanel(NamedTuple):
    """What one image shows."""

    photo: Photo
    mask: np.ndarray
    """`[H, W]` classes, or `[labels, H, W]` flags."""
    names: Mapping[int, str]
    """Those of the classes to paint."""
    title: str

    def regions(self) -> dict[str, np.ndarray]:
        """The pixels of each class that it has, thinned to what a screen can show."""
        step = 1 + max(self.mask.shape[-2:]) // _MAX_SIDE
        mask = self.mask[..., ::step, ::step]
        present = np.unique(mask).tolist() if mask.ndim == 2 else np.flatnonzero((mask == 1).any((1, 2))).tolist()
        return {
            self.names[one]: mask == one if mask.ndim == 2 else mask[one] == 1 for one in present if one in self.names
        }


def show_class_maps(panels: Sequence[MaskPanel], ncols: int | None, figsize: Figsize, alpha: float) -> None:
    """A grid, in all of which a class has one colour. The largest classes get the most distinct."""
    aspect = max((panel.mask.shape[-2] / panel.mask.shape[-1] for panel in panels), default=1)
    axes, regions = axes_grid(len(panels), ncols, figsize, aspect), [panel.regions() for panel in panels]
    areas = sum((Counter({name: int(pixels.sum()) for name, pixels in own.items()}) for own in regions), Counter[str]())
    ranked = [name for name, _ in areas.most_common()]
    palette = class_colors(range(len(ranked) + 1))
    colors = {name: palette[rank + (len(ranked) == 1)] for rank, name in enumerate(ranked)}  # Orange shows best alone.
    for ax, panel, own in zip(axes, panels, regions):
        width, height = panel.photo.catalog.sizes[panel.photo.index] or panel.mask.shape[::-1]
        draw_backdrop(ax, image_of(panel.photo), (width, height), [])
        layers: list[np.ndarray] = []
        for name, pixels in own.items():
            if not layers or panel.mask.ndim == 3:  # Labels may overlap, so each has a layer.
                layers.append(np.zeros((*pixels.shape, 4), np.float32))
            layers[-1][pixels] = to_rgba(colors[name], alpha)
        for layer in layers:
            ax.imshow(layer, extent=(0, width, height, 0), interpolation="nearest")
        ax.set_title(panel.title, fontsize=10, parse_math=False)
    add_figure_legend(axes[0], [*colors.items()][:_MAX_LEGEND])
