"""What the runner needs of a model, whatever its task: the input that it takes, and a way to call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..geometry import Size
from .sizing import Sizing

Stats = tuple[Sequence[float], Sequence[float]]
"""The mean and standard deviation of each channel."""
UNNORMALISED: Stats = ((0.0,), (1.0,))
IMAGENET: Stats = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Preprocessing(NamedTuple):
    """What a model's own processor or config does to an image, where that is known. Exported learners hold this."""

    stats: Stats | None = None
    sizing: Sizing | None = None


@dataclass(frozen=True)
class InputSpec:
    """The input that a model takes."""

    stats: Stats | None = None
    """What it is normalised by, where that is known."""
    stride: int | None = None
    """What both sides must be a multiple of. `None` where that is unknown, and left to `probe`."""
    min_side: int = 32
    """Smaller inputs are padded to this. With an unknown `stride`, it is the least that `probe` tries."""
    fixed_size: Size | None = None
    """The only size that the model sees."""
    takes_loader_size_only: bool = False
    is_square: bool = False
    """Whether both sides must be equal."""
    fill: float | None = None
    """The value of padding after normalising, if that is not black."""
    takes_batches: bool = True
    batch_pixels: int | None = None
    """The most pixels whose outputs may be on their way at once, for a model whose output is as large as its input."""
    sizing: Sizing | None = None
    """How its images are resized."""
    is_binding: bool = False
    """Whether `sizing` holds even after a size that the user chose."""
    resizes_inside: bool = False
    """Whether the model applies `sizing` itself."""

    def zoom(self, size: Size) -> tuple[float, float]:
        """How much an image of `size` from the loader is magnified for the model, along x and y."""
        return self.sizing.zoom(size) if self.sizing and self.is_binding else (1, 1)

    def padding(self, black: Tensor) -> Tensor:
        """The pixel to pad with, given a `black` one as the model sees it."""
        return black if self.fill is None else torch.full_like(black, self.fill)

    def only_size(self, loader_size: Size) -> Size | None:
        """The one size that the model may be given, if it takes no other."""
        return self.fixed_size or (loader_size if self.takes_loader_size_only else None)

    def padded(self, size: Size) -> Size:
        """The least size that the model takes and that holds `size`."""
        least = (self.sizing and self.sizing.canvas) or (0, 0)
        stride, (width, height) = self.stride or 1, (max(*sides, self.min_side) for sides in zip(size, least))
        width, height = (max(width, height),) * 2 if self.is_square else (width, height)
        return width + -width % stride, height + -height % stride


class InvalidOutput(ValueError):
    """What stands for the output of one image, where that holds NaN or infinity."""

    def __str__(self) -> str:
        return "the model's output holds NaN or infinity, as from weights that diverged or an overflow in 16 bits"


class Adapter[Output](Protocol):
    """A model, and how to read it. Only `prepare` changes any state."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def input(self) -> InputSpec: ...

    def prepare(self, images: Tensor) -> None:
        """Find out, once, what only a call can tell. `images` are of a size that the model takes."""

    def forward(self, images: Tensor) -> object:
        """The model's output for `[B, C, H, W]` images, at exactly their size."""

    def split(self, output: object, images: Tensor) -> Sequence[Output | InvalidOutput]:
        """That output image by image, in the pixels of `images`."""
