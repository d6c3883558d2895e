"""Telling whether a wrapper or a `decode` hands a detector's classes on as they are, or numbers them its own way.

Real boxes cannot tell, for the few classes in a batch may be those that a renumbering leaves alone. So a box of every
class is planted in the detector's output, once, and we see what comes out.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..detections import checks
from ..geometry import size_of
from .outputs import BatchBoxes


def one_of_each(n_classes: int, images: Tensor) -> Tensor:
    """`[n_classes, 6]` rows of confident boxes in `images`. No two overlap, or have one score."""
    classes, side = torch.arange(n_classes), math.ceil(math.sqrt(n_classes))
    corners = torch.stack([classes % side, classes // side], 1)
    boxes = torch.cat([corners + 0.05, corners + 0.95], 1) * torch.tensor(size_of(images) * 2) / side
    return torch.column_stack([boxes, torch.linspace(0.99, 0.9, n_classes), classes]).to(images.device)


def plant_plain(output: object, rows: Tensor) -> object:
    """`output`, which is rows or records, with `rows` for each image's boxes."""
    if isinstance(output, Tensor):
        return rows.repeat(len(output), 1, 1)
    n_images = len(output) if isinstance(output, list | tuple) else 0
    columns = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}
    return [{key: values.clone() for key, values in columns.items()} for _ in range(n_images)]


def signatures(found: BatchBoxes) -> np.ndarray:
    """`[2, N]`: each box's class paired with its score, and with its corners."""
    boxes, scores, classes = (checks.as_array(values, name) for values, name in zip(found[:3], found._fields))
    return np.stack([scores, boxes.reshape(-1, 4).astype(np.float64) @ [1, 3, 7, 13]]) + 1j * classes


def classes_handed_on(found: BatchBoxes, planted: np.ndarray) -> list[int]:
    """The classes in `found`, if each box has the one that its `planted` signature has; or else none.

    A box is known by its score or by its corners, since a wrapper may change either.
    """
    given = signatures(found)
    is_handed_on = any(np.isin(own, original).all() for own, original in zip(given, planted))
    return np.unique(given[0].imag).astype(int).tolist() if is_handed_on else []
