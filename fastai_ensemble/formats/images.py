"""Opening image files upright, as a viewer shows them, and in 8-bit RGB."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ..geometry import Size
from ..views import SingleView
from .depth import PixelRange, own_range, to_8_bits
from .jpeg import plain_jpeg_size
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
_DEEP_ENDINGS = (";16B", ";16L", ";16N")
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
        return self.turn.turned_size(self.stored_size) if self.turn else self.stored_size


@contextmanager
def _opened(source: File | bytes) -> Iterator[tuple[Image.Image, BinaryIO]]:
    # Given a name, Pillow maps a plain TIFF into memory, and scrambles one that lies on its side.
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError, ImportError:  # Ultralytics patches `open` to look for a plugin then.
            raise UnidentifiedImageError(
                "Pillow cannot identify it; of TIFFs with over 8 bits, it reads one channel of up to 32, or three of 16"
            ) from None
        with image:
            yield image, file


def _layout(image: Image.Image) -> tuple[str, int]:
    """How the file of an image that is not yet loaded lays out a pixel, and its greatest value in a PPM."""
    codec, _, _, arguments = next(iter(getattr(image, "tile", ())), ("", None, 0, ""))
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    return raw_mode, int(arguments[-1]) if codec.startswith("ppm") and image.mode != "1" else 0


def has_deep_colour(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has 16 bits in each of several channels, of which Pillow keeps 8."""
    raw_mode, greatest = _layout(image)
    is_deep_tiff = bool(raw_mode) and np.max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, 8)) > 8
    return len(image.getbands()) > 1 and (raw_mode.endswith(_DEEP_ENDINGS) or greatest > 255 or is_deep_tiff)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def read_header(path: File) -> Header:
    """The header of an image file. Its orientation, in EXIF or XMP, is the one that `open_upright` applies."""
    if size := plain_jpeg_size(path):
        return Header(size, None, False)
    with _opened(path) as (image, file):
        size, is_deep = image.size, _is_deep_grey(image) or has_deep_colour(image)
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


def read_pixels(source: File | bytes | Image.Image | np.ndarray) -> Image.Image | np.ndarray:
    """The upright picture: an image if it has 8 bits, or else the file's values as `[H, W]` or `[H, W, 3]`."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source) if source.dtype == np.uint8 else source[..., :3] if source.ndim == 3 else source
    if isinstance(source, Image.Image):
        image = _upright(source)
        return np.asarray(image) if _is_deep_grey(image) else image
    with _opened(source) as (image, _):
        has_planes = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
        (raw_mode, greatest), is_deep_colour, image = _layout(image), has_deep_colour(image), _upright(image)
    if greatest > 255:  # Pillow has scaled these to its own range.
        return (np.asarray(image) * (greatest / (255 if is_deep_colour else 65535))).round().astype(np.uint16)
    if not is_deep_colour:
        return np.asarray(image) if _is_deep_grey(image) else image
    if has_planes or not raw_mode.endswith(_DEEP_ENDINGS):
        raise ValueError("Pillow misreads a 16-bit TIFF whose channels lie in separate planes; save it interleaved")
    low_bytes = _low_bytes(source)[..., :3] if raw_mode.startswith("RGB") else 0
    return np.asarray(image.convert("RGB")).astype(np.uint16) << 8 | low_bytes


def _without_alpha(image: Image.Image) -> Image.Image:
    """RGB. A drawing in one colour, whose shape is all in its transparency, is laid on the opposite colour."""
    colours = image.convert("RGB")
    only_colour = colours.getcolors(1) if image.has_transparency_data else None
    if only_colour is None or image.convert("RGBA").getcolors(1):
        return colours
    return Image.composite(colours, ImageOps.invert(colours), image.convert("RGBA"))


def open_upright(source: File | bytes | Image.Image | np.ndarray, range_of: RangeOf = own_range) -> Image.Image:
    """The upright picture in 8-bit RGB. By default a deeper one is stretched, as for showing it."""
    pixels = read_pixels(source)
    image = Image.fromarray(to_8_bits(pixels, range_of(pixels))) if isinstance(pixels, np.ndarray) else pixels
    return image if image.mode == "RGB" else _without_alpha(image)
