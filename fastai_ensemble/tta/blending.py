"""Along one axis: where an image's pixels lie in a model's output, and how overlapping outputs share them."""

from functools import lru_cache
from math import ceil, floor
from typing import NamedTuple

import numpy as np

Span = tuple[int, int]
_ROUNDING = 1e-4
_MOST_PADDING = 0.25
"""The share of an output's pixel that may be padding, if it is to be read."""


class Placing(NamedTuple):
    """An output of `length` pixels, whose `x` is the image's `zoom * x + shift`."""

    zoom: float
    shift: float
    length: int


Axis = tuple[int, int, np.ndarray, np.ndarray]
"""How a run of the original image's pixels is sampled from an output. numba takes a named tuple far more slowly.

- The first pixel of the run.
- 1 or -1 where they are the output's own pixels, in order or mirrored; otherwise 0.
- `[2, n]` uint32: the two pixels of the output that each lies between.
- `[2, n]` float32: how far each is towards the second, and its weight.
"""


@lru_cache(64)
def _shares(spans: frozenset[Span]) -> dict[Span, np.ndarray]:
    """Each span's weight at each of its pixels, which sum to 1 at every pixel.

    They are Gaussians, as in nnU-Net, but lowered to reach 0 at the ends, so that a thin overlap shows no seam either.
    """
    origin = min(start for start, _ in spans)
    total, bells = np.zeros(max(stop for _, stop in spans) - origin), {}
    for start, stop in spans:
        from_middle = (np.arange(stop - start) + 0.5) * 2 / (stop - start) - 1
        bells[start, stop] = np.exp(-8 * from_middle**2) - np.exp(-8)
        total[start - origin : stop - origin] += bells[start, stop]
    return {(start, stop): bell / total[start - origin : stop - origin] for (start, stop), bell in bells.items()}


def span_of(placing: Placing, window: Span) -> Span:
    """The pixels of `window` that an output shows."""
    zoom, shift, length = placing
    low, high = sorted((shift, zoom * length + shift))
    slack = abs(zoom) + 1  # A transform may shave a pixel off.
    start = window[0] if low < window[0] + slack else round(low)
    return start, window[1] if high > window[1] - slack else round(high)


@lru_cache(256)
def sample_axis(placing: Placing, span: Span, spans: frozenset[Span], window: Span, windows: frozenset[Span]) -> Axis:
    """The `Axis` for one of the `spans` that share `window`, which is one of the `windows` that share the image.

    What the output has outside `window` is padding, and is never read.
    """
    weights = _shares(spans)[span] * _shares(windows)[window][span[0] - window[0] : span[1] - window[0]]
    zoom, shift, length = placing
    low, high = sorted((edge - shift) / zoom for edge in window)
    first, last = sorted(
        min(max(own, 0), length - 1) for own in (ceil(low - _MOST_PADDING), floor(high + _MOST_PADDING) - 1)
    )
    places = ((np.arange(*span) + 0.5 - shift) / zoom - 0.5).clip(first, last)
    before = np.floor(places + _ROUNDING)
    fractions = np.where(places - before < _ROUNDING, 0, places - before)
    step = int(np.sign(zoom))
    is_aligned = not fractions.any() and (np.diff(before) == step).all()
    taps = np.array([before, before + (fractions > 0)], np.uint32)
    return span[0], step * bool(is_aligned), taps, np.array([fractions, weights], np.float32)
