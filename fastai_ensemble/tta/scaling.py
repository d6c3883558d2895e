"""Scaling a batch into inputs of a size that the model takes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..adapters.spec import InputSpec
from ..geometry import Size, affine, size_of, stretch, windows
from .source import MappedImage

_WINDOW_OVERLAP = 0.25


class ScaledBatch(NamedTuple):
    """A batch at one scale, or one window of it, padded for the model and not yet flipped or turned."""

    pixels: Tensor
    to_batch: np.ndarray
    """The map from these pixels to those of the batch that they were made from."""
    n_windows: int


def pad_batch(images: Tensor, size: Size, padding: Callable[[], Tensor]) -> Tensor:
    """`images` grown to `size` at the right and bottom with `padding()`, a `[1, C, 1, 1]` pixel."""
    width, height = size_of(images)
    if (width, height) == size:
        return images
    padded = padding().expand(*images.shape[:-2], size[1], size[0]).clone()
    padded[..., :height, :width] = images
    return padded


def scale_batch(
    batch: MappedImage[Tensor], scale: float, rot90: bool, spec: InputSpec, padding: Callable[[], Tensor]
) -> list[ScaledBatch]:
    """`batch` magnified as the model would and by `scale`, and padded with `padding()`.

    For a model of one size, scale 1 is at most what fits whole, and a larger scale takes overlapping windows.
    `rot90` says that the result will be turned.
    """
    images, zoom, only = batch.pixels, spec.zoom(batch.loader_size), spec.only_size(batch.loader_size)
    only = (only[1], only[0]) if only and rot90 else only
    size = size_of(images)
    width, height = size[0] * zoom[0], size[1] * zoom[1]
    fit = 1 if only is None else min(1, only[0] / width, only[1] / height)
    # Rounded down, as torchvision does, so that scale 1 is its plain inference.
    scaled = max(1, int(width * fit * scale + 1e-6)), max(1, int(height * fit * scale + 1e-6))
    if scaled != size:
        antialias = fit * scale < 0.5 or (min(zoom) < 1 and not spec.resizes_inside)
        images = F.interpolate(images, (scaled[1], scaled[0]), mode="bilinear", antialias=antialias)
    padded, unscale = only or spec.padded(scaled), stretch(scaled, size)
    cuts = windows(scaled, padded, _WINDOW_OVERLAP)
    return [
        ScaledBatch(pad_batch(images[..., y1:y2, x1:x2], padded, padding), unscale @ affine(shift=(x1, y1)), len(cuts))
        for x1, y1, x2, y2 in cuts
    ]
