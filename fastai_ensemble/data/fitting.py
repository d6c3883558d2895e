"""Fitting a loader to a model, so that training, validation and TTA all give it the input that it was built for."""

import copy
from dataclasses import replace
from typing import NamedTuple

from fastai.torch_core import TensorImage
from fastai.vision import augment
from fastai.vision.core import PILImage, PointScaler
from fasttransform import Transform
from PIL import Image

from ..adapters import InputSpec
from .contents import opens_files
from .internals import Loader, is_training_only, transforms_of, unsharded, with_transforms
from .source import LoaderSource
from .transforms import DefaultSize, ResizeForModel, ResizeShorter, stretch_samples

_TRIAL_SIZES, _LARGE_TRIAL = [(97, 61), (53, 89)], (1700, 1500)


class Fitted(NamedTuple):
    loader: Loader
    """A copy, where anything had to change. The user's loader may serve other models too."""
    spec: InputSpec
    """Without its `sizing`, where the user's choice takes the place of that."""
    is_resized: bool
    """Whether the loader now gives each image the model's size."""


def fit_for_boxes(tfm: Transform) -> Transform:
    """`tfm`, or a mended copy where fastai's own would misplace boxes, or by reflection paint objects without any."""
    pads = isinstance(tfm, augment.Resize | augment.CropPad | augment.AffineCoordTfm)
    if pads and tfm.pad_mode == augment.PadMode.Reflection:
        tfm = copy.copy(tfm)
        tfm.pad_mode = augment.PadMode.Zeros
    if isinstance(tfm, augment.CropPad) and tfm.order < PointScaler.order:  # It takes boxes to be scaled already.
        tfm = copy.copy(tfm)
        tfm.order = PointScaler.order
    return tfm


def _limits_size(tfm: Transform) -> bool:
    return isinstance(tfm, ResizeShorter) and not isinstance(tfm, DefaultSize)


class _Choice(NamedTuple):
    """What a loader's transforms do to the size of its images."""

    resizes: bool
    leaves_mixed: bool


def _choice_of(loader: Loader, item_tfms: list[Transform]) -> _Choice:
    """Found on blank images, since a transform of the user's may do anything."""
    if not opens_files(getattr(loader, "dataset", None)):  # The user makes the images, and so chooses their size.
        return _Choice(resizes=True, leaves_mixed=False)
    source: LoaderSource[object] = LoaderSource(with_transforms(loader, after_item=item_tfms), [], None, lambda x: x)
    has_users = any(not type(tfm).__module__.startswith("fastai") for tfm in item_tfms)  # Such a one may only shrink.
    trials, sizes = _TRIAL_SIZES + [_LARGE_TRIAL] * has_users, []
    for size in trials:
        try:
            pixels, _, loader_size = source.prepare(PILImage(Image.new("RGB", size)))
            sizes.append(source.to_input(pixels[None].as_subclass(TensorImage), loader_size).loader_size)
        except Exception:  # A transform that needs the user's real images.
            return _Choice(resizes=True, leaves_mixed=False)
    return _Choice(sizes != trials or any(map(_limits_size, item_tfms)), len(set(sizes)) > 1)


def _own_item_tfms(loader: Loader) -> list[Transform]:
    return [tfm for tfm in transforms_of(unsharded(loader), "after_item") if not isinstance(tfm, ResizeForModel)]


def _with_size_of(training: Loader, item_tfms: list[Transform]) -> list[Transform]:
    """Where these choose no size, and those of `training` do, that size."""
    if not any(isinstance(tfm, DefaultSize) for tfm in item_tfms):
        return item_tfms
    resizers = (augment.Resize, augment.RandomResizedCrop, augment.RatioResize, ResizeShorter)
    chosen = [tfm for tfm in _own_item_tfms(training) if type(tfm) in resizers and not is_training_only(tfm)]
    others = [tfm for tfm in item_tfms if not isinstance(tfm, DefaultSize)]
    return sorted(others + chosen, key=lambda tfm: tfm.order) if chosen else item_tfms


def _with_room(default: DefaultSize, spec: InputSpec) -> DefaultSize:
    """The default limits, raised to those of a model that takes more."""
    limits = spec.sizing.size if spec.sizing and spec.sizing.method == "shorter" else (0, 0)
    return DefaultSize(max(default.size, limits[0]), max(default.max_size, limits[1]))


def _sized(loader: Loader, item_tfms: list[Transform], spec: InputSpec, is_padded: bool) -> list[Transform]:
    """`item_tfms`, with the model's own resizing if that is to be done image by image."""
    if spec.sizing is None:
        return item_tfms
    choice, resize = _choice_of(loader, item_tfms), ResizeForModel(spec.sizing)
    if not choice.resizes and not spec.resizes_inside:
        return [tfm for tfm in item_tfms if not isinstance(tfm, DefaultSize)] + [resize]
    item_tfms = [_with_room(tfm, spec) if isinstance(tfm, DefaultSize) else tfm for tfm in item_tfms]
    return [*item_tfms, resize] if spec.is_binding and is_padded and choice.leaves_mixed else item_tfms


def fit_loader(loader: Loader, spec: InputSpec, training: Loader, is_padded: bool) -> Fitted:
    """`loader` with the model's own size, unless the user chose one there or in the `training` loader.

    `is_padded` says that its own batches are used. Those are padded to their largest image, so each image must have
    its size before, and not the batch after.
    """
    inner, item_tfms = unsharded(loader), _own_item_tfms(loader)
    item_tfms = _sized(inner, _with_size_of(training, item_tfms) if spec.sizing else item_tfms, spec, is_padded)
    is_resized = any(isinstance(tfm, ResizeForModel) for tfm in item_tfms)
    spec = spec if is_resized or spec.is_binding else replace(spec, sizing=None)
    if not is_padded:
        return Fitted(with_transforms(loader, after_item=item_tfms), spec, is_resized)
    collating, batch_tfms = transforms_of(inner, "before_batch"), transforms_of(inner, "after_batch")
    resizers = augment.AffineCoordTfm, augment.RandomResizedCropGPU
    if any(isinstance(tfm, resizers) and tfm.size is not None for tfm in batch_tfms):
        collating = [Transform(stretch_samples), *collating]
    item_tfms, batch_tfms = ([fit_for_boxes(tfm) for tfm in tfms] for tfms in (item_tfms, batch_tfms))
    fitted = with_transforms(loader, after_item=item_tfms, before_batch=collating, after_batch=batch_tfms)
    return Fitted(fitted, spec, is_resized)
