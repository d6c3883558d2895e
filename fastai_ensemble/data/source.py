"""A fastai loader as a source of images for the runner, whatever the task."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
import torch
from fastai.data.core import Datasets
from fastai.vision.core import PILBase, PointScaler
from PIL import Image
from torch import Tensor

from ..formats.paths import File
from ..geometry import RawImage, Size, affine, size_of
from ..tta import MappedImage
from .contents import files_of, items_of
from .internals import Loader, as_validation, image_class, in_own_mode, input_column, n_workers, transforms_of
from .probes import Probe, with_boxes
from .uncropped import run_uncropped

_MAX_THREADS = 8


class TruthReader[Truth](Protocol):
    """How a task gets an image's truth, in the original image's pixels."""

    def annotated(self, item: object) -> Truth | None:
        """The truth for `item`, if it is known without making the sample's targets."""

    def from_target(self, target: Sequence[object], size: Size) -> Truth | None:
        """The truth in the part of a sample that follows its image."""


def _split_sample(sample: object) -> tuple[RawImage, list[object]]:
    """The image and the targets."""
    image, *target = sample if isinstance(sample, tuple | list) else (sample,)
    if isinstance(image, np.ndarray):  # As collating would.
        image = torch.tensor(np.ascontiguousarray(image))
    if not isinstance(image, Image.Image | Tensor):
        raise TypeError(
            f"the data set gives a {type(image).__name__} where a PIL image or a tensor is expected. For a plain torch "
            "`Dataset`, pass a loader of it as `dl=`, or tensors as `items=`"
        )
    return in_own_mode(image) if isinstance(image, PILBase) else image, target


class OpenedImages:
    """A data set's images, opened when asked for."""

    def __init__(self, dataset: Datasets) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> RawImage:
        return _split_sample(self.dataset[index])[0]


def scaler_of(loader: Loader) -> PointScaler | None:
    return next((tfm for tfm in transforms_of(loader, "after_item") if isinstance(tfm, PointScaler)), None)


class LoaderSource[Truth]:
    """The images of `dataset`, through the transforms of `loader` as in validation, and last through `finish`."""

    def __init__(
        self,
        loader: Loader,
        dataset: Datasets,
        truths: TruthReader[Truth] | None,
        finish: Callable[[Tensor], Tensor],
        probe: Probe = with_boxes,
    ) -> None:
        self.dataset, self.items, self.truths, self.finish = as_validation(dataset), items_of(dataset), truths, finish
        self.item_tfms, self.batch_tfms = transforms_of(loader, "after_item"), transforms_of(loader, "after_batch")
        self.has_scaler, self.device = scaler_of(loader) is not None, getattr(loader, "device", None)
        self.batch_size: int = getattr(loader, "bs", None) or getattr(loader, "batch_size", None) or 1
        self.n_threads, self.probe = min(n_workers(loader), _MAX_THREADS), probe
        self._decoded: MutableMapping[int, RawImage] = WeakValueDictionary()

    def share_images(self, other: LoaderSource[Any]) -> None:
        """Use the images that `other` holds at the time, if both would decode the same. One may take gigabytes."""
        kind = image_class(self.dataset)
        if kind is not None and kind is image_class(other.dataset) and self.files and self.files == other.files:
            self._decoded = other._decoded if all(self.files) else self._decoded

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def files(self) -> list[File | None] | None:
        """The file of each image, where that is known."""
        return files_of(self.dataset)

    def name(self, index: int) -> str:
        item = None if self.items is None else self.items[index]
        item = ", ".join(map(str, item)) if isinstance(item, pd.Series) else item
        is_named = item is not None and not isinstance(item, Image.Image | bytes) and getattr(item, "ndim", 0) < 2
        return f"image {index} ({str(item)[:500]})" if is_named else f"image {index}"

    def _open(self, index: int) -> tuple[RawImage, list[object]]:
        image, target = _split_sample(self.dataset[index])
        if isinstance(image, Image.Image):
            self._decoded[index] = image
        return image, target

    def read(self, index: int) -> tuple[RawImage, Truth | None]:
        if self.truths is None:
            image = self._decoded.get(index)
            return self._open(index)[0] if image is None else image, None
        if self.items is not None and (truth := self.truths.annotated(self.items[index])) is not None:
            return _split_sample(input_column(self.dataset)[index])[0], truth
        image, target = self._open(index)
        try:
            return image, self.truths.from_target(target, size_of(image))
        except ValueError as error:
            raise ValueError(f"its targets are not valid: {error}") from None

    def prepare(self, image: RawImage) -> MappedImage[Tensor]:
        start = MappedImage(image, affine(), size_of(image))
        pixels, matrix, loader_size = run_uncropped(self.item_tfms, start, self.probe, boxes_are_scaled=False)
        if not isinstance(pixels, Tensor):
            raise TypeError("the loader does not turn images into tensors; add `ToTensor` to its item transforms")
        return MappedImage(pixels, matrix, loader_size)

    def to_input(self, batch: Tensor, loader_size: Size) -> MappedImage[Tensor]:
        start: MappedImage[RawImage] = MappedImage(batch.to(self.device), affine(), loader_size)
        pixels, matrix, loader_size = run_uncropped(self.batch_tfms, start, self.probe, self.has_scaler)
        if not isinstance(pixels, Tensor):
            raise TypeError(f"the loader's batch transforms give a {type(pixels).__name__}, and not a tensor")
        return MappedImage(self.finish(pixels.as_subclass(Tensor)), matrix, loader_size)
