"""Finding the sizes that an unknown model takes, once, on blank images."""

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .spec import Adapter, InputSpec

# A stride, the least side that passing shows to be safe, and a size that no model with a larger stride takes. The
# first two halve to odd numbers at every level, one side if a model rounds up and the other if it rounds down.
_TRIALS = [(1, 32, (65, 95)), (1, 287, (321, 287)), (32, 32, (352, 288)), (128, 128, (384, 256))]
_NOT_ABOUT_SIZE = re.compile(r"memory|alloc|channels|channel dimension|same device|type .* should be the same", re.I)
_found: WeakKeyDictionary[nn.Module, tuple[int, int]] = WeakKeyDictionary()


def _takes(adapter: Adapter[object], images: Tensor) -> bool:
    try:
        adapter.forward(images)
    except (RuntimeError, ValueError, AssertionError) as error:
        if _NOT_ABOUT_SIZE.search(str(error)):
            raise
        return False
    return True


def probe(adapter: Adapter[object], like: Tensor) -> InputSpec:
    """The adapter's input, with what it leaves unknown filled in. Only the channels, type and device of `like` count.

    A model that takes none of the trials gets the loader's own size alone.
    """
    spec, model = adapter.input, adapter.model
    if spec.stride is not None or spec.fixed_size is not None:
        return spec
    for stride, min_side, (width, height) in _TRIALS:
        if model not in _found and _takes(adapter, like.new_zeros(1, like.shape[1], height, width)):
            _found[model] = stride, min_side
    if model not in _found:
        return replace(spec, takes_loader_size_only=True)
    return replace(spec, stride=_found[model][0], min_side=_found[model][1])
