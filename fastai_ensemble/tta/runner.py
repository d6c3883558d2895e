"""The one path from image to result: crop, scale and flip, call the model, and hand each output to a reducer."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..adapters.probe import probe
from ..adapters.spec import Adapter, InputSpec, InvalidOutput
from ..geometry import Size, Window, affine
from ..modes import modes_restored
from ..views import SingleView
from .crops import Crop, Failure, OpenImage, Truth, batch_alike, read_crops, tiling_of
from .scaling import ScaledBatch, scale_batch
from .source import ImageSource, MappedImage, size_of

Output = TypeVar("Output")
Result = TypeVar("Result", covariant=True)


class ViewOutput(NamedTuple, Generic[Output]):
    """What the model made of one input: a view of an image, or of a tile or window of it."""

    view_index: int
    output: Output
    """From the adapter's `split`, in the input's pixels."""
    to_original: np.ndarray
    """The `[3, 3]` map from the input's pixels to the original image's."""
    input_size: Size
    window: Window
    """The part of the original image that the input was made from. Whatever maps outside it is padding."""
    is_whole: bool
    """Whether the input shows all of `window`, which a model of one size may need several for."""


class Reducer(Protocol[Output, Result]):
    """Makes one image's result from its views. It is all that knows the task."""

    def add(self, seen: ViewOutput[Output]) -> None:
        """Take in one output. They come in no fixed order."""

    def finish(self) -> Result:
        """The result, once the last output is in."""


class Finished(NamedTuple, Generic[Result, Truth]):
    position: int
    """The image's place among the indices of the run."""
    size: Size
    result: Result
    truth: Truth | None


class _Job(NamedTuple):
    """One view of a scaled batch."""

    view_index: int
    scaled: ScaledBatch


class Runner(Generic[Output, Result, Truth]):
    """Runs `views` of the images of `source` through a model, with a `new_reducer(size)` for each image.

    `spec` is the adapter's `input`, with whatever the user has said of it.
    """

    def __init__(
        self,
        adapter: Adapter[Output],
        spec: InputSpec,
        source: ImageSource[Truth],
        views: list[SingleView],
        new_reducer: Callable[[Size], Reducer[Output, Result]],
    ) -> None:
        self.adapter, self.source, self.views, self.new_reducer = adapter, source, views, new_reducer
        self.spec = spec

    def run(
        self, indices: Iterable[int], on_result: Callable[[Finished[Result, Truth]], None], skips_failures: bool = False
    ) -> list[Failure]:
        """Call `on_result` for each image as soon as its last view is in, which is not in their order.

        Returns the images that failed. Unless it `skips_failures`, it reads no more after the first, and finishes
        those that it has read.
        """
        failures: list[Failure] = []
        reducers: dict[OpenImage[Truth], Reducer[Output, Result]] = {}

        def until_failure(read: Iterable[Crop[Truth] | Failure]) -> Iterator[Crop[Truth]]:
            for crop in read:
                if isinstance(crop, Failure):
                    failures.append(crop)
                if failures and not skips_failures:
                    return
                if isinstance(crop, Crop) and not crop.image.has_failed:
                    yield crop

        model = self.adapter.model
        with modes_restored(model), torch.no_grad(), closing(read_crops(self.source, indices, self.views)) as read:
            model.eval()
            for crops in batch_alike(until_failure(read), self.source.batch_size):
                for image, seen in self._run_batch(crops):
                    if image.has_failed:
                        continue
                    if isinstance(seen, Exception):
                        image.has_failed = True
                        failures.append(Failure(image.position, seen))
                        reducers.pop(image, None)
                        continue
                    if image not in reducers:
                        reducers[image] = self.new_reducer(image.size)
                    reducers[image].add(seen)
                for image in (crop.image for crop in crops):
                    image.n_crops_left -= 1
                    if not image.n_crops_left and not image.has_failed:
                        on_result(Finished(image.position, image.size, reducers.pop(image).finish(), image.truth))
        return sorted(failures, key=lambda failure: failure.position)

    def _run_batch(self, crops: list[Crop[Truth]]) -> Iterator[tuple[OpenImage[Truth], ViewOutput[Output] | Exception]]:
        first = crops[0].prepared
        stack, kind = torch.stack([crop.prepared.pixels for crop in crops]), type(first.pixels)

        @cache
        def black() -> Tensor:
            blank = torch.zeros(1, *stack.shape[1:], dtype=stack.dtype).as_subclass(kind)
            pixel = self.source.to_input(blank, first.loader_size).pixels[..., :1, :1].nan_to_num()
            return torch.zeros_like(pixel) if self.spec.pads_with_mean else pixel

        batch = self.source.to_input(stack.as_subclass(kind), first.loader_size)
        shifts = np.stack([affine(shift=crop.window[:2]) for crop in crops])
        from_batch = shifts @ np.linalg.inv(batch.matrix @ np.stack([crop.prepared.matrix for crop in crops]))
        for jobs in self._passes(batch, crops, black):
            outputs, input_size = self._forward(jobs, crops)
            size = size_of(jobs[0].scaled.pixels)
            maps = [from_batch @ (job.scaled.to_batch @ self.views[job.view_index].unorient(size)) for job in jobs]
            for (job, crop), output, matrix in zip(itertools.product(jobs, crops), outputs, np.concatenate(maps)):
                if isinstance(output, InvalidOutput):
                    place = f"{self.source.name(crop.image.index)} in the view '{self.views[job.view_index]}'"
                    yield crop.image, ValueError(f"for {place}, {output}")
                else:
                    yield (
                        crop.image,
                        ViewOutput(job.view_index, output, matrix, input_size, crop.window, job.scaled.is_whole),
                    )

    def _passes(
        self, batch: MappedImage[Tensor], crops: list[Crop[Truth]], black: Callable[[], Tensor]
    ) -> Iterator[list[_Job]]:
        """The jobs of each forward pass. Flips use one resizing, and one pass where the batch size allows it."""
        self.spec = probe(self.adapter, self.spec, batch.pixels)
        alike: dict[tuple[float, bool], list[int]] = {}
        for index, view in enumerate(self.views):
            if tiling_of(view) == crops[0].tiling:
                alike.setdefault((view.scale, view.rot90), []).append(index)
        per_pass = self.source.batch_size // len(crops)
        for (scale, rot90), indices in alike.items():
            inputs = scale_batch(batch, scale, rot90, self.spec, black)
            jobs = [_Job(index, scaled) for index in indices for scaled in inputs]
            yield from (jobs[start : start + per_pass] for start in range(0, len(jobs), per_pass))

    def _forward(self, jobs: list[_Job], crops: list[Crop[Truth]]) -> tuple[Iterable[Output | InvalidOutput], Size]:
        """The output for each job and crop, and the size of their input."""
        inputs = [self.views[job.view_index].orient(job.scaled.pixels) for job in jobs]
        # A copy even of a lone input, since a model may change its input in place and later views need it.
        images = torch.cat(inputs) if len(jobs) > 1 or inputs[0] is jobs[0].scaled.pixels else inputs[0].contiguous()
        try:
            self.adapter.prepare(images)
            return self.adapter.split(self.adapter.forward(images), images), size_of(images)
        except Exception as error:
            names = list(dict.fromkeys(self.source.name(crop.image.index) for crop in crops))
            views = ", ".join(dict.fromkeys(f"'{self.views[job.view_index]}'" for job in jobs))
            more = f" and {len(names) - 4} more" * (len(names) > 4)
            error.add_note(f"The input was {list(images.shape)}: the view {views} of {', '.join(names[:4])}{more}.")
            if self.spec.takes_loader_size_only:
                error.add_note(
                    "The model is given the loader's size alone: `Resize` to one that it takes, or state its `stride`."
                )
            raise
