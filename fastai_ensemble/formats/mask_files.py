"""Writing masks: as PNGs in the form that a data set stores them in, and as Kaggle's run lengths."""

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, PngImagePlugin

from .masks import MaskFormat
from .paths import File, short_names
from .writing import write_whole

_SIGNATURE = "Software", "fastai_ensemble"


def mask_names(files: Sequence[File | None]) -> list[str]:
    """Each file's stem, with as few folders as tell it from the others; or the position of an image in memory."""
    names = short_names([None if file is None else os.path.abspath(file) for file in files])
    return [os.path.splitext(name)[0].replace(":", "").lstrip("/") or str(row) for row, name in enumerate(names)]


def check_replaceable(paths: Iterable[Path]) -> None:
    """Refuse to write over files that we did not write, since true masks and images go by the same names."""
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            if "\0".join(_SIGNATURE).encode() not in file.read(2048):
                raise FileExistsError(f"{path} exists, and is no mask that was saved from here; pass another folder")


def _as_image(mask: np.ndarray, mask_format: MaskFormat | None) -> Image.Image:
    if mask.dtype == bool:
        return Image.fromarray(mask.view(np.uint8) * 255)
    if mask_format is not None and mask_format.colors is not None:
        color_of = {index: color for color, index in reversed([*mask_format.colors.items()])}
        palette = np.array([color_of.get(index, (0, 0, 0)) for index in range(int(mask.max()) + 1)], np.uint8)
        if mask.dtype != np.uint8:
            return Image.fromarray(palette[mask])
        image = Image.fromarray(mask)
        image.putpalette(palette.tobytes())
        return image
    if mask_format is not None and mask_format.is_stated:
        value_of = {index: value for value, index in reversed([*mask_format.classes.items()])}
        mask = np.array([value_of.get(index, -1) for index in range(int(mask.max()) + 1)])[mask]
    if mask.min() < 0 or mask.max() > 65535:
        raise ValueError("a mask holds a class that has no value from 0 to 65,535 to be stored as")
    return Image.fromarray(mask.astype(np.uint8 if mask.max() < 256 else np.uint16, copy=False))


def write_mask(path: Path, mask: np.ndarray, mask_format: MaskFormat | None) -> None:
    """Write `[H, W]` classes in the colours or the values of `mask_format`, or as they are. Flags become 0 and 255."""
    notes, encoded = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text(*_SIGNATURE)
    _as_image(mask, mask_format).save(encoded, "PNG", pnginfo=notes, compress_level=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, [encoded.getvalue()])


def run_lengths(mask: np.ndarray, classes: Sequence[int], order: Literal["F", "C"]) -> list[str]:
    """For each of `classes`, the start and the length of each of its runs in `[H, W]` values, counted from 1."""
    flat = mask.ravel(order)
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    runs, values = np.column_stack([starts + 1, np.diff(starts, append=len(flat))]), flat[starts]
    return [" ".join(map(str, runs[values == one].ravel().tolist())) for one in classes]
