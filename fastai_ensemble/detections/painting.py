"""From masks in their compact forms to pixels: cropped, dense or run-length encoded."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from .._native import on_first_use
from ..formats.coco_masks import RunLengths
from ..geometry import Size
from .columns import offsets_of
from .masks import PATCH, POLYGONS, as_patches, draw_polygons, is_as_read

Crop = tuple[int, int, np.ndarray]
"""The left, the top and the `[h, w]` flags of a box that holds a mask."""
NO_LIMITS = np.array([-np.inf, -np.inf, np.inf, np.inf])
_MASKS_AT_ONCE, _PIXELS_AT_ONCE = 256, 2**24


def average(
    patches: np.ndarray,
    weights: np.ndarray,
    limits: np.ndarray,
    groups: np.ndarray,
    frames: np.ndarray,
    sizes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of each run of `patches` between `groups`, on a grid of its `sizes` over its `frames`.

    A patch has no say outside its box of `limits`. Returns the grids' bytes end to end, and where each starts.
    """
    kernels, sizes = on_first_use("detections.mask_kernels"), sizes.astype(np.int64)
    own_sizes, n_cells = patches["size"].astype(np.int64), sizes[:, 0] * sizes[:, 1]
    starts, out_starts = offsets_of(own_sizes[:, 0] * own_sizes[:, 1]), offsets_of(n_cells)
    values, out = np.frombuffer(b"".join(patches["data"].tolist()), np.uint8), np.empty(out_starts[-1], np.uint8)
    matrices, bounds, weights, limits, frames = (
        np.array(one, np.float64, order="C") for one in (patches["matrix"], patches["bounds"], weights, limits, frames)
    )
    side = sizes.max(initial=0)
    buffers = (
        np.empty((2, n_cells.max(initial=0)), np.float32),
        np.empty((2, 2, side), np.uint32),
        np.empty((2, 2, side), np.float32),
    )
    members = values, starts, own_sizes, matrices, bounds, patches["logit_step"].copy(), weights, limits
    kernels.average_patches(*members, groups, frames, np.ascontiguousarray(sizes), out_starts, out, *buffers)
    return out, out_starts


def pixel_windows(boxes: np.ndarray) -> np.ndarray:
    """The whole pixels that `[N, 4]` boxes touch."""
    return np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(np.int64)


def crops_of(masks: np.ndarray, sizes: Size | np.ndarray) -> Iterator[Crop]:
    """Each mask within its image, for one size or `[N, 2]` of them. Only a few are held at a time."""
    extents = np.tile(np.broadcast_to(sizes, (len(masks), 2)), 2)
    for first in range(0, len(masks), _MASKS_AT_ONCE):
        patches = as_patches(masks[first : first + _MASKS_AT_ONCE])
        windows = pixel_windows(patches["bounds"]).clip(0, extents[first : first + _MASKS_AT_ONCE])
        sides = windows[:, 2:] - windows[:, :2]
        cuts = np.flatnonzero(np.diff(sides.prod(1).cumsum() // _PIXELS_AT_ONCE)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(patches)]):
            rows, n = slice(start, stop), stop - start
            limits = np.broadcast_to(NO_LIMITS, (n, 4))
            values, starts = average(patches[rows], np.ones(n), limits, np.arange(n + 1), windows[rows], sides[rows])
            flags = values > 127
            for (left, top, right, bottom), at in zip(windows[rows].tolist(), starts.tolist()):
                width, height = right - left, bottom - top
                yield left, top, flags[at : at + width * height].reshape(height, width)


def dense(masks: np.ndarray, size: Size) -> np.ndarray:
    """`[N, H, W]` flags."""
    planes = np.zeros((len(masks), size[1], size[0]), bool)
    for plane, (left, top, flags) in zip(planes, crops_of(masks, size)):
        plane[top : top + len(flags), left : left + flags.shape[1]] = flags
    return planes


def run_lengths(masks: np.ndarray, sizes: Sequence[Size]) -> list[RunLengths]:
    """Each mask in an image of its size. A file's own come out as pycocotools would read them."""
    known: list[RunLengths | None] = [None] * len(masks)
    for row in np.flatnonzero(masks["kind"] > PATCH).tolist():
        mask, size = masks[row], sizes[row]
        known[row] = (
            draw_polygons(mask, size) if mask["kind"] == POLYGONS else mask["data"] if is_as_read(mask, size) else None
        )
    others = [row for row, one in enumerate(known) if one is None]
    crops = crops_of(masks[others], np.array([sizes[row] for row in others], np.int64).reshape(-1, 2))
    return [own or RunLengths.of_crop(*next(crops), size) for own, size in zip(known, sizes)]
