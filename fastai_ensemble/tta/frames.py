"""Reading images ahead of the model, cutting their tiles, and batching what has one shape."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..detections import Detections
from ..geometry import Size, Window, windows
from ..views import SingleView, check_passes
from .source import ImageSource, Picture, size_of

Tiling = tuple[int, float] | None
"""A view's tile and overlap, or `None` for the whole image."""

_WAITING_BATCHES = 4


def tiling_of(view: SingleView) -> Tiling:
    return None if view.tile is None else (view.tile, view.overlap)


@dataclass
class ImageResult:
    """All that is kept of an image: no pixels."""

    size: Size
    truth: Detections | None
    pieces: list[list[Detections]] = field(default_factory=list)
    """For each view, what each of its crops found."""


@dataclass
class Frame:
    """The whole of an image or one tile of it, through the loader's item transforms."""

    result: ImageResult
    tiling: Tiling
    window: Window
    picture: Picture


def _read_ahead(read: Callable[[int], Any], indices: Iterable[int], n_threads: int, depth: int) -> Iterator[Any]:
    """`map(read, indices)`, with up to `depth` results on their way."""
    if n_threads == 0:
        yield from map(read, indices)
        return
    pool = ThreadPoolExecutor(n_threads)
    pending: deque[Future[Any]] = deque()
    try:
        for index in indices:
            pending.append(pool.submit(read, index))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_frames(
    source: ImageSource, indices: Iterable[int], views: list[SingleView], results: list[ImageResult]
) -> Iterator[Frame]:
    """The frames that `views` need, from one decoding of each image. Each image adds its entry to `results`."""
    tilings = dict.fromkeys(map(tiling_of, views))
    tile_cuts = [tiling for tiling in tilings if tiling is not None]

    def read(index: int) -> tuple[ImageResult, Picture | None, Any]:
        image, truth = source.read(index)
        check_passes(views, size_of(image))
        result = ImageResult(size_of(image), truth, [[] for _ in views])
        return result, source.prepare(image) if None in tilings else None, image if tile_cuts else None

    # Images worth tiling are large, so only one is held at a time.
    n_threads = 0 if tile_cuts else source.n_threads
    for result, whole, image in _read_ahead(read, indices, n_threads, 2 * source.batch_size):
        results.append(result)
        if whole is not None:
            yield Frame(result, None, (0, 0, result.size[0], result.size[1]), whole)
        for side, overlap in tile_cuts:
            for window in windows(result.size, (side, side), overlap):
                yield Frame(result, (side, overlap), window, source.prepare(_crop(image, window)))
        del image


def _crop(image: Any, window: Window) -> Any:
    if isinstance(image, Tensor):
        return image[..., window[1] : window[3], window[0] : window[2]].clone()
    crop = image.crop(window)
    crop.__class__ = type(image)  # A loader picks its transforms by the image's subclass.
    return crop


def batch_alike(frames: Iterable[Frame], batch_size: int) -> Iterator[list[Frame]]:
    """Batches of frames with one shape and tiling. However many shapes there are, few frames wait."""
    waiting: dict[Any, list[Frame]] = {}
    n_waiting = 0
    for frame in frames:
        key = frame.tiling, frame.picture.pixels.shape, frame.picture.nominal
        waiting.setdefault(key, []).append(frame)
        n_waiting += 1
        if len(waiting[key]) == batch_size or n_waiting >= _WAITING_BATCHES * batch_size:
            batch = waiting.pop(max(waiting, key=lambda other: len(waiting[other])))
            n_waiting -= len(batch)
            yield batch
    while waiting:
        yield waiting.popitem()[1]
