"""The rules by which models resize their images. Exported learners hold these."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from ..geometry import Size, size_of

_SLACK = 1e-6
"""Keeps a product that should be whole from being rounded down."""


@dataclass(frozen=True)
class Sizing:
    """How an image is resized for a model.

    Under `'shorter'`, `size` is the shorter side and a limit on the longer one. Otherwise it is the width and height
    that the image is squished to, or that it must `'fit'` in.
    """

    method: Literal["shorter", "squish", "fit"]
    size: tuple[int, int]
    mode: str = "bilinear"
    antialias: bool = True
    rounds_shorter: bool = False
    """Whether the shorter side is rounded to the nearest pixel. Every other side is rounded down."""
    multiple: int = 1
    """What both sides are then rounded down to."""
    canvas: Size | None = None
    """What the result is padded to."""

    def zoom(self, size: Size) -> tuple[float, float]:
        """How much an image of `size` is magnified along x and y, before any rounding."""
        width, height = sorted(size) if self.method == "shorter" else size
        zooms = self.size[0] / width, self.size[1] / height
        return zooms if self.method == "squish" else (min(zooms), min(zooms))

    def size_for(self, size: Size) -> Size:
        """The size that an image of `size` is given."""
        sides = [side * zoom for side, zoom in zip(size, self.zoom(size))]
        whole = [round(side) if self.rounds_shorter and side == min(sides) else int(side + _SLACK) for side in sides]
        width, height = (max(self.multiple, side - side % self.multiple) for side in whole)
        return width, height

    def resize(self, images: Tensor) -> Tensor:
        """`[B, C, H, W]` images at their size."""
        width, height = self.size_for(size_of(images))
        if (height, width) == images.shape[-2:]:
            return images
        return F.interpolate(images, (height, width), mode=self.mode, antialias=self.antialias)
