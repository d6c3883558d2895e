"""A fastai loader as a source of images for test-time augmentation."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.data.core import Datasets, TfmdLists, test_set
from fastai.vision.core import PILBase, PointScaler
from fasttransform import Pipeline, retain_type
from PIL import Image
from torch import Tensor

from ..detections import Detections, checks
from ..detections.catalog import Catalog, Picked
from ..geometry import Size, affine
from ..tta import Picture, size_of
from .datasets import as_validation, input_getter
from .labelling import Labelling
from .uncropped import run_uncropped

_MAX_THREADS = 8


def transforms_of(loader: Any, event: str) -> list[Any]:
    """The transforms that `loader` runs at `event`. A plain torch loader has none."""
    pipeline = getattr(loader, event, None)
    return list(pipeline.fs) if isinstance(pipeline, Pipeline) else []


def _split_sample(sample: Any) -> tuple[Any, list[Any]]:
    image, *target = sample if isinstance(sample, tuple | list) else (sample,)
    if not isinstance(image, Image.Image | Tensor):
        raise TypeError(f"the data set gives a {type(image).__name__} where a PIL image or a tensor is expected")
    # `PILImage.create` converts files, but not the images and arrays that it is handed.
    if isinstance(image, PILBase) and image.mode != image._open_args["mode"]:
        image = retain_type(image.convert(image._open_args["mode"]), image)
    return image, target


class _Pictures:
    """A data set's images, opened when asked for."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return _split_sample(self.dataset[index])[0]


class LoaderSource:
    """The images of `dataset`, through the transforms of `loader` and last through `finish`.

    `vocab` and `relatives` are those of `Labelling`.
    """

    def __init__(
        self,
        loader: Any,
        dataset: Any,
        vocab: list[str] | None,
        relatives: list[Any],
        finish: Callable[[Tensor], Tensor],
    ) -> None:
        self.dataset, self.finish = as_validation(dataset), finish
        self.item_tfms, self.batch_tfms = transforms_of(loader, "after_item"), transforms_of(loader, "after_batch")
        self.scaler = next((tfm for tfm in self.item_tfms if isinstance(tfm, PointScaler)), None)
        self.labelling = Labelling(self.dataset, vocab, relatives, self.scaler)
        self.device = getattr(loader, "device", None)
        self.batch_size: int = getattr(loader, "bs", None) or getattr(loader, "batch_size", None) or 1
        self.n_threads: int = min(getattr(loader, "fake_l", loader).num_workers, _MAX_THREADS)
        items = self.dataset.items if isinstance(self.dataset, Datasets | TfmdLists) else None
        if isinstance(items, pd.DataFrame):
            items = [row for _, row in items.iterrows()]
        self.items = None if items is None else list(items)

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int) -> tuple[Any, Detections | None]:
        try:
            if self.items is not None and (truth := self.labelling.annotated(self.items[index])) is not None:
                return _split_sample(self.dataset.tls[0][index])[0], truth
            image, target = _split_sample(self.dataset[index])
        except (OSError, Image.DecompressionBombError) as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(f"cannot read {self._name(index)}: {error}") from error
        try:
            return image, self.labelling.from_target(target, size_of(image))
        except ValueError as error:
            raise ValueError(f"the targets of {self._name(index)}: {error}") from None

    def _name(self, index: int) -> str:
        item = None if self.items is None else self.items[index]
        return f"image {index}" if item is None else f"image {index} ({str(item)[:500]})"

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
        ids = None if items is None else self.labelling.image_ids(items)
        classes = self.labelling.vocab, self.labelling.category_ids()
        return Catalog(sizes, items, ids, *classes, pictures=Picked(_Pictures(self.dataset), list(indices)))


def _is_one_item(items: Any) -> bool:
    if isinstance(items, np.ndarray | Tensor):
        return items.ndim in (2, 3)
    return isinstance(items, str | bytes | os.PathLike | Image.Image)


def _as_readable(item: Any) -> Any:
    """An image in memory, in a form that fastai's `PILImage.create` takes."""
    if isinstance(item, Image.Image):
        item.load()
    elif isinstance(item, np.ndarray | Tensor) and item.ndim > 1:
        array = checks.as_array(item, "items")
        array = np.moveaxis(array, 0, -1) if isinstance(item, Tensor) and array.ndim == 3 and len(array) <= 4 else array
        if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)):
            raise TypeError(
                f"`items` holds {item.dtype} of shape {list(item.shape)}; pass files, PIL images, or uint8 pixels as "
                "[H, W, C] arrays or [C, H, W] tensors"
            )
        return array[..., 0] if array.shape[2:] == (1,) else array
    return item


def new_dataset(like: Any, items: Any) -> Any:
    """`items` as a data set without labels, which reads them as the data set `like` reads its own."""
    if not isinstance(items, pd.DataFrame):
        items = [items] if _is_one_item(items) else list(items)
    if not len(items) or not isinstance(like, Datasets | TfmdLists):
        return items
    try:
        return test_set(like, items if isinstance(items, pd.DataFrame) else [_as_readable(item) for item in items])
    except AssertionError as error:
        raise TypeError(f"`items` are not of a kind that the learner's loader reads. {error}") from None


def image_inputs(dataset: Any) -> list[Any]:
    """What a data set opens for each item, such as the file named in a row of a table."""
    if not isinstance(dataset, Datasets):
        return [sample[0] for sample in dataset]
    return list(TfmdLists(dataset.items, input_getter(dataset), split_idx=1))
