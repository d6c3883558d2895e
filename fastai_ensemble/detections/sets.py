"""Many images' boxes, stored end to end so that a kernel takes them in one call."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self, get_args, overload

import numpy as np
import pandas as pd
from torch import Tensor

from ..formats.ids import Id
from ..views import SingleView
from . import checks, exports
from .alignment import common_catalog, order_like
from .catalog import Catalog, Lookup, OfImages, Photo, Picked
from .checks import Numbers
from .columns import AREA, BoxColumns, join_columns, offsets_of
from .filtering import Chosen, MinScore, kept_rows
from .foreign import By, ClassNames, Hints
from .joining import join_catalogs
from .saving import Contents, Regions, encoded_masks, from_results
from .single import Detections, Origin
from .turns import Frame, check_frame
from .vocab import common_vocab, joint_vocab, match_names


@dataclass(frozen=True)
class _KeptOrigins:
    """Those of a set that is left with its `kept` rows."""

    whole: Lookup[Origin | None]
    kept: np.ndarray
    offsets: np.ndarray

    def __getitem__(self, image: int) -> Origin | None:
        origin, kept = self.whole[image], self.kept[self.offsets[image] : self.offsets[image + 1]]
        return origin and origin.of_rows(np.flatnonzero(kept), len(kept))


def _as_detections(value: object, position: int) -> Detections:
    if isinstance(value, Detections):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"image {position} is a {type(value).__name__}; pass `Detections` or torchvision's dicts")
    try:
        return Detections.from_torchvision(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"image {position}: {error}") from None


def _plain[Value](ids: Iterable[Value] | None) -> list[Value] | None:
    """Ids as Python's own numbers, where they came from an array or a tensor."""
    return None if ids is None else [one.item() if hasattr(one, "item") else one for one in ids]


def _one_each[Value](values: Iterable[Value] | None, name: str, expected: int, what: str) -> list[Value] | None:
    listed = None if values is None else list(values)
    if listed is not None and len(listed) != expected:
        raise ValueError(f"`{name}` has {len(listed)} entries, but there are {expected} {what}; pass one for each")
    return listed


class DetectionSet(OfImages, Sequence[Detections]):
    """A sequence of `Detections`, one per image.

    Args:
        detections: `Detections`, or torchvision's dicts. Another set brings its items and ids, unless others are given.
        items: What each image is, such as its file.
        vocab: The names of the labels.
        image_ids: Each image's id in its COCO file, for `save`.
        category_ids: Each vocab entry's id in that file, for `save`.

    An integer index gives one image. A slice, a list of indices or a mask gives a set. `+` joins two sets'
    images, with their classes matched by name.
    """

    columns: BoxColumns
    offsets: np.ndarray
    """Image `i` has rows `offsets[i]` to `offsets[i + 1]` of `columns`."""
    regions: Regions
    origins: Lookup[Origin | None] | None
    """Each image's `Origin`, in a set that came from fusion."""
    show: ClassVar[Callable[..., None]]
    """Added by `plotting`."""

    def __init__(
        self,
        detections: Iterable[Detections | Mapping[str, Numbers]],
        items: Iterable[object] | None = None,
        vocab: Iterable[str] | None = None,
        *,
        image_ids: Iterable[Id] | None = None,
        category_ids: Iterable[Id | None] | None = None,
    ) -> None:
        if isinstance(detections, Detections | Mapping):
            raise TypeError("`detections` is a single image's; pass a list with one entry per image")
        if isinstance(detections, DetectionSet):
            own = detections.catalog
            items, image_ids = own.items if items is None else items, own.image_ids if image_ids is None else image_ids
            category_ids = own.category_ids if category_ids is None and vocab is None else category_ids
        images = [_as_detections(value, position) for position, value in enumerate(detections)]
        names = common_vocab([image.vocab for image in images], "image") if vocab is None else [str(n) for n in vocab]
        self.columns = join_columns([image.columns for image in images])
        checks.check_labels_fit(self.columns.labels, names)
        self.offsets = offsets_of([len(image) for image in images])
        regions = [image.region_array for image in images]
        self.regions = regions if any(region is not None for region in regions) else None
        self.origins = [image.origin for image in images] if any(image.origin for image in images) else None
        self.catalog = Catalog(
            [image.size for image in images],
            _one_each(items, "items", len(images), "images"),
            _one_each(_plain(image_ids), "image_ids", len(images), "images"),
            names,
            _one_each(_plain(category_ids), "category_ids", len(names or ()), "names in `vocab`"),
            view=images[0].view if len({image.view for image in images}) == 1 else None,
            zooms=[image.zoom for image in images] if any(image.zoom for image in images) else None,
        )

    @classmethod
    def wrap(
        cls,
        columns: BoxColumns,
        offsets: np.ndarray,
        catalog: Catalog,
        regions: Regions = None,
        origins: Lookup[Origin | None] | None = None,
    ) -> Self:
        """Hold arrays that are known to be valid, with no copy and no check."""
        self = cls.__new__(cls)
        self.columns, self.offsets, self.catalog = columns, offsets, catalog
        self.regions, self.origins = regions, origins
        return self

    def with_catalog(self, catalog: Catalog) -> Self:
        """The same boxes with other metadata."""
        return self.wrap(self.columns, self.offsets, catalog, self.regions, self.origins)

    @property
    def vocab(self) -> list[str] | None:
        """The names of the labels."""
        return self.catalog.vocab

    @property
    def view(self) -> SingleView | None:
        """The view that found these boxes, if they are an unfused source."""
        return self.catalog.view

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
    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | Tensor) -> Detections | Self:
        if not isinstance(index, int):
            rows = checks.as_positions(index, len(self))
            if isinstance(rows, list):
                return self._subset(rows)
            index = rows
        if not -len(self) <= index < len(self):
            raise IndexError(f"image {index} is not in a set of {len(self)} images")
        return self._image(index % len(self))

    def _image(self, index: int) -> Detections:
        columns = self.columns.take(slice(self.offsets[index], self.offsets[index + 1]))
        region = None if self.regions is None else self.regions[index]
        origin, catalog = None if self.origins is None else self.origins[index], self.catalog
        zoom = None if catalog.zooms is None else catalog.zooms[index]
        photo = Photo(catalog, index) if catalog.items or catalog.images else None
        return Detections.wrap(columns, catalog.sizes[index], region, catalog.vocab, origin, catalog.view, zoom, photo)

    def _subset(self, images: list[int]) -> Self:
        picked = np.array(images, np.int64)
        starts = self.offsets[picked]
        counts = self.offsets[picked + 1] - starts
        offsets = offsets_of(counts)
        rows = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        regions = None if self.regions is None else [self.regions[image] for image in images]
        origins = None if self.origins is None else Picked(self.origins, images)
        return self.wrap(self.columns.take(rows), offsets, self.catalog.take(images), regions, origins)

    def __add__(self, other: DetectionSet) -> Self:
        if not isinstance(other, DetectionSet):
            return NotImplemented
        first, second = self, other
        if self.vocab is not None and other.vocab is not None and self.vocab != other.vocab:
            vocab = joint_vocab(self.vocab, [other.vocab])
            first, second = self.with_vocab(vocab), other.with_vocab(vocab)
        catalog = join_catalogs(first.catalog, second.catalog)
        offsets = np.concatenate([first.offsets, first.offsets[-1] + second.offsets[1:]])
        regions = [region for one in (self, other) for region in one.regions or [None] * len(one)]
        columns = join_columns([first.columns, second.columns], "set")
        return self.wrap(columns, offsets, catalog, regions if self.regions or other.regions else None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DetectionSet):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        with_masks = " with masks" * (self.columns.masks is not None)
        skipped = f", {len(self.skipped)} skipped" if self.skipped else ""
        return f"DetectionSet({len(self)} images, {self.offsets[-1]} boxes{with_masks}{skipped})"

    def with_vocab(self, vocab: Iterable[str], rename: Mapping[str, str] | None = None) -> Self:
        """The same boxes with labels that index `vocab`, matched by name, or as in `rename={'tv': 'tvmonitor'}`.

        In fusion, the result does not vote against the classes of `vocab` that this set never had.
        """
        names = [str(name) for name in vocab]
        if self.vocab is None:
            raise ValueError("this set has no vocab to match by name; pass `vocab=` when you build it")
        checks.check_labels_fit(checks.check_labels(self.columns.labels), self.vocab)
        new_label = np.array(match_names([(rename or {}).get(name, name) for name in self.vocab], names), np.int64)
        labels = new_label[self.columns.labels]
        if (labels < 0).any():
            missing = self.vocab[self.columns.labels[labels.argmin()]]
            raise ValueError(
                f"`vocab` lacks {missing!r}, which this set has boxes of; add it, or map it with `rename=`"
            )
        known = new_label if self.catalog.known_labels is None else new_label[self.catalog.known_labels]
        own_ids = self.catalog.category_ids
        id_of = dict(zip(new_label.tolist(), own_ids or ()))
        ids = None if own_ids is None else [id_of.get(label) for label in range(len(names))]
        catalog = replace(self.catalog, vocab=names, known_labels=known[known >= 0].tolist(), category_ids=ids)
        return self.wrap(
            self.columns.take(np.arange(len(labels)))._replace(labels=labels),
            self.offsets,
            catalog,
            self.regions,
            self.origins,
        )

    def filter(
        self, min_score: MinScore | None = None, classes: Chosen | None = None, max_boxes: int | None = None
    ) -> Self:
        """The same images, items and vocab with fewer boxes, in their order.

        Args:
            min_score: Keep those that score this or more. A dict or a `Series` has a threshold for each class that it
                names, and keeps all of the others.
            classes: Keep those of these classes, by name or label.
            max_boxes: Then keep this many of each image's best.
        """
        return self.with_rows(kept_rows(self.columns, self.offsets, self.vocab, min_score, classes, max_boxes))

    def with_rows(self, kept: np.ndarray) -> Self:
        """The same images, with the rows of `columns` that the `[N]` flags `kept` pick."""
        origins = None if self.origins is None else _KeptOrigins(self.origins, kept, self.offsets)
        return self.wrap(self.columns.take(kept), offsets_of(kept)[self.offsets], self.catalog, self.regions, origins)

    def as_truth(self, min_score: MinScore) -> Self:
        """The predictions that score `min_score` or more, without their scores: pseudo-labels to train on."""
        kept, catalog = self.filter(min_score), replace(self.catalog, known_labels=None, view=None, zooms=None)
        return self.wrap(kept.columns._replace(scores=None), kept.offsets, catalog)

    def to_torchvision(self) -> list[dict[str, Tensor]]:
        """A copy as the list of dicts that torchvision and torchmetrics use. `DetectionSet(dicts)` is the way back."""
        return [image.to_torchvision() for image in self]

    def to_dataframe(self) -> pd.DataFrame:
        """One row per box: `image`, `x1`, `y1`, `x2`, `y2`, `label`; `item`, `score`, `name` if known; the fields.

        Masks are in `rle`, as Kaggle's run-length strings, whose pixels count from 1 down each column.
        """
        images, (boxes, scores, labels, _), fields = self.image_of_each_box(), self.columns, self.columns.numeric_fields
        checks.check_labels_fit(checks.check_labels(labels), self.vocab)
        masks = encoded_masks(self.columns, self.offsets, self.catalog)
        table = {
            "image": images,
            "item": None if self.items is None else np.fromiter(self.items, object)[images],
            **dict(zip(("x1", "y1", "x2", "y2"), boxes.T)),
            "score": scores,
            "label": labels,
            "name": None if self.vocab is None else np.array(self.vocab, object)[labels],
            "rle": None if masks is None else np.array([one.as_kaggle() for one in masks], object),
        }
        extras = {f"{name}_field" if name in table else name: one for name, one in fields.items() if name != AREA}
        columns = {name: column for name, column in (table | extras).items() if column is not None}
        return pd.DataFrame({name: column if column.ndim == 1 else list(column) for name, column in columns.items()})

    @property
    def _contents(self) -> Contents:
        return Contents(self.columns, self.offsets, self.catalog, self.regions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the predictions to `path`. If the write fails, the old file stays whole.

        A `.json` file is in COCO's results format, and holds all that the set does, with masks as run lengths. An image
        goes by its id in the annotation file, or else by its file's stem.
        A `.csv` file has a row for each box, and may hold the truth too.
        """
        exports.save_by_suffix(self._contents, Path(path))

    def save_submission(
        self,
        path: str | os.PathLike[str],
        layout: str = "score x y w h",
        id_col: str = "image_id",
        empty: str = "",
        decimals: int | None = None,
    ) -> None:
        """Write a Kaggle submission: each image's stem, and a `PredictionString` of its boxes.

        Args:
            path: The CSV file.
            layout: The words for one box, in order. The box is `x y w h`, `x1 y1 x2 y2` or `cx cy w h`, in pixels. The
                class is its `name`, or its `id` in the annotations, which without one counts from 0. With several
                classes, the layout must have one of those two.
            id_col: The name of the first column.
            empty: What stands for an image without boxes.
            decimals: Round the corners to this many; 0 writes whole pixels.
        """
        exports.save_submission(self._contents, Path(path), layout, id_col, empty, decimals)

    def save_yolo(self, folder: str | os.PathLike[str]) -> None:
        """Write YOLO's text file for each image, with any scores last, and `classes.txt`, to a `folder` without any."""
        exports.save_yolo(self._contents, Path(folder))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        like: DetectionSet | None = None,
        *,
        by: By | None = None,
        classes: ClassNames | None = None,
        frame: Frame | None = None,
        layout: str | None = None,
    ) -> DetectionSet:
        """Read predictions, of ours or of another framework.

        Args:
            path: COCO's results or a COCO document with scores, a `.csv` file, or a folder of YOLO's text files.
            like: A set of the same images, such as the targets. The result takes its order, items, sizes and vocab.
                Another framework's file needs it, for it names neither the classes nor the images without detections.
            by: What the `image_id`s of such a file are: the `'id'`s of `like`, its `'file'`s' names or stems, or each
                image's `'position'` in it. By default, whichever of the first two fits.
            classes: The name of each `category_id` of such a file, as a list or a dict, if they are not `like`'s ids.
                `None` for a name leaves that class out.
            frame: Whether its boxes are on the `'upright'` picture or the `'stored'` pixels, for photos that were
                annotated on those. By default, the one that they fit.
            layout: For a submission, the words for one box, as in `save_submission`.
        """
        if like is not None and not isinstance(like, DetectionSet):
            raise TypeError(f"`like` is a {type(like).__name__}; pass a `DetectionSet`, such as the targets")
        if by not in (None, *get_args(By)):
            raise ValueError(f"`by` is {by!r}; pass one of {get_args(By)}, or None")
        check_frame(frame)
        path, hints, known = Path(path), Hints(by, classes, frame), None if like is None else like.catalog
        results = exports.read_any(path, layout, known, hints)
        if any(hint is not None for hint in hints):  # What the caller says of the records goes before our own entry.
            results = results._replace(metadata=None)
        saved = cls.wrap(*from_results(results, known, hints, path))
        if like is None or results.metadata is None:
            return saved
        order = order_like(saved.catalog, like.catalog)
        saved = saved if order is None else saved[order]
        if saved.vocab is not None and like.vocab is not None and saved.vocab != like.vocab:
            saved = saved.with_vocab(like.vocab)
        own, catalog = saved.catalog, common_catalog([like, saved], ["`like`", str(path)])
        return saved.with_catalog(replace(own.of_source(catalog), skipped=own.skipped))
