"""Telling whether a wrapper or a `decode` hands a detector's classes on as they are, or numbers them its own way."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..detections import checks
from .outputs import BatchBoxes


class Watched(NamedTuple):
    """A model's output, and what was seen on the way to it."""

    output: object
    own_boxes: list[np.ndarray]
    """The `signatures` of what the detector itself gave."""
    is_finite: Tensor | None = None
    """Whether each image's heads gave only finite values."""


def as_watched(output: object) -> Watched:
    return output if isinstance(output, Watched) else Watched(output, [])


def signatures(found: BatchBoxes) -> np.ndarray:
    """`[2, N]`: each box's class paired with its score, and with its corners."""
    boxes, scores, classes = (checks.as_array(values, name) for values, name in zip(found[:3], found._fields))
    return np.stack([scores, boxes.reshape(-1, 4).astype(np.float64) @ [1, 3, 7, 13]]) + 1j * classes


def is_handed_on(found: BatchBoxes, own_boxes: list[np.ndarray]) -> bool:
    """Whether every box has the class that the detector gave it. Its score or its corners may have changed."""
    if not own_boxes or not sum(found.counts):
        return False
    return any(np.isin(given, own).all() for given, own in zip(signatures(found), np.hstack(own_boxes)))
