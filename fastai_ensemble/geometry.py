"""Sizes, maps between pixel coordinates as 3×3 matrices on `(x, y, 1)`, and the cutting of an image into windows."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Size = tuple[int, int]
"""`(width, height)`."""
Window = tuple[int, int, int, int]
"""`x1, y1, x2, y2`."""
RawImage = Image.Image | Tensor
"""A PIL image or a `[..., C, H, W]` tensor."""


def size_of(image: RawImage) -> Size:
    """The `(width, height)` of an image."""
    if not isinstance(image, Tensor):
        return image.width, image.height
    with torch._C.DisableTorchFunctionSubclass():  # fastai's tensors take 20 µs to tell their shape.
        return image.shape[-1], image.shape[-2]


def affine(zoom: tuple[float, float] = (1, 1), shift: tuple[float, float] = (0, 0)) -> np.ndarray:
    """The map that zooms, then shifts."""
    return np.array([[zoom[0], 0, shift[0]], [0, zoom[1], shift[1]], [0, 0, 1]], np.float64)


def stretch(old: Size, new: Size) -> np.ndarray:
    """The map from an image of size `old` to the same one resized to `new`."""
    return affine((new[0] / old[0], new[1] / old[1]))


def map_boxes(boxes: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """`[N, 4]` boxes through one matrix or `[N, 3, 3]` of them. The maps must keep edges parallel to the axes."""
    xs, ys = boxes[:, 0::2], boxes[:, 1::2]
    new_xs, new_ys = (
        row[..., 0:1] * xs + row[..., 1:2] * ys + row[..., 2:3] for row in (matrices[..., 0, :], matrices[..., 1, :])
    )
    first, second = (np.column_stack([new_xs[:, corner], new_ys[:, corner]]) for corner in (0, 1))
    return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def _count_spans(length: int, span: int, overlap: float) -> int:
    return max(0, math.ceil((length - span) / max(1, span * (1 - overlap)))) + 1


def _starts(length: int, span: int, overlap: float) -> list[int]:
    n_steps = _count_spans(length, span, overlap) - 1
    return [round(step * ((length - span) / max(n_steps, 1))) for step in range(n_steps + 1)]


def count_windows(size: Size, window: Size, overlap: float) -> int:
    """`len(windows(size, window, overlap))`, without making them."""
    return _count_spans(size[0], window[0], overlap) * _count_spans(size[1], window[1], overlap)


def windows(size: Size, window: Size, overlap: float) -> list[Window]:
    """The fewest evenly spread windows that cover `size` and overlap by at least that share of their side."""
    width, height = min(window[0], size[0]), min(window[1], size[1])
    lefts, tops = _starts(size[0], width, overlap), _starts(size[1], height, overlap)
    return [(left, top, left + width, top + height) for top in tops for left in lefts]
