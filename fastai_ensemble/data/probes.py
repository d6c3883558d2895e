"""Learning what a user's transform does to an image's geometry, from what it does to a target of our own."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
import torchvision.transforms.functional as TF
from fastai.torch_core import TensorMask, TensorMultiCategory
from fastai.vision.core import PILMask, TensorBBox
from fasttransform import Transform
from PIL import Image
from torch import Tensor

from ..geometry import Size, affine, map_boxes, stretch
from ..tta import RawImage, size_of
from .internals import VALIDATION

Probe = Callable[[Transform, RawImage, bool], tuple[RawImage, np.ndarray]]
"""Runs a transform on an image or a batch, and gives the result with the `[3, 3]` map to its pixels. The flag says
whether a `PointScaler` came before."""

# Three boxes whose centres fix an affine map, near the middle so that a crop does not clip or delete them.
_BOXES = np.array([[0.44, 0.44, 0.48, 0.48], [0.52, 0.44, 0.56, 0.48], [0.44, 0.52, 0.48, 0.56]])
_N_SAMPLES = 48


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


def _numbered_mask(like: RawImage) -> RawImage:
    """A mask for an image or a batch, in which the pixels count from 1."""
    width, height = size_of(like)
    numbers = np.arange(1, width * height + 1, dtype=np.int32).reshape(height, width)
    if not isinstance(like, Tensor):
        return PILMask(Image.fromarray(numbers))
    return TensorMask(torch.from_numpy(numbers).to(like.device).long().repeat(*like.shape[:-3], 1, 1))


def _fitted_map(numbers: np.ndarray, size: Size) -> np.ndarray | None:
    """The map that a numbered mask of `size` went through to become `numbers`, unless it is none that moves pixels."""
    rows, columns = (np.linspace(0, side - 1, _N_SAMPLES).round().astype(int) for side in numbers.shape)
    found, centres = numbers[np.ix_(rows, columns)].astype(np.int64) - 1, np.meshgrid(columns + 0.5, rows + 0.5)
    before = np.stack([found % size[0] + 0.5, found // size[0] + 0.5], -1)
    after = np.stack([*centres, np.ones(found.shape)], -1)
    # Padding may mirror the picture, so the fit grows from those samples that lie nearest the middle of both.
    is_inside = (found >= 0) & (found < size[0] * size[1]) & (found != found[0, 0])
    nearness = abs(after[..., :2] / numbers.shape[::-1] - 0.5).max(-1) + abs(before / size - 0.5).max(-1)
    if len(np.unique(found)) < min(_N_SAMPLES * 6, numbers.size / 4, size[0] * size[1] / 4):
        return None
    trusted = is_inside & (nearness <= np.quantile(nearness[is_inside], 0.1) if is_inside.any() else False)
    for _ in range(3):
        back = np.linalg.lstsq(after[trusted], before[trusted])[0].T
        trusted = is_inside & (abs(after @ back.T - before) <= 1 + abs(back[:, :2]).max()).all(-1)
    if trusted.sum() < max(4, is_inside.sum() / 8) or abs(np.linalg.det(back[:, :2])) < 1e-9:
        return None
    return np.linalg.inv(np.vstack([back, [0, 0, 1]]))


def _snapped(matrix: np.ndarray, size: Size) -> np.ndarray:
    """`matrix` without the error of sampling: with the image's corners on whole pixels."""
    linear = matrix[:2, :2]
    is_turned = abs(linear[0, 1]) > abs(linear[0, 0])
    edges = np.round((matrix @ [[0, size[0]], [0, size[1]], [1, 1]])[:2])
    zooms = (edges[:, 1] - edges[:, 0]) / (size[::-1] if is_turned else size)
    exact = affine(tuple(zooms), tuple(edges[:, 0]))[:, [1, 0, 2] if is_turned else [0, 1, 2]]
    return exact if np.allclose(exact[:2, :2], linear, atol=0.05 * abs(linear).max()) else matrix


def with_mask(tfm: Transform, pixels: RawImage, _: bool) -> tuple[RawImage, np.ndarray]:
    """The `Probe` for a segmenter's loader."""
    size, sent, result, moved = size_of(pixels), _numbered_mask(pixels), None, None
    with suppress(Exception):  # One that looks its masks' values up in a table cannot take ours.
        result, moved = tfm((pixels, sent), split_idx=VALIDATION)
    if result is None:
        result = tfm((pixels,), split_idx=VALIDATION)[0]
    new_size, matrix = size_of(result), None
    if moved is not None and moved is not sent and size_of(moved) == new_size:
        numbers = moved.as_subclass(Tensor).cpu().numpy() if isinstance(moved, Tensor) else np.asarray(moved)
        matrix = _fitted_map(numbers.reshape(-1, *new_size[::-1])[0], size)
    if matrix is not None:
        matrix, whole = _snapped(matrix, size), stretch(size, new_size)
        slack = abs((matrix - whole) @ [[0, size[0]], [0, size[1]], [1, 1]]).max()
        return result, whole if slack < max(0.9, whole[0, 0] / 2 + 0.1) else matrix
    if new_size == size or _has_same_corner(pixels, result):
        return result, affine()
    if moved is sent:
        return result, stretch(size, new_size)
    raise ValueError(
        f"the transform {type(tfm).__name__} changes both the image's size and the mask's values, so its geometry "
        "cannot be undone; split it into two transforms, and let the one that resizes keep the mask's type"
    )
