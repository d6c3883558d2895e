"""What each source could see, in the form that the kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..detections import Detections
from ..detections.columns import offsets_of
from ..geometry import Size

INTERIOR, CORE, BORDER = range(3)
"""The three boxes of a window: where an object shows whole, where a box is surely not cut, and where a cut one ends.
They reach to infinity at the image's own edges, which cut nothing."""
_MARGINS = np.array([0.02, 0.05, -0.002])
"""How far each lies inside the region, as a share of its side. Borders lie just outside, so neighbours' overlap."""
_LEAST_CORE_MARGIN = 8
"""Detectors stop this many pixels short of a border, however small the tile."""
_COARSE = 0.65
"""Nothing is too small for a source, unless its zoom is below this share of another's."""
_RESOLVED_SIDE = 16
"""The side, in a model's input, under which it may not resolve an object."""
_USUAL_INPUT = 512
"""The side at which a source of unknown zoom is taken to have seen each region."""


class Visibility(NamedTuple):
    """Each array is empty where all see all."""

    windows: np.ndarray = np.empty((0, 3, 4))
    starts: np.ndarray = np.empty((0, 0), np.int64)
    """`[sources, images + 1]` starts of each source's windows. To have none is to see the whole image."""
    least_sides: np.ndarray = np.empty((0, 0))
    """`[sources, images]`: a box with a shorter side is too small for the source."""
    knows: np.ndarray = np.empty((0, 0), bool)
    """`[sources, labels]` flags for the classes that it knows. The last column stands for all higher ones."""


ALL_VISIBLE = Visibility()


def _extent(sources: Sequence[Detections]) -> np.ndarray:
    """An image of unknown size reaches as far as any region, or any box of a source that saw it whole."""
    parts = [one.columns.boxes if one.region_array is None else one.region_array for one in sources]
    return np.concatenate([np.zeros((1, 4)), *parts])[:, 2:].max(0)


def _windows(region: np.ndarray, size: Size | np.ndarray) -> np.ndarray:
    low, high = region[:, None, :2].astype(np.float64), region[:, None, 2:].astype(np.float64)
    margins = _MARGINS[:, None] * (high - low)
    margins[:, CORE] = np.clip(_LEAST_CORE_MARGIN, margins[:, CORE], 2 * margins[:, CORE])
    slack = margins[:, [INTERIOR]] / 4
    starts, ends = low <= slack, high >= np.asarray(size) - slack
    return np.dstack([np.where(starts, -np.inf, low + margins), np.where(ends, np.inf, high - margins)])


def _least_sides(sources: Sequence[Detections], size: Size | np.ndarray) -> list[float]:
    """What is under a model's resolution is too small for a coarse source, unless it found things nearly as small."""
    zooms = [one.zoom or 0 for one in sources]
    if not all(zooms):
        regions = (np.array([[0, 0, *size]]) if one.region_array is None else one.region_array for one in sources)
        zooms = [_USUAL_INPUT / max(1, (own[:, 2:] - own[:, :2]).max()) for own in regions]

    def least_side(source: Detections, zoom: float) -> float:
        boxes = source.columns.boxes
        return min(_RESOLVED_SIDE / zoom, (boxes[:, 2:] - boxes[:, :2]).min(initial=np.inf) / 2)

    coarse = _COARSE * max(zooms)
    return [least_side(one, zoom) if zoom < coarse else 0 for one, zoom in zip(sources, zooms)]


def with_regions(
    visibility: Visibility, images: Sequence[Sequence[Detections]], sizes: Sequence[Size | None]
) -> Visibility:
    """`visibility` with the regions of `images`, each of which is a list of its sources."""
    windows: list[list[np.ndarray]] = [[] for _ in images[0]]
    least_sides = np.zeros((len(windows), len(images)))
    for image, (sources, size) in enumerate(zip(images, sizes)):
        extent = _extent(sources) if size is None else size
        for own, one in zip(windows, sources):
            own.append(ALL_VISIBLE.windows if one.region_array is None else _windows(one.region_array, extent))
        if any(one.region_array is not None for one in sources):
            least_sides[:, image] = _least_sides(sources, extent)
    flat = [part for own in windows for part in own]
    offsets, n_images = offsets_of([len(part) for part in flat]), len(images)
    starts = np.stack([offsets[source * n_images : (source + 1) * n_images + 1] for source in range(len(windows))])
    return Visibility(np.concatenate(flat), starts, least_sides, visibility.knows)


def of_classes(known_labels: Sequence[list[int] | None]) -> Visibility:
    """The labels that each source could predict, where `None` is all."""
    n_labels = 2 + max(max(labels or [0]) for labels in known_labels)
    knows = np.zeros((len(known_labels), n_labels), bool)
    for own, labels in zip(knows, known_labels):
        own[slice(None) if labels is None else labels] = True
    return Visibility(knows=knows)
