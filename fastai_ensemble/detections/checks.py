"""Turning what users pass into checked arrays of our own."""

from typing import Any

import numpy as np
import torch


def as_array(value: Any, name: str) -> np.ndarray:
    """`value` as an array of numbers, which may share its memory."""
    if isinstance(value, torch.Tensor):
        value = value.as_subclass(torch.Tensor).detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(part, name) for part in value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"`{name}` has rows of different lengths; give every row the same length") from None
    if array.dtype.kind not in "biuf" and array.size:
        raise TypeError(
            f"`{name}` must hold numbers, but holds {array.flat[0]!r}; pass a list, array or tensor of them"
        )
    return array


def as_boxes(value: Any, name: str = "boxes") -> np.ndarray:
    """A float32 `[N, 4]` copy of `value`, with finite corners in order."""
    array = as_array(value, name)
    if array.shape == (0,):
        array = array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise ValueError(f"`{name}` has shape {array.shape}; pass one row of x1, y1, x2, y2 per box, shape [N, 4]")
    boxes = array.astype(np.float32, order="C")
    if not np.isfinite(boxes).all():
        row = np.isfinite(boxes).all(1).argmin()
        raise ValueError(f"`{name}[{row}]` is {boxes[row].tolist()}; remove the boxes that hold NaN or infinity")
    inverted = boxes[:, 2:] < boxes[:, :2]
    if inverted.any():
        row = inverted.any(1).argmax()
        raise ValueError(
            f"`{name}[{row}]` is inverted: {boxes[row].tolist()}. Boxes are x1, y1, x2, y2 with x1 <= x2 and "
            "y1 <= y2; convert other formats with torchvision.ops.box_convert"
        )
    return boxes


def as_column(value: Any, name: str, n_boxes: int) -> np.ndarray:
    """`value` as an array with one number per box."""
    array = as_array(value, name)
    if array.shape != (n_boxes,):
        raise ValueError(f"`{name}` has shape {array.shape}, but there are {n_boxes} boxes; pass one value per box")
    return array


def as_scores(value: Any, n_boxes: int, name: str = "scores") -> np.ndarray:
    """A float32 `[N]` copy of `value`, within [0, 1]."""
    scores = as_column(value, name, n_boxes).astype(np.float32)
    valid = (scores >= 0) & (scores <= 1)
    if not valid.all():
        row = valid.argmin()
        raise ValueError(
            f"`{name}[{row}]` is {scores[row]!s}; scores lie in [0, 1], so remove NaN and put logits through a sigmoid"
        )
    return scores


def as_labels(value: Any, n_boxes: int, name: str = "labels") -> np.ndarray:
    """An int64 `[N]` copy of `value`, whole and not negative."""
    array = as_column(value, name, n_boxes)
    valid = array >= 0
    if array.dtype.kind == "f":
        valid &= np.isfinite(array) & (array == np.floor(array))
    if not valid.all():
        row = valid.argmin()
        raise ValueError(f"`{name}[{row}]` is {array[row]:g}; labels index the vocab, so pass whole numbers from 0 up")
    return array.astype(np.int64)


def as_size(value: Any) -> tuple[int, int]:
    """`value` as a `(width, height)` of positive whole numbers."""
    size = as_array(value, "size")
    if size.shape != (2,) or not all(side > 0 and float(side).is_integer() for side in size.tolist()):
        raise ValueError(f"`size` is {value!r}; pass the image's (width, height) in whole pixels")
    return int(size[0]), int(size[1])


def as_region(value: Any) -> np.ndarray:
    """One box or several as `[R, 4]`."""
    region = as_array(value, "region")
    if region.size == 0:
        raise ValueError(f"`region` is {value!r}; pass at least one box, or None for the whole image")
    return as_boxes(region[None] if region.ndim == 1 else region, "region")


def check_labels_fit(labels: np.ndarray, vocab: list[str] | None) -> None:
    """Refuse a label that has no name in `vocab`."""
    if vocab is not None and len(labels) and labels.max() >= len(vocab):
        raise ValueError(f"`labels` holds {labels.max()}, but `vocab` has {len(vocab)} names; labels index the vocab")
