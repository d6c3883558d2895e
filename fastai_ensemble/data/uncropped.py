"""Running a loader's transforms as validation does, but with nothing cropped away and no reflected padding."""

import copy
import math

import numpy as np
import torch
import torchvision.transforms.functional as TF
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.vision import augment
from fastai.vision.core import AddMaskCodes, BBoxLabeler, PointScaler
from fasttransform import Transform, retain_type
from PIL import Image
from torch import Tensor

from ..geometry import RawImage, affine, map_boxes, size_of, stretch
from ..tta import MappedImage
from .internals import VALIDATION, Resizing, is_training_only, resizing_of
from .mask_probe import as_planes
from .probes import Probe
from .transforms import DefaultSize, MaskBookkeeping, ResizeForModel, ResizeShorter

_KEEP_THE_GEOMETRY = (ToTensor, IntToFloatTensor, Normalize, ResizeShorter, DefaultSize, ResizeForModel)
_TRIAL_COLOUR, _RAMP = (190, 120, 60), 30


def _resize(image: MappedImage[RawImage], resizing: Resizing, resample: Image.Resampling) -> MappedImage[RawImage]:
    """Zoom, and pad with black to the transform's size. Where it would crop, the image grows."""
    (zoom, loader_size), pixels, size = resizing, image.pixels, size_of(image.pixels)
    width, height = (max(1, round(side * factor)) for side, factor in zip(size, zoom))
    if (width, height) != size:
        pixels = (
            TF.resize(pixels, [height, width])
            if isinstance(pixels, Tensor)
            else pixels.resize((width, height), resample)
        )
    spare_x, spare_y = max(0, loader_size[0] - width), max(0, loader_size[1] - height)
    left, top = spare_x // 2, spare_y // 2
    if spare_x or spare_y:
        pixels = TF.pad(pixels, [left, top, spare_x - left, spare_y - top])
    matrix = affine(shift=(left, top)) @ stretch(size, (width, height))
    return MappedImage(retain_type(pixels, image.pixels), matrix @ image.matrix, loader_size)


def _keeps_colours(tfm: Transform, like: RawImage, probe: Probe, boxes_are_scaled: bool) -> bool:
    """Whether a transform only moves the pixels of a faint ramp, in which each channel has values of its own."""
    width, height = size_of(like)
    ramp = (np.linspace(0, _RAMP, width)[:, None] + _TRIAL_COLOUR)[None].repeat(height, 0).round().astype(np.uint8)
    trial: RawImage
    if isinstance(like, Tensor):
        channels = torch.from_numpy(ramp).permute(2, 0, 1)[torch.arange(like.shape[-3]) % 3]
        trial = torch.zeros_like(like) + (channels / 255 if like.is_floating_point() else channels).to(like)
    else:
        trial = Image.fromarray(ramp).convert(like.mode)
    before = as_planes(trial).astype(float)
    result, matrix = probe(tfm, retain_type(trial, like), boxes_are_scaled)
    after = as_planes(result)
    x1, y1, x2, y2 = map_boxes(np.array([[0, 0, width, height]]), matrix)[0].clip(0, size_of(result) * 2)
    xs, y = (x1 + np.array([0.4, 0.5, 0.6]) * (x2 - x1)).astype(int), int((y1 + y2) / 2)
    own_xs = (np.linalg.inv(matrix) @ [xs, [y] * 3, [1] * 3])[0].astype(int).clip(0, width - 1)
    return len(before) == len(after) and np.allclose(after[:, y, xs], before[:, 0, own_xs], rtol=0.05)


def _apply_users(
    tfm: Transform, image: MappedImage[RawImage], probe: Probe, boxes_are_scaled: bool
) -> MappedImage[RawImage]:
    size = size_of(image.pixels)
    if isinstance(tfm, augment.Resize | augment.CropPad):
        tfm.pad_mode = augment.PadMode.Zeros
    result, matrix = probe(tfm, image.pixels, boxes_are_scaled)
    new_size = size_of(result)
    x1, y1, x2, y2 = map_boxes(np.array([[0, 0, *size]]), matrix)[0]
    if min(x1, y1, new_size[0] - x2, new_size[1] - y2) < -1:
        if not _keeps_colours(tfm, image.pixels, probe, boxes_are_scaled):
            raise ValueError(
                f"the transform {type(tfm).__name__} both crops and changes the pixels' values. Prediction must see "
                "the whole image, and cannot leave out the one without the other; split it into two transforms"
            )
        zoom = math.hypot(*matrix[:2, 0]), math.hypot(*matrix[:2, 1])
        return _resize(image, (zoom, new_size), Image.Resampling.BILINEAR)
    return MappedImage(result, matrix @ image.matrix, image.loader_size if new_size == size else new_size)


def run_uncropped(
    tfms: list[Transform], image: MappedImage[RawImage], probe: Probe, boxes_are_scaled: bool
) -> MappedImage[RawImage]:
    """`image` through `tfms`. `boxes_are_scaled` says whether a `PointScaler` came before them."""
    for original in tfms:
        if isinstance(original, PointScaler):
            boxes_are_scaled = True
        if isinstance(original, PointScaler | BBoxLabeler | AddMaskCodes | MaskBookkeeping):
            continue
        # fastai's transforms keep each call's state on themselves, and several threads call them.
        tfm = copy.copy(original)
        if is_training_only(tfm):
            continue
        # Several of fastai's own misplace or reject the boxes that a probe sends.
        if (resizing := resizing_of(tfm, image.loader_size)) is not None:
            image = _resize(image, resizing, getattr(tfm, "mode", Image.Resampling.BILINEAR))
        elif type(tfm) in _KEEP_THE_GEOMETRY:
            result = tfm(image.pixels, split_idx=VALIDATION)
            old, new = size_of(image.pixels), size_of(result)
            image = MappedImage(result, stretch(old, new) @ image.matrix, image.loader_size if new == old else new)
        else:
            image = _apply_users(tfm, image, probe, boxes_are_scaled)
    return image
