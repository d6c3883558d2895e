"""Learning what a user's transform does to an image's geometry, in a loader whose targets are masks.

A mask whose pixels are numbered tells exactly. Where the transform spoils the numbers, the picture is compared with
what the usual ways of flipping, resizing, padding and cropping would make of it.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from fastai.torch_core import TensorMask
from fastai.vision.core import PILMask
from fasttransform import Transform
from PIL import Image
from scipy import ndimage
from torch import Tensor

from ..geometry import RawImage, Size, affine, map_boxes, size_of, stretch
from ..views import Views
from .internals import VALIDATION

_FIRST, _STEP = 261, 8
"""Pixels are numbered from there in such steps, so that no class is among them, and a change to them shows."""
_N_LINES, _N_SAMPLES = 9, 96
_LEAST_LIKENESS, _SAME_LIKENESS = 0.8, 1e-3


def as_planes(image: RawImage) -> np.ndarray:
    """`[C, H, W]` values of an image or a mask, or of the first in a batch."""
    if isinstance(image, Tensor):
        values = image.as_subclass(Tensor).reshape(-1, *image.shape[-3:])[0] if image.ndim > 2 else image[None]
        return (values.float() if values.is_floating_point() else values).as_subclass(Tensor).cpu().numpy()
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _numbered_mask(like: RawImage) -> RawImage:
    width, height = size_of(like)
    numbers = (_FIRST + _STEP * np.arange(width * height, dtype=np.int32)).reshape(height, width)
    if not isinstance(like, Tensor):
        return PILMask(Image.fromarray(numbers))
    return TensorMask(torch.from_numpy(numbers).to(like.device).long().repeat(*like.shape[:-3], 1, 1))


def _fit_line(lines: np.ndarray, size: Size) -> tuple[int, float, float] | None:
    """The image's axis that runs along `[lines, n]` pixel numbers, with its zoom and shift. Padding is negative.

    Where padding mirrors the picture, the copy that is longest and nearest the middle counts.
    """
    line = max(lines[:: 1 + len(lines) // _N_LINES], key=lambda own: len(np.unique(own)))
    places = np.flatnonzero(line >= 0)
    points = np.array([line[places] % size[0], line[places] // size[0]])
    if not len(places) or np.ptp(points, axis=1).min() > 0:
        return None
    axis = int(np.ptp(points, axis=1).argmax())
    moves = np.flatnonzero(np.diff(points[axis]))
    if not len(moves):
        return None
    runs = np.split(moves, np.flatnonzero(np.diff(np.sign(np.diff(points[axis])[moves]))) + 1)
    run = max(runs, key=lambda own: (len(own) > 0.9 * max(map(len, runs)), -abs(places[own].mean() - len(line) / 2)))
    chosen = slice(run[0], run[-1] + 2)
    slope, start = np.polyfit(places[chosen] + 0.5, points[axis, chosen] + 0.5, 1)
    return axis, 1 / slope, -start / slope


def _map_of_numbers(pixels: np.ndarray, size: Size) -> np.ndarray | None:
    """From `[H, W]` indices into an image of `size`, with its edges on whole pixels; `None` if they are slanted."""
    fits, matrix = [_fit_line(pixels, size), _fit_line(pixels.T, size)], np.diag([0.0, 0.0, 1.0])
    if None in fits or len({fit and fit[0] for fit in fits}) < 2:
        return None
    for row, (axis, zoom, shift) in enumerate(filter(None, fits)):
        # Sampling by the nearest pixel is off by up to half of one.
        slack, length = max(0.9, abs(zoom) / 2 + 0.6 * (abs(zoom) > 1.01)), pixels.shape[1 - row]
        low, high = (
            next((end for end in (0, length) if abs(edge - end) < slack), round(edge))
            for edge in (shift, shift + zoom * size[axis])
        )
        matrix[row, axis], matrix[row, 2] = (high - low) / size[axis], low
    return matrix


def _usual_maps(size: Size, new_size: Size) -> Iterator[np.ndarray]:
    """Each flip and turn: stretched; or fitted, filling or unscaled, in the middle or at the top left."""
    for view in Views("hv", 1, rot90=True):
        turned, turn = view.turned_size(size), np.linalg.inv(view.unorient(size))
        yield stretch(turned, new_size) @ turn
        ratios = np.divide(new_size, turned)
        for zoom, share in itertools.product((ratios.min(), ratios.max(), 1), (0.5, 0)):
            scaled = np.maximum(1, np.round(np.multiply(turned, zoom)))
            yield affine(tuple(scaled / turned), tuple(np.trunc((new_size - scaled) * share))) @ turn


def _likeness(before: np.ndarray, after: np.ndarray, matrix: np.ndarray) -> float:
    """The correlation of two `[H, W]` pictures, where `matrix` lays one on the other; 0 if either is flat there."""
    x1, y1, x2, y2 = map_boxes(np.array([[0, 0, *before.shape[::-1]]]), matrix)[0].clip(0, after.shape[::-1] * 2)
    xs, ys = np.meshgrid(*(np.linspace(low, high - 1, _N_SAMPLES).round() for low, high in ((x1, x2), (y1, y2))))
    sources = (np.linalg.inv(matrix) @ [xs.ravel() + 0.5, ys.ravel() + 0.5, np.ones(xs.size)])[1::-1] - 0.5
    pair = ndimage.map_coordinates(before, sources, order=1, mode="nearest"), after[ys.astype(int), xs.astype(int)]
    return abs(np.corrcoef(pair[0], pair[1].ravel())[0, 1]) if all(np.ptp(one) > 0 for one in pair) else 0.0


def _map_of_pictures(before: RawImage, after: RawImage) -> np.ndarray | None:
    """The first of the usual maps that fits best, if any fits."""
    pictures = [as_planes(image).mean(0, dtype=np.float32) for image in (before, after)]
    plain = stretch(size_of(before), size_of(after))
    if not np.ptp(pictures[0]) or _likeness(pictures[0], pictures[1], plain) > 1 - _SAME_LIKENESS:
        return plain
    maps = list({one.tobytes(): one for one in _usual_maps(size_of(before), size_of(after))}.values())
    likenesses = np.array([_likeness(pictures[0], pictures[1], matrix) for matrix in maps])
    return (
        maps[(likenesses > likenesses.max() - _SAME_LIKENESS).argmax()] if likenesses.max() > _LEAST_LIKENESS else None
    )


def with_mask(tfm: Transform, pixels: RawImage, _: bool) -> tuple[RawImage, np.ndarray]:
    """The `Probe` for a segmenter's loader."""
    size, sent, result, moved = size_of(pixels), _numbered_mask(pixels), None, None
    with suppress(Exception):  # One that looks its masks' values up in a table cannot take ours.
        result, moved = tfm((pixels, sent), split_idx=VALIDATION)
    if result is None:
        blank = sent * 0 if isinstance(sent, Tensor) else PILMask(Image.new("L", size))
        result = tfm((pixels, blank), split_idx=VALIDATION)[0]
    new_size = size_of(result)
    if new_size == size and (result is pixels or moved is sent):
        return result, affine()
    numbers = as_planes(moved)[0] if moved is not None and moved is not sent and size_of(moved) == new_size else None
    if numbers is not None and min(size) > 1 and (is_ours := numbers >= _FIRST).any():
        indices, rests = np.divmod(numbers.astype(np.int64) - _FIRST, _STEP)
        if not rests[is_ours].any() and indices.max() < size[0] * size[1]:
            if (matrix := _map_of_numbers(np.where(is_ours, indices, -1), size)) is not None:
                return result, matrix
            raise ValueError(
                f"the transform {type(tfm).__name__} slants or warps the image, which cannot be undone; set its "
                "`split_idx = 0` to keep it to training"
            )
    if (matrix := _map_of_pictures(pixels, result)) is not None or new_size == size or moved is sent:
        return result, stretch(size, new_size) if matrix is None else matrix
    raise ValueError(
        f"the transform {type(tfm).__name__} moves the image in a way that cannot be told, for it changes the mask's "
        "values or type too. Do that in a transform of its own; or set `split_idx = 0`, if this one is for training"
    )
