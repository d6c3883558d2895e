"""One image's boxes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..geometry import Size
from ..views import SingleView
from . import checks
from .catalog import Photo
from .checks import Numbers
from .columns import AREA, CROWD, FIELD_PREFIX, BoxColumns, Fields
from .filtering import Chosen, MinScore, kept_rows
from .masks import MASKS, as_masks
from .painting import crops_of, dense, run_lengths
from .supervision import read_supervision, to_supervision

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Columns:
    """What release 0.1.0 pickled in place of `BoxColumns`. Unpickling one gives those."""

    def __new__(cls, *arrays: np.ndarray) -> BoxColumns:  # type: ignore[misc]
        boxes, scores, labels, *extras = arrays
        return BoxColumns(
            boxes, scores, labels, {name: one for name, one in zip((CROWD, AREA), extras) if one is not None}
        )


class Origin(NamedTuple):
    """Where each input box of a fusion went, with the sources end to end."""

    links: np.ndarray
    """`[inputs, 2]`: the fused box that each joined, and one that it voted for as a near miss; or -1."""
    counts: list[int]
    """The number of boxes in each source."""
    weights: np.ndarray | None = None
    """`[inputs, 2]`: its weight in each of those, in 65535ths, which keeps a large set small."""

    def of_rows(self, rows: np.ndarray, n_fused: int) -> Origin:
        """For the fused boxes `rows` alone."""
        new_row = np.full(n_fused + 1, -1, np.int32)  # The spare entry keeps -1 at -1.
        new_row[rows] = np.arange(len(rows))
        return self._replace(links=new_row[self.links])


def _equal(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other, equal_nan=True)


def _is_changed_in_place(column: np.ndarray, value: Numbers) -> bool:
    """Whether `value` is `column` itself, as after `*=`. An error could undo nothing then, so its use will check it."""
    return isinstance(value, Tensor) and value.data_ptr() == column.ctypes.data and value.shape == column.shape


class FieldTensors(Mapping[str, Tensor]):
    """Fields as tensors. They can be changed and assigned to, but none can be added."""

    def __init__(self, arrays: Fields) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Tensor:
        return torch.from_numpy(self._arrays[name])

    def __setitem__(self, name: str, value: Numbers) -> None:
        if name not in self._arrays:
            raise ValueError(f"there is no field {name!r}; to add one, make new `Detections` with `fields=`")
        self._arrays[name][:] = checks.as_array(value, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(dict(self))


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
        fields: More numbers for each box, `[N, ...]` by name. Indexing, joining, TTA and saving carry them along.
        masks: `[N, H, W]` booleans or probabilities, or anything that yields them one by one. They are stored cropped.

    The input is copied. `boxes`, `scores` and `labels` read back as plain CPU tensors, which may be changed in place
    or assigned to. Indexing picks boxes: `found[found.scores > 0.5]`.
    """

    __slots__ = ("columns", "origin", "photo", "region_array", "size", "view", "vocab", "zoom")
    columns: BoxColumns
    origin: Origin | None
    photo: Photo | None
    region_array: np.ndarray | None
    size: Size | None
    """The image's `(width, height)`, if that is known."""
    view: SingleView | None
    """The view that found these boxes, if they are an unfused source's."""
    vocab: list[str] | None
    """The names of the labels."""
    zoom: float | None
    """The pixels of a model's input for each of the image's, if that is known. It tells fusion what was too small."""
    show: ClassVar[Callable[..., Axes]]
    """Added by `plotting`."""

    def __init__(
        self,
        boxes: Numbers,
        scores: Numbers | None,
        labels: Numbers,
        size: Numbers | None = None,
        region: Numbers | None = None,
        *,
        crowd: Numbers | None = None,
        area: Numbers | None = None,
        vocab: Iterable[str] | None = None,
        fields: Mapping[str, Numbers] | None = None,
        masks: Numbers | Iterable[Numbers] | None = None,
    ) -> None:
        corners = checks.as_boxes(boxes)
        n = len(corners)
        named = {} if fields is None else checks.as_fields(fields, n)
        if crowd is not None or area is not None:
            named |= checks.as_fields({name: one for name, one in ((CROWD, crowd), (AREA, area)) if one is not None}, n)
        own_scores = None if scores is None else checks.as_scores(scores, n)
        self.columns = BoxColumns(corners, own_scores, checks.as_labels(labels, n), named)
        self.size = None if size is None else checks.as_size(size)
        if masks is not None:
            named[MASKS], self.size = as_masks(masks, n, self.size)
        self.region_array = None if region is None else checks.as_region(region)
        self.vocab = None if vocab is None else [str(name) for name in vocab]
        self.origin = self.view = self.zoom = self.photo = None
        checks.check_labels_fit(self.columns.labels, self.vocab)

    @classmethod
    def wrap(
        cls,
        columns: BoxColumns,
        size: Size | None = None,
        region: np.ndarray | None = None,
        vocab: list[str] | None = None,
        origin: Origin | None = None,
        view: SingleView | None = None,
        zoom: float | None = None,
        photo: Photo | None = None,
    ) -> Self:
        """Hold arrays that are known to be valid, with no copy and no check."""
        self = cls.__new__(cls)
        self.columns, self.size, self.region_array, self.vocab = columns, size, region, vocab
        self.origin, self.view, self.zoom, self.photo = origin, view, zoom, photo
        return self

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        for name in self.__slots__:
            setattr(self, name, state[1].get(name))

    @classmethod
    def from_torchvision(cls, record: Mapping[str, Numbers], size: Numbers | None = None) -> Self:
        """Read a prediction or a target of torchvision's.

        Args:
            record: A dict with `boxes` and `labels`, and any of `scores`, `masks`, `iscrowd` and `area`.
            size: The image's `(width, height)`.
        """
        if "boxes" not in record or "labels" not in record:
            raise ValueError(f"`record` has the keys {list(record)}; it needs 'boxes' and 'labels'")
        crowd, area = record.get("iscrowd"), record.get("area")
        fields = {key.removeprefix(FIELD_PREFIX): record[key] for key in record if key.startswith(FIELD_PREFIX)}
        columns = record["boxes"], record.get("scores"), record["labels"]
        return cls(*columns, size, crowd=crowd, area=area, fields=fields, masks=record.get("masks"))

    def to_torchvision(self, masks: bool = True) -> dict[str, Tensor]:
        """A copy as the dict that torchvision and torchmetrics use, with a key `field_<name>` for each field.

        Any masks are in it, dense, unless `masks` is false.
        """
        (boxes, scores, labels, _), fields = self.columns, self.columns.numeric_fields
        named = {"boxes": boxes, "scores": scores, "labels": labels}
        named |= {{CROWD: "iscrowd", AREA: "area"}.get(name, FIELD_PREFIX + name): one for name, one in fields.items()}
        record, planes = {key: torch.tensor(one) for key, one in named.items() if one is not None}, masks and self.masks
        return record | {"masks": planes} if isinstance(planes, Tensor) else record

    @classmethod
    def from_supervision(
        cls, detections: object, size: Numbers | None = None, vocab: Iterable[str] | None = None
    ) -> Self:
        """Read supervision's `Detections`. The numbers in its `data` become fields.

        Args:
            detections: Those of one image.
            size: The image's `(width, height)`.
            vocab: The names to match its class names to. Give the images of one set the same.
        """
        return cls(**read_supervision(detections, vocab), size=size)

    def to_supervision(self) -> Any:
        """A copy as supervision's `Detections`, with the labels for `class_id`, and the names and fields in `data`."""
        return to_supervision(self.columns, self.names if self.vocab else None, self.masks)

    def filter(
        self, min_score: MinScore | None = None, classes: Chosen | None = None, max_boxes: int | None = None
    ) -> Self:
        """Fewer boxes, chosen by `min_score`, `classes` and `max_boxes` as in `DetectionSet.filter`."""
        return self[kept_rows(self.columns, np.array([0, len(self)]), self.vocab, min_score, classes, max_boxes)]

    # The setters write in place, so that `found.boxes *= 2` and `found.boxes = ...` both reach a set that holds them.
    @property
    def boxes(self) -> Tensor:
        """`[N, 4]` float32 `x1, y1, x2, y2`."""
        return torch.from_numpy(self.columns.boxes)

    @boxes.setter
    def boxes(self, value: Numbers) -> None:
        if _is_changed_in_place(self.columns.boxes, value):
            return
        boxes = checks.as_boxes(value)
        if len(boxes) != len(self):
            raise ValueError(f"`boxes` has {len(boxes)} rows in place of {len(self)}; to drop some, index the whole")
        self.columns.boxes[:] = boxes

    @property
    def scores(self) -> Tensor | None:
        """`[N]` float32, or `None` for ground truth."""
        return None if self.columns.scores is None else torch.from_numpy(self.columns.scores)

    @scores.setter
    def scores(self, value: Numbers) -> None:
        if self.columns.scores is None:
            raise ValueError("ground truth has no scores to change; make new `Detections` with them")
        if not _is_changed_in_place(self.columns.scores, value):
            self.columns.scores[:] = checks.as_scores(value, len(self))

    @property
    def labels(self) -> Tensor:
        """`[N]` int64 indices into the vocab."""
        return torch.from_numpy(self.columns.labels)

    @labels.setter
    def labels(self, value: Numbers) -> None:
        if _is_changed_in_place(self.columns.labels, value):
            return
        labels = checks.as_labels(value, len(self))
        checks.check_labels_fit(labels, self.vocab)
        self.columns.labels[:] = labels

    @property
    def fields(self) -> FieldTensors:
        """The optional fields by name, each `[N, ...]`."""
        return FieldTensors(self.columns.numeric_fields)

    def _masks_and_size(self) -> tuple[np.ndarray, Size]:
        if self.columns.masks is None:
            raise ValueError("these detections have no masks")
        if self.size is None and len(self):
            raise ValueError("the size of the masks' image is unknown; load their file with `like=`")
        return self.columns.masks, self.size or (0, 0)

    @property
    def masks(self) -> Tensor | None:
        """`[N, H, W]` booleans, made anew each time, or `None`. For a large image with many, see `cropped_masks`."""
        return None if self.columns.masks is None else torch.from_numpy(dense(*self._masks_and_size()))

    @masks.setter
    def masks(self, value: Numbers) -> None:
        if self.columns.masks is None:
            raise ValueError("there are no masks to change; make new `Detections` with `masks=`")
        self.columns.masks[:] = as_masks(value, len(self), self.size)[0]

    def cropped_masks(self) -> Iterator[tuple[int, int, Tensor]]:
        """For each mask, the left, the top and the `[h, w]` booleans of a box that holds it."""
        return ((left, top, torch.from_numpy(flags)) for left, top, flags in crops_of(*self._masks_and_size()))

    def _has_masks_of(self, other: Detections) -> bool:
        if not len(self) or self.columns.masks is None or other.columns.masks is None:
            return not len(self) or self.columns.masks is other.columns.masks
        sizes = [self._masks_and_size()[1]] * len(self)
        return run_lengths(self.columns.masks, sizes) == run_lengths(other.columns.masks, sizes)

    @property
    def crowd(self) -> Tensor:
        """`[N]` flags for the true boxes that cover a crowd."""
        return torch.from_numpy(self.columns.crowd)

    @property
    def region(self) -> Tensor | None:
        """`[R, 4]` boxes that this source looked at, or `None` if it saw the image whole."""
        return None if self.region_array is None else torch.from_numpy(self.region_array)

    @property
    def names(self) -> list[str]:
        """Each box's class name, or its label as text where there is no vocab."""
        checks.check_labels_fit(checks.check_labels(self.columns.labels), self.vocab or None)
        return [self.vocab[label] if self.vocab else str(label) for label in self.columns.labels.tolist()]

    def _links_to(self, index: int) -> tuple[Origin, np.ndarray]:
        if self.origin is None:
            raise ValueError("these detections did not come from `fuse`, so they have no members")
        if not -len(self) <= index < len(self):
            raise IndexError(f"`index` is {index}, but there are {len(self)} fused boxes")
        return self.origin, self.origin.links == index % len(self)

    def members(self, index: int) -> list[tuple[int, int]]:
        """The input boxes that made fused box `index`, as `(source, box)` positions in what `fuse` was given."""
        origin, is_linked = self._links_to(index)
        per_source = np.split(is_linked.any(1), np.cumsum(origin.counts)[:-1])
        return [(source, int(box)) for source, joined in enumerate(per_source) for box in np.flatnonzero(joined)]

    def member_weights(self, index: int) -> Tensor:
        """`[members]` weights that sum to 1, by which the `members`' boxes average to fused box `index`."""
        origin, is_linked = self._links_to(index)
        if origin.weights is None:
            raise ValueError("these detections were pickled without their members' weights; fuse again")
        weights = origin.weights[is_linked].astype(np.float32)
        return torch.from_numpy(weights / weights.sum())

    def __len__(self) -> int:
        return len(self.columns.boxes)

    def __getitem__(self, index: slice | Numbers) -> Self:
        if not isinstance(index, slice):
            array = checks.as_array(index, "index")
            index = array if array.size else array.astype(int)
        rows = np.atleast_1d(np.arange(len(self))[index])
        origin = self.origin and self.origin.of_rows(rows, len(self))
        return self.wrap(
            self.columns.take(rows), self.size, self.region_array, self.vocab, origin, self.view, self.zoom, self.photo
        )

    def __eq__(self, other: object) -> bool:
        """Whether all that both know of the boxes agrees. Names count only where both have a vocab."""
        if not isinstance(other, Detections):
            return NotImplemented
        names = [*self.fields, *other.fields] if len(self) else []
        mine, theirs = ([*one.columns[:3], one.region_array, *map(one.columns.field, names)] for one in (self, other))
        has_same_names = not self.vocab or not other.vocab or self.vocab == other.vocab or self.names == other.names
        has_same_boxes = self.size == other.size and has_same_names and all(map(_equal, mine, theirs))
        return has_same_boxes and self._has_masks_of(other)

    def __repr__(self) -> str:
        shown, with_masks = self[:5], " with masks" * (self.columns.masks is not None)
        scores = [""] * 5 if shown.scores is None else [f" {score:.2f}" for score in shown.scores.tolist()]
        lines = [
            f"\n  {name}{score} [{', '.join(f'{edge:.5g}' for edge in box)}]"
            for name, score, box in zip(shown.names, scores, shown.boxes.tolist())
        ]
        return (
            f"Detections({len(self)} boxes{with_masks}, size={self.size})"
            + "".join(lines)
            + "\n  ..." * (len(self) > 5)
        )
