"""From the `items` that a user passes to a data set."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from fastai.data.core import Datasets, TfmdLists, test_set
from PIL import Image
from torch import Tensor

from ..detections import checks
from ..formats.images import has_deep_colour
from ..formats.paths import images_under
from .contents import is_read_by_us
from .internals import input_column

Item = str | bytes | os.PathLike[str] | Image.Image | np.ndarray | Tensor
type Items = Item | Iterable[object] | pd.DataFrame
"""One image, several, a folder of them, or whatever else the learner's loader takes for items."""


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
        except OSError, SyntaxError:  # As its file, it fails in the run, which names it and can skip it.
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


def _images_in(folder: Path) -> list[Path]:
    if not (files := images_under(folder)):
        raise ValueError(f"`items` is the folder {folder}, which holds no image")
    return [folder / file for file in files]


def new_dataset(like: object, items: Items) -> Datasets | list[object]:
    """`items` as a data set without labels, which reads them as the data set `like` reads its own."""
    if isinstance(items, str | os.PathLike) and os.path.isdir(items):
        items = _images_in(Path(items))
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
