"""What an annotation file says, whatever its format."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..geometry import Size
from .json_files import Id

Split = Literal["train", "valid", "test"]
_SPLIT_OF_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class AnnotationFile(NamedTuple):
    """The images, and the boxes of all of them in any order."""

    files: list[Path]
    stated_sizes: list[Size | None]
    """Each image's width and height in the annotation. They tell the pixels that its boxes were drawn on."""
    boxes: np.ndarray
    """`[N, 4]` valid `x1, y1, x2, y2`."""
    owners: np.ndarray
    """`[N]` indices into `files`."""
    classes: np.ndarray
    """`[N]` indices into `names`."""
    names: list[str]
    fields: Mapping[str, np.ndarray] = {}
    """Any of `crowd`, `area` and `score`."""
    image_ids: list[Id] | None = None
    category_ids: list[Id] | None = None
    splits: Mapping[Split, list[int]] = {}
    """The images of each, where the data set has its own."""
    are_shares: bool = False
    """Whether the boxes are in shares of their image, and not in pixels."""


def as_stated_size(width: str | float | None, height: str | float | None) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


def split_in(name: str) -> Split | None:
    """The split that a name such as `val2017` or `instances_train` tells, if it tells one."""
    found = {_SPLIT_OF_WORD[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_OF_WORD}
    return found.pop() if len(found) == 1 else None
