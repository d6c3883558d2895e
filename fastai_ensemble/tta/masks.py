"""The reducer for class maps: the mean probability of each class at each pixel of the original image.

The image is cut into blocks that fit a core's cache, and that no tile's border crosses. A block is decided as soon as
its last vote is in, so sums are kept only where tiles have yet to overlap.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from .._native import on_first_use
from .._native.threads import run_between_passes
from ..geometry import Size, Window, windows
from ..views import SingleView
from .passes import ViewOutput
from .votes import UNOPPOSED, Ballot, ClassScores, Vote, votes_of

_BLOCK_VALUES, _BLOCK_WIDTH, _LEAST_BLOCK_HEIGHT = 2**18, 512, 4
_LEAST_VALUES_PER_JOB = 2**19
_SKEW = 16
"""Keeps a buffer's rows from falling into the same sets of the cache."""


class ClassMap(NamedTuple):
    """One image's result."""

    mask: np.ndarray
    """`[H, W]` classes, or `[labels, H, W]` flags."""
    probabilities: np.ndarray | None
    """`[classes, H, W]` float32, if they were asked for."""


def mask_dtype(n_classes: int) -> type[np.integer]:
    return np.uint8 if n_classes <= 256 else np.int32


def _edges(borders: Iterable[int], longest: int) -> list[int]:
    """`borders`, and more between those that are over `longest` apart."""
    edges = [0]
    for start, stop in pairwise(sorted(set(borders))):
        n = math.ceil((stop - start) / longest)
        edges += [start + (stop - start) * step // n for step in range(1, n + 1)]
    return edges


class _Canvas:
    """The blocks of one image, which is covered by `crops`: each view's tiles, or the whole."""

    def __init__(self, size: Size, crops: list[Window], ballot: Ballot, keeps_probabilities: bool) -> None:
        self.ballot, self.kernels, (width, height) = ballot, on_first_use("tta.mask_kernels"), size
        self.xs = _edges((x for crop in crops for x in crop[0::2]), _BLOCK_WIDTH)
        widest = max(stop - start for start, stop in pairwise(self.xs))
        n_rows = max(_LEAST_BLOCK_HEIGHT, _BLOCK_VALUES // (widest * ballot.n_classes))
        self.ys = _edges((y for crop in crops for y in crop[1::2]), n_rows)
        self.n_left = np.zeros((len(self.ys) - 1, len(self.xs) - 1), np.int32)
        for crop in crops:
            self.n_left[self._blocks_of(crop)] += 1
        self.buffer_shape = max(own.shape[1] for own in ballot.channels) + 3, widest * min(n_rows, height) + _SKEW
        self.buffers: dict[int, np.ndarray] = {}
        self.needs_only_ranks = ballot.thresholds is None and not keeps_probabilities
        self.favours = np.ones(ballot.n_classes, np.float32) if ballot.thresholds is None else 1 / ballot.thresholds
        self.sums: dict[tuple[int, int], np.ndarray] = {}
        self.held: list[Vote] = []
        """Votes on the whole image, which are read only as each block is decided: they may be far smaller than sums."""
        shape = ballot.n_classes, height, width
        mask = np.empty(shape, bool) if ballot.is_multilabel else np.empty(shape[1:], mask_dtype(ballot.n_classes))
        self.result = ClassMap(mask, np.empty(shape, np.float32) if keeps_probabilities else None)
        self.bytes_of_sums, self.whole = 4 * math.prod(shape), (0, 0, *size)

    def _blocks_of(self, window: Window) -> tuple[slice, slice]:
        rows, columns = (
            slice(*(bisect_left(edges, edge) for edge in window[axis::2]))
            for axis, edges in ((1, self.ys), (0, self.xs))
        )
        return rows, columns

    def count(self, votes: list[Vote], window: Window) -> None:
        """Take in one view of `window`, and decide the blocks that waited only for it."""
        rows, columns = self._blocks_of(window)
        was_open = self.n_left[rows, columns] > 0
        self.n_left[rows, columns] -= 1
        if window == self.whole:
            votes, self.held = [], self.held + votes
            if len(self.held) > 2 and sum(vote.scores.nbytes for vote in self.held) > 2 * self.bytes_of_sums:
                votes, self.held = self.held, []
        is_due = was_open if votes else self.n_left[rows, columns] == 0

        due = [(rows.start + row, columns.start + column) for row, column in np.argwhere(is_due).tolist()]
        n_values = (window[2] - window[0]) * (window[3] - window[1]) * self.ballot.n_classes * len(votes + self.held)
        n_jobs = min(torch.get_num_threads(), len(due), 1 + n_values // _LEAST_VALUES_PER_JOB)

        def work(job: int) -> None:
            if job not in self.buffers:
                self.buffers[job] = np.zeros(self.buffer_shape, np.float32)
            for row, column in due[job * len(due) // n_jobs : (job + 1) * len(due) // n_jobs]:
                self._count_block(row, column, votes, self.buffers[job])

        run_between_passes(work, range(n_jobs))

    def _count_block(self, row: int, column: int, votes: list[Vote], buffer: np.ndarray) -> None:
        block, ballot = (self.xs[column], self.ys[row], self.xs[column + 1], self.ys[row + 1]), self.ballot
        is_last, sums = not self.n_left[row, column], self.sums.pop((row, column), None)
        votes = votes + self.held if is_last else votes
        is_unopposed = is_last and sums is None and len(votes) == 1 and self.needs_only_ranks
        if sums is None:
            shape = ballot.n_classes, (block[2] - block[0]) * (block[3] - block[1])
            sums = (np.empty if is_unopposed else np.zeros)(shape, np.float32)
        for vote in votes:
            self.kernels.add_vote(sums, block, buffer, UNOPPOSED if is_unopposed else vote.activation, *vote[1:])
        if is_last:
            self._decide(sums, block, buffer)
        else:
            self.sums[row, column] = sums

    def _decide(self, sums: np.ndarray, block: Window, buffer: np.ndarray) -> None:
        ballot, (mask, probabilities), (left, top, right, bottom) = self.ballot, self.result, block
        planes = sums.reshape(-1, bottom - top, right - left)
        if ballot.is_multilabel and ballot.thresholds is not None:
            np.greater(planes, ballot.thresholds[:, None, None], out=mask[:, top:bottom, left:right])
        else:
            picked = np.empty(planes.shape[1:], np.int32)
            self.kernels.pick_classes(sums, ballot.candidates, self.favours, buffer[0], picked.ravel())
            mask[top:bottom, left:right] = picked
        if probabilities is not None:
            total = 1 if ballot.is_multilabel else planes.sum(0).clip(1e-30)
            np.clip(planes / total, 0, 1, out=probabilities[:, top:bottom, left:right])


class MaskReducer:
    """Averages the views of each of several models. `get_ballot` gives `None` until all have shown their channels.

    If `keeps_probabilities` is `None`, they are kept only of two classes or several labels.
    """

    def __init__(
        self,
        size: Size,
        views: list[list[SingleView]],
        get_ballot: Callable[[], Ballot | None],
        keeps_probabilities: bool | None,
    ) -> None:
        self.size, self.views, self.get_ballot, self.keeps_probabilities = size, views, get_ballot, keeps_probabilities
        self.waiting: dict[tuple[int, int, Window], list[ViewOutput[ClassScores]]] = {}
        self.canvas: _Canvas | None = None

    def _new_canvas(self, ballot: Ballot) -> _Canvas:
        tilings = (view.tiling or (self.size, 0) for own in self.views for view in own)
        crops = [crop for tiling in tilings for crop in windows(self.size, *tiling)]
        keeps = self.keeps_probabilities
        return _Canvas(
            self.size, crops, ballot, ballot.is_multilabel or ballot.n_classes == 2 if keeps is None else keeps
        )

    def add(self, seen: ViewOutput[ClassScores]) -> None:
        self.waiting.setdefault((seen.output.member, seen.view_index, seen.window), []).append(seen)
        if (ballot := self.get_ballot()) is None:
            return
        self.canvas = self.canvas or self._new_canvas(ballot)
        for member, view, window in [key for key, parts in self.waiting.items() if len(parts) == parts[0].n_windows]:
            parts = self.waiting.pop((member, view, window))
            self.canvas.count(votes_of(parts, self.views[member][view], self.size, ballot), window)

    def finish(self) -> ClassMap:
        if self.canvas is None or self.canvas.n_left.any():
            raise RuntimeError("some views of the image never came in")
        return self.canvas.result
