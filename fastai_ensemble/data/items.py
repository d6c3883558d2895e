"""From the `items` that a user passes to a data set, and from a data set to what it opens."""

import os
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd
from fastai.data.core import Datasets, TfmdLists, test_set
from PIL import Image
from torch import Tensor

from ..detections import checks
from ..formats.images import has_deep_colour
from ..formats.paths import File
from .internals import column_steps, input_column, input_getter

Item = str | bytes | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Items: TypeAlias = Item | Iterable[object] | pd.DataFrame
"""One image, several, or whatever else the learner's loader takes for items."""
FILE_OPENERS = ("PILBase.create", "ReadImage", "load_upright")


def _is_one_item(items: Items) -> bool:
    if isinstance(items, np.ndarray | Tensor):
        return items.ndim in (2, 3)
    return isinstance(items, str | bytes | os.PathLike | Image.Image)


def _as_readable(item: object, takes_depth: bool) -> object:
    """An image in memory, in a form that its opener takes. fastai's own takes 8 bits alone."""
    if isinstance(item, Image.Image):
        if has_deep_colour(item) and (file := getattr(item, "filename", "")):
            return file  # Loading it would keep 8 of its bits.
        try:
            item.load()
        except (OSError, SyntaxError):  # As its file, it fails in the run, which names it and can skip it.
            if not (file := getattr(item, "filename", "")):
                raise
            return file
    elif isinstance(item, np.ndarray | Tensor) and item.ndim > 1:
        array = checks.as_array(item, "items")
        array = np.moveaxis(array, 0, -1) if isinstance(item, Tensor) and array.ndim == 3 and len(array) <= 4 else array
        if (array.dtype != np.uint8 and not takes_depth) or array.shape[2:] not in ((), (1,), (3,), (4,)):
            raise TypeError(
                f"`items` holds {item.dtype} of shape {list(item.shape)}; pass files, PIL images, or uint8 pixels as "
                "[H, W, C] arrays or [C, H, W] tensors"
            )
        return array[..., 0] if array.shape[2:] == (1,) else array
    return item


def new_dataset(like: object, items: Items) -> Datasets | list[object]:
    """`items` as a data set without labels, which reads them as the data set `like` reads its own."""
    if isinstance(items, str | os.PathLike) and os.path.isdir(items):
        raise ValueError(f"`items` is the folder {items}; pass its files, as `get_image_files(folder)` lists them")
    several = items if isinstance(items, Iterable) and not _is_one_item(items) else [items]
    listed = items if isinstance(items, pd.DataFrame) else list(several)
    if not len(listed) or not isinstance(like, Datasets | TfmdLists):
        return listed
    if isinstance(like, Datasets):  # A labelled `test_dl` takes its boxes for input too.
        like = Datasets(tls=[input_column(like)], n_inp=1)
    takes_depth = is_read_by_us(like)
    try:
        return test_set(
            like, listed if isinstance(listed, pd.DataFrame) else [_as_readable(item, takes_depth) for item in listed]
        )
    except AssertionError as error:
        raise TypeError(f"`items` are not of a kind that the learner's loader reads. {error}") from None


def items_of(dataset: object) -> list[object] | None:
    """A fastai data set's items, with a row for each of a table's."""
    if not isinstance(dataset, Datasets | TfmdLists):
        return None
    return (
        [row for _, row in dataset.items.iterrows()] if isinstance(dataset.items, pd.DataFrame) else list(dataset.items)
    )


def image_inputs(dataset: Datasets) -> list[object]:
    """What a data set opens for each item, such as the file named in a row of a table."""
    if not isinstance(dataset, Datasets):
        return [sample[0] for sample in dataset]
    return list(map(input_getter(dataset), items_of(dataset) or ()))


def opens_files(dataset: object) -> bool:
    """Whether a data set's images are opened by fastai or by us. To an opener of the user's, a path may be anything."""
    steps = column_steps(dataset)
    return bool(steps and steps[0]) and steps[0][-1].name in FILE_OPENERS


def opens_upright(dataset: object) -> bool:
    """Whether a data set's images are opened by us, and so upright."""
    return opens_files(dataset) and column_steps(dataset)[0][-1].name != FILE_OPENERS[0]


def is_read_by_us(dataset: object) -> bool:
    """Whether a data set's images are opened by `ReadImage`, which takes more than 8 bits."""
    return opens_files(dataset) and column_steps(dataset)[0][-1].name == "ReadImage"


def files_of(dataset: object) -> list[File | None] | None:
    """The file that a data set opens for each item, or `None` for an image in memory. `None` if that is unknown."""
    if not opens_files(dataset):
        return None
    files: list[File | None] = []
    get = input_getter(dataset) if len(column_steps(dataset)[0]) > 1 else None
    for item in items_of(dataset) or ():
        file = item if get is None else get(item)
        if not isinstance(file, str | os.PathLike) and file is not item:
            return None  # The getter makes the images, which would be done twice.
        files.append(file if isinstance(file, str | os.PathLike) else None)
    return files


def check_files_exist(files: Iterable[File | None]) -> None:
    """Refuse a run that would open missing files."""
    missing = [os.fspath(file) for file in files if file is not None and not os.path.exists(file)]
    if missing:
        raise FileNotFoundError(
            f"{len(missing):,} of the image files cannot be found: {', '.join(missing[:5])}"
            f"{', ...' * (len(missing) > 5)}. Mend the paths, or pass `errors='skip'` to go on without them"
        )
