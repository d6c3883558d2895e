"""What each source could see, in the form that the kernel reads."""

from collections.abc import Sequence

import numpy as np

from ..detections import Detections
from ..detections.columns import offsets_of
from ..geometry import Size

Visibility = tuple[np.ndarray, np.ndarray, np.ndarray]
"""`[R, 4]` windows, `[sources, images + 1]` starts of each source's windows (none is the whole image), and
`[sources, labels]` flags for the classes that it knows. The last two are empty where all see all."""
BORDER = 0.02
"""A box this near a region's inner border, as a share of the region's side, is taken as cut by it."""
ALL_VISIBLE: Visibility = np.empty((0, 4)), np.empty((0, 0), np.int64), np.empty((0, 0), bool)


def _extent(sources: Sequence[Detections]) -> np.ndarray:
    """An image of unknown size reaches as far as any region, or any box of a source that saw it whole."""
    parts = [one.columns.boxes if one.region_array is None else one.region_array for one in sources]
    return np.concatenate([np.zeros((1, 4)), *parts])[:, 2:].max(0)


def _windows(region: np.ndarray, size: Size | np.ndarray) -> np.ndarray:
    """Where in `region` an object shows whole. The image's own edges cut nothing."""
    low, high = region[:, :2].astype(np.float64), region[:, 2:].astype(np.float64)
    margin = BORDER * (high - low)
    starts, ends = low <= margin / 4, high >= np.asarray(size) - margin / 4
    return np.hstack([np.where(starts, -np.inf, low + margin), np.where(ends, np.inf, high - margin)])


def with_regions(
    visibility: Visibility, images: Sequence[Sequence[Detections]], sizes: Sequence[Size | None]
) -> Visibility:
    """`visibility` with the regions of `images`, each of which is a list of its sources."""
    windows: list[list[np.ndarray]] = [[] for _ in images[0]]
    for sources, size in zip(images, sizes):
        extent = _extent(sources) if size is None else size
        for own, one in zip(windows, sources):
            own.append(ALL_VISIBLE[0] if one.region_array is None else _windows(one.region_array, extent))
    flat = [part for own in windows for part in own]
    offsets, n_images = offsets_of([len(part) for part in flat]), len(images)
    starts = np.stack([offsets[source * n_images : (source + 1) * n_images + 1] for source in range(len(windows))])
    return np.concatenate(flat), starts, visibility[2]


def of_classes(known_labels: Sequence[list[int] | None]) -> Visibility:
    """The labels that each source could predict, where `None` is all. The last column stands for all higher ones."""
    n_labels = 2 + max(max(labels or [0]) for labels in known_labels)
    knows = np.zeros((len(known_labels), n_labels), bool)
    for own, labels in zip(knows, known_labels):
        own[slice(None) if labels is None else labels] = True
    return ALL_VISIBLE[0], ALL_VISIBLE[1], knows
