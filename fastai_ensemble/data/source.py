"""A fastai loader as a source of images for test-time augmentation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fastai.data.core import Datasets, TfmdLists
from fastai.vision.core import PILBase, PointScaler
from fasttransform import Pipeline, retain_type
from PIL import Image
from torch import Tensor

from ..detections import Detections, checks
from ..detections.sets import Catalog, first_class
from ..geometry import Size, affine
from ..tta import Picture, size_of
from .transforms import GetBoxes
from .uncropped import run_uncropped

_MAX_THREADS = 8


def _steps(loader: Any, event: str) -> list[Any]:
    pipeline = getattr(loader, event, None)
    return list(pipeline.fs) if isinstance(pipeline, Pipeline) else []


def _as_validation(dataset: Any) -> Any:
    """`dataset` without the transforms that only training has."""
    if isinstance(dataset, Datasets):
        return Datasets(tls=[_as_validation(column) for column in dataset.tls], n_inp=dataset.n_inp)
    if isinstance(dataset, TfmdLists):
        dataset = copy.copy(dataset)
        dataset.tfms = Pipeline(dataset.tfms, split_idx=1)
    return dataset


def _split_sample(sample: Any) -> tuple[Any, list[Any]]:
    image, *target = sample if isinstance(sample, tuple | list) else (sample,)
    if not isinstance(image, Image.Image | Tensor):
        raise TypeError(f"the data set gives a {type(image).__name__} where a PIL image or a tensor is expected")
    # `PILImage.create` converts files, but not the images and arrays that it is handed.
    if isinstance(image, PILBase) and image.mode != image._open_args["mode"]:
        image = retain_type(image.convert(image._open_args["mode"]), image)
    return image, target


class _Pictures:
    """Some of a data set's images, opened when asked for."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: int) -> Any:
        return _split_sample(self.dataset[self.indices[index]])[0]


class LoaderSource:
    """The images of `dataset`, through the transforms of `loader` and last through `finish`."""

    def __init__(self, loader: Any, dataset: Any, vocab: list[str] | None, finish: Callable[[Tensor], Tensor]) -> None:
        self.dataset, self.vocab, self.finish = _as_validation(dataset), vocab, finish
        self.item_tfms, self.batch_tfms = _steps(loader, "after_item"), _steps(loader, "after_batch")
        self.scaler = next((tfm for tfm in self.item_tfms if isinstance(tfm, PointScaler)), None)
        self.device = getattr(loader, "device", None)
        self.batch_size: int = getattr(loader, "bs", None) or getattr(loader, "batch_size", None) or 1
        self.n_threads: int = min(getattr(loader, "fake_l", loader).num_workers, _MAX_THREADS)
        columns = self.dataset.tls if isinstance(self.dataset, Datasets) else []
        getters = (step for column in columns for step in column.tfms.fs if isinstance(step, GetBoxes))
        self.annotations = next((getter.annotations for getter in getters), None)
        items = self.dataset.items if isinstance(self.dataset, Datasets | TfmdLists) else None
        if hasattr(items, "iloc"):
            items = [row for _, row in items.iterrows()]  # type: ignore[union-attr]
        self.items = None if items is None else list(items)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int) -> tuple[Any, Detections | None]:
        try:
            if self.annotations is not None and self.items is not None:
                truth = self.annotations.truth[self.annotations.position(self.items[index])]
                return _split_sample(self.dataset.tls[0][index])[0], truth
            image, target = _split_sample(self.dataset[index])
        except (OSError, Image.DecompressionBombError) as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"cannot read {self._name(index)}: {error}") from error
        try:
            return image, self._truth(target, size_of(image))
        except ValueError as error:
            raise ValueError(f"the targets of {self._name(index)}: {error}") from None

    def _name(self, index: int) -> str:
        item = None if self.items is None else self.items[index]
        return f"image {index}" if item is None else f"image {index} ({str(item)[:500]})"

    def _truth(self, target: list[Any], size: Size) -> Detections | None:
        if len(target) == 1 and isinstance(target[0], Mapping):
            return Detections.from_torchvision(target[0], size)
        if len(target) != 2:
            return None
        boxes = checks.as_array(target[0], "boxes").reshape(-1, 4)
        if self.scaler is not None and self.scaler.y_first:
            boxes = boxes[:, [1, 0, 3, 2]]
        if self.scaler is not None and not self.scaler.do_scale:
            boxes = (boxes + 1) / 2 * np.array(size * 2)
        truth = Detections(boxes, None, target[1], size)
        return truth[truth.labels >= first_class(self.vocab)]

    def prepare(self, image: Any) -> Picture:
        picture = run_uncropped(self.item_tfms, Picture(image, affine(), size_of(image)), boxes_are_scaled=False)
        if not isinstance(picture.pixels, Tensor):
            raise TypeError("the loader does not turn images into tensors; add `ToTensor` to its item transforms")
        return picture

    def to_input(self, batch: Tensor, nominal: Size) -> Picture:
        start = Picture(batch.to(self.device), affine(), nominal)
        picture = run_uncropped(self.batch_tfms, start, boxes_are_scaled=self.scaler is not None)
        return picture._replace(pixels=self.finish(picture.pixels.as_subclass(torch.Tensor)))

    def catalog(self, indices: Sequence[int], sizes: list[Any]) -> Catalog:
        """What is known of the images `indices`, which have `sizes`."""
        items = None if self.items is None else [self.items[index] for index in indices]
        image_ids = category_ids = None
        if self.annotations is not None and items is not None:
            known = self.annotations.truth.catalog.take([self.annotations.position(item) for item in items])
            image_ids, category_ids = known.image_ids, known.category_ids
        return Catalog(sizes, items, image_ids, self.vocab, category_ids, pictures=_Pictures(self.dataset, indices))
