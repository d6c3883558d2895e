"""What the runner needs of a loader."""

from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..geometry import Size

RawImage = Image.Image | Tensor
"""A PIL image or a `[..., C, H, W]` tensor."""
Pixels = TypeVar("Pixels", bound=RawImage, covariant=True)
Truth = TypeVar("Truth", covariant=True)


class MappedImage(NamedTuple, Generic[Pixels]):
    """An image or a batch on its way through a loader, with nothing cropped away."""

    pixels: Pixels
    matrix: np.ndarray
    """The `[3, 3]` map from the pixels that it started in to its own."""
    loader_size: Size
    """The size that the loader itself, cropping, would have given."""


def size_of(image: RawImage) -> Size:
    """The `(width, height)` of an image."""
    if not isinstance(image, Tensor):
        return image.width, image.height
    with torch._C.DisableTorchFunctionSubclass():  # fastai's tensors take 20 µs to tell their shape.
        return image.shape[-1], image.shape[-2]


class ImageSource(Protocol[Truth]):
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
