"""Scaling a batch into inputs of a size that the model accepts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..geometry import Size, affine, stretch, windows
from .source import size_of

_ZOOM_OVERLAP = 0.25


class SizeRule(NamedTuple):
    """The sizes that a model accepts: one `fixed` size, or any whose sides are a `multiple`."""

    multiple: int = 1
    fixed: Size | None = None


class Canvas(NamedTuple):
    pixels: Tensor
    to_batch: np.ndarray
    """The map from these pixels to those of the batch that they were made from."""
    is_whole: bool


def _pad(images: Tensor, size: Size, black: Callable[[], Tensor]) -> Tensor:
    width, height = size_of(images)
    if (width, height) == size:
        return images
    padded = black().expand(*images.shape[:-2], size[1], size[0]).clone()
    padded[..., :height, :width] = images
    return padded


def make_canvases(
    images: Tensor, zoom: tuple[float, float], scale: float, rule: SizeRule, black: Callable[[], Tensor]
) -> list[Canvas]:
    """`images` magnified by `zoom` and by `scale`, and padded with `black()` as `rule` demands.

    Under a fixed size, scale 1 is at most what fits whole. A larger scale takes several overlapping canvases.
    """
    size = size_of(images)
    width, height = size[0] * zoom[0], size[1] * zoom[1]
    fit = 1 if rule.fixed is None else min(1, rule.fixed[0] / width, rule.fixed[1] / height)
    # Rounded down, as torchvision does, so that scale 1 is its plain inference.
    scaled = max(1, int(width * fit * scale + 1e-6)), max(1, int(height * fit * scale + 1e-6))
    if scaled != size:
        images = F.interpolate(images, (scaled[1], scaled[0]), mode="bilinear", antialias=fit * scale < 0.5)
    canvas = rule.fixed or (scaled[0] + -scaled[0] % rule.multiple, scaled[1] + -scaled[1] % rule.multiple)
    cuts = windows(scaled, canvas, _ZOOM_OVERLAP)
    unscale = stretch(scaled, size)
    return [
        Canvas(_pad(images[..., y1:y2, x1:x2], canvas, black), unscale @ affine(shift=(x1, y1)), len(cuts) == 1)
        for x1, y1, x2, y2 in cuts
    ]
