"""Reading the outputs that any detector may have: a record for each image, or rows of six."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..detections import Detections, DetectionSet
from ..detections.columns import NO_FIELDS, TRUTH_FIELDS, Fields, join_columns

_KEYS = ("boxes", "scores", "labels")


class BatchBoxes(NamedTuple):
    """The boxes of a whole batch end to end, in its pixels, not yet checked."""

    boxes: Tensor | np.ndarray
    scores: Tensor | np.ndarray
    classes: Tensor | np.ndarray
    counts: list[int]
    """The number of boxes in each image."""
    fields: Fields = NO_FIELDS
    label_of_class: np.ndarray | None = None
    """In place of the adapter's, where the output shows that its classes are numbered otherwise."""


def describe(output: object) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    if isinstance(output, Mapping):
        return f"a dict with the keys {list(output)}"
    if isinstance(output, list | tuple) and output:
        return f"a {type(output).__name__} of {len(output)}, first {describe(output[0])}"
    return f"a {type(output).__name__}"


def from_rows(rows: Tensor) -> BatchBoxes:
    """`[B, N, 6]` rows of `x1, y1, x2, y2, score, class`, less those of score 0 or class -1, which are padding."""
    rows = rows.as_subclass(Tensor).cpu()
    kept = ~((rows[..., 4] == 0) | (rows[..., 5] == -1))
    picked = rows[kept]
    return BatchBoxes(picked[:, :4], picked[:, 4], picked[:, 5], kept.sum(1).tolist())


def _from_records(records: Sequence[Mapping[str, Tensor]]) -> BatchBoxes:
    """Joined on the device, so that a batch takes three copies to the host and not three per image."""
    for image, record in enumerate(records):
        lengths = {key: len(record[key]) for key in _KEYS}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"image {image} of the batch has lengths {lengths}; give every box a score and a label")
    filled = [record for record in records if len(record["boxes"])]
    boxes, scores, labels = (
        torch.cat([torch.as_tensor(record[key]).as_subclass(Tensor) for record in filled] or [torch.empty(0)])
        for key in _KEYS
    )
    return BatchBoxes(boxes, scores, labels, [len(record["boxes"]) for record in records])


def read_plain(output: object) -> BatchBoxes | None:
    """What `output` holds, or `None` if it is neither of those."""
    if isinstance(output, Tensor):
        return from_rows(output) if output.ndim == 3 and output.shape[2] == 6 else None
    if not isinstance(output, list | tuple | DetectionSet):
        return None
    records = [one.to_torchvision() if isinstance(one, Detections) else one for one in output]
    if not all(isinstance(one, Mapping) and one.keys() >= set(_KEYS) for one in records):
        return None
    parts = [one.columns for one in output if isinstance(one, Detections)]
    has_fields = len(parts) == len(records) and any(part.fields for part in parts)
    fields = join_columns(parts).fields if has_fields else {}
    return _from_records(records)._replace(fields={name: fields[name] for name in fields if name not in TRUTH_FIELDS})
