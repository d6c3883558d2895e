"""The ways in which test-time augmentation looks at an image."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, overload

import numpy as np
from torch import Tensor

from .geometry import Size, affine, count_windows

MAX_VIEWS = 10_000
"""The most forward passes that one image may take."""
MAX_SCALE = 10
_FLIPS_OF_AXES = {"": [""], "h": ["", "h"], "v": ["", "v"], "hv": ["", "h", "v", "hv"], "vh": ["", "h", "v", "hv"]}

Tiling = tuple[Size, float]
"""The size of a view's tiles, and their overlap."""


def _check_type(name: str, value: object, kind: type, wanted: str) -> None:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise TypeError(f"`{name}` holds {value!r}; pass {wanted}")


def _as_tile(tile: int | Sequence[int]) -> int | Size:
    sides = list(tile) if isinstance(tile, tuple | list) and len(tile) == 2 else [tile]
    for side in sides:
        _check_type("tile", side, Integral, "a whole number of pixels, `(width, height)`, or None")
    width, height = int(sides[0]), int(sides[-1])  # type: ignore[arg-type]
    if min(width, height) < 1:
        raise ValueError(f"`tile` is {tile}; pass a positive number of pixels, or None")
    return width if width == height else (width, height)


@dataclass(frozen=True)
class SingleView:
    """One look at an image, and so one source for fusion.

    Args:
        flip: The axes to mirror: `''`, `'h'` (left to right), `'v'` (top to bottom) or `'hv'`.
        scale: The magnification, where 1 is the loader's own.
        rot90: Whether to turn the image a quarter, anticlockwise, after the flip.
        tile: Look at crops of this many original pixels, or of `(width, height)`, and not at the whole image.
        overlap: The least share of a tile's side that its neighbour covers too.
    """

    flip: str = ""
    scale: float = 1.0
    rot90: bool = False
    tile: int | Size | None = None
    overlap: float = 0.2

    def __post_init__(self) -> None:
        if self.flip not in ("", "h", "v", "hv"):
            raise ValueError(f"`flip` is {self.flip!r}; pass '', 'h', 'v' or 'hv'")
        _check_type("scales", self.scale, Real, "numbers, such as (0.8, 1, 1.2)")
        if not 0 < self.scale <= MAX_SCALE:
            raise ValueError(
                f"`scales` holds {self.scale}; a scale multiplies the loader's size, so keep it above 0 and at most "
                f"{MAX_SCALE}"
            )
        _check_type("rot90", self.rot90, bool, "True or False")
        if self.tile is not None:
            object.__setattr__(self, "tile", _as_tile(self.tile))
        _check_type("overlap", self.overlap, Real, "a number")
        if not 0 <= self.overlap < 1:
            raise ValueError(f"`overlap` is {self.overlap}; pass a share of the tile, from 0 to under 1")

    @property
    def tiling(self) -> Tiling | None:
        """How it cuts an image, unless it looks at the whole."""
        if self.tile is None:
            return None
        return self.tile if isinstance(self.tile, tuple) else (self.tile, self.tile), self.overlap

    def as_json(self) -> dict[str, object]:
        """The arguments that differ from their defaults, as plain values. `views=` takes a list of such dicts."""
        plain = {"scale": float(self.scale), "overlap": float(self.overlap)}
        values = vars(self) | plain | ({"tile": list(self.tile)} if isinstance(self.tile, tuple) else {})
        return {one.name: values[one.name] for one in fields(self) if values[one.name] != one.default}

    def orient(self, images: Tensor) -> Tensor:
        """Flip and turn `[..., H, W]` images."""
        if self.flip:
            images = images.flip([{"h": -1, "v": -2}[axis] for axis in self.flip])
        return images.rot90(1, (-2, -1)) if self.rot90 else images

    def unorient(self, size: Size) -> np.ndarray:
        """The map from the pixels of `orient(images)` back to those of `images`, which are of `size`."""
        (width, height), mirrored, upended = size, "h" in self.flip, "v" in self.flip
        unflip = affine((-1 if mirrored else 1, -1 if upended else 1), (width * mirrored, height * upended))
        return unflip @ np.array([[0, -1, width], [1, 0, 0], [0, 0, 1]]) if self.rot90 else unflip

    def turned_size(self, size: Size) -> Size:
        """The size of `orient(images)` for images of `size`, and the other way round."""
        return (size[1], size[0]) if self.rot90 else size

    def passes(self, size: Size) -> int:
        """The number of crops that this view takes of an image of `size`."""
        return 1 if self.tiling is None else count_windows(size, *self.tiling)

    def __str__(self) -> str:
        parts = [f"×{self.scale:g}", self.flip and f"{self.flip}-flip", self.rot90 and "rot90"]
        tile = "×".join(map(str, self.tile)) if isinstance(self.tile, tuple) else self.tile
        return " ".join(part for part in [*parts, tile and f"tiles of {tile}"] if part)


class Views(Sequence[SingleView]):
    """Every combination of some flips, scales and turns, as a sequence of `SingleView`s. The default is six views.

    Args:
        flips: The axes that may flip: `''`, `'h'`, `'v'` or `'hv'`. The unflipped image is always looked at.
        scales: The magnifications, where 1 is the loader's own.
        rot90: Whether to add each view turned a quarter. With `flips='hv'` that makes all eight symmetries.
        tile: Add each view on crops of this many original pixels, or of `(width, height)`, for small objects.
        overlap: The least share of a tile's side that its neighbour covers too.

    `Views(flips='', scales=(1,))` is plain inference.
    """

    def __init__(
        self,
        flips: str = "h",
        scales: float | Iterable[float] = (0.8, 1, 1.2),
        rot90: bool = False,
        tile: int | Size | None = None,
        overlap: float = 0.2,
    ) -> None:
        tile = None if tile is None else _as_tile(tile)
        _check_type("flips", flips, str, "'', 'h', 'v' or 'hv'")
        if flips not in _FLIPS_OF_AXES:
            raise ValueError(f"`flips` is {flips!r}; name the axes that may flip: '', 'h', 'v' or 'hv'")
        _check_type("rot90", rot90, bool, "True or False")
        scales = tuple(itertools.islice(scales, MAX_VIEWS + 1)) if isinstance(scales, Iterable) else (scales,)
        if not scales:
            raise ValueError("`scales` is empty; pass at least one, such as (1,)")
        self.flips, self.scales, self.rot90, self.tile, self.overlap = flips, scales, rot90, tile, overlap
        tiles, turns = dict.fromkeys([None, tile]), dict.fromkeys([False, rot90])
        if len(tiles) * len(scales) * len(turns) * len(_FLIPS_OF_AXES[flips]) > MAX_VIEWS:
            raise ValueError(f"`scales` makes over {MAX_VIEWS:,} views of an image; pass fewer scales")
        combinations = itertools.product(tiles, dict.fromkeys(scales), turns, _FLIPS_OF_AXES[flips])
        self._views = [SingleView(flip, scale, turn, side, overlap) for side, scale, turn, flip in combinations]

    def __len__(self) -> int:
        return len(self._views)

    @overload
    def __getitem__(self, index: int) -> SingleView: ...
    @overload
    def __getitem__(self, index: slice) -> list[SingleView]: ...
    def __getitem__(self, index: int | slice) -> SingleView | list[SingleView]:
        return self._views[index]

    def __repr__(self) -> str:
        tiling = "" if self.tile is None else f", tile={self.tile}, overlap={self.overlap}"
        return f"Views(flips={self.flips!r}, scales={self.scales}, rot90={self.rot90}{tiling})"


ViewsLike = int | SingleView | Iterable[SingleView | Mapping[str, object]] | None
"""What `views=` takes: a number of passes, views, or views as `SingleView.as_json` gives them."""

# Views gain most where they differ in both scale and flip, and where smaller scales balance larger ones.
_BEST_FEW = [
    [("", 1.0)],
    [("", 1.0), ("h", 1.0)],
    [("", 1.0), ("h", 0.8), ("h", 1.2)],
    [("", 1.0), ("h", 1.0), ("h", 0.8), ("", 1.2)],
    [("", 1.0), ("h", 0.8), ("h", 1.2), ("", 0.8), ("", 1.2)],
    [("", 1.0), ("h", 1.0), ("h", 0.8), ("", 1.2), ("", 0.8), ("h", 1.2)],
]
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def best_views(n_passes: int) -> list[SingleView]:
    """The views that gain most in `n_passes`, for a detector of which nothing is known. The first is the plain one."""
    if not 1 <= n_passes <= MAX_VIEWS:
        raise ValueError(f"`views` is {n_passes}; pass from 1 to {MAX_VIEWS:,} passes")
    pairs = _BEST_FEW[min(n_passes, len(_BEST_FEW)) - 1].copy()
    for step in range(1, 1 + n_passes - len(pairs)):  # Each further scale falls into the widest gap that is left.
        pairs.append(("h" * (step % 2), round(0.8 + 0.4 * (step * _GOLDEN_RATIO % 1), 3)))
    return [SingleView(flip, scale) for flip, scale in pairs]


def as_views(views: ViewsLike) -> list[SingleView]:
    """What a user passed as `views=`, as a list."""
    if views is None:
        return list(Views())
    if isinstance(views, Integral) and not isinstance(views, bool):
        return best_views(int(views))
    given = itertools.islice(views, MAX_VIEWS + 1) if isinstance(views, Iterable) else [views]
    listed: list[Any] = [SingleView(**view) if isinstance(view, Mapping) else view for view in given]  # type: ignore[arg-type]
    for view in listed:
        _check_type("views", view, SingleView, "a number of passes, `Views(...)` or a list of `SingleView`s")
    if not 0 < len(listed) <= MAX_VIEWS:
        raise ValueError(f"`views` holds {'too many' if listed else 'no'} views; pass from 1 to {MAX_VIEWS:,}")
    return listed


def count_passes(views: list[SingleView], size: Size) -> int:
    """The passes that an image of `size` takes. Tiles so small or so overlapping that they are absurd are refused."""
    total = sum(view.passes(size) for view in views)
    if total > MAX_VIEWS:
        worst = max(views, key=lambda view: view.passes(size))
        raise ValueError(
            f"`tile={worst.tile}` with `overlap={worst.overlap}` makes {total:,} views of a "
            f"{size[0]}×{size[1]} image, and the limit is {MAX_VIEWS:,}; use a larger `tile`, a smaller `overlap`, "
            "or fewer flips and scales"
        )
    return total
