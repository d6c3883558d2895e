"""A set's metadata: what it knows of its images and classes, apart from the boxes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from PIL import Image
from torch import Tensor

from ..formats.ids import Id
from ..formats.paths import File
from ..geometry import Size
from ..views import SingleView


class Lookup[Value](Protocol):
    """A value for each image, which may be made only when it is asked for."""

    def __getitem__(self, index: int, /) -> Value: ...


@dataclass(frozen=True)
class Picked[Value]:
    """Some `rows` of a `Lookup`."""

    whole: Lookup[Value]
    rows: Sequence[int]

    def __getitem__(self, index: int) -> Value:
        return self.whole[self.rows[index]]


@dataclass(frozen=True)
class Chained[Value]:
    """A `Lookup` of `n_first` values, and then another."""

    first: Lookup[Value]
    n_first: int
    second: Lookup[Value]

    def __getitem__(self, index: int) -> Value:
        return self.first[index] if index < self.n_first else self.second[index - self.n_first]


class Skipped(NamedTuple):
    """An image that a run left out."""

    item: object
    reason: str


def _pick[Value](values: list[Value] | None, rows: list[int]) -> list[Value] | None:
    return None if values is None else [values[row] for row in rows]


@dataclass(frozen=True)
class Catalog:
    """Every list of images is in the set's order. A field that an older pickle lacks has its default."""

    sizes: list[Size | None]
    items: list[object] | None = None
    image_ids: list[Id] | None = None
    vocab: list[str] | None = None
    category_ids: list[Id | None] | None = None
    """The data set's own id for each label."""
    known_labels: list[int] | None = None
    """The labels that the source could predict, if not all."""
    has_raw_ids: bool = False
    """Whether the labels are a file's category ids, read with no vocab to look them up in."""
    images: Lookup[Image.Image | Tensor] | None = None
    """Opens each image as the loader did. It holds the loader's transforms, so it is never pickled."""
    view: SingleView | None = None
    """The view that made an unfused source."""
    skipped: tuple[Skipped, ...] = ()
    files: list[File | None] | None = None
    """What was opened for each item, if that is not the item itself, as for the rows of a table."""
    turns: list[SingleView | None] | None = None
    """For a photo that was annotated on its stored pixels, what makes those upright. Results files are in them too."""
    zooms: list[float | None] | None = None
    """Each image's `Detections.zoom`."""

    def image_files(self) -> list[File | None] | None:
        """Each image's file, unless none is known."""
        if self.items is None:
            return None
        files = self.files or [item if isinstance(item, str | os.PathLike) else None for item in self.items]
        return files if any(files) or not files else None

    def of_source(self, shared: Catalog) -> Catalog:
        """`shared`, which is of the same images, with what this one knows of the source that made the boxes."""
        return replace(shared, known_labels=self.known_labels, view=self.view, zooms=self.zooms)

    def take(self, rows: list[int]) -> Catalog:
        images = None if self.images is None else Picked(self.images, rows)
        sizes, items, ids = [self.sizes[row] for row in rows], _pick(self.items, rows), _pick(self.image_ids, rows)
        return replace(
            self,
            sizes=sizes,
            items=items,
            image_ids=ids,
            images=images,
            files=_pick(self.files, rows),
            turns=_pick(self.turns, rows),
            zooms=_pick(self.zooms, rows),
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "images"}


class OfImages:
    """The base of the sets, which tell this of their `catalog`."""

    catalog: Catalog

    @property
    def items(self) -> list[object] | None:
        """What each image is, such as its file."""
        return self.catalog.items

    @property
    def skipped(self) -> list[object]:
        """The items that `errors='skip'` left out of this set."""
        return [one.item for one in self.catalog.skipped]

    @property
    def skip_reasons(self) -> list[str]:
        """What was wrong with each of `skipped`."""
        return [one.reason for one in self.catalog.skipped]


class Photo:
    """The way from one image's boxes to its pixels, which are opened only to draw on."""

    __slots__ = ("catalog", "index")

    def __init__(self, catalog: Catalog, index: int) -> None:
        self.catalog, self.index = catalog, index

    @property
    def file(self) -> File | None:
        files = self.catalog.files or self.catalog.items
        file = files[self.index] if files else None
        return file if isinstance(file, str | os.PathLike) else None

    def __reduce__(self) -> tuple[type, tuple[Catalog, int]]:
        return Photo, (Catalog([None], [self.file]), 0)  # Not the whole data set.
