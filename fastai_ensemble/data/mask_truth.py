"""A data set's true masks, at their own size."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.torch_core import TensorImage
from fastai.vision.core import AddMaskCodes, PILImage
from fasttransform import Transform
from PIL import Image
from torch import Tensor

from ..geometry import Size, affine
from ..tta import RawImage, size_of
from .internals import VALIDATION, Loader, is_training_only, resizing_of, transforms_of
from .probes import with_mask
from .transforms import MaskBookkeeping


def _may_change_values(tfm: Transform) -> bool:
    if isinstance(tfm, IntToFloatTensor):
        return tfm.div_mask != 1
    is_known = isinstance(tfm, AddMaskCodes | MaskBookkeeping | Normalize | ToTensor)
    return not (is_known or is_training_only(tfm) or resizing_of(copy.copy(tfm), (64, 64)))


def _blank_image(mask: RawImage, is_batch: bool) -> RawImage:
    """What a transform that takes both expects beside `mask`."""
    width, height = size_of(mask)
    if isinstance(mask, Image.Image):
        return PILImage(Image.new("RGB", (width, height)))
    return TensorImage(torch.zeros(1, 3, height, width) if is_batch else torch.zeros(3, height, width).byte())


def _with_new_values(mask: RawImage, tfms: list[Transform], is_batch: bool) -> RawImage:
    """`mask` through those of `tfms` that leave its pixels where they are."""
    for tfm in map(copy.copy, tfms):
        if isinstance(tfm, ToTensor | IntToFloatTensor):
            mask = tfm(mask, split_idx=VALIDATION)
        elif _may_change_values(tfm):
            image = _blank_image(mask, is_batch)
            result, matrix = with_mask(tfm, image, False)
            if size_of(result) == size_of(image) and np.array_equal(matrix, affine()):
                mask = tfm((image, mask), split_idx=VALIDATION)[1]
    return mask


def _compact(values: np.ndarray) -> np.ndarray:
    """A copy, in a byte for each value if that holds them."""
    with np.errstate(invalid="ignore"):
        small = values.astype(np.uint8)
    return small if values.dtype == np.uint8 or np.array_equal(small, values) else values.copy()


class MaskTruth:
    """Reads each target as a mask, with the values that the transforms of `loader` give it, such as 1 for 255."""

    def __init__(self, loader: Loader) -> None:
        self.item_tfms, self.batch_tfms = transforms_of(loader, "after_item"), transforms_of(loader, "after_batch")
        self.changes_values = any(map(_may_change_values, self.item_tfms + self.batch_tfms))
        self.has_channels: bool | None = None
        """Whether the masks have a channel for each class, once one has been read."""

    def annotated(self, item: object) -> None:
        return None

    def from_target(self, target: Sequence[object], size: Size | None = None) -> np.ndarray | None:
        """`[H, W]` or `[C, H, W]` values, if the first of `target` is a mask."""
        mask = target[0] if target else None
        mask = torch.tensor(np.ascontiguousarray(mask)) if isinstance(mask, np.ndarray) else mask
        if not isinstance(mask, Image.Image | Tensor) or getattr(mask, "ndim", 2) < 2:
            return None
        if self.changes_values:
            mask = _with_new_values(mask, self.item_tfms, is_batch=False)
            if isinstance(mask, Tensor):
                mask = _with_new_values(mask[None], self.batch_tfms, is_batch=True)[0]  # type: ignore[index]
        values = mask.as_subclass(Tensor).cpu().numpy() if isinstance(mask, Tensor) else np.asarray(mask)
        if isinstance(mask, Image.Image) and values.ndim == 3:
            values = np.moveaxis(values, -1, 0)
        values = values[0] if values.ndim == 3 and len(values) == 1 else values
        self.has_channels = values.ndim == 3
        return _compact(values)
