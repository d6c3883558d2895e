"""From a batch of crops to the model's outputs: which views share a forward pass, and each one's map back."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapters.probe import probe
from ..adapters.spec import Adapter, InputSpec, InvalidOutput
from ..adapters.speedup import Speedup
from ..geometry import Size, Window, affine, size_of
from ..views import SingleView
from .crops import Crop, OpenImage
from .scaling import ScaledBatch, scale_batch
from .source import ImageSource, MappedImage

_CPU_PIXELS_PER_PASS = 1_400_000
"""A CPU gains nothing by a larger pass, whose layers only fall out of its cache."""


class ViewOutput[Output](NamedTuple):
    """What the model made of one input: a view of an image, or of a tile or window of it."""

    view_index: int
    output: Output
    """From the adapter's `split`, in the input's pixels."""
    to_original: np.ndarray
    """The `[3, 3]` map from the input's pixels to the original image's."""
    input_size: Size
    window: Window
    """The part of the original image that the input was made from. Whatever maps outside it is padding."""
    n_windows: int
    """How many inputs this view has for `window`. A model of one size may need several to see all of it."""


class _Job(NamedTuple):
    """One view of a scaled batch."""

    view_index: int
    scaled: ScaledBatch
    rows: slice
    """Which of its crops."""


class Passes[Output, Truth]:
    """The forward passes of one run over `n_images` of `source`.

    `spec` is the adapter's `input`, with whatever the user has said of it. They are to be run within `precision()`.
    """

    def __init__(
        self,
        adapter: Adapter[Output],
        spec: InputSpec,
        source: ImageSource[Truth],
        views: list[SingleView],
        precision: Callable[[], AbstractContextManager[object]],
        n_images: int,
    ) -> None:
        self.adapter, self.spec, self.source, self.views, self.n_images = adapter, spec, source, views, n_images
        self.precision, self.speedup = precision, Speedup(adapter.model)
        self.seconds = [0.0] * len(views)
        """What each view's passes take an image."""

    def batch_size(self, crop: Crop[Truth]) -> int:
        """How many crops like this one go through their views together."""
        if self.spec.batch_pixels and crop.tiling is None and any(view.tiling for view in self.views):
            return 1  # The outputs for its tiles would all wait for it.
        return self._capped(self.spec.batch_pixels, size_of(crop.prepared.pixels))

    def run(self, crops: list[Crop[Truth]]) -> Iterator[tuple[OpenImage[Truth], ViewOutput[Output] | Exception]]:
        """Each output for crops of one shape and tiling, with its image."""
        first = crops[0].prepared
        stack, kind = torch.stack([crop.prepared.pixels for crop in crops]), type(first.pixels)

        @cache
        def padding() -> Tensor:
            blank = torch.zeros(1, *stack.shape[1:], dtype=stack.dtype).as_subclass(kind)
            return self.spec.padding(self.source.to_input(blank, first.loader_size).pixels[..., :1, :1].nan_to_num())

        batch = self.source.to_input(stack.as_subclass(kind), first.loader_size)
        shifts = np.stack([affine(shift=crop.window[:2]) for crop in crops])
        from_batch = shifts @ np.linalg.inv(batch.matrix @ np.stack([crop.prepared.matrix for crop in crops]))
        for jobs in self._plan(batch, crops, padding):
            yield from self._run_pass(jobs, crops, from_batch)

    def _run_pass(
        self, jobs: list[_Job], crops: list[Crop[Truth]], from_batch: np.ndarray
    ) -> Iterator[tuple[OpenImage[Truth], ViewOutput[Output] | Exception]]:
        start = time.perf_counter()
        outputs, input_size = self._forward(jobs, crops)
        share = (time.perf_counter() - start) / (len(jobs) * self.n_images)
        for job in jobs:
            self.seconds[job.view_index] += share
        shown, size = crops[jobs[0].rows], size_of(jobs[0].scaled.pixels)
        maps = [
            from_batch[job.rows] @ (job.scaled.to_batch @ self.views[job.view_index].unorient(size)) for job in jobs
        ]
        for (job, crop), output, matrix in zip(itertools.product(jobs, shown), outputs, np.concatenate(maps)):
            if isinstance(output, InvalidOutput):
                place = f"{self.source.name(crop.image.index)} in the view '{self.views[job.view_index]}'"
                yield crop.image, ValueError(f"for {place}, {output}")
            else:
                seen = ViewOutput(job.view_index, output, matrix, input_size, crop.window, job.scaled.n_windows)
                yield crop.image, seen

    def _images_per_pass(self, images: Tensor) -> int:
        """At most the loader's batch size, which is what the user knows the model and the memory to take."""
        if not self.spec.takes_batches:
            return 1
        most = self.spec.batch_pixels or (_CPU_PIXELS_PER_PASS if images.is_cpu else None)
        return self._capped(most, size_of(images))

    def _capped(self, most_pixels: int | None, size: Size) -> int:
        return (
            max(1, min(self.source.batch_size, most_pixels // math.prod(size)))
            if most_pixels
            else self.source.batch_size
        )

    def _plan(
        self, batch: MappedImage[Tensor], crops: list[Crop[Truth]], padding: Callable[[], Tensor]
    ) -> Iterator[list[_Job]]:
        """The jobs of each forward pass. Flips use one resizing, and one pass where there is room."""
        self.spec = probe(self.adapter, self.spec, batch.pixels)
        alike: dict[tuple[float, bool], list[int]] = {}
        for index, view in enumerate(self.views):
            if view.tiling == crops[0].tiling:
                alike.setdefault((view.scale, view.rot90), []).append(index)
        for (scale, rot90), indices in alike.items():
            inputs = scale_batch(batch, scale, rot90, self.spec, padding)
            room = self._images_per_pass(inputs[0].pixels)
            for first in range(0, len(crops), room):
                rows = slice(first, first + room)
                jobs = [_Job(index, scaled, rows) for index in indices for scaled in inputs]
                per_pass = room // len(crops[rows])
                yield from (jobs[start : start + per_pass] for start in range(0, len(jobs), per_pass))

    def _input(self, jobs: list[_Job]) -> Tensor:
        pixels = [job.scaled.pixels[job.rows] for job in jobs]
        inputs = [self.views[job.view_index].orient(own) for job, own in zip(jobs, pixels)]
        # A copy even of a lone input, since a model may change its input in place and later views need it.
        return torch.cat(inputs) if len(jobs) > 1 or inputs[0] is pixels[0] else inputs[0].contiguous()

    def _forward(self, jobs: list[_Job], crops: list[Crop[Truth]]) -> tuple[Sequence[Output | InvalidOutput], Size]:
        """The output for each job and crop, and the size of their input."""
        images, shown = self._input(jobs), crops[jobs[0].rows]
        n_pixels = images[0, 0].numel() * self.n_images * shown[0].image.n_passes
        try:
            self.adapter.prepare(images)
            output = self.speedup.call(self.adapter.forward, images, n_pixels, lambda: self._input(jobs))
            return self.adapter.split(output, images), size_of(images)
        except Exception as error:
            names = list(dict.fromkeys(self.source.name(crop.image.index) for crop in shown))
            views = ", ".join(dict.fromkeys(f"'{self.views[job.view_index]}'" for job in jobs))
            more = f" and {len(names) - 4} more" * (len(names) > 4)
            error.add_note(f"The input was {list(images.shape)}: the view {views} of {', '.join(names[:4])}{more}.")
            if self.spec.takes_loader_size_only:
                error.add_note(
                    "The model is given the loader's size alone. Tell `detection_learner` the one that it takes, with "
                    "`fixed_size=640` or `(width, height)`, or its `stride`; or `Resize` to one."
                )
            raise
