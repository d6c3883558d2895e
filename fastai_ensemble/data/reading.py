"""The step of `DetectionDataLoaders` that opens an image. Exported learners refer to it by name."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from fastai.vision.core import PILImage
from fasttransform import Transform
from PIL import Image
from torch import Tensor

from ..formats.depth import UNIT, PixelRange, ask_for_range, evident_range, own_range
from ..formats.images import RangeOf, open_upright, read_header, read_pixels
from .internals import fresh_header, opens_in_8_bits
from .items import files_of

_N_SAMPLED, _N_CHECKED = 16, 3


def as_pil_image(item: object, range_of: RangeOf) -> PILImage:
    """`PILImage.create`, but always RGB, upright, and with the contrast of an image that has more than 8 bits."""
    # A copy loads a file that is only opened, and keeps fastai from changing the class of the caller's image.
    item = item.copy() if isinstance(item, Image.Image) else item
    source = item if isinstance(item, str | os.PathLike | bytes | Image.Image) else PILImage.create(item)
    return PILImage(fresh_header(open_upright(source, range_of)))


def usual_range(deep_files: Sequence[Path]) -> PixelRange | None:
    """The range that most of a data set's images of more than 8 bits fill, by a sample. Its dark ones share it."""
    sample = deep_files[:: 1 + len(deep_files) // _N_SAMPLED]
    arrays = (np.asarray(read_pixels(file)) for file in sample)
    ranges = [(evident_range(pixels), own_range(pixels)) for pixels in arrays]
    unclear = [(file, own) for file, (evident, own) in zip(sample, ranges) if evident is None]
    filled = [evident for evident, own in ranges if evident is not None and own != (0, 0)]
    if len(unclear) > len(filled):
        limits = [limit for _, own in unclear for limit in own]
        raise ask_for_range(f"the data set of {unclear[0][0]}", (min(limits), max(limits)))
    return max(filled, default=None)


def check_depth(dataset: object) -> None:
    """Refuse a `DataBlock` whose images fastai would turn white or black, as far as a few of them tell."""
    files = [file for file in files_of(dataset) or () if file is not None] if opens_in_8_bits(dataset) else []
    for file in files[:: 1 + len(files) // _N_CHECKED]:
        try:
            pixels = read_pixels(file) if read_header(file).is_deep else None
        except (OSError, SyntaxError):  # The run names it, and can skip it.
            continue
        if isinstance(pixels, np.ndarray) and pixels.ndim == 2 and pixels.any():
            low, high = own_range(pixels)
            if high > 255 or evident_range(pixels) == UNIT:
                raise ValueError(
                    f"{file} has values from {low:g} to {high:g}, which fastai's `ImageBlock` flattens; make the "
                    "loaders with `DetectionDataLoaders`, which takes a `pixel_range=`"
                )


class ReadImage(Transform):
    """From a file, or an image in memory, to an upright `PILImage` in 8-bit RGB.

    Args:
        pixel_range: The values that are black and white in an image of more than 8 bits, as the user gave them.
        usual: The same as the data set shows them, for the images that do not exceed it.
    """

    input_types = (Path, str, Tensor, np.ndarray, bytes, Image.Image)

    def __init__(self, pixel_range: PixelRange | None = None, usual: PixelRange | None = None) -> None:
        super().__init__()
        self.pixel_range, self.usual = pixel_range, usual

    def _range_of(self, pixels: np.ndarray, item: object) -> PixelRange:
        low, high = own = own_range(pixels)
        given = self.pixel_range or (self.usual if self.usual and low >= 0 and high <= self.usual[1] else None)
        # Floats from 0 to 1 would be one level of a range as wide as 8 bits.
        if given is not None and not (pixels.dtype.kind == "f" and given[1] - given[0] >= 255):
            return given
        evident = evident_range(pixels)
        if chosen := UNIT if evident == UNIT else given or evident:
            return chosen
        raise ask_for_range(str(item) if isinstance(item, str | os.PathLike) else "the image", own)

    def encodes(self, item):  # type: ignore[no-untyped-def]
        return as_pil_image(item, lambda pixels: self._range_of(pixels, item))
