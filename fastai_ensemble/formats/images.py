"""Opening image files upright, as a viewer shows them."""

import os

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..geometry import Size
from ..views import SingleView

# The view that turns a stored image upright, for each EXIF orientation that swaps its width and height.
_QUARTER_TURNS = {
    5: SingleView("h", rot90=True),
    6: SingleView("hv", rot90=True),
    7: SingleView("v", rot90=True),
    8: SingleView(rot90=True),
}


def upright_rgb(image: Image.Image) -> Image.Image:
    """`image` turned as its EXIF orientation says, in 8-bit RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def open_upright(path: str | os.PathLike[str]) -> Image.Image:
    """The image in `path`, upright and in RGB."""
    with Image.open(path) as image:
        image.load()
        return upright_rgb(image)


def read_orientation(path: str | os.PathLike[str]) -> tuple[Size, np.ndarray | None]:
    """From the header alone: the upright size, and the map from the stored pixels if those lie on their side."""
    with Image.open(path) as image:
        width, height = image.size
        # Asking a PNG for EXIF that it does not announce would decode it.
        turn = _QUARTER_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)) if "exif" in image.info else None
    if turn is None:
        return (width, height), None
    return (height, width), np.linalg.inv(turn.unorient((width, height)))
