"""From a data set to its items, and to the files that it opens for them."""

import os
from collections.abc import Iterable
from itertools import islice

import pandas as pd
from fastai.data.core import Datasets, TfmdLists

from ..formats.paths import File
from .internals import column_steps, input_getter

FILE_OPENERS = ("PILBase.create", "ReadImage", "load_upright")


def items_of(dataset: object, at_most: int | None = None) -> list[object] | None:
    """A fastai data set's items, with a row for each of a table's; or an even sample of `at_most`."""
    if not isinstance(dataset, Datasets | TfmdLists):
        return None
    step = 1 if at_most is None else 1 + len(dataset.items) // at_most
    if isinstance(dataset.items, pd.DataFrame):
        return [row for _, row in dataset.items.iloc[::step].iterrows()]
    return list(islice(dataset.items, 0, None, step))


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


def files_of(dataset: object, at_most: int | None = None) -> list[File | None] | None:
    """The file that a data set opens for each item, or `None` for an image in memory. `None` if that is unknown."""
    if not opens_files(dataset):
        return None
    files: list[File | None] = []
    get = input_getter(dataset) if len(column_steps(dataset)[0]) > 1 else None
    for item in items_of(dataset, at_most) or ():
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
