"""Fitting a loader to a model, so that training, validation and TTA all give it the input that it was built for."""

import copy
from dataclasses import replace
from typing import NamedTuple

from fastai.torch_core import TensorImage
from fastai.vision import augment
from fastai.vision.core import PILImage
from fasttransform import Transform
from PIL import Image

from ..adapters import InputSpec
from ..geometry import Size
from .internals import Loader, transforms_of, unsharded, with_transforms
from .items import opens_files
from .source import LoaderSource
from .transforms import DefaultSize, ResizeForModel, ResizeShorter

_TRIAL_SIZES = [(97, 61), (53, 89)]


class Fitted(NamedTuple):
    loader: Loader
    """A copy, where anything had to change. The user's loader may serve other models too."""
    spec: InputSpec
    """Without its `sizing`, where the user's choice takes the place of that."""
    is_resized: bool
    """Whether the loader now gives each image the model's size."""


def without_reflection(tfm: Transform) -> Transform:
    """`tfm`, padding with black if it padded by reflection, as fastai's do by default: that paints unboxed objects."""
    pads = isinstance(tfm, augment.Resize | augment.CropPad | augment.AffineCoordTfm)
    if pads and tfm.pad_mode == augment.PadMode.Reflection:
        tfm = copy.copy(tfm)
        tfm.pad_mode = augment.PadMode.Zeros
    return tfm


def _trial_sizes(loader: Loader) -> list[Size] | None:
    """The sizes that `loader` makes of `_TRIAL_SIZES`, or `None` if its images are of the user's own making."""
    if not opens_files(getattr(loader, "dataset", None)):
        return None
    source: LoaderSource[object] = LoaderSource(loader, [], None, lambda images: images)
    sizes = []
    for size in _TRIAL_SIZES:
        try:
            pixels, _, loader_size = source.prepare(PILImage(Image.new("RGB", size)))
            sizes.append(source.to_input(pixels[None].as_subclass(TensorImage), loader_size).loader_size)
        except Exception:  # A transform that needs the user's real images.
            return None
    return sizes


def _with_room(default: DefaultSize, spec: InputSpec) -> DefaultSize:
    """The default limits, raised to those of a model that takes more."""
    limits = spec.sizing.size if spec.sizing and spec.sizing.method == "shorter" else (0, 0)
    return DefaultSize(max(default.size, limits[0]), max(default.max_size, limits[1]))


def fit_loader(loader: Loader, spec: InputSpec, is_padded: bool) -> Fitted:
    """`loader` with the model's own size, unless the user chose one. `is_padded` says that its own batches are used.

    Those are padded to their largest image, so each image must have its size before, and not the batch after.
    """
    inner = unsharded(loader)
    item_tfms = [tfm for tfm in transforms_of(inner, "after_item") if not isinstance(tfm, ResizeForModel)]
    batch_tfms, sizing, is_resized = transforms_of(inner, "after_batch"), spec.sizing, False
    if sizing is not None:
        sizes = _trial_sizes(with_transforms(inner, item_tfms, batch_tfms))
        limits_size = any(isinstance(tfm, ResizeShorter) and not isinstance(tfm, DefaultSize) for tfm in item_tfms)
        is_chosen, is_mixed = limits_size or sizes != _TRIAL_SIZES, sizes is not None and len(set(sizes)) > 1
        is_resized = (not is_chosen and not spec.resizes_inside) or (spec.is_binding and is_padded and is_mixed)
        item_tfms = [_with_room(tfm, spec) if isinstance(tfm, DefaultSize) else tfm for tfm in item_tfms]
        if not is_chosen and not spec.resizes_inside:
            item_tfms = [tfm for tfm in item_tfms if not isinstance(tfm, DefaultSize)]
        item_tfms += [ResizeForModel(sizing)] * is_resized
        spec = spec if is_resized or spec.is_binding else replace(spec, sizing=None)
    if is_padded:
        item_tfms, batch_tfms = ([without_reflection(tfm) for tfm in tfms] for tfms in (item_tfms, batch_tfms))
    return Fitted(with_transforms(loader, item_tfms, batch_tfms), spec, is_resized)
