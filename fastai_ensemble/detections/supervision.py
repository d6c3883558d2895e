"""Between our arrays and supervision's `Detections`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ..messages import warn
from .columns import BoxColumns
from .vocab import match_names, preview

_NAMES, _TRACK, _CORNERS = "class_name", "tracker_id", "xyxyxyxy"


def to_supervision(columns: BoxColumns, names: list[str] | None, masks: Tensor | None) -> Any:
    """`names` are those of the boxes."""
    import supervision

    boxes, scores, labels, fields = columns.with_masks(None).take(np.arange(len(columns.boxes)))
    data: dict[str, Any] = {"iscrowd" if name == "crowd" else name: one for name, one in fields.items()}
    data |= {} if names is None else {_NAMES: np.array(names, str)}
    return supervision.Detections(
        boxes, None if masks is None else masks.numpy(), scores, labels, data.pop(_TRACK, None), data
    )


def read_supervision(found: Any, vocab: Iterable[str] | None) -> dict[str, Any]:
    """The arguments of `Detections`. Where it has names, they go before its `class_id`s."""
    if not hasattr(found, "xyxy"):
        raise TypeError(f"`detections` is a {type(found).__name__}; pass supervision's `Detections`")
    labels = np.zeros(len(found.xyxy), int) if found.class_id is None else np.asarray(found.class_id)
    names, vocab = [*map(str, found.data.get(_NAMES, ()))], None if vocab is None else [*map(str, vocab)]
    if names and vocab is None:
        name_of_label = dict(zip(labels.tolist(), names))
        if found.class_id is not None and [name_of_label[label] for label in labels.tolist()] == names:
            vocab = [name_of_label.get(label, str(label)) for label in range(labels.max() + 1)]
        else:
            vocab, labels = (one.tolist() for one in np.unique(names, return_inverse=True))
    elif names and vocab is not None:
        labels = np.array(match_names(names, vocab))
        if (labels < 0).any():
            raise ValueError(f"the class {names[labels.argmin()]!r} is not in `vocab`, which is {preview(vocab)}")
    data = {
        "crowd" if name == "iscrowd" else name: one for name, one in {**found.data, _TRACK: found.tracker_id}.items()
    }
    fields = {
        name: one for name, one in data.items() if isinstance(one, np.ndarray) and one.ndim and one.dtype.kind in "biuf"
    }
    if fields.pop(_CORNERS, None) is not None:
        warn("the detections have rotated boxes, of which only the upright boxes around are kept")
    columns = {"boxes": found.xyxy, "scores": found.confidence, "labels": labels}
    return columns | {"vocab": vocab, "fields": fields, "masks": found.mask}
