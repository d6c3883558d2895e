"""Learning what a user's transform does to an image's geometry, from what it does to boxes of our own."""

from collections.abc import Callable

import numpy as np
import torch
import torchvision.transforms.functional as TF
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import TensorBBox
from fasttransform import Transform
from torch import Tensor

from ..geometry import RawImage, Size, affine, map_boxes, size_of, stretch
from .internals import VALIDATION

Probe = Callable[[Transform, RawImage, bool], tuple[RawImage, np.ndarray]]
"""Runs a transform on an image or a batch, and gives the result with the `[3, 3]` map to its pixels. The flag says
whether a `PointScaler` came before."""

# Three boxes whose centres fix an affine map, near the middle so that a crop does not clip or delete them.
_BOXES = np.array([[0.44, 0.44, 0.48, 0.48], [0.52, 0.44, 0.56, 0.48], [0.44, 0.52, 0.48, 0.56]])


def _has_same_corner(before: RawImage, after: RawImage) -> bool:
    """Whether one image is the top left corner of the other."""
    if isinstance(before, Tensor) != isinstance(after, Tensor):
        return False
    width, height = map(min, size_of(before), size_of(after))
    first, second = (TF.crop(image, 0, 0, height, width) for image in (before, after))
    return torch.equal(first, second) if isinstance(first, Tensor) else np.array_equal(first, second)


def _from_scaled(size: Size) -> np.ndarray:
    """The map from fastai's [-1, 1] to pixels."""
    return affine((size[0] / 2, size[1] / 2), (size[0] / 2, size[1] / 2))


def _centres(boxes: np.ndarray) -> np.ndarray:
    return np.vstack([(boxes[:, :2] + boxes[:, 2:]).T / 2, np.ones(len(boxes))])


def with_boxes(tfm: Transform, pixels: RawImage, boxes_are_scaled: bool) -> tuple[RawImage, np.ndarray]:
    """The `Probe` for a detector's loader."""
    size, is_batch = size_of(pixels), isinstance(pixels, Tensor) and pixels.ndim == 4
    in_pixels = _BOXES * (size * 2)
    sent = (_BOXES * 2 - 1 if boxes_are_scaled else in_pixels).astype(np.float32)
    boxes, labels = torch.tensor(sent), torch.ones(len(sent), dtype=torch.long)
    if isinstance(pixels, Tensor) and is_batch:
        boxes, labels = (part.expand(len(pixels), *part.shape).clone().to(pixels.device) for part in (boxes, labels))
    sample = pixels, TensorBBox(boxes, img_size=size), TensorMultiCategory(labels)
    result, moved, *_ = tfm(sample, split_idx=VALIDATION)
    moved = torch.as_tensor(moved).as_subclass(Tensor)
    moved = (moved[0] if is_batch else moved).cpu().numpy()
    if np.array_equal(moved, sent):
        # Boxes in pixels stay put under a pad at the right and bottom, but also under a resize that forgets them.
        stays = size_of(result) == size or (not boxes_are_scaled and _has_same_corner(pixels, result))
        return result, affine() if stays else stretch(size, size_of(result))
    if moved.shape != sent.shape:
        raise ValueError(
            f"the transform {type(tfm).__name__} deletes boxes in the middle of the image, so its geometry cannot be "
            "undone; set its `split_idx = 0` to keep it to training"
        )
    moved = map_boxes(moved, _from_scaled(size_of(result)) if boxes_are_scaled else affine())
    return result, _centres(moved) @ np.linalg.inv(_centres(in_pixels))
