"""The arrays behind the containers: a row for each box."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..formats.boxes import from_corners
from ..geometry import map_boxes
from . import checks
from .masks import MASKS, map_masks

Fields = Mapping[str, np.ndarray]
"""Named arrays `[N, ...]` that go wherever their boxes go."""
NO_FIELDS: Fields = {}
FIELD_PREFIX = "field_"
"""What marks a field in torchvision's dicts, whose other keys, such as `keypoints`, cannot be carried as they are."""
CROWD, AREA = TRUTH_FIELDS = "crowd", "area"
"""The fields of COCO's truth. Unlike any other, they have defaults."""


class BoxColumns(NamedTuple):
    """The boxes of one image, or of many end to end."""

    boxes: np.ndarray
    """`[N, 4]` float32 `x1, y1, x2, y2`."""
    scores: np.ndarray | None
    """`[N]` float32, or `None` for the truth."""
    labels: np.ndarray
    """`[N]` int64."""
    fields: Fields = NO_FIELDS

    def take(self, rows: slice | np.ndarray) -> BoxColumns:
        scores, fields = self.scores, self.fields and {name: one[rows] for name, one in self.fields.items()}
        return BoxColumns(self.boxes[rows], None if scores is None else scores[rows], self.labels[rows], fields)

    def mapped(self, matrices: np.ndarray) -> BoxColumns:
        """In other pixels, through one `[3, 3]` map or one for each box."""
        mapped = self._replace(boxes=map_boxes(self.boxes, matrices).astype(np.float32))
        return mapped if self.masks is None else mapped.with_masks(map_masks(self.masks, matrices))

    @property
    def masks(self) -> np.ndarray | None:
        """`[N]` records of `masks.MASK`, if the boxes have masks."""
        return self.fields.get(MASKS)

    def with_masks(self, masks: np.ndarray | None) -> BoxColumns:
        return self._replace(fields={**self.numeric_fields, **({} if masks is None else {MASKS: masks})})

    @property
    def numeric_fields(self) -> Fields:
        """All but the masks."""
        return {name: values for name, values in self.fields.items() if name != MASKS}

    @property
    def crowd(self) -> np.ndarray:
        return self.fields[CROWD] if CROWD in self.fields else np.zeros(len(self.boxes), bool)

    @property
    def area(self) -> np.ndarray:
        if AREA in self.fields:
            return self.fields[AREA]
        return (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1, dtype=np.float64)

    def field(self, name: str) -> np.ndarray | None:
        """A field, or its default if it has one."""
        return self.crowd if name == CROWD else self.area if name == AREA else self.fields.get(name)

    def predicted_scores(self, owner: str) -> np.ndarray:
        """The scores, or an error that names the `owner` of boxes that have none."""
        if self.scores is None and len(self.boxes):
            raise ValueError(f"{owner} has no scores, as ground truth has none; pass predictions")
        return np.empty(0, np.float32) if self.scores is None else self.scores

    def xywh(self) -> np.ndarray:
        """`[N, 4]` float64 boxes in COCO's `x, y, width, height`."""
        return from_corners(self.boxes, "xywh")

    def check(self, vocab: Sequence[str] | None) -> None:
        """Refuse values that are not valid, as those changed in place since their own checks may be."""
        checks.check_boxes(self.boxes)
        if self.scores is not None:
            checks.check_scores(self.scores)
        checks.check_labels(self.labels)
        checks.check_labels_fit(self.labels, vocab)


def offsets_of(counts: ArrayLike) -> np.ndarray:
    """`[n + 1]` starts of `n` runs of `counts` rows laid end to end."""
    offsets = np.zeros(np.size(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def by_image(images: np.ndarray) -> np.ndarray:
    """The stable order of rows by their image's position. numpy sorts small types by radix, which is much faster."""
    return images.astype(np.min_scalar_type(images.max(initial=0))).argsort(kind="stable")


def _join_field(name: str, parts: Sequence[BoxColumns], owner: str) -> np.ndarray:
    example = next(
        part.fields[name] for part in sorted(parts, key=lambda part: not len(part.boxes)) if name in part.fields
    )
    arrays = [example[:0]]
    for position, part in enumerate(parts):
        if len(part.boxes):
            values = part.field(name)
            if values is None or values.shape[1:] != example.shape[1:]:
                lacked = "the masks that others have" if name == MASKS else f"the field {name!r} in the others' shape"
                raise ValueError(f"{owner} {position} lacks {lacked}")
            arrays.append(values)
    return np.concatenate(arrays)


def join_columns(parts: Sequence[BoxColumns], owner: str = "image") -> BoxColumns:
    """`parts` end to end. An error names the one that does not fit as `owner` and its position."""

    def join(arrays: Iterable[np.ndarray], dtype: DTypeLike, *shape: int) -> np.ndarray:
        return np.concatenate([np.empty((0, *shape), dtype), *arrays])

    unscored = [index for index, part in enumerate(parts) if part.scores is None]
    scored = [part.scores for part in parts if part.scores is not None]
    without = next((index for index in unscored if len(parts[index].boxes)), None)
    if without is not None and any(map(len, scored)):
        raise ValueError(
            f"{owner} {without} has no `scores` and others have; keep truth and predictions in separate sets"
        )
    names = dict.fromkeys(name for part in parts for name in part.fields)
    return BoxColumns(
        join((part.boxes for part in parts), np.float32, 4),
        join(scored, np.float32) if without is None and (scored or not unscored) else None,
        join((part.labels for part in parts), np.int64),
        {name: _join_field(name, parts, owner) for name in names},
    )
