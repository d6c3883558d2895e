"""The masks of fused boxes: the weighted vote of their members' soft masks."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._native.threads import run_jobs
from ..detections.columns import offsets_of
from ..detections.masks import MASK, NONE, as_patches, from_flat, map_masks
from ..detections.painting import NO_LIMITS, average, pixel_windows

_MEMBERS_PER_JOB = 1024
_CELLS_PER_VALUE = 2
"""How much finer a fused patch is than the finest of its members, unless the image's own pixels are coarser."""
_PIECE_WEIGHT = 0.5
"""What a piece of a cut object counts, beside the heaviest one. It has no weight in the box."""


class Members(NamedTuple):
    """The input boxes that made some fused ones, sorted by those and then by falling weight."""

    owners: np.ndarray
    """The fused box of each."""
    rows: np.ndarray
    """Where each stands in the sources, laid end to end."""
    weights: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> Members:
        return Members(*(column[chosen] for column in self))


def _onto_fused_boxes(
    patches: np.ndarray, boxes: np.ndarray, weights: np.ndarray, firsts: np.ndarray, fused: np.ndarray
) -> np.ndarray:
    """`patches` moved together, as far as their mean box is from the fused one: sources without masks pull on that."""
    means = np.add.reduceat(boxes * weights[:, None], firsts) / np.add.reduceat(weights, firsts)[:, None]
    is_moved = (abs(means - fused) > 0.25).any(1) & (means[:, 2:] > means[:, :2]).all(1)
    is_moved &= (fused[:, 2:] > fused[:, :2]).all(1)
    if not is_moved.any():
        return patches
    matrices, means, fused = np.tile(np.eye(3), (len(fused), 1, 1)), means[is_moved], fused[is_moved]
    zooms, rows = (fused[:, 2:] - fused[:, :2]) / (means[:, 2:] - means[:, :2]), np.flatnonzero(is_moved)
    matrices[rows[:, None], [0, 1], [0, 1]], matrices[rows, :2, 2] = zooms, fused[:, :2] - zooms * means[:, :2]
    return map_masks(patches, matrices.repeat(np.diff(firsts, append=len(patches)), 0))


def _vote(
    patches: np.ndarray, boxes: np.ndarray, regions: np.ndarray | None, members: Members, fused: np.ndarray
) -> np.ndarray:
    """A mask for each of the `fused` boxes. The first three arguments have a row for each of `members`."""
    firsts = np.searchsorted(members.owners, np.arange(len(fused)))
    weights, limits = members.weights, np.tile(NO_LIMITS, (len(patches), 1))
    if regions is not None:
        # Where an object goes on past a tile, that tile's mask says nothing beyond its own box.
        is_cut = (fused[members.owners] - regions) * [-1, -1, 1, 1] > 0.5
        limits, is_joined = np.where(is_cut, boxes, limits), is_cut[firsts].any(1)
        is_piece = is_joined[members.owners] & (weights == 0)
        weights = np.where(is_piece, _PIECE_WEIGHT * weights[firsts][members.owners], weights)
        boxes = np.where(is_joined[members.owners, None], fused[members.owners], boxes)
    weights = np.maximum(weights, 1e-3)
    patches = _onto_fused_boxes(patches, boxes, weights, firsts, fused)
    lows, highs = (
        np.minimum.reduceat(patches["bounds"][:, :2], firsts),
        np.maximum.reduceat(patches["bounds"][:, 2:], firsts),
    )
    frames = pixel_windows(fused.clip(np.tile(lows, 2), np.tile(highs, 2)))  # A box may be far larger than its mask.
    sides = frames[:, 2:] - frames[:, :2]
    finest = np.minimum.reduceat(abs(patches["matrix"][:, :, :2]).sum(2), firsts)
    sizes = np.ceil(sides / np.maximum(1, finest / _CELLS_PER_VALUE)).astype(np.int64)
    values, starts = average(patches, weights, limits, np.append(firsts, len(patches)), frames, sizes)
    return from_flat(values, starts, sizes, frames)


def fused_masks(
    masks: np.ndarray, boxes: np.ndarray, regions: np.ndarray | None, members: Members, fused: np.ndarray
) -> np.ndarray:
    """One for each of the `[F, 4]` `fused` boxes, from the `masks` and `boxes` of all the sources.

    `regions` has the box that each one's source looked at, if any did not see the image whole. A fused box
    of which no member has a mask gets an empty one.
    """
    members = members.take(masks["kind"][members.rows] != NONE)
    owners, firsts, counts = np.unique(members.owners, return_index=True, return_counts=True)
    result, heaviest = np.zeros(len(fused), MASK), members.rows[firsts]
    is_alone = (counts == 1) & (boxes[heaviest] == fused[owners]).all(1)
    result[owners[is_alone]] = masks[heaviest[is_alone]]
    members, owners, counts = members.take(~is_alone.repeat(counts)), owners[~is_alone], counts[~is_alone]
    members, starts = members._replace(owners=np.arange(len(owners)).repeat(counts)), offsets_of(counts)

    def work(span: tuple[int, int]) -> None:
        own = members.take(slice(starts[span[0]], starts[span[1]]))
        rows, own = owners[slice(*span)], own._replace(owners=own.owners - span[0])
        seen = None if regions is None else regions[own.rows]
        result[rows] = _vote(as_patches(masks[own.rows]), boxes[own.rows], seen, own, fused[rows])

    cuts = np.flatnonzero(np.diff(starts[:-1] // _MEMBERS_PER_JOB)) + 1
    run_jobs(work, pairwise([0, *cuts.tolist(), len(owners)]) if len(owners) else ())
    return result
