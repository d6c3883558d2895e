"""What test-time augmentation needs of a loader."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..detections import Detections
from ..geometry import Size


class Picture(NamedTuple):
    """An image or a batch on its way through a loader, with nothing cropped away."""

    pixels: Any
    matrix: np.ndarray
    """The map from the pixels that it started in to its own."""
    nominal: Size
    """The size that the loader itself, cropping, would have given."""


def size_of(image: Any) -> Size:
    """The size of a PIL image or a `[..., H, W]` tensor."""
    width, height = (image.shape[-1], image.shape[-2]) if isinstance(image, Tensor) else image.size
    return width, height


class ImageSource(Protocol):
    """Images, and the way from each to a model's input."""

    batch_size: int
    n_threads: int
    """How many threads may call `read` and `prepare` ahead of the model."""

    def read(self, index: int) -> tuple[Any, Detections | None]:
        """Decode an image, to a PIL image or a `[C, H, W]` tensor, and give its truth if it has any."""

    def prepare(self, image: Any) -> Picture:
        """One image, or a crop of it, as a `[C, H, W]` tensor."""

    def to_input(self, batch: Tensor, nominal: Size) -> Picture:
        """A stack of prepared images as the model takes it, on its device."""
