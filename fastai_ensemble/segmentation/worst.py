"""Ranking images by how wrong their masks are."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from torch import Tensor

from .codes import is_background
from .scores import ClassCounts

VOID = -2
"""The truth, in a `WorstImage`, at a pixel that counts for nothing."""


class WorstImage(NamedTuple):
    """One image of a report. Of a volume the pictures show the worst slice, and of several labels the worst one."""

    name: str
    position: int
    """Its place in the loader's order."""
    iou: float
    """Its mean IoU."""
    missed: tuple[int, ...]
    """The classes of which it has an object with no pixel found."""
    image: Tensor
    truth: np.ndarray
    predicted: np.ndarray
    channel: int | None
    """The label that is shown, if there are several."""

    @property
    def wrong(self) -> np.ndarray:
        return (self.truth != self.predicted) & (self.truth != VOID)


def rank(has_missed: bool, iou: float) -> tuple[bool, float]:
    """What sorts images, worst first. A small object that is wholly missed costs few pixels, and may matter most."""
    return not has_missed, iou


def worst_first(images: Iterable[WorstImage], n: int) -> list[WorstImage]:
    return sorted(images, key=lambda one: (rank(bool(one.missed), one.iou), one.position))[:n]


def _has_missed_object(is_true: np.ndarray, is_predicted: np.ndarray) -> bool:
    objects, n_objects = ndimage.label(is_true, np.ones((3,) * is_true.ndim))
    return bool(np.count_nonzero(np.bincount(objects[is_true & is_predicted])) < n_objects)


def missed_classes(truth: np.ndarray, predicted: np.ndarray, counts: ClassCounts) -> tuple[int, ...]:
    """Those of one image's classes that have a connected region of which no pixel is found, the least found first."""
    has_background = not counts.is_multilabel and (
        not counts.codes or len(counts.codes) == 2 or is_background(counts.codes[0])
    )
    missed = []
    for row in np.lexsort((-counts.support, counts.per_class("recall", 1))):
        index, hits = int(counts.classes[row]), counts.hits[row]
        if hits < counts.support[row] and (index or not has_background):
            sides = [side[index] == 1 if counts.is_multilabel else side == index for side in (truth, predicted)]
            if not hits or _has_missed_object(*sides):
                missed.append(index)
    return tuple(missed)


def as_pictures(image: Tensor, truth: np.ndarray, predicted: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """An input and its masks in two dimensions: of a volume, the slice with the most wrong pixels."""
    image = image[None] if image.ndim == truth.ndim else image
    while truth.ndim > 2:
        worst = int(((truth != predicted) & (truth != VOID)).reshape(len(truth), -1).sum(1).argmax())
        image, truth, predicted = image[:, worst * image.shape[1] // len(truth)], truth[worst], predicted[worst]
    return image.clone(), truth.astype(np.int32), predicted.astype(np.int32)
