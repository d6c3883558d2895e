"""What the default rule is told of the sources besides their boxes: how each looked at each image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..detections import Detections
from ..geometry import Size
from ..views import SingleView
from .visibility import ALL_VISIBLE, Visibility, with_regions

PLAIN = -1.0
"""What stands for the scale of the plain view."""
_FULL_DETAIL, _LEAST_TRUST = 1.25, 0.1
"""A zoom past this shows no more."""


class Viewing(NamedTuple):
    """That of some images."""

    visibility: Visibility = ALL_VISIBLE
    trust: np.ndarray | None = None
    """`[images, sources]` factors for the weights, if tiles saw more detail than other views."""
    scales: np.ndarray | None = None
    """Each source's scale, if there is a plain view and a rescaled one. NaN for tiles, and where it is not known."""
    sizes: np.ndarray | None = None
    """`[images, 2]`, along with `scales`. Infinite where unknown."""


NOTHING_KNOWN = Viewing()


def scales_of(views: Sequence[SingleView | None], weights: np.ndarray) -> np.ndarray | None:
    """`Viewing.scales` for sources with these views."""
    scales = np.array(
        [view.scale if view and weight and not view.tile else np.nan for view, weight in zip(views, weights)], float
    )
    is_plain = (scales == 1) & [bool(view and not view.flip and not view.rot90) for view in views]
    return np.where(is_plain, PLAIN, scales) if is_plain.any() and (abs(scales - 1) > 0).any() else None


def _trust(sources: Sequence[Detections], weights: np.ndarray) -> np.ndarray:
    """Beside tiles, a view that shrinks the image counts by the share of the pixels that it keeps."""
    zooms = np.array([(one.zoom or np.nan) / (one.view.scale if one.view else 1) for one in sources])
    if np.isnan(zooms).any() or not any(one.view and one.view.tile for one in sources):
        return np.ones(len(sources))
    detail = np.minimum(zooms, _FULL_DETAIL)
    return ((detail / detail[weights > 0].max()) ** 2).clip(_LEAST_TRUST, 1)


def viewing_of(
    by_class: Visibility,
    images: Sequence[Sequence[Detections]] | None,
    sizes: Sequence[Size | None],
    scales: np.ndarray | None,
    weights: np.ndarray,
) -> Viewing:
    """`images`, each a list of its sources, are needed only if some have regions."""
    known_sizes = None if scales is None else np.array([size or (np.inf, np.inf) for size in sizes], float)
    if images is None:
        return Viewing(by_class, None, scales, known_sizes)
    trust = np.stack([_trust(sources, weights) for sources in images])
    return Viewing(with_regions(by_class, images, sizes), trust, scales, known_sizes)
