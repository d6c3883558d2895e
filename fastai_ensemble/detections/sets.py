"""Many images' boxes, stored end to end so that a kernel takes them in one call."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from torch import Tensor

from . import checks
from .catalog import Catalog, Picked
from .single import Columns, Detections, Origin
from .vocab import match_names, shared_vocab

if TYPE_CHECKING:
    import pandas as pd


def offsets_of(counts: Any) -> np.ndarray:
    """`[n + 1]` starts of `n` runs of `counts` rows laid end to end."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def _as_detections(value: Any, position: int) -> Detections:
    if isinstance(value, Detections):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"image {position} is a {type(value).__name__}; pass `Detections` or torchvision's dicts")
    try:
        return Detections.from_torchvision(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"image {position}: {error}") from None


def join_columns(parts: list[Columns]) -> Columns:
    """`parts` end to end."""

    def join(arrays: Iterable[Any], dtype: Any, *shape: int) -> np.ndarray:
        return np.concatenate([np.empty((0, *shape), dtype), *arrays])

    unscored = [index for index, part in enumerate(parts) if part.scores is None]
    scored = [part.scores for part in parts if part.scores is not None]
    without = next((index for index in unscored if len(parts[index].boxes)), None)
    if without is not None and any(map(len, scored)):
        raise ValueError(
            f"image {without} has no `scores` and others have; keep truth and predictions in separate sets"
        )
    return Columns(
        join((part.boxes for part in parts), np.float32, 4),
        join(scored, np.float32) if without is None and (scored or not unscored) else None,
        join((part.labels for part in parts), np.int64),
        join(map(Columns.crowd_or_default, parts), bool) if any(p.crowd is not None for p in parts) else None,
        join(map(Columns.area_or_default, parts), np.float64) if any(p.area is not None for p in parts) else None,
    )


def _one_each(values: Iterable[Any] | None, name: str, expected: int, what: str) -> list[Any] | None:
    listed = None if values is None else list(values)
    if listed is not None and len(listed) != expected:
        raise ValueError(f"`{name}` has {len(listed)} entries, but there are {expected} {what}; pass one for each")
    return listed


class DetectionSet(Sequence[Detections]):
    """A sequence of `Detections`, one per image.

    Args:
        detections: `Detections`, or torchvision's dicts.
        items: What each image is, such as its file.
        vocab: The names of the labels.
        image_ids: Each image's id in its COCO file, for `save`.
        category_ids: Each vocab entry's id in that file, for `save`.

    An integer index gives one image. A slice, a list of indices or a mask gives a set.
    """

    columns: Columns
    offsets: np.ndarray
    """Image `i` has rows `offsets[i]` to `offsets[i + 1]` of `columns`."""
    catalog: Catalog
    regions: list[np.ndarray | None] | None
    origins: Any
    """`origins[i]` is image `i`'s `Origin`, in a set that came from fusion."""

    def __init__(
        self,
        detections: Iterable[Detections | Mapping[str, Any]],
        items: Iterable[Any] | None = None,
        vocab: Iterable[str] | None = None,
        *,
        image_ids: Iterable[Any] | None = None,
        category_ids: Iterable[Any] | None = None,
    ) -> None:
        if isinstance(detections, Detections | Mapping):
            raise TypeError("`detections` is a single image's; pass a list with one entry per image")
        images = [_as_detections(value, position) for position, value in enumerate(detections)]
        names = shared_vocab([image.vocab for image in images], "image") if vocab is None else [str(n) for n in vocab]
        self.columns = join_columns([image.columns for image in images])
        checks.check_labels_fit(self.columns.labels, names)
        self.offsets = offsets_of([len(image) for image in images])
        regions = [image.region_array for image in images]
        self.regions = regions if any(region is not None for region in regions) else None
        self.origins = [image.origin for image in images] if any(image.origin for image in images) else None
        self.catalog = Catalog(
            [image.size for image in images],
            _one_each(items, "items", len(images), "images"),
            _one_each(image_ids, "image_ids", len(images), "images"),
            names,
            _one_each(category_ids, "category_ids", len(names or ()), "names in `vocab`"),
        )

    @classmethod
    def wrap(
        cls,
        columns: Columns,
        offsets: np.ndarray,
        catalog: Catalog,
        regions: list[np.ndarray | None] | None = None,
        origins: Any = None,
    ) -> Self:
        """Hold arrays that are known to be valid, with no copy and no check."""
        self = cls.__new__(cls)
        self.columns, self.offsets, self.catalog, self.regions, self.origins = (
            columns,
            offsets,
            catalog,
            regions,
            origins,
        )
        return self

    def described(self, **facts: Any) -> Self:
        """The same boxes with some fields of the catalog replaced."""
        return self.wrap(self.columns, self.offsets, replace(self.catalog, **facts), self.regions, self.origins)

    @property
    def items(self) -> list[Any] | None:
        """What each image is, such as its file."""
        return self.catalog.items

    @property
    def vocab(self) -> list[str] | None:
        """The names of the labels."""
        return self.catalog.vocab

    @property
    def shape(self) -> tuple[int]:
        """`(number of images,)`, from which fastai reads the size of a batch."""
        return (len(self),)

    def image_of_each_box(self) -> np.ndarray:
        """The position in the set of the image that each row of `columns` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Detections]:
        return map(self._image, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Detections: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | Tensor) -> Self: ...
    def __getitem__(self, index: Any) -> Detections | Self:
        if isinstance(index, slice):
            return self._subset(list(range(len(self))[index]))
        if np.ndim(index) == 0:
            if not -len(self) <= index < len(self):
                raise IndexError(f"image {index} is not in a set of {len(self)} images")
            return self._image(operator.index(index) % len(self))
        return self._subset(np.arange(len(self))[checks.as_array(index, "index")].tolist() if len(index) else [])

    def _image(self, index: int) -> Detections:
        columns = self.columns.take(slice(self.offsets[index], self.offsets[index + 1]))
        region = None if self.regions is None else self.regions[index]
        origin: Origin | None = None if self.origins is None else self.origins[index]
        return Detections.wrap(columns, self.catalog.sizes[index], region, self.catalog.vocab, origin)

    def _subset(self, images: list[int]) -> Self:
        picked = np.array(images, np.int64)
        starts = self.offsets[picked]
        counts = self.offsets[picked + 1] - starts
        offsets = offsets_of(counts)
        rows = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        regions = None if self.regions is None else [self.regions[image] for image in images]
        origins = None if self.origins is None else Picked(self.origins, images)
        return self.wrap(self.columns.take(rows), offsets, self.catalog.take(images), regions, origins)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DetectionSet):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"DetectionSet({len(self)} images, {self.offsets[-1]} boxes)"

    def with_vocab(self, vocab: Iterable[str]) -> Self:
        """The same boxes with labels that index `vocab`, matched by name.

        In fusion, the result does not vote against the classes of `vocab` that this set never had.
        """
        names = [str(name) for name in vocab]
        if self.vocab is None:
            raise ValueError("this set has no vocab to match by name; pass `vocab=` when you build it")
        new_label = np.array(match_names(self.vocab, names), np.int64)
        labels = new_label[self.columns.labels]
        if (labels < 0).any():
            missing = self.vocab[self.columns.labels[labels.argmin()]]
            raise ValueError(f"`vocab` lacks {missing!r}, which this set has boxes of; add it to `vocab`")
        known = new_label if self.catalog.known_labels is None else new_label[self.catalog.known_labels]
        own_ids = self.catalog.category_ids
        id_of = dict(zip(new_label.tolist(), own_ids or ()))
        ids = None if own_ids is None else [id_of.get(label) for label in range(len(names))]
        catalog = replace(self.catalog, vocab=names, known_labels=known[known >= 0].tolist(), category_ids=ids)
        return self.wrap(self.columns._replace(labels=labels), self.offsets, catalog, self.regions, self.origins)

    def to_torchvision(self) -> list[dict[str, Tensor]]:
        """A copy as the list of dicts that torchvision and torchmetrics use. `DetectionSet(dicts)` is the way back."""
        return [image.to_torchvision() for image in self]

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per box: `image`, `x1`, `y1`, `x2`, `y2`, `label`, and `item`, `score`, `name`, `crowd` if known."""
        import pandas as pd

        images, (boxes, scores, labels, crowd, _) = self.image_of_each_box(), self.columns
        table = {
            "image": images,
            "item": None if self.items is None else np.fromiter(self.items, object)[images],
            **dict(zip(("x1", "y1", "x2", "y2"), boxes.T)),
            "score": scores,
            "label": labels,
            "name": None if self.vocab is None else np.array(self.vocab, object)[labels],
            "crowd": crowd,
        }
        return pd.DataFrame({name: column for name, column in table.items() if column is not None})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the predictions to `path` in COCO's results format. If the write fails, the old file stays whole."""
        from .results_file import write_results

        write_results(self, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str], like: "DetectionSet | None" = None) -> "DetectionSet":
        """Read a file in COCO's results format, from `save` or from another framework.

        Args:
            path: The JSON file.
            like: A set of the same images, such as the targets. The result takes its order, items, sizes and vocab.
                Another framework's file needs it, for it names neither the classes nor the images without detections.
        """
        from .results_file import read_results

        return read_results(Path(path), like)

    def show(self, targs: "DetectionSet | None" = None, max_n: int = 9, **kwargs: Any) -> None:
        """Draw the first `max_n` images with their boxes, and `targs` dashed. Takes `min_score`, `ncols`, `figsize`."""
        from ..plots import show_set

        show_set(self, targs, max_n=max_n, **kwargs)
