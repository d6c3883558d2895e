"""The one path from image to result: crop, scale and flip, call the model, and hand each output to a reducer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from .._native.memory import memory_kept
from ..geometry import Size
from ..modes import modes_restored
from .crops import Crop, Failure, OpenImage, Truth, batch_alike, read_crops
from .passes import Passes, ViewOutput

Output = TypeVar("Output")
Result = TypeVar("Result", covariant=True)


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


def run_views(
    passes: Passes[Output, Truth],
    indices: Iterable[int],
    new_reducer: Callable[[Size], Reducer[Output, Result]],
    on_result: Callable[[Finished[Result, Truth]], None],
    skips_failures: bool = False,
) -> list[Failure]:
    """Put the images `indices` through `passes`, with a `new_reducer(size)` for each.

    `on_result` is called for an image as soon as its last view is in, which is not in their order. Returns the images
    that failed. Unless it `skips_failures`, it reads no more after the first, and finishes those that it has read.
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

    model, read = passes.adapter.model, read_crops(passes.source, indices, passes.views)
    with modes_restored(model), torch.no_grad(), closing(read), memory_kept() as give_back:
        model.eval()
        for crops in batch_alike(until_failure(read), passes.source.batch_size):
            for image, seen in passes.run(crops):
                if image.has_failed:
                    continue
                if isinstance(seen, Exception):
                    image.has_failed = True
                    failures.append(Failure(image.position, seen))
                    reducers.pop(image, None)
                    continue
                if image not in reducers:
                    reducers[image] = new_reducer(image.size)
                reducers[image].add(seen)
            give_back()
            for image in (crop.image for crop in crops):
                image.n_crops_left -= 1
                if not image.n_crops_left and not image.has_failed:
                    on_result(Finished(image.position, image.size, reducers.pop(image).finish(), image.truth))
    return sorted(failures, key=lambda failure: failure.position)
