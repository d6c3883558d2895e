"""What an annotation file says, whatever its format."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..geometry import Size
from .coco_masks import Segmentation
from .ids import Id

Split = Literal["train", "valid", "test"]
_SPLIT_OF_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_FILLERS = {"images", "image", "labels", "data", "set", "split", "autosplit", "list", "obj", "annotations"}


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
    masks: list[Segmentation | None] | None = None
    """That of each box, if they were asked for."""


def as_stated_size(width: str | float | None, height: str | float | None) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


def as_class_name(text: str) -> str:
    """Without the differences that nobody sees: in the kind of its spaces, and in how its accents are spelled."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def split_in(name: str, may_say_more: bool = False) -> Split | None:
    """The split that a name such as `val2017` tells, if any. `train_station` does only if it `may_say_more`."""
    words = set(re.findall("[a-z]+", name.lower())) - _FILLERS
    found = {_SPLIT_OF_WORD[word] for word in words & _SPLIT_OF_WORD.keys()}
    return found.pop() if len(found) == 1 and (may_say_more or words <= _SPLIT_OF_WORD.keys()) else None


def split_of_path(path: str) -> Split | None:
    """That of the innermost folder that tells one."""
    return next(filter(None, map(split_in, reversed(path.split("/")))), None)


def without_unions(files: list[Path]) -> list[Path]:
    """The files of one split, less a `trainval` that stands beside its parts."""
    return [file for file in files if "trainval" not in str(file).lower()] or files
