"""Opening image files upright, as a viewer shows them, and in 8-bit RGB."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from ..geometry import Size
from ..views import SingleView
from .depth import PixelRange, own_range, to_8_bits
from .paths import File

# The view that turns a stored image upright, for each EXIF orientation.
_TURNS = {
    2: SingleView("h"),
    3: SingleView("hv"),
    4: SingleView("v"),
    5: SingleView("h", rot90=True),
    6: SingleView("hv", rot90=True),
    7: SingleView("v", rot90=True),
    8: SingleView(rot90=True),
}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_PNG_TRAILER = 1 << 17
RangeOf = Callable[[np.ndarray], PixelRange]
"""Gives the range of an image that has more than 8 bits."""


class Header(NamedTuple):
    """What a file tells without being decoded."""

    stored_size: Size
    turn: SingleView | None
    """What makes the stored pixels upright."""
    is_deep: bool
    """Whether it has more than 8 bits."""

    @property
    def size(self) -> Size:
        """The size of the upright picture."""
        width, height = self.stored_size
        return (height, width) if self.turn and self.turn.rot90 else (width, height)


@contextmanager
def _opened(source: File | bytes) -> Iterator[tuple[Image.Image, BinaryIO]]:
    # Given a name, Pillow maps a plain TIFF into memory, and scrambles one that lies on its side.
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file, Image.open(file) as image:
        yield image, file


def _raw_mode(image: Image.Image) -> str:
    """How the file lays out a pixel."""
    arguments = next((tile[3] for tile in getattr(image, "tile", ())), "")
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def read_header(path: File) -> Header:
    """The header of an image file. Its orientation, in EXIF or XMP, is the one that `open_upright` applies."""
    with _opened(path) as (image, file):
        size, is_deep = image.size, _is_deep_grey(image) or bool(_DEEP_COLOUR.fullmatch(_raw_mode(image)))
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow gives a TIFF's size already turned.
            size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        elif image.format == "PNG":  # Its tags may follow the pixels, and only decoding reaches those.
            file.seek(max(0, file.seek(0, io.SEEK_END) - _PNG_TRAILER))
            trailer = file.read()
            if any(mark in trailer for mark in (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type exif")):
                image.load()
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # A PNG's own would decode it.
    return Header(size, _TURNS.get(orientation), is_deep)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    return image if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else ImageOps.exif_transpose(image)


def _low_bytes(source: File | bytes) -> np.ndarray:
    """Pillow keeps the high bytes of 16-bit colour. Told the other byte order, it gives the low ones."""

    def swapped(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")

    with _opened(source) as (image, _):
        tiles = vars(image)["tile"]
        for index, tile in enumerate(tiles):
            arguments = swapped(tile.args) if isinstance(tile.args, str) else (swapped(tile.args[0]), *tile.args[1:])
            tiles[index] = tile._replace(args=arguments)
        return np.asarray(_upright(image))


def read_pixels(source: File | bytes | Image.Image) -> Image.Image | np.ndarray:
    """The upright picture: an image if it has 8 bits, or else a `[H, W]` or `[H, W, 3]` array in its own type."""
    if isinstance(source, Image.Image):
        image = _upright(source)
    else:
        with _opened(source) as (image, _):
            has_deep_colour, image = _DEEP_COLOUR.fullmatch(_raw_mode(image)), _upright(image)
        if has_deep_colour:
            return (np.asarray(image).astype(np.uint16) << 8 | _low_bytes(source))[..., :3]
    return np.asarray(image) if _is_deep_grey(image) else image


def open_upright(source: File | bytes | Image.Image, range_of: RangeOf = own_range) -> Image.Image:
    """The upright picture in 8-bit RGB. By default a deeper one is stretched, as for showing it."""
    pixels = read_pixels(source)
    image = Image.fromarray(to_8_bits(pixels, range_of(pixels))) if isinstance(pixels, np.ndarray) else pixels
    return image if image.mode == "RGB" else image.convert("RGB")
