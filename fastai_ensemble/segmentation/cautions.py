"""A warning for new images that the loader shrinks far more than those that the model learned from."""

import copy
from contextlib import suppress

from fastai.learner import Learner

from ..data.contents import files_of
from ..data.internals import Loader, resizing_of, transforms_of, unsharded
from ..formats.images import read_header
from ..geometry import Size
from ..messages import warn

_LARGE_SIDE, _MUCH_SMALLER, _N_SAMPLED = 768, 3, 8


def _zoom(loader: Loader, size: Size) -> float:
    """That of the first of fastai's transforms that resizes or crops. Any later one treats all images alike."""
    tfms = transforms_of(loader, "after_item") + transforms_of(loader, "after_batch")
    resizings = (resizing_of(copy.copy(tfm), size) for tfm in tfms)
    return min(next(filter(None, resizings), ((1, 1), size))[0])


def warn_of_shrinking(learn: Learner, largest: Size) -> None:
    """Only the user knows whether a larger image shows more of the world, and needs tiles, or the same more finely."""
    if max(largest) < _LARGE_SIDE:
        return
    loader, sizes = unsharded(learn.dls[0]), []
    for file in filter(None, files_of(getattr(loader, "dataset", None), _N_SAMPLED) or ()):
        with suppress(OSError, SyntaxError):  # The training files need not be at hand.
            sizes.append(read_header(file).size)
    if sizes and _MUCH_SMALLER * _zoom(loader, largest) < min(_zoom(loader, size) for size in sizes):
        width, height = sorted(sizes)[len(sizes) // 2]
        warn(
            f"an image of {largest[0]}×{largest[1]} is shrunk far more than the training images, of about "
            f"{width}×{height}. If its objects have as many pixels as theirs, the model cannot see them; pass "
            f"`views=Views('', 1, tile=({width}, {height}))`"
        )
