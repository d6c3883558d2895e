"""One image's boxes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from . import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Columns(NamedTuple):
    """Arrays with one row per box, for one image or for many end to end."""

    boxes: np.ndarray
    scores: np.ndarray | None
    labels: np.ndarray
    crowd: np.ndarray | None = None
    area: np.ndarray | None = None

    def take(self, rows: Any) -> "Columns":
        return Columns._make([None if column is None else column[rows] for column in self])

    def crowd_or_default(self) -> np.ndarray:
        return np.zeros(len(self.boxes), bool) if self.crowd is None else self.crowd

    def area_or_default(self) -> np.ndarray:
        return (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1, dtype=np.float64) if self.area is None else self.area

    def xywh(self) -> np.ndarray:
        """The boxes in COCO's `x, y, width, height`."""
        boxes = self.boxes.astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        return boxes


class Origin(NamedTuple):
    """Where each input box of a fusion went."""

    links: np.ndarray
    """`[inputs, 2]`, with the sources end to end: the fused box that each joined and one that it voted for, or -1."""
    counts: list[int]
    """The number of boxes in each source."""


def _tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)


class Detections:
    """The boxes of one image, predicted or true.

    Args:
        boxes: `[N, 4]` rows of `x1, y1, x2, y2` in pixels, as a list, array or tensor.
        scores: `[N]` confidences in [0, 1], or `None` for ground truth.
        labels: `[N]` indices into the vocab.
        size: The image's `(width, height)`.
        region: The box, or boxes, that this source looked at, if it did not see the image whole.
        crowd: `[N]` flags for true boxes that cover a crowd; predictions inside one are not scored.
        area: `[N]` areas of true objects, by which COCO calls them small, medium or large. Default: the box's.
        vocab: The names of the labels.

    The input is copied. `boxes`, `scores` and `labels` read back as plain CPU tensors, and indexing picks boxes:
    `found[found.scores > 0.5]`.
    """

    __slots__ = ("columns", "origin", "region_array", "size", "vocab")
    columns: Columns
    origin: Origin | None
    region_array: np.ndarray | None
    size: tuple[int, int] | None
    vocab: list[str] | None

    def __init__(
        self,
        boxes: Any,
        scores: Any,
        labels: Any,
        size: Any = None,
        region: Any = None,
        *,
        crowd: Any = None,
        area: Any = None,
        vocab: Iterable[str] | None = None,
    ) -> None:
        boxes = checks.as_boxes(boxes)
        n = len(boxes)
        self.columns = Columns(
            boxes,
            None if scores is None else checks.as_scores(scores, n),
            checks.as_labels(labels, n),
            None if crowd is None else checks.as_column(crowd, "crowd", n).astype(bool),
            None if area is None else checks.as_column(area, "area", n).astype(np.float64),
        )
        self.size = None if size is None else checks.as_size(size)
        self.region_array = None if region is None else checks.as_region(region)
        self.vocab = None if vocab is None else [str(name) for name in vocab]
        self.origin = None
        checks.check_labels_fit(self.columns.labels, self.vocab)

    @classmethod
    def wrap(
        cls,
        columns: Columns,
        size: tuple[int, int] | None = None,
        region: np.ndarray | None = None,
        vocab: list[str] | None = None,
        origin: Origin | None = None,
    ) -> Self:
        """Hold arrays that are known to be valid, with no copy and no check."""
        self = cls.__new__(cls)
        self.columns, self.size, self.region_array, self.vocab, self.origin = columns, size, region, vocab, origin
        return self

    @classmethod
    def from_torchvision(cls, record: Mapping[str, Any], size: Any = None) -> Self:
        """Read a torchvision prediction or target: `boxes`, `labels`, and any of `scores`, `iscrowd` and `area`."""
        if "boxes" not in record or "labels" not in record:
            raise ValueError(f"`record` has the keys {list(record)}; it needs 'boxes' and 'labels'")
        extras = {"crowd": record.get("iscrowd"), "area": record.get("area")}
        return cls(record["boxes"], record.get("scores"), record["labels"], size, **extras)

    def to_torchvision(self) -> dict[str, Tensor]:
        """A copy as the dict that torchvision and torchmetrics use."""
        keys = ("boxes", "scores", "labels", "iscrowd", "area")
        return {key: torch.tensor(column) for key, column in zip(keys, self.columns) if column is not None}

    @property
    def boxes(self) -> Tensor:
        """`[N, 4]` float32 `x1, y1, x2, y2`."""
        return torch.from_numpy(self.columns.boxes)

    @property
    def scores(self) -> Tensor | None:
        """`[N]` float32, or `None` for ground truth."""
        return _tensor(self.columns.scores)

    @property
    def labels(self) -> Tensor:
        """`[N]` int64 indices into the vocab."""
        return torch.from_numpy(self.columns.labels)

    @property
    def crowd(self) -> Tensor:
        """`[N]` flags for the true boxes that cover a crowd."""
        return torch.from_numpy(self.columns.crowd_or_default())

    @property
    def region(self) -> Tensor | None:
        """`[R, 4]` boxes that this source looked at, or `None` if it saw the image whole."""
        return _tensor(self.region_array)

    @property
    def names(self) -> list[str]:
        """Each box's class name, or its label as text where there is no vocab."""
        return [self.vocab[label] if self.vocab else str(label) for label in self.columns.labels.tolist()]

    def members(self, index: int) -> list[tuple[int, int]]:
        """The input boxes that made fused box `index`, as `(source, box)` positions in what `fuse` was given."""
        if self.origin is None:
            raise ValueError("these detections did not come from `fuse`, so they have no members")
        if not -len(self) <= index < len(self):
            raise IndexError(f"`index` is {index}, but there are {len(self)} fused boxes")
        per_source = np.split((self.origin.links == index % len(self)).any(1), np.cumsum(self.origin.counts)[:-1])
        return [(source, int(box)) for source, joined in enumerate(per_source) for box in np.flatnonzero(joined)]

    def show(self, image: Any = None, ax: "Axes | None" = None, **kwargs: Any) -> "Axes":
        """Draw the boxes, over `image` if given. Takes `truth`, `min_score` (0.3), `figsize` and `title`."""
        from ..plots import show_detections

        return show_detections(self, image, ax=ax, **kwargs)

    def __len__(self) -> int:
        return len(self.columns.boxes)

    def __getitem__(self, index: Any) -> Self:
        if not isinstance(index, slice):
            index = checks.as_array(index, "index")
            index = index if index.size else index.astype(int)
        rows = np.atleast_1d(np.arange(len(self))[index])
        origin = self.origin
        if origin is not None:
            new_row = np.full(len(self) + 1, -1, np.int32)  # The spare entry keeps -1 at -1.
            new_row[rows] = np.arange(len(rows))
            origin = Origin(new_row[origin.links], origin.counts)
        return self.wrap(self.columns.take(rows), self.size, self.region_array, self.vocab, origin)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detections):
            return NotImplemented
        pairs: Any = zip((*self.columns[:3], self.region_array), (*other.columns[:3], other.region_array))
        return self.size == other.size and all(np.array_equal(mine, theirs) for mine, theirs in pairs)

    def __repr__(self) -> str:
        shown = self[:5]
        scores = [""] * 5 if shown.scores is None else [f" {score:.2f}" for score in shown.scores.tolist()]
        lines = [
            f"\n  {name}{score} [{', '.join(f'{edge:.5g}' for edge in box)}]"
            for name, score, box in zip(shown.names, scores, shown.boxes.tolist())
        ]
        return f"Detections({len(self)} boxes, size={self.size})" + "".join(lines) + "\n  ..." * (len(self) > 5)
