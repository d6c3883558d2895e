"""The one path from image to result: crop, scale and flip, call the models, and hand each output to a reducer."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from .._native.memory import memory_kept
from ..geometry import Size
from ..modes import modes_restored
from .crops import Crop, Failure, OpenImage, batch_alike, read_crops
from .passes import Passes, ViewOutput


class Reducer[Output, Result](Protocol):
    """Makes one image's result from its views. It is all that knows the task."""

    def add(self, seen: ViewOutput[Output]) -> None:
        """Take in one output. They come in no fixed order."""

    def finish(self) -> Result:
        """The result, once the last output is in."""


class Finished[Result, Truth](NamedTuple):
    position: int
    """The image's place among the indices of the run."""
    size: Size
    result: Result
    truth: Truth | None


@dataclass
class _Unfinished[Output, Result, Truth]:
    size: Size
    reducer: Reducer[Output, Result]
    n_members_left: int
    truth: Truth | None = None


def _progress[Truth](batch: tuple[object, list[Crop[Truth]]]) -> tuple[int, int, int]:
    last = batch[1][-1]
    return last.image.position, last.window[1], last.window[0]


def run_views[Output, Truth, Result](
    members: Sequence[Passes[Output, Truth]],
    indices: Iterable[int],
    new_reducer: Callable[[Size], Reducer[Output, Result]],
    on_result: Callable[[Finished[Result, Truth]], None],
    skips_failures: bool = False,
) -> list[Failure]:
    """Put the images `indices` through all of `members`, which keep in step, with one `new_reducer(size)` for each.

    `on_result` is called for an image as soon as its last view is in, which is not in their order. Returns the images
    that failed. Unless it `skips_failures`, it reads none after the first, and finishes those that it has read.
    """
    failures: dict[int, Exception] = {}
    unfinished: dict[int, _Unfinished[Output, Result, Truth]] = {}

    def fail(position: int, error: Exception) -> None:
        failures.setdefault(position, error)
        unfinished.pop(position, None)

    def until_failure(read: Iterable[Crop[Truth] | Failure]) -> Iterator[Crop[Truth]]:
        for crop in read:
            if isinstance(crop, Failure):
                fail(*crop)
            position = crop.position if isinstance(crop, Failure) else crop.image.position
            if failures and not skips_failures and position >= min(failures):
                return
            if isinstance(crop, Crop) and position not in failures:
                yield crop

    def take(image: OpenImage[Truth], seen: ViewOutput[Output] | Exception) -> None:
        if isinstance(seen, Exception):
            fail(image.position, seen)
        if isinstance(seen, Exception) or image.position in failures:
            return
        if image.position not in unfinished:
            unfinished[image.position] = _Unfinished(image.size, new_reducer(image.size), len(members))
        if (size := unfinished[image.position].size) != image.size:
            raise ValueError(f"the learners open image {image.index} at two sizes, {size} and {image.size}")
        unfinished[image.position].reducer.add(seen)

    def note_done(image: OpenImage[Truth]) -> None:
        image.n_crops_left -= 1
        if not image.n_crops_left and (own := unfinished.get(image.position)):
            own.n_members_left, own.truth = own.n_members_left - 1, own.truth if image.truth is None else image.truth
            if not own.n_members_left:
                on_result(
                    Finished(image.position, own.size, unfinished.pop(image.position).reducer.finish(), own.truth)
                )

    with ExitStack() as contexts, torch.no_grad(), memory_kept() as give_back:
        streams = []
        for passes, own in zip(members, itertools.tee(indices, len(members))):
            contexts.enter_context(modes_restored(passes.adapter.model))
            passes.adapter.model.eval()
            read = contexts.enter_context(closing(read_crops(passes.source, own, passes.views)))
            streams.append(zip(itertools.repeat(passes), batch_alike(until_failure(read), passes.batch_size)))
        for passes, batches in itertools.groupby(heapq.merge(*streams, key=_progress), key=lambda batch: batch[0]):
            with passes.precision():
                for _, crops in batches:
                    for image, seen in passes.run(crops):
                        take(image, seen)
                        del seen  # It may be large, and the next pass can use its memory.
                    give_back()
                    for crop in crops:
                        note_done(crop.image)
    return [Failure(position, failures[position]) for position in sorted(failures)]
