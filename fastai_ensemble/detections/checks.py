"""Turning what users pass into checked arrays of our own."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike

Numbers = ArrayLike | torch.Tensor | Sequence[torch.Tensor]
"""A list, an array or a tensor."""
NO_CAP = 2**62


def as_array(value: Numbers, name: str) -> np.ndarray:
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


def as_boxes(value: Numbers, name: str = "boxes") -> np.ndarray:
    """A float32 `[N, 4]` copy of `value`, with finite corners in order."""
    array = as_array(value, name)
    if array.shape == (0,):
        array = array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise ValueError(f"`{name}` has shape {array.shape}; pass one row of x1, y1, x2, y2 per box, shape [N, 4]")
    return check_boxes(array.astype(np.float32, order="C"), name)


def check_boxes(boxes: np.ndarray, name: str = "boxes") -> np.ndarray:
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


def as_column(value: Numbers, name: str, n_boxes: int) -> np.ndarray:
    """`value` as an array with one number per box."""
    array = as_array(value, name)
    if array.shape != (n_boxes,):
        raise ValueError(f"`{name}` has shape {array.shape}, but there are {n_boxes} boxes; pass one value per box")
    return array


def as_scores(value: Numbers, n_boxes: int, name: str = "scores") -> np.ndarray:
    """A float32 `[N]` copy of `value`, within [0, 1]."""
    return check_scores(as_column(value, name, n_boxes).astype(np.float32), name)


def check_scores(scores: np.ndarray, name: str = "scores") -> np.ndarray:
    valid = (scores >= 0) & (scores <= 1)
    if not valid.all():
        row = valid.argmin()
        raise ValueError(
            f"`{name}[{row}]` is {scores[row]!s}; scores lie in [0, 1], so remove NaN and put logits through a sigmoid"
        )
    return scores


def as_labels(value: Numbers, n_boxes: int, name: str = "labels") -> np.ndarray:
    """An int64 `[N]` copy of `value`, whole and not negative."""
    return check_labels(as_column(value, name, n_boxes), name).astype(np.int64)


def check_labels(array: np.ndarray, name: str = "labels") -> np.ndarray:
    valid = array >= 0
    if array.dtype.kind == "f":
        valid &= np.isfinite(array) & (array == np.floor(array))
    if not valid.all():
        row = valid.argmin()
        raise ValueError(f"`{name}[{row}]` is {array[row]:g}; labels index the vocab, so pass whole numbers from 0 up")
    return array


def as_positions(index: int | slice | Numbers, length: int) -> int | list[int]:
    """The one position that `index` names in a sequence of `length`, or the list of those that it picks."""
    if isinstance(index, slice):
        return list(range(length)[index])
    array = as_array(index, "index")
    if not array.ndim:
        return operator.index(array)
    return np.arange(length)[array].tolist() if len(array) else []


def as_fields(fields: Mapping[str, Numbers], n_boxes: int) -> dict[str, np.ndarray]:
    """Copies of `fields`, each `[N, ...]`."""
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise TypeError("`fields` must be a dict from names to arrays with a row for each box")
    arrays = {name: np.array(as_array(values, name)) for name, values in fields.items()}
    for name, array in arrays.items():
        if name in ("boxes", "scores", "labels", "iscrowd", "masks"):
            raise ValueError(f"`fields` holds {name!r}, a name that is taken; choose another")
        if name in ("crowd", "area"):
            arrays[name] = as_column(array, name, n_boxes).astype(bool if name == "crowd" else np.float64)
        elif array.shape[:1] != (n_boxes,):
            raise ValueError(f"the field {name!r} has shape {array.shape}, but there are {n_boxes} boxes")
    return arrays


def as_cap(max_boxes: int) -> int:
    """The most boxes to keep."""
    if isinstance(max_boxes, bool) or not isinstance(max_boxes, Integral):
        raise TypeError(f"`max_boxes` is {max_boxes!r}; pass a whole number, or None for no cap")
    if max_boxes < 0:
        raise ValueError(f"`max_boxes` is {max_boxes}; pass a number from 0 up, or None for no cap")
    return min(int(max_boxes), NO_CAP)


def as_size(value: Numbers) -> tuple[int, int]:
    """`value` as a `(width, height)` of positive whole numbers."""
    size = as_array(value, "size")
    if size.shape != (2,) or not all(side > 0 and float(side).is_integer() for side in size.tolist()):
        raise ValueError(f"`size` is {value!r}; pass the image's (width, height) in whole pixels")
    return int(size[0]), int(size[1])


def as_region(value: Numbers) -> np.ndarray:
    """One box or several as `[R, 4]`."""
    region = as_array(value, "region")
    if region.size == 0:
        raise ValueError(f"`region` is {value!r}; pass at least one box, or None for the whole image")
    return as_boxes(region[None] if region.ndim == 1 else region, "region")


def check_labels_fit(labels: np.ndarray, vocab: Sequence[str] | None) -> None:
    """Refuse a label that has no name in `vocab`."""
    if vocab is not None and len(labels) and labels.max() >= len(vocab):
        raise ValueError(f"`labels` holds {labels.max()}, but `vocab` has {len(vocab)} names; labels index the vocab")
