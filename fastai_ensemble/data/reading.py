"""The step of `DetectionDataLoaders` that opens an image. Exported learners refer to it by name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from fastai.vision.core import PILImage
from fasttransform import Transform
from PIL import Image
from torch import Tensor

from ..formats.depth import UNIT, PixelRange, ask_for_range, evident_range, fits, own_range
from ..formats.images import RangeOf, open_upright, read_header, read_pixels
from ..messages import naming
from .contents import files_of
from .internals import fresh_header, opens_in_8_bits

_N_SAMPLED, _N_CHECKED = 16, 3


def as_pil_image(item: object, range_of: RangeOf) -> PILImage:
    """`PILImage.create`, but always RGB, upright, and with the contrast of an image that has more than 8 bits."""
    # A copy loads a file that is only opened, and keeps fastai from changing the class of the caller's image.
    item = item.copy() if isinstance(item, Image.Image) else item
    source = item if isinstance(item, str | os.PathLike | bytes | Image.Image | np.ndarray) else PILImage.create(item)
    return PILImage(fresh_header(open_upright(source, range_of)))


def usual_ranges(deep_files: Sequence[Path]) -> dict[str, PixelRange]:
    """For each type of pixel, the range that most of a data set's deep images fill, by a sample of them."""
    filled: list[tuple[str, PixelRange]] = []
    unclear: dict[Path, PixelRange] = {}
    for file in deep_files[:: 1 + len(deep_files) // _N_SAMPLED]:
        with naming(str(file)):
            pixels = np.asarray(read_pixels(file))
        if (evident := evident_range(pixels)) is None:
            unclear[file] = own_range(pixels)
        elif pixels.any():
            filled.append((pixels.dtype.name, evident))
    if len(unclear) > len(filled):
        limits = [limit for own in unclear.values() for limit in own]
        raise ask_for_range(f"the data set of {next(iter(unclear))}", (min(limits), max(limits)))
    return dict(sorted(filled))  # The widest comes last.


def check_depth(dataset: object) -> None:
    """Refuse a `DataBlock` whose images fastai would turn white or black, as far as a few of them tell."""
    files = [file for file in files_of(dataset) or () if file is not None] if opens_in_8_bits(dataset) else []
    for file in files[:: 1 + len(files) // _N_CHECKED]:
        try:
            pixels = read_pixels(file) if read_header(file).is_deep else None
        except OSError, SyntaxError:  # The run names it, and can skip it.
            continue
        if isinstance(pixels, np.ndarray) and pixels.any():
            low, high = own_range(pixels)
            # Pillow clips grey to 255, and takes the top 8 bits of colour.
            if evident_range(pixels) is None if pixels.ndim == 3 else high > 255 or fits(pixels, UNIT):
                raise ValueError(
                    f"{file} has values from {low:g} to {high:g}, which fastai's `ImageBlock` flattens; make the "
                    "loaders with `DetectionDataLoaders`, which takes a `pixel_range=`"
                )


class ReadImage(Transform):
    """From a file, or an image in memory, to an upright `PILImage` in 8-bit RGB.

    Args:
        pixel_range: The values that are black and white in an image of more than 8 bits, as the user gave them.
        usual: The same as the data set shows them, by the type of pixel. Its dark frames cannot show them alone.
    """

    input_types = (Path, str, Tensor, np.ndarray, bytes, Image.Image)

    def __init__(self, pixel_range: PixelRange | None, usual: Mapping[str, PixelRange]) -> None:
        super().__init__()
        self.pixel_range, self.usual = pixel_range, usual

    def _range_of(self, pixels: np.ndarray, item: object) -> PixelRange:
        usual = self.usual.get(pixels.dtype.name)
        if found := self.pixel_range or (usual if usual and fits(pixels, usual) else evident_range(pixels)):
            return found
        raise ask_for_range(str(item) if isinstance(item, str | os.PathLike) else "the image", own_range(pixels))

    def encodes(self, item):  # type: ignore[no-untyped-def]
        return as_pil_image(item, lambda pixels: self._range_of(pixels, item))
