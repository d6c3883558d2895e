"""A data set's true masks, at their own size."""

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.torch_core import TensorImageBase, TensorMask
from fastai.vision.core import AddMaskCodes, PILBase, PILImage, PILMask
from fasttransform import Transform, retain_type
from PIL import Image
from torch import Tensor

from ..geometry import RawImage, Size, size_of
from .internals import VALIDATION, Loader, is_training_only, resizing_of, transforms_of
from .mask_probe import as_planes
from .transforms import MaskBookkeeping

_MAX_VALUES = 1024


def _may_touch_values(tfm: Transform) -> bool:
    is_idle = isinstance(tfm, AddMaskCodes | MaskBookkeeping | Normalize)
    return not (is_idle or is_training_only(tfm) or resizing_of(copy.copy(tfm), (64, 64)))


def _is_picture(mask: RawImage) -> bool:
    """Whether fastai takes it for an image, whose values it divides by 255."""
    return isinstance(mask, PILBase | TensorImageBase) and not isinstance(mask, PILMask | TensorMask)


def _filled(like: RawImage, pixel: np.ndarray) -> RawImage:
    """A mask of the kind and size of `like`, with the `[C]` values of `pixel` everywhere."""
    if isinstance(like, Tensor):
        planes = torch.tensor(pixel).to(like.dtype).repeat_interleave(like.shape[-2] * like.shape[-1])
        return retain_type(planes.view(like.shape), like)
    return retain_type(Image.new(like.mode, like.size, tuple(pixel.tolist()) if len(pixel) > 1 else pixel.item()), like)


def _compact(values: np.ndarray) -> np.ndarray:
    """A copy, in a byte for each value if that holds them."""
    with np.errstate(invalid="ignore"):
        small = values.astype(np.uint8)
    return small if values.dtype == np.uint8 or np.array_equal(small, values) else values.copy()


class MaskTruth:
    """Reads each target as a mask, with the values that the transforms of `loader` give it, such as 1 for 255.

    One transform may both move a mask, even at random, and change its values. So each value is put through them
    alone, as a mask that has it everywhere.
    """

    def __init__(self, loader: Loader) -> None:
        self.item_tfms, self.batch_tfms = (
            [*filter(_may_touch_values, transforms_of(loader, event))] for event in ("after_item", "after_batch")
        )
        self.changes_values = any(
            tfm.div_mask != 1 if isinstance(tfm, IntToFloatTensor) else not isinstance(tfm, ToTensor)
            for tfm in self.item_tfms + self.batch_tfms
        )
        self.device, self._new_values = getattr(loader, "device", None), dict[bytes, np.ndarray]()
        self.has_channels: bool | None = None
        """Whether the masks have a channel for each class, once one has been read."""

    def annotated(self, item: object) -> None:
        return None

    def _new_value(self, like: RawImage, pixel: np.ndarray, size: Size) -> np.ndarray:
        if pixel.tobytes() not in self._new_values:
            sample: tuple = PILImage(Image.new("RGB", size, "white")), _filled(like, pixel)
            for tfm in map(copy.copy, self.item_tfms):
                sample = tfm(sample, split_idx=VALIDATION)
            if all(isinstance(part, Tensor) for part in sample):
                sample = tuple(retain_type(part[None].to(self.device), part) for part in sample)
                for tfm in map(copy.copy, self.batch_tfms):
                    sample = tfm(sample, split_idx=VALIDATION)
                sample = sample[0], sample[1][0]
            image, mask = as_planes(sample[0]).sum(0), as_planes(sample[1])
            is_inside = image >= image.max() if image.shape == mask.shape[1:] else np.ones(mask.shape[1:], bool)
            inside = mask[:, is_inside]  # Padding is darker than the white picture.
            self._new_values[pixel.tobytes()] = np.sort(inside)[:, inside.shape[1] // 2]
        return self._new_values[pixel.tobytes()]

    def _with_new_values(self, mask: RawImage, size: Size) -> np.ndarray:
        planes = as_planes(mask)
        flat, kinds = planes.reshape(len(planes), -1), np.zeros(planes[0].size, np.int64)
        for plane in flat:
            own, distinct = pd.factorize(plane, use_na_sentinel=False)
            kinds = pd.factorize(kinds * len(distinct) + own)[0] if len(flat) > 1 else own
        if kinds.max() >= _MAX_VALUES:
            raise ValueError(f"the mask has over {_MAX_VALUES:,} different values; store its classes in a PNG")
        examples = np.empty(kinds.max() + 1, np.int64)
        examples[kinds] = np.arange(len(kinds))
        table = _compact(np.column_stack([self._new_value(mask, flat[:, at], size) for at in examples]))
        return table[:, kinds].reshape(-1, *planes.shape[1:])

    def from_target(self, target: Sequence[object], size: Size | None = None) -> np.ndarray | None:
        """`[H, W]` or `[C, H, W]` values, if the first of `target` is a mask. `size` is that of its image."""
        mask = target[0] if target else None
        mask = torch.tensor(np.ascontiguousarray(mask)) if isinstance(mask, np.ndarray) else mask
        if not isinstance(mask, Image.Image | Tensor) or getattr(mask, "ndim", 2) < 2:
            return None
        if self.changes_values or _is_picture(mask):
            values = self._with_new_values(mask, size or size_of(mask))
        else:
            values = _compact(as_planes(mask))
        self.has_channels = len(values) > 1
        return values if len(values) > 1 else values[0]
