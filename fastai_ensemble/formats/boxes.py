"""The ways in which files write a box, and whether their numbers can be right."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from ..geometry import Size

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx"]
Place = Callable[[int], str]
"""Says where a row stands in its file."""
_MOST_SHARE = 1.5
_ROUNDING = 1e-10


def to_corners(values: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    """`[N, 4]` `x1, y1, x2, y2` from boxes in `box_format`."""
    if box_format in ("xyxy", "yxyx"):
        return values if box_format == "xyxy" else values[:, [1, 0, 3, 2]]
    corners = values.copy()
    with np.errstate(invalid="ignore"):
        if box_format == "cxcywh":
            corners[:, :2] -= values[:, 2:] / 2
        corners[:, 2:] += corners[:, :2]
        if box_format == "cxcywh":  # An edge on the border should come back as 0, and not as what rounding leaves.
            corners[abs(corners) < _ROUNDING * np.tile(abs(values[:, :2]), 2)] = 0
    return corners


def from_corners(corners: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    """The other way, in float64."""
    values = corners.astype(np.float64)
    if box_format in ("xyxy", "yxyx"):
        return to_corners(values, box_format)
    values[:, 2:] -= values[:, :2]
    if box_format == "cxcywh":
        values[:, :2] += values[:, 2:] / 2
    return values


def to_pixels(shares: np.ndarray, sizes: Sequence[Size], owners: np.ndarray) -> np.ndarray:
    """`[N, 4]` corners in shares of their images, which `owners` index, as pixels."""
    extents = np.tile(np.array(sizes).reshape(-1, 2), 2)[owners]
    return shares * extents


def around_turned(box: list[float], degrees: str | float | None) -> list[float]:
    """The upright box around `box` turned about its centre, as CVAT's `rotation` says."""
    angle = math.radians(float(degrees or 0))
    if not angle:
        return box
    (x1, y1, x2, y2), cos, sin = box, abs(math.cos(angle)), abs(math.sin(angle))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return [(x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2]


def first_invalid(corners: np.ndarray) -> int | None:
    """The first of `[N, 4]` boxes that is not finite in float32, or is inverted."""
    is_ordered = (corners[:, 2] >= corners[:, 0]) & (corners[:, 3] >= corners[:, 1])
    if is_ordered.all() and corners.min(initial=0) > -1e30 and corners.max(initial=0) < 1e30:
        return None
    return int((is_ordered & (abs(corners) < 1e30).all(1)).argmin())


def check_corners(corners: np.ndarray, place: Place) -> None:
    if (row := first_invalid(corners)) is not None:
        fault = "is inverted; check its format" if (abs(corners[row]) < 1e30).all() else "holds NaN or infinity"
        raise ValueError(f"{place(row)}: the box with the corners {corners[row].tolist()} {fault}")


def check_shares(values: np.ndarray, place: Place, remedy: str) -> None:
    """Refuse `[N, 4]` values that should be shares of an image, and are evidently pixels."""
    if (is_large := (abs(values) > _MOST_SHARE).any(1)).any():
        row = int(is_large.argmax())
        raise ValueError(f"{place(row)}: {values[row].tolist()} are no shares of the image, from 0 to 1; {remedy}")


def check_scores(scores: np.ndarray, place: Place) -> None:
    if not (is_valid := (scores >= 0) & (scores <= 1)).all():
        row = int(is_valid.argmin())
        raise ValueError(f"{place(row)}: 'score' is {scores[row]:g}, and must lie in [0, 1]")
