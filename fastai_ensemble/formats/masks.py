"""Reading a mask's class indices from the ways in which masks are stored."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

Color = tuple[int, int, int]
MaskSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

_UNKNOWN = -(2**31)
_WHITES = (255, 65535)
_JPEG_RIPPLE = 80
"""How far JPEG's ringing moves black or white."""
_PASCAL_BORDER = 255


def _pack(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _translate(values: np.ndarray, table: Mapping[int, int]) -> np.ndarray:
    """Each value's entry in `table`, or `_UNKNOWN`."""
    if values.dtype == np.uint8:
        return np.array([table.get(value, _UNKNOWN) for value in range(256)], np.int32).take(values)
    keys, entries = np.array(sorted(table.items()), np.int64).T
    places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
    return np.where(keys[places] == values, entries[places], _UNKNOWN)


def _one_channel(pixels: np.ndarray) -> np.ndarray:
    """`[H, W]` or `[H, W, C]` pixels as `[H, W]` whole numbers."""
    if pixels.ndim == 3:
        color, alpha = (pixels[..., :-1], pixels[..., -1]) if pixels.shape[2] in (2, 4) else (pixels, None)
        if alpha is not None and (color == color[0, 0]).all() and (alpha != alpha[0, 0]).any():
            return alpha  # One colour, painted on a clear layer.
        if (color != color[..., :1]).any():
            example = color[(color != color[..., :1]).any(-1)][0]
            raise ValueError(f"it has colours, such as {tuple(example.tolist())}; say what each means with `colors=`")
        pixels = color[..., 0] if alpha is None else color[..., 0] * (alpha > 0)
    if pixels.dtype.kind == "f" and (fractions := pixels[~(np.isfinite(pixels) & (pixels == pixels.round()))]).size:
        raise ValueError(f"it holds {fractions[0]:g}, and a mask holds whole numbers")
    return pixels.astype({"b": np.uint8, "f": np.int64}.get(pixels.dtype.kind, pixels.dtype))


@dataclass(frozen=True)
class MaskFormat:
    """What the values or colours in a set of mask files mean."""

    classes: Mapping[int, int]
    """The class, or the void value, of each stored value."""
    colors: Mapping[Color, int] | None = None
    """The same of each colour, for files that are read by their colours."""
    white: int | None = None
    """The class of white in a black and white mask, where there are two."""
    border: int | None = None
    """What 255 is in a palette file, where Pascal VOC marks the borders with it."""

    def read(self, source: MaskSource) -> np.ndarray:
        """The `[H, W]` classes of a file, its bytes, an image or an array. An error names the file."""
        try:
            if isinstance(source, Image.Image | np.ndarray):
                return self._classes_of(source)
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                return self._classes_of(image)
        except FileNotFoundError:
            raise
        except (ValueError, OSError, SyntaxError) as error:  # Pillow's PNG reader raises the last.
            name = os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
            raise ValueError(f"cannot read the mask {name or 'in memory'}: {error}") from None

    def _classes_of(self, image: Image.Image | np.ndarray) -> np.ndarray:
        if isinstance(image, np.ndarray) and image.ndim != 2 and image.shape[2:] not in ((1,), (2,), (3,), (4,)):
            raise ValueError(f"its shape is {list(image.shape)}, and must be [H, W] or [H, W, 3]")
        if self.colors is not None:
            return self._by_color(image, self.colors)
        if isinstance(image, np.ndarray):
            return self._by_value(_one_channel(image), self.classes)
        if image.mode in ("P", "PA"):
            return self._by_palette(image)
        values = _one_channel(np.asarray(image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image))
        if image.format == "JPEG" and self.white is not None and values.max() > 255 - _JPEG_RIPPLE:
            values = np.where(values < _JPEG_RIPPLE, 0, np.where(values > 255 - _JPEG_RIPPLE, 255, values))
        return self._by_value(values, self.classes)

    def _by_color(self, image: Image.Image | np.ndarray, colors: Mapping[Color, int]) -> np.ndarray:
        pixels = np.asarray((Image.fromarray(image) if isinstance(image, np.ndarray) else image).convert("RGB"))
        table = dict(zip(_pack(np.array(list(colors))).tolist(), colors.values()))
        classes = _translate(_pack(pixels), table)
        if classes.min() == _UNKNOWN:
            y, x = np.unravel_index(classes.argmin(), classes.shape)
            raise ValueError(
                f"the colour {tuple(pixels[y, x].tolist())} at x={x}, y={y} is none of `colors`. Add it there, with "
                "None if it is void; colours that JPEG or resizing has blended cannot be read"
            )
        return classes

    def _by_palette(self, image: Image.Image) -> np.ndarray:
        indices = np.asarray(image.getchannel(0))
        palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
        used = palette[: int(indices.max()) + 1, 0]
        # A PNG optimiser turns grey levels into a palette of them, in any order.
        known = {*self.classes, *([] if self.white is None else _WHITES)}
        are_levels = (palette == palette[:, :1]).all() and set(palette[:, 0].tolist()) <= known
        if are_levels and len(set(used.tolist())) > indices.max():
            return self._by_value(used.take(indices), self.classes)
        return self._by_value(
            indices, {**({} if self.border is None else {_PASCAL_BORDER: self.border}), **self.classes}
        )

    def _by_value(self, values: np.ndarray, table: Mapping[int, int]) -> np.ndarray:
        highest = int(values.max())
        if self.white is not None and highest in _WHITES and highest not in table:
            table = {0: table[0], highest: self.white}
        classes = _translate(values, table)
        if classes.min() == _UNKNOWN:
            unknown = np.unique(values[classes == _UNKNOWN]).tolist()
            if highest in _WHITES and set(unknown) <= set(self.classes):
                raise ValueError(
                    f"it holds both {unknown[0]} and {highest}; if {highest} is void, pass `void={highest}`"
                )
            raise ValueError(
                f"it holds {unknown[0] if len(unknown) == 1 else unknown[:8]}, which no class has. Pass `void=` for "
                "values that mark unlabelled pixels, or a table from the stored values to the classes as `ids=`"
            )
        return classes
