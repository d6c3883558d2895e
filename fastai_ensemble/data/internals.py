"""Every place where we lean on what fastai does not document. tests/test_internals.py has a test for each, by name."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from fastai.callback.fp16 import AMPMode, MixedPrecision
from fastai.data.core import Datasets, TfmdLists
from fastai.learner import Learner
from fastai.vision import augment
from fastai.vision.core import PILBase, PILImage
from fasttransform import Pipeline, Transform, retain_type
from PIL import Image

from ..geometry import Size

Loader = Any
"""A fastai or torch `DataLoader`, or a list of batches."""
Resizing = tuple[tuple[float, float], Size]
"""What a transform does to an image: its zoom along x and y, and the size that it crops or pads to."""
VALIDATION = 1
"""The `split_idx` of validation."""


def is_sharded(loader: Loader) -> bool:
    """Whether `loader` is a running `DistributedDL`, told by its fields since importing it loads accelerate."""
    return "n_padded" in getattr(loader, "__dict__", ())


def unsharded(loader: Loader) -> Loader:
    """The loader inside a `DistributedDL`, which has the transforms; any other loader itself."""
    return getattr(loader, "__dict__", {}).get("dl", loader)


def shard_start(loader: Loader) -> int:
    """The position in the whole epoch of the first item that `loader` gives this rank."""
    return loader.rank * loader.n_padded // loader.world_size if is_sharded(loader) else 0


def count_unpadded(loader: Loader, batch_size: int) -> int:
    """How many items of `loader`'s current batch are real, and not the duplicates that even out the ranks."""
    if not is_sharded(loader):
        return batch_size
    batch_start = shard_start(loader) + loader.i - batch_size
    return min(batch_size, max(0, loader.n - batch_start))


def n_workers(loader: Loader) -> int:
    """The number of workers that a loader was asked for. fastai's own `num_workers` is always 1."""
    return (loader.fake_l if hasattr(loader, "fake_l") else loader).num_workers


def transforms_of(loader: Loader, event: str) -> list[Transform]:
    """The transforms that `loader` runs at `event`. A plain torch loader has none."""
    pipeline = getattr(loader, event, None)
    return list(pipeline.fs) if isinstance(pipeline, Pipeline) else []


def with_transforms(loader: Loader, **wanted: list[Transform]) -> Loader:
    """`loader` with other transforms, by event. If they differ it is a copy, which the original still shuffles."""
    inner = unsharded(loader)
    changed = {event: tfms for event, tfms in wanted.items() if tfms != transforms_of(inner, event)}
    if not changed:
        return loader
    other = copy.copy(loader)
    other.fake_l = copy.copy(loader.fake_l)
    other.fake_l.d, other.fake_l.dataset = other, other.fake_l
    if inner is not loader:
        other.dl = with_transforms(inner, **wanted)
        return other
    other.randomize, other.get_idxs = loader.randomize, loader.get_idxs
    for event, tfms in changed.items():
        setattr(other, event, Pipeline(tfms, split_idx=getattr(loader, event).split_idx))
    return other


def with_dataset(loader: Loader, dataset: object) -> Loader:
    """A copy of `loader` that holds `dataset`, to read transforms and items from. `new` would load a batch."""
    other = copy.copy(loader)
    other.dataset = dataset
    return other


def column_steps(dataset: object) -> list[list[Transform]]:
    """The transforms from an item to each part of its sample, for a fastai `Datasets`."""
    return [list(column.tfms.fs) for column in dataset.tls] if isinstance(dataset, Datasets) else []


def replace_steps(column: TfmdLists, replace: Callable[[Transform], Transform]) -> None:
    """Give one column of a data set a pipeline of its own, with each transform put through `replace`."""
    column.tfms = Pipeline([*map(replace, column.tfms.fs)], split_idx=column.tfms.split_idx)


def cast_targets(dataset: Datasets, kind: type[TfmdLists]) -> None:
    """Make the columns after the input of a subclass, which a `DataBlock` cannot. Their copies and subsets keep it."""
    for column in dataset.tls[1:]:
        column.__class__ = kind


def input_column(dataset: Datasets) -> TfmdLists:
    """The inputs of `dataset`, without making its targets."""
    return dataset.tls[0]


def input_getter(dataset: Datasets) -> Pipeline:
    """The steps from an item to what the data set opens for it, such as the file named in a row of a table."""
    return Pipeline(column_steps(dataset)[0][:-1], split_idx=VALIDATION)


def as_validation[Dataset](dataset: Dataset) -> Dataset:
    """`dataset` without the transforms that only training has."""
    if isinstance(dataset, Datasets):
        return Datasets(tls=[as_validation(column) for column in dataset.tls], n_inp=dataset.n_inp)
    if isinstance(dataset, TfmdLists):
        dataset = copy.copy(dataset)
        dataset.tfms = Pipeline(dataset.tfms, split_idx=VALIDATION)
    return dataset


def in_own_mode(image: PILBase) -> PILBase:
    """`image` in the mode of its class. `create` converts files, but not the images and arrays that it is handed."""
    mode = image._open_args["mode"]
    return image if image.mode == mode else retain_type(image.convert(mode), image)


def image_class(dataset: object) -> type[PILBase] | None:
    """The class whose `create` opens a data set's images, if it is fastai's own that does."""
    steps = column_steps(dataset)
    opener = steps[0][-1] if steps and steps[0] else None
    if opener is None or opener.name != "PILBase.create":
        return None
    return getattr(opener.encodes.methods[0].implementation, "__self__", PILImage)


def opens_in_8_bits(dataset: object) -> bool:
    """Whether a data set opens its images with fastai's `PILImage.create`, which clips deeper ones to 8 bits."""
    kind = image_class(dataset)
    return kind is not None and kind._open_args["mode"] in ("RGB", "L")


def fresh_header(image: Image.Image) -> Image.Image:
    """Another image on the same pixels, as fastai makes, since `PILImage` changes the class of what it is given."""
    return image._new(image.im)


def is_training_only(tfm: Transform) -> bool:
    # `AffineCoordTfm` overwrites its `split_idx` with that of its last call.
    return getattr(tfm, "split_idx", None) == 0 and not isinstance(tfm, augment.AffineCoordTfm)


def resizing_of(tfm: Transform, size: Size) -> Resizing | None:
    """What one of fastai's geometric transforms does on validation, which may change its state; `None` of others."""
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
        tfm.before_call(torch.empty(0, height, width), VALIDATION)
        return (tfm.final_size[0] / width, tfm.final_size[1] / height), tuple(tfm.size)
    if isinstance(tfm, augment.RandomResizedCropGPU):
        tfm.before_call(torch.empty(0, height, width), VALIDATION)
        return (tfm.size[1] / tfm.crop.size[0], tfm.size[0] / tfm.crop.size[1]), (tfm.size[1], tfm.size[0])
    if isinstance(tfm, augment.AffineCoordTfm):
        new = size if tfm.cp_size is None else (tfm.cp_size[1], tfm.cp_size[0])
        return (new[0] / width, new[1] / height), new
    return None


def flip_axes(loader: Loader) -> str:
    """The axes along which fastai's own transforms mirror a loader's images in training: `''`, `'h'` or `'hv'`."""
    found = set()
    for tfm in transforms_of(unsharded(loader), "after_item") + transforms_of(unsharded(loader), "after_batch"):
        # `setup_aug_tfms` merges the affine transforms into the first, as its `aff_fs`.
        found |= {getattr(one, "func", None) for one in getattr(tfm, "aff_fs", ())} | {type(tfm)}
    if found & {augment.dihedral_mat, augment.DihedralItem}:
        return "hv"
    return "h" if found & {augment.flip_mat, augment.FlipItem} else ""


def has_callback(learn: Learner, name: str) -> bool:
    """Whether a learner has the callback `name` now. `hasattr` on a learner falls through to its model."""
    return name in vars(learn)


def autocast_dtype(learn: Learner, device_type: str = "cuda") -> torch.dtype | None:
    """The type that `to_fp16` or `to_bf16` asked for, if it applies on such a device: bf16 does on a CPU too."""
    precision = next((cb for cb in learn.cbs if isinstance(cb, MixedPrecision)), None)
    if precision is None:
        return None
    is_bf16 = precision.amp_mode == AMPMode.BF16
    if device_type == "cuda" or (device_type == "cpu" and is_bf16):
        return torch.bfloat16 if is_bf16 else torch.float16
    return None
