"""Reading the outputs that any detector may have: a record for each image, or rows of six."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..detections import Detections, DetectionSet, checks
from ..detections.columns import FIELD_PREFIX, NO_FIELDS, Fields
from ..detections.masks import MASK, MASKS
from ..detections.vocab import common_vocab
from ..geometry import Size, size_of
from .instances import nan_flags, read_planes, warn_of_lost_keys

_KEYS, _MASK_KEYS = ("boxes", "scores", "labels"), (MASKS, "mask", "pred_masks")


class BatchBoxes(NamedTuple):
    """The boxes of a whole batch end to end, in its pixels, not yet checked."""

    boxes: Tensor | np.ndarray
    scores: Tensor | np.ndarray
    classes: Tensor | np.ndarray
    counts: list[int]
    """The number of boxes in each image."""
    fields: Fields = NO_FIELDS
    are_own_classes: bool = False
    """Whether this is a known detector's raw output, whatever stands around it."""
    names: list[str] | None = None
    """The names of the classes, where the output brings them."""


def describe(output: object) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    if isinstance(output, Mapping):
        return f"a dict with the keys {list(output)}"
    if isinstance(output, list | tuple) and output:
        return f"a {type(output).__name__} of {len(output)}, first {describe(output[0])}"
    return f"a {type(output).__name__}"


def is_box(rows: Tensor) -> Tensor:
    return ~((rows[..., 4] == 0) | (rows[..., 5] == -1))


def from_rows(rows: Tensor) -> BatchBoxes:
    """`[B, N, 6]` rows of `x1, y1, x2, y2, score, class`, less those of score 0 or class -1, which are padding."""
    rows = rows.as_subclass(Tensor).cpu()
    kept = is_box(rows)
    picked = rows[kept]
    return BatchBoxes(picked[:, :4], picked[:, 4], picked[:, 5], kept.sum(1).tolist())


def _masks_in(records: Sequence[Mapping[str, Any]], key: str, size: Size) -> tuple[np.ndarray, Tensor]:
    """The masks of records that have boxes, and a number for each that is 0, or NaN where the mask holds any."""
    masks, spoiled = [np.zeros(0, MASK)], [torch.zeros(0)]
    for record in records:
        own = record.get(key)
        if own is None or len(own) != len(record["boxes"]):
            raise ValueError("the model gives masks, but not one for each of its boxes")
        if isinstance(own, np.ndarray) and own.dtype == MASK:
            masks.append(own)
            spoiled.append(torch.zeros(len(own)))
            continue
        planes = torch.stack([*map(torch.as_tensor, own)]) if isinstance(own, list | tuple) else torch.as_tensor(own)
        masks.append(read_planes(planes, size))
        spoiled.append(nan_flags(planes))
    return np.concatenate(masks), torch.cat(spoiled)


def _from_records(records: Sequence[Mapping[str, Any]], size: Size) -> BatchBoxes:
    """Joined on the device, so that a batch takes three copies to the host and not three per image."""
    for image, record in enumerate(records):
        lengths = {key: len(record[key]) for key in _KEYS}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"image {image} of the batch has lengths {lengths}; give every box a score and a label")
    filled = [record for record in records if len(record["boxes"])]

    def joined(key: str) -> Tensor:
        return torch.cat([torch.as_tensor(record[key]).as_subclass(Tensor) for record in filled] or [torch.empty(0)])

    keys = [
        key
        for key in (filled[0] if filled else ())
        if key.startswith(FIELD_PREFIX) and all(key in one for one in filled)
    ]
    fields = {key.removeprefix(FIELD_PREFIX): checks.as_array(joined(key), key) for key in keys}
    counts = [len(record["boxes"]) for record in records]
    fields, scores = checks.as_fields(fields, sum(counts)), joined("scores")
    warn_of_lost_keys(records[0] if records else ())
    if key := next((key for key in _MASK_KEYS if any(record.get(key) is not None for record in records)), None):
        fields[MASKS], spoiled = _masks_in(filled, key, size)
        scores = scores.cpu() + spoiled
    return BatchBoxes(joined("boxes"), scores, joined("labels"), counts, fields)


def as_record(found: Detections, size: Size) -> dict[str, Any]:
    """torchvision's dict for an input of `size`, but with any masks still compact."""
    record: dict[str, Any] = found.to_torchvision(masks=False)
    if found.columns.masks is not None:
        if len(found) and found.size != size:
            raise ValueError(f"the masks are of size {found.size}, and the model's input of {size}; resize them to it")
        record[MASKS] = found.columns.masks
    return record


def read_plain(output: object, images: Tensor) -> BatchBoxes | None:
    """What the `output` for `images` holds, or `None` if it is neither of those."""
    if isinstance(output, Tensor):
        return from_rows(output) if output.ndim == 3 and output.shape[2] == 6 else None
    if not isinstance(output, list | tuple | DetectionSet):
        return None
    records = [as_record(one, size_of(images)) if isinstance(one, Detections) else one for one in output]
    if not all(isinstance(one, Mapping) and one.keys() >= set(_KEYS) for one in records):
        return None
    names = common_vocab([one.vocab for one in output if isinstance(one, Detections)], "image")
    return _from_records(records, size_of(images))._replace(names=names)
