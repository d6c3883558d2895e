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

from .._native import on_first_use
from .._native.threads import run_jobs
from ..geometry import Size, Window, windows
from ..views import SingleView
from .passes import ViewOutput
from .votes import AS_IS, Ballot, ClassScores, Vote, votes_of

_BLOCK_VALUES, _BLOCK_WIDTH, _LEAST_BLOCK_HEIGHT = 2**17, 512, 8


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
        self.widest = max(stop - start for start, stop in pairwise(self.xs))
        n_rows = max(_LEAST_BLOCK_HEIGHT, _BLOCK_VALUES // (self.widest * ballot.n_classes))
        self.ys = _edges((y for crop in crops for y in crop[1::2]), n_rows)
        self.n_left = np.zeros((len(self.ys) - 1, len(self.xs) - 1), np.int32)
        for crop in crops:
            self.n_left[self._blocks_of(crop)] += 1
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

        def work(row: int) -> None:
            buffers = np.empty((4, max(3, *(own.shape[1] for own in self.ballot.channels)), self.widest), np.float32)
            for column in np.flatnonzero(is_due[row]).tolist():
                self._count_block(rows.start + row, columns.start + column, votes, buffers)

        if is_due.any():
            run_jobs(work, np.flatnonzero(is_due.any(1)).tolist())

    def _count_block(self, row: int, column: int, votes: list[Vote], buffers: np.ndarray) -> None:
        (left, right), (top, bottom), ballot = self.xs[column : column + 2], self.ys[row : row + 2], self.ballot
        is_last, sums = not self.n_left[row, column], self.sums.pop((row, column), None)
        votes = votes + self.held if is_last else votes
        # The order of a lone vote's scores is that of its probabilities.
        is_lone = is_last and sums is None and len(votes) == 1
        needs_no_softmax = is_lone and ballot.thresholds is None and self.result.probabilities is None
        if sums is None:
            sums = np.zeros((ballot.n_classes, bottom - top, right - left), np.float32)
        for activation, *arrays, xs, ys in votes:
            self.kernels.add_vote(
                sums, left, top, buffers, AS_IS if needs_no_softmax else activation, *arrays, *xs, *ys
            )
        if is_last:
            self._decide(sums, (..., slice(top, bottom), slice(left, right)))
        else:
            self.sums[row, column] = sums

    def _decide(self, sums: np.ndarray, block: tuple) -> None:
        ballot, (mask, probabilities) = self.ballot, self.result
        if ballot.is_multilabel and ballot.thresholds is not None:
            np.greater(sums, ballot.thresholds[:, None, None], out=mask[block])
        else:
            favours = np.ones(len(sums), np.float32) if ballot.thresholds is None else 1 / ballot.thresholds
            best, picked = np.empty(sums[0].size, np.float32), np.empty(sums[0].size, np.int32)
            self.kernels.pick_classes(sums.reshape(len(sums), -1), ballot.candidates, favours, best, picked)
            mask[block] = picked.reshape(sums.shape[1:])
        if probabilities is not None:
            total = 1 if ballot.is_multilabel else sums.sum(0).clip(1e-30)
            np.clip(sums / total, 0, 1, out=probabilities[block])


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
