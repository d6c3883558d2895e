"""Finding the sizes that an unknown model takes, once, on images of our own."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..geometry import Size
from .spec import Adapter, InputSpec

_STRIDES = [1 << power for power in range(8)]
_MIN_SIDES = [32, 64, 128, 256]
_NOT_ABOUT_SIZE = re.compile(r"memory|alloc|to have \d+ channels|channel dimension|same device|should be the same")
_found: WeakKeyDictionary[nn.Module, tuple[int, int]] = WeakKeyDictionary()


def _trial(stride: int, side: int) -> Size:
    """An oblong of at least `side` that no model of a larger stride takes, whether it rounds its halves up or down."""
    return side + stride, side + max(32, 4 * stride) - stride


def _search(takes: Callable[[Size], bool]) -> tuple[int, int] | None:
    """The least stride and side with which a model `takes` its input, if any will do."""
    if takes(_trial(1, _MIN_SIDES[0])):
        return 1, _MIN_SIDES[0]
    if not takes(_trial(_STRIDES[-1], _MIN_SIDES[-1])):
        return None
    stride = _STRIDES[bisect_left(_STRIDES[:-1], True, key=lambda stride: takes(_trial(stride, _MIN_SIDES[-1])))]
    if stride > 1:
        return stride, _MIN_SIDES[0]
    return 1, next((side for side in _MIN_SIDES[1:-1] if takes(_trial(1, side))), _MIN_SIDES[-1])


def probe(adapter: Adapter[object], spec: InputSpec, like: Tensor) -> InputSpec:
    """`spec`, with what it leaves unknown filled in. Only the channels, type and device of `like` count.

    A model that takes none of the trials gets the loader's own size alone.
    """
    if spec.stride is not None or spec.fixed_size is not None or spec.takes_loader_size_only:
        return spec

    def takes(size: Size, brightness: float) -> bool:
        images = like.new_zeros(1, like.shape[1], size[1], size[0])
        images[..., 8:24, 8:24] = brightness
        try:
            adapter.forward(images)
        except Exception as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NOT_ABOUT_SIZE.search(str(error)):
                error.add_note(f"The input was a trial of shape {list(images.shape)}, to find the sizes that it takes.")
                raise
            return False
        return True

    # Some models fail on a blank image, in which they find nothing.
    found = _found.get(adapter.model)
    if found is None:
        found = _search(lambda size: takes(size, 0)) or _search(lambda size: takes(size, 1))
        if found is None:
            return replace(spec, takes_loader_size_only=True)
        if spec.min_side < found[1] == _MIN_SIDES[0] and takes((found[0], 2 * found[0]), 0):
            found = found[0], spec.min_side
    stride, min_side = _found[adapter.model] = found
    return replace(spec, stride=stride, min_side=min_side)
