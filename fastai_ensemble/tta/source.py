"""What the runner needs of a loader."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..geometry import RawImage, Size


class MappedImage[Pixels: RawImage](NamedTuple):
    """An image or a batch on its way through a loader, with nothing cropped away."""

    pixels: Pixels
    matrix: np.ndarray
    """The `[3, 3]` map from the pixels that it started in to its own."""
    loader_size: Size
    """The size that the loader itself, cropping, would have given."""


class ImageSource[Truth](Protocol):
    """Images, and the way from each to a model's input."""

    batch_size: int
    n_threads: int
    """How many threads may call `read` and `prepare` ahead of the model."""

    def name(self, index: int) -> str:
        """What an error calls an image."""

    def read(self, index: int) -> tuple[RawImage, Truth | None]:
        """Decode an image, and give its truth if it has any."""

    def prepare(self, image: RawImage) -> MappedImage[Tensor]:
        """One image, or a crop of it, as a `[C, H, W]` tensor."""

    def to_input(self, batch: Tensor, loader_size: Size) -> MappedImage[Tensor]:
        """A `[B, C, H, W]` stack of prepared images as the model takes it, on its device."""
