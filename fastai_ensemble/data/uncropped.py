"""Running a loader's transforms as validation does, but with nothing cropped away and no reflected padding."""

import copy
import math
from typing import Any

import numpy as np
import torch
import torchvision.transforms.functional as TF
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.torch_core import TensorMultiCategory
from fastai.vision import augment
from fastai.vision.core import BBoxLabeler, PointScaler, TensorBBox
from fasttransform import retain_type
from PIL import Image
from torch import Tensor

from ..geometry import Size, affine, map_boxes, stretch
from ..tta import Picture, size_of
from .transforms import ResizeShorter

_VALIDATION = 1
_KEEP_THE_FRAME = (ToTensor, IntToFloatTensor, Normalize, ResizeShorter)
# Three boxes whose centres fix an affine map, near the middle so that a crop does not clip or delete them.
_PROBE = np.array([[0.44, 0.44, 0.48, 0.48], [0.52, 0.44, 0.56, 0.48], [0.44, 0.52, 0.48, 0.56]])

Resizing = tuple[tuple[float, float], Size]
"""What a transform does to the frame: its zoom along x and y, and the size that it crops or pads to."""


def _fastai_resizing(tfm: Any, size: Size) -> Resizing | None:
    """What one of fastai's geometric transforms does on validation. Several of them misplace or reject a probe."""
    kind, (width, height) = type(tfm), size
    if kind in (augment.CropPad, augment.RandomCrop):
        return (1, 1), tuple(tfm.size)
    if kind is augment.Resize:
        zooms = tfm.size[0] / width, tfm.size[1] / height
        return {"squish": zooms, "crop": (max(zooms),) * 2, "pad": (min(zooms),) * 2}[tfm.method], tuple(tfm.size)
    if kind is augment.RatioResize:
        new = width * tfm.max_sz // max(size), height * tfm.max_sz // max(size)
        return (new[0] / width, new[1] / height), new
    if isinstance(tfm, augment.RandomResizedCrop):
        tfm.before_call(torch.empty(0, height, width), _VALIDATION)
        return (tfm.final_size[0] / width, tfm.final_size[1] / height), tuple(tfm.size)
    if isinstance(tfm, augment.RandomResizedCropGPU):
        tfm.before_call(torch.empty(0, height, width), _VALIDATION)
        return (tfm.size[1] / tfm.cp_size[1], tfm.size[0] / tfm.cp_size[0]), (tfm.size[1], tfm.size[0])
    if isinstance(tfm, augment.AffineCoordTfm):
        new = size if tfm.cp_size is None else (tfm.cp_size[1], tfm.cp_size[0])
        return (new[0] / width, new[1] / height), new
    return None


def _resize(picture: Picture, resizing: Resizing, resample: Any) -> Picture:
    """Zoom, and pad with black to the transform's size. Where it would crop, the canvas grows."""
    (zoom, nominal), pixels, size = resizing, picture.pixels, size_of(picture.pixels)
    width, height = (max(1, round(side * factor)) for side, factor in zip(size, zoom))
    if (width, height) != size:
        is_tensor = isinstance(pixels, Tensor)
        pixels = TF.resize(pixels, [height, width]) if is_tensor else pixels.resize((width, height), resample)
    spare_x, spare_y = max(0, nominal[0] - width), max(0, nominal[1] - height)
    left, top = spare_x // 2, spare_y // 2
    if spare_x or spare_y:
        pixels = TF.pad(pixels, [left, top, spare_x - left, spare_y - top])
    matrix = affine(shift=(left, top)) @ stretch(size, (width, height))
    return Picture(retain_type(pixels, picture.pixels), matrix @ picture.matrix, nominal)


def _shares_corner(before: Any, after: Any) -> bool:
    """Whether one image is the top left corner of the other."""
    if isinstance(before, Tensor) != isinstance(after, Tensor):
        return False
    width, height = map(min, size_of(before), size_of(after))
    first, second = (TF.crop(image, 0, 0, height, width) for image in (before, after))
    return torch.equal(first, second) if isinstance(first, Tensor) else np.array_equal(first, second)


def _from_shares(size: Size) -> np.ndarray:
    """The map from fastai's [-1, 1] to pixels."""
    return affine((size[0] / 2, size[1] / 2), (size[0] / 2, size[1] / 2))


def _centres(boxes: np.ndarray) -> np.ndarray:
    return np.vstack([(boxes[:, :2] + boxes[:, 2:]).T / 2, np.ones(len(boxes))])


def _probe(tfm: Any, pixels: Any, boxes_are_scaled: bool) -> tuple[Any, np.ndarray]:
    """Run a user's transform, and learn its map from what it does to a few boxes."""
    size, is_batch = size_of(pixels), isinstance(pixels, Tensor) and pixels.ndim == 4
    in_pixels = _PROBE * (size * 2)
    sent = (_PROBE * 2 - 1 if boxes_are_scaled else in_pixels).astype(np.float32)
    boxes, labels = torch.tensor(sent), torch.ones(len(sent), dtype=torch.long)
    if is_batch:
        boxes, labels = (part.expand(len(pixels), *part.shape).clone().to(pixels.device) for part in (boxes, labels))
    sample = pixels, TensorBBox(boxes, img_size=size), TensorMultiCategory(labels)
    result, moved, *_ = tfm(sample, split_idx=_VALIDATION)
    moved = torch.as_tensor(moved).as_subclass(Tensor)
    moved = (moved[0] if is_batch else moved).cpu().numpy()
    if np.array_equal(moved, sent):
        # Boxes in pixels stay put under a pad at the right and bottom, but also under a resize that forgets them.
        stays = size_of(result) == size or (not boxes_are_scaled and _shares_corner(pixels, result))
        return result, affine() if stays else stretch(size, size_of(result))
    if moved.shape != sent.shape:
        raise ValueError(
            f"the transform {type(tfm).__name__} deletes boxes in the middle of the image, so its geometry cannot be "
            "undone; set its `split_idx = 0` to keep it to training"
        )
    moved = map_boxes(moved, _from_shares(size_of(result)) if boxes_are_scaled else affine())
    return result, _centres(moved) @ np.linalg.inv(_centres(in_pixels))


def _apply_users(tfm: Any, picture: Picture, boxes_are_scaled: bool) -> Picture:
    size = size_of(picture.pixels)
    if isinstance(tfm, augment.Resize | augment.CropPad):
        tfm.pad_mode = augment.PadMode.Zeros
    result, matrix = _probe(tfm, picture.pixels, boxes_are_scaled)
    new_size = size_of(result)
    x1, y1, x2, y2 = map_boxes(np.array([[0, 0, *size]]), matrix)[0]
    if min(x1, y1, new_size[0] - x2, new_size[1] - y2) < -1:
        zoom = math.hypot(*matrix[:2, 0]), math.hypot(*matrix[:2, 1])
        return _resize(picture, (zoom, new_size), Image.Resampling.BILINEAR)
    return Picture(result, matrix @ picture.matrix, picture.nominal if new_size == size else new_size)


def run_uncropped(tfms: list[Any], picture: Picture, boxes_are_scaled: bool) -> Picture:
    """`picture` through `tfms`. `boxes_are_scaled` says whether a `PointScaler` came before them."""
    for shared in tfms:
        if isinstance(shared, PointScaler):
            boxes_are_scaled = True
        if isinstance(shared, PointScaler | BBoxLabeler):
            continue
        # fastai's transforms keep each call's state on themselves, and threads share them.
        tfm = copy.copy(shared)
        # `AffineCoordTfm` overwrites its `split_idx` with that of its last call.
        if getattr(tfm, "split_idx", None) == 0 and not isinstance(tfm, augment.AffineCoordTfm):
            continue
        if (resizing := _fastai_resizing(tfm, picture.nominal)) is not None:
            picture = _resize(picture, resizing, getattr(tfm, "mode", Image.Resampling.BILINEAR))
        elif type(tfm) in _KEEP_THE_FRAME:
            result = tfm(picture.pixels, split_idx=_VALIDATION)
            old, new = size_of(picture.pixels), size_of(result)
            picture = Picture(result, stretch(old, new) @ picture.matrix, picture.nominal if new == old else new)
        else:
            picture = _apply_users(tfm, picture, boxes_are_scaled)
    return picture
