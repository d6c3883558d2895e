"""Bringing images of more than 8 bits to 8, without losing their contrast."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

PixelRange = tuple[float, float]
"""The values that become black and white."""
UNIT: PixelRange = (0, 1)
_OVERSHOOT = 0.1
_MIN_SPAN, _MIN_LEVELS = 64, 16
_MAX_SAMPLES = 1 << 16


def as_pixel_range(value: Sequence[float] | None) -> PixelRange | None:
    """What a user passed as `pixel_range=`."""
    if value is None:
        return None
    limits = np.ravel(value).tolist()
    if len(limits) != 2 or not all(isinstance(one, Real) for one in limits) or not 0 < limits[1] - limits[0] < np.inf:
        raise ValueError(f"`pixel_range` is {value!r}; pass the values that are black and white, such as (0, 4095)")
    return limits[0], limits[1]


def own_range(pixels: np.ndarray) -> PixelRange:
    """The least and the greatest value. NaN and infinity mark pixels without data."""
    finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
    return (finite.min().item(), finite.max().item()) if finite.size else (0, 0)


def to_8_bits(pixels: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """uint8 pixels, with `pixel_range` spread over their 256 levels."""
    low, high = pixel_range
    if pixels.dtype.kind == "u" and pixels.itemsize == 2 and pixel_range == (0, 65535):
        return (pixels >> 8).astype(np.uint8)
    levels = np.nan_to_num((pixels - np.float64(low)) * (255 / ((high - low) or 1)), copy=False)
    return levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def fits(pixels: np.ndarray, pixel_range: PixelRange) -> bool:
    """Whether `pixels` lie in a range that starts at 0. Resampling makes floats overshoot."""
    (low, high), slack = own_range(pixels), _OVERSHOOT * pixel_range[1] * (pixels.dtype.kind == "f")
    return -slack <= low and high <= pixel_range[1] + slack


def _keeps_contrast(pixels: np.ndarray, pixel_range: PixelRange) -> bool:
    values = np.unique(pixels.ravel()[:: 1 + pixels.size // _MAX_SAMPLES])
    values = values[np.isfinite(values)]
    # A dead pixel and a hot one give any image the whole span, so the outermost values do not count.
    n_outer = 1 + len(values) // 200
    low, high = own_range(values[n_outer:-n_outer] if len(values) > 2 * _MIN_LEVELS else pixels)
    has_levels = len(np.unique(to_8_bits(values, pixel_range))) >= min(_MIN_LEVELS, len(values) / 2)
    return has_levels and fits(pixels, pixel_range) and (high - low) * 255 / pixel_range[1] >= _MIN_SPAN


def evident_range(pixels: np.ndarray) -> PixelRange | None:
    """The usual range that `pixels` evidently fill: 0 to 1, 255 or 65535."""
    low, high = own_range(pixels)
    if low == high == 0:
        return UNIT
    if pixels.dtype.kind == "f" and fits(pixels, UNIT):
        return UNIT if low == high or (high - low) * 255 >= _MIN_LEVELS else None
    usual = [(0, 65535)] if pixels.dtype.kind == "u" and pixels.itemsize == 2 else [(0, 255), (0, 65535)]
    return next((one for one in usual if _keeps_contrast(pixels, one)), None)


def ask_for_range(what: str, pixel_range: PixelRange) -> ValueError:
    low, high = (f"{limit:.7g}" for limit in pixel_range)
    return ValueError(
        f"{what} has more than 8 bits, and values from {low} to {high}, which fill no usual range. Give the "
        f"loaders the values that are black and white in all the images, such as `pixel_range=({low}, {high})`"
    )
