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
_JPEG_RIPPLE, _MAX_MIDTONES = 80, 0.02
"""How far JPEG's ringing moves black or white, and the share of pixels that it may move further."""
_PASCAL_BORDER = 255
_MANY_PIXELS = 2**24


def _pack(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _translate(values: np.ndarray, table: Mapping[int, int]) -> np.ndarray:
    """Each value's entry in `table`, or `_UNKNOWN`."""
    if values.dtype == np.uint8:
        entries = np.array([table.get(value, _UNKNOWN) for value in range(256)], np.int32)
        # `take` is faster, but first copies its indices at 8 bytes each.
        return entries.take(values) if values.size < _MANY_PIXELS else entries[values]
    keys, entries = np.array(sorted(table.items()), np.int64).T
    places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
    return np.where(keys[places] == values, entries[places], _UNKNOWN)


def _one_channel(pixels: np.ndarray) -> np.ndarray:
    """`[H, W]` or `[H, W, C]` pixels as `[H, W]` whole numbers."""
    if pixels.ndim == 3:
        color, alpha = (pixels[..., :-1], pixels[..., -1]) if pixels.shape[2] in (2, 4) else (pixels, None)
        if alpha is not None and not alpha.all() and (alpha.any() or (color == color[0, 0]).all()):
            paint = color[alpha > 0]
            is_one_color = len(paint) and (paint == paint[0]).all()
            if is_one_color and (paint[0].min() == 0 or np.ptp(paint[0])):
                return (alpha > 0) * np.uint8(255)  # Black or a colour, painted on a clear layer.
            color = color * (alpha > 0)[..., None]
        if (color != color[..., :1]).any():
            example = color[(color != color[..., :1]).any(-1)][0]
            raise ValueError(f"it has colours, such as {tuple(example.tolist())}; say what each means with `colors=`")
        pixels = color[..., 0]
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
    void: tuple[int, ...] = ()
    """The values that stand for void. The first is what Pascal VOC's borders become, in a palette of many classes."""
    is_stated: bool = False
    """Whether the user gave `classes`, so that a palette's colours raise no doubt."""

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
        if any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.mode in ("RGB", "RGBA", "LA"):  # type: ignore[union-attr]
            raise ValueError("it has several channels of 16 bits, which Pillow cuts to 8; save it with one channel")
        if self.colors is not None:
            return self._by_color(image, self.colors)
        if isinstance(image, np.ndarray):
            return self._by_value(_one_channel(image), self.classes)
        if image.mode in ("P", "PA"):
            return self._by_palette(image)
        values = _one_channel(np.asarray(image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image))
        return self._by_value(self._without_ripple(values) if image.format == "JPEG" else values, self.classes)

    def _without_ripple(self, values: np.ndarray) -> np.ndarray:
        """A black and white JPEG as 0 and 255. In any other, compression has turned classes into each other."""
        takes_white = self.white is not None or 255 in self.classes
        midtones = (values >= _JPEG_RIPPLE) & (values <= 255 - _JPEG_RIPPLE)
        if values.any() and not (takes_white and values.max() > 127 and midtones.mean() <= _MAX_MIDTONES):
            raise ValueError(
                "it is a JPEG of more than black and white, so compression has changed its classes; use PNG"
            )
        return (values > 127) * np.uint8(255)

    def _by_color(self, image: Image.Image | np.ndarray, colors: Mapping[Color, int]) -> np.ndarray:
        layers = np.asarray((Image.fromarray(image) if isinstance(image, np.ndarray) else image).convert("RGBA"))
        pixels = layers[..., :3] * (layers[..., 3:] > 0)  # What is clear is black.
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
        used = np.flatnonzero(np.bincount(indices.ravel()))
        colors = palette[used] if used[-1] < len(palette) else palette[:0]
        # A PNG optimiser turns grey levels into a palette of them, in any order.
        levels = {*self.classes, *([] if self.white is None else _WHITES)}
        deciding = palette if self.white is None or len(used) == 1 else colors
        are_levels = (deciding == deciding[:, :1]).all() and set(deciding[:, 0].tolist()) <= levels
        if are_levels and len(set(colors[:, 0].tolist())) == len(used) and palette.any():
            return self._by_value(palette[:, 0].take(indices), self.classes)
        blacks = [index for index, color in zip(used.tolist(), colors) if index and not color.any()]
        if not self.is_stated and blacks and palette[0].any() and blacks[0] not in (*self.void, _PASCAL_BORDER):
            raise ValueError(
                f"black is entry {blacks[0]} of its palette, as after a program has reduced its colours, so the "
                "entries may be no classes. Say what the colours mean with `colors=`, or the entries with `ids=`"
            )
        has_border = self.white is None and self.void
        return self._by_value(indices, {_PASCAL_BORDER: self.void[0], **self.classes} if has_border else self.classes)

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
