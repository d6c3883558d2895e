"""Many images' masks, each at its own size."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self, overload

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from ..detections import checks
from ..detections.alignment import order_like
from ..detections.catalog import Catalog, Chained, Lookup, OfImages, Photo, Picked
from ..detections.joining import join_catalogs
from ..detections.vocab import preview
from ..formats.mask_files import check_replaceable, mask_names, run_lengths, write_mask
from ..formats.masks import MaskFormat
from ..plotting.axes import Figsize, short_name
from ..plotting.class_maps import MaskPanel, show_class_maps
from ..tta.masks import mask_dtype
from .codes import Classes, Codes, as_class_spec, as_codes, indices_of, is_background, resolve_void
from .options import check_choice


class MaskClasses(NamedTuple):
    """What the values of masks mean."""

    n_classes: int
    codes: list[str] | None
    void: tuple[int, ...]
    is_multilabel: bool
    thresh: tuple[float, ...] | None = None
    """What binary or multi-label predictions were decided by."""
    mask_format: MaskFormat | None = None
    """How the data set stores them, if by colour or by ids of its own."""

    @property
    def names(self) -> list[str]:
        return self.codes or [*map(str, range(self.n_classes))]

    @property
    def has_threshold(self) -> bool:
        return self.is_multilabel or self.n_classes == 2

    @property
    def unpainted(self) -> set[int]:
        """Void and the background."""
        backgrounds = {index for index, name in enumerate(self.names) if is_background(name)}
        return {*self.void, *(backgrounds or [0] * (self.n_classes == 2 and not self.is_multilabel))}

    def files(self, folder: Path, name: str) -> list[Path]:
        """Where the mask of the image `name` is saved: in one file, or in one for each label."""
        if not self.is_multilabel:
            return [folder / f"{name}.png"]
        plain = [re.sub(r"[^\w -]", "_", label).strip() or "_" for label in self.names]
        are_distinct = len({label.casefold() for label in plain}) == len(plain)
        return [folder / (one if are_distinct else f"{index}_{one}") / f"{name}.png" for index, one in enumerate(plain)]

    def write(self, mask: np.ndarray, folder: Path, name: str) -> None:
        check_replaceable(files := self.files(folder, name))
        for file, plane in zip(files, mask.astype(bool, copy=False) if self.is_multilabel else [mask]):
            write_mask(file, plane, self.mask_format)


@dataclass(frozen=True)
class SavedMasks:
    """Masks that were written to a folder, and are read when they are asked for."""

    classes: MaskClasses
    folder: Path
    names: list[str]

    def __getitem__(self, index: int) -> np.ndarray:
        files, mask_format = self.classes.files(self.folder, self.names[index]), self.classes.mask_format
        if self.classes.is_multilabel:
            return np.stack([np.asarray(Image.open(file)) > 0 for file in files])
        mask = np.asarray(Image.open(files[0])) if mask_format is None else mask_format.read(files[0])
        return mask.astype(mask_dtype(self.classes.n_classes))


def check_distinct(names: Sequence[str], files: Sequence[object] | None) -> None:
    """Refuse names that two images share, on a file system that tells no case apart too."""
    images = {(name.casefold(), str(file or row)) for row, (name, file) in enumerate(zip(names, files or names))}
    if twice := [name for name, count in Counter(name for name, _ in images).items() if count > 1]:
        raise ValueError(f"two images would both be written as {twice[0]!r}; leave one out, or rename its file")


def _pick(values: Lookup[np.ndarray], rows: list[int]) -> Lookup[np.ndarray]:
    return [values[row] for row in rows] if isinstance(values, list) else Picked(values, rows)


class MaskSet(OfImages, Sequence[Tensor]):
    """A mask for each image, at the image's own size: `[H, W]` classes in uint8, or `[labels, H, W]` flags.

    Args:
        masks: Arrays or tensors, which are copied. Over 256 classes take int32.
        items: What each image is, such as its file.
        codes: The class names.
        void: The classes or the values that count for nothing. By default, classes named like "void".

    An integer index gives one mask, and a slice or a list gives a set. `+` joins two sets' images.
    """

    masks: Lookup[np.ndarray]
    classes: MaskClasses
    names: list[str]
    """What each image is called in files and tables: its file's stem, or else its position."""
    probs: list[Tensor] | None
    """Each image's `[classes, H, W]` float32 probabilities, if they were asked for."""

    def __init__(
        self,
        masks: Iterable[checks.Numbers],
        items: Iterable[object] | None = None,
        codes: Codes = None,
        void: Classes = None,
    ) -> None:
        arrays, names = [checks.as_array(mask, "masks") for mask in masks], as_codes(codes)
        is_multilabel = any(mask.ndim == 3 for mask in arrays)
        for row, mask in enumerate(arrays):
            if mask.ndim not in (2, 3) or mask.shape[:-2] != arrays[0].shape[:-2] or mask.dtype.kind == "f":
                raise ValueError(
                    f"mask {row} is {mask.dtype} of shape {list(mask.shape)}; pass [H, W] class indices for all the "
                    "images, or [labels, H, W] flags"
                )
        listed, skipped = None if items is None else list(items), resolve_void(as_class_spec(void, "void"), names)
        if listed is not None and len(listed) != len(arrays):
            raise ValueError(f"`items` has {len(listed)} entries, but there are {len(arrays)} masks; pass one for each")
        present = np.unique([value for mask in arrays for value in np.unique(mask)]).astype(int)
        highest = np.setdiff1d(present, skipped).max(initial=1)
        n_classes = len(arrays[0]) if is_multilabel else len(names or ()) or int(highest) + 1
        if highest >= (2 if is_multilabel else n_classes) or len(names or range(n_classes)) != n_classes:
            raise ValueError(
                f"the masks hold {highest} and have the shape {list(arrays[0].shape)}, which `codes` do not fit"
            )
        dtype = mask_dtype(present.max(initial=0) + 1) if present.min(initial=0) >= 0 else np.int32
        self.masks = [mask.astype(bool if is_multilabel and present.max() < 2 else dtype) for mask in arrays]
        self.catalog = Catalog([(mask.shape[-1], mask.shape[-2]) for mask in arrays], listed)
        self.classes, self.probs = MaskClasses(n_classes, names, skipped, is_multilabel), None
        self.names = mask_names(self.catalog.image_files() or [None] * len(arrays))

    @classmethod
    def wrap(
        cls,
        masks: Lookup[np.ndarray],
        catalog: Catalog,
        classes: MaskClasses,
        names: list[str],
        probs: list[Tensor] | None = None,
    ) -> Self:
        """Hold masks that are known to be valid, with no copy and no check."""
        self = cls.__new__(cls)
        self.masks, self.catalog, self.classes, self.names, self.probs = masks, catalog, classes, names, probs
        return self

    @property
    def codes(self) -> list[str] | None:
        """The class names."""
        return self.classes.codes

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | Tensor) -> Self: ...
    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | Tensor) -> Tensor | Self:
        rows = checks.as_positions(index, len(self))
        if not isinstance(rows, list):
            return torch.from_numpy(self.masks[range(len(self))[rows]])
        probs = self.probs and [self.probs[row] for row in rows]
        return self.wrap(
            _pick(self.masks, rows), self.catalog.take(rows), self.classes, [self.names[row] for row in rows], probs
        )

    def __add__(self, other: MaskSet) -> Self:
        if not isinstance(other, MaskSet):
            return NotImplemented
        if self.classes[:4] != other.classes[:4]:
            mine, theirs = (
                f"{preview(one.names, 12)} with the void {list(one.void)}" for one in (self.classes, other.classes)
            )
            raise ValueError(f"the sets' classes differ: one has {mine}, and the other {theirs}")
        catalog, masks = join_catalogs(self.catalog, other.catalog), Chained(self.masks, len(self), other.masks)
        probs = None if self.probs is None or other.probs is None else self.probs + other.probs
        names = mask_names(catalog.image_files() or [None] * len(catalog.sizes))
        return self.wrap(masks, catalog, self.classes, names, probs)

    def __radd__(self, other: int) -> Self:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    def __repr__(self) -> str:
        skipped = f", {len(self.skipped)} skipped" if self.skipped else ""
        kind = "labels" if self.classes.is_multilabel else "classes"
        return f"MaskSet({len(self)} images, {self.classes.n_classes} {kind}{skipped})"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write each mask to `folder`, as a PNG with its image's stem, which `ClassMaskBlock` reads back.

        It holds class indices, or the `colors` or `ids` of the learner's block. Several labels get a subfolder each,
        with masks of 0 and 255. No file is replaced but one that was saved from here.
        """
        check_distinct(self.names, self.catalog.image_files())
        check_replaceable(file for name in self.names for file in self.classes.files(Path(folder), name))
        for row, name in enumerate(self.names):
            self.classes.write(self.masks[row], Path(folder), name)

    def to_rle(self, classes: Classes = None, order: Literal["F", "C"] = "F") -> pd.DataFrame:
        """Kaggle's run-length strings, in a row of `image`, `class` and `rle` for each image and class.

        Args:
            classes: Those to encode, by name or index. By default, all but void and the background.
            order: `'F'` numbers the pixels from 1 down each column, as most competitions do; `'C'` along each row.
        """
        check_choice("order", order, ("F", "C"))
        check_distinct(self.names, self.catalog.image_files())
        spec, names = as_class_spec(classes, "classes"), self.classes.names
        every = [index for index in range(len(names)) if index not in self.classes.unpainted]
        chosen = every if spec is None else indices_of(spec, self.codes, "classes")
        if strays := [index for index in chosen if not 0 <= index < len(names)]:
            raise ValueError(f"`classes` holds {strays[0]}, but the classes go from 0 to {len(names) - 1}")
        rows = []
        for row, image in enumerate(self.names):
            mask = self.masks[row]
            if self.classes.is_multilabel:
                texts = [run_lengths(mask[index], [1], order)[0] for index in chosen]
            else:
                texts = run_lengths(mask, chosen, order)
            rows += [(image, names[index], text) for index, text in zip(chosen, texts)]
        return pd.DataFrame(rows, columns=["image", "class", "rle"])

    def in_order_of(self, other: MaskSet) -> Self:
        """This set in the order of `other`, which must be of the same images."""
        if len(self) != len(other):
            raise ValueError(f"one set has {len(self)} masks and the other {len(other)}; give them the same images")
        files, wanted = self.catalog.image_files(), other.catalog.image_files()
        if files is None or wanted is None or files == wanted:
            return self
        if (order := order_like(self.catalog, other.catalog)) is None:
            mine, theirs = next(pair for pair in zip(files, wanted) if pair[0] != pair[1])
            raise ValueError(f"the sets are of different images, such as {mine} in one and {theirs} in the other")
        return self[order]

    def show(
        self,
        targs: MaskSet | None = None,
        max_n: int = 9,
        ncols: int | None = None,
        figsize: Figsize = None,
        alpha: float = 0.55,
    ) -> None:
        """Draw the first masks over their images.

        Args:
            targs: The true masks, to draw beside the predicted ones.
            max_n: The number of images.
            alpha: How opaque the masks are, from 0 to 1.
        """
        columns = {"": self} if targs is None else {"prediction": self, "truth": targs.in_order_of(self)}
        panels = [
            MaskPanel(
                Photo(self.catalog, row),
                own.masks[row],
                {index: name for index, name in enumerate(own.classes.names) if index not in own.classes.unpainted},
                f"{short_name(self.names[row])} {title}".strip(),
            )
            for row in range(min(max_n, len(self)))
            for title, own in columns.items()
        ]
        show_class_maps(panels, ncols or (None if targs is None else min(4, len(panels))), figsize, alpha)
