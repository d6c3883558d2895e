"""Running each view through the detector, and bringing its boxes back to the original pixels."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapters import Detector
from ..detections import Detections, DetectionSet
from ..detections.single import Columns
from ..fusion import fuse
from ..geometry import Size, affine, map_boxes
from ..modes import modes_restored
from ..views import SingleView
from .canvas import Canvas, SizeRule, make_canvases
from .frames import Frame, ImageResult, batch_alike, read_frames, tiling_of
from .source import ImageSource, Picture, size_of

_MULTIPLES = (1, 32, 128)
"""What the sides of the input may have to be a multiple of, from the least demanding model to the most."""
_SIZE_ERRORS = (RuntimeError, ValueError, AssertionError)


class _Job(NamedTuple):
    """One view of one canvas of a batch of frames."""

    view_index: int
    canvas: Canvas


class _SizeRefused(Exception):
    """The model fails on a size that is not the loader's."""


class ViewRunner:
    """Gives what `detector` finds in each of `views` of the images of `source`.

    No model says which input sizes it accepts. The runner starts with any, and where the model refuses one, it
    goes on with padded sizes, and at last with the loader's own size alone.
    """

    def __init__(self, detector: Detector, source: ImageSource, views: list[SingleView]) -> None:
        self.detector, self.source, self.views = detector, source, views
        self._refusals = 0

    def run(self, indices: Iterable[int]) -> tuple[list[list[Detections]], list[Detections | None]]:
        """For each image of `indices`, its detections in each view, and its truth."""
        results: list[ImageResult] = []
        frames: Any = read_frames(self.source, indices, self.views, results)
        with modes_restored(self.detector.model), torch.no_grad(), closing(frames):
            self.detector.model.eval()
            for batch in batch_alike(frames, self.source.batch_size):
                for frame, view_index, piece in self._run_batch(batch):
                    frame.result.pieces[view_index].append(piece)
        found = [[_merge(pieces, result.size) for pieces in result.pieces] for result in results]
        return found, [result.truth for result in results]

    def _run_batch(self, frames: list[Frame]) -> list[tuple[Frame, int, Detections]]:
        stack, nominal = torch.stack([frame.picture.pixels for frame in frames]), frames[0].picture.nominal
        kind = type(frames[0].picture.pixels)

        @cache
        def black() -> Tensor:
            blank = torch.zeros(1, *stack.shape[1:], dtype=stack.dtype).as_subclass(kind)
            return self.source.to_input(blank, nominal).pixels[..., :1, :1].nan_to_num()

        batch = self.source.to_input(stack.as_subclass(kind), nominal)
        shifts = np.stack([affine(shift=frame.window[:2]) for frame in frames])
        to_original = shifts @ np.linalg.inv(batch.matrix @ np.stack([frame.picture.matrix for frame in frames]))
        while True:
            try:
                return [
                    found
                    for jobs in self._group_jobs(batch, frames, black)
                    for found in self._run_jobs(jobs, frames, to_original, batch.nominal)
                ]
            except _SizeRefused:
                self._refusals += 1

    def _size_rule(self, nominal: Size, rot90: bool) -> SizeRule:
        if self.detector.fixed_size is None and self._refusals < len(_MULTIPLES):
            return SizeRule(_MULTIPLES[self._refusals])
        width, height = self.detector.fixed_size or nominal
        return SizeRule(fixed=(height, width) if rot90 else (width, height))

    def _group_jobs(self, batch: Picture, frames: list[Frame], black: Any) -> Iterator[list[_Job]]:
        """The jobs of each forward pass. Flips share one resizing, and one pass where the batch has room."""
        alike: dict[tuple[float, bool], list[int]] = {}
        for index, view in enumerate(self.views):
            if tiling_of(view) == frames[0].tiling:
                alike.setdefault((view.scale, view.rot90), []).append(index)
        zoom, per_pass = self.detector.zoom(batch.nominal), self.source.batch_size // len(frames)
        for (scale, rot90), indices in alike.items():
            canvases = make_canvases(batch.pixels, zoom, scale, self._size_rule(batch.nominal, rot90), black)
            jobs = [_Job(index, canvas) for index in indices for canvas in canvases]
            yield from (jobs[start : start + per_pass] for start in range(0, len(jobs), per_pass))

    def _detect(self, images: Tensor, nominal: Size) -> DetectionSet:
        try:
            output = self.detector.forward(images)
        except _SIZE_ERRORS as error:
            if isinstance(error, torch.OutOfMemoryError) or self._size_rule(nominal, False).fixed is not None:
                raise
            try:
                self.detector.forward(images)
            except _SIZE_ERRORS:
                raise _SizeRefused from error
            raise  # A failure that does not repeat is not about the size.
        return self.detector.decode(output, images)

    def _run_jobs(
        self, jobs: list[_Job], frames: list[Frame], to_original: np.ndarray, nominal: Size
    ) -> Iterator[tuple[Frame, int, Detections]]:
        inputs = [self.views[job.view_index].orient(job.canvas.pixels) for job in jobs]
        # A copy even of a lone input, since a model may change its input in place and later views share it.
        images = torch.cat(inputs) if len(jobs) > 1 or inputs[0] is jobs[0].canvas.pixels else inputs[0].contiguous()
        found = self._detect(images, nominal)

        size = size_of(jobs[0].canvas.pixels)
        matrices = np.concatenate(
            [to_original @ job.canvas.to_batch @ self.views[job.view_index].unorient(size) for job in jobs]
        )
        limits = np.array([frame.window for frame in frames] * len(jobs), np.float64)
        if not jobs[0].canvas.is_whole:
            limits = _clip(map_boxes(np.array([[0, 0, *size_of(images)]] * len(limits)), matrices), limits)
        rows = found.image_of_each_box()
        boxes = _clip(map_boxes(found.columns.boxes, matrices[rows]), limits[rows]).astype(np.float32)
        scores: Any = found.columns.scores
        order = np.lexsort((-scores, rows))
        order = order[(boxes[order, 2:] > boxes[order, :2]).all(1)]  # What lay in the padding has no area left.
        columns = Columns(boxes, scores, found.columns.labels).take(order)
        starts = np.searchsorted(rows[order], np.arange(len(limits) + 1)).tolist()
        regions = limits.astype(np.float32)
        for row, (job, frame) in enumerate(itertools.product(jobs, frames)):
            piece = columns.take(slice(starts[row], starts[row + 1]))
            yield frame, job.view_index, Detections.wrap(piece, frame.result.size, regions[row : row + 1])


def _clip(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(boxes, limits[:, [0, 1, 0, 1]]), limits[:, [2, 3, 2, 3]])


def _merge(pieces: list[Detections], size: Size) -> Detections:
    """The crops of one view as one source, in which an object that several crops saw stands once."""
    if len(pieces) == 1:
        return Detections.wrap(pieces[0].columns, size)
    merged = fuse(pieces, reach=0, decay=0)  # Runners-up and decay are left to the fusion of the views.
    return Detections.wrap(merged.columns, size, merged.region_array)
