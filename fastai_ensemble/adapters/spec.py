"""What the runner needs of a model, whatever its task: the input that it takes, and a way to call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor, nn

from ..geometry import Size

Output = TypeVar("Output", covariant=True)
Stats = tuple[Sequence[float], Sequence[float]]
"""The mean and standard deviation of each channel."""
UNNORMALISED: Stats = ((0.0,), (1.0,))


@dataclass(frozen=True)
class InputSpec:
    """The input that a model takes."""

    stats: Stats | None = None
    """What it is normalised by, where that is known."""
    stride: int | None = None
    """What both sides must be a multiple of. `None` where that is unknown, and left to `probe`."""
    min_side: int = 32
    """Smaller inputs are padded to this."""
    fixed_size: Size | None = None
    """The only size that the model sees, to which it squishes any other."""
    takes_loader_size_only: bool = False
    resize: tuple[int, int] | None = None
    """The shorter side that the model resizes to, and its limit on the longer one."""

    def zoom(self, size: Size) -> tuple[float, float]:
        """How much the model itself would magnify an image of `size`, along x and y."""
        if self.fixed_size is not None:
            return self.fixed_size[0] / size[0], self.fixed_size[1] / size[1]
        zoom = 1 if self.resize is None else min(self.resize[0] / min(size), self.resize[1] / max(size))
        return zoom, zoom

    def only_size(self, loader_size: Size) -> Size | None:
        """The one size that the model may be given, if it takes no other."""
        return self.fixed_size or (loader_size if self.takes_loader_size_only else None)

    def padded(self, size: Size) -> Size:
        """The least size that the model takes and that holds `size`."""
        stride, (width, height) = self.stride or 1, (max(side, self.min_side) for side in size)
        return width + -width % stride, height + -height % stride


class InvalidOutput(ValueError):
    """What stands for the output of one image, where that holds NaN or infinity."""

    def __str__(self) -> str:
        return "the model's output holds NaN or infinity, as from weights that diverged or an overflow in 16 bits"


class Adapter(Protocol[Output]):
    """A model, and how to read it. Neither call changes any state."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def input(self) -> InputSpec: ...

    def forward(self, images: Tensor) -> object:
        """The model's output for `[B, C, H, W]` images, at exactly their size."""

    def split(self, output: object, images: Tensor) -> Sequence[Output | InvalidOutput]:
        """That output image by image, in the pixels of `images`."""
