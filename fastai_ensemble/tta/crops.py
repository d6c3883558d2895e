"""Reading images ahead of the model, cutting their tiles, and batching what has one shape."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..geometry import RawImage, Size, Window, size_of, windows
from ..views import SingleView, Tiling, count_passes
from .source import ImageSource, MappedImage

_WAITING_BATCHES = 4


class Failure(NamedTuple):
    """An image that could not be read, or whose output was not finite. The error names it."""

    position: int
    """Its place among the indices of the run."""
    error: Exception


@dataclass(eq=False)
class OpenImage[Truth]:
    """An image of which some crops have yet to go through the model. It holds no pixels."""

    position: int
    index: int
    size: Size
    truth: Truth | None
    n_passes: int
    n_crops_left: int


@dataclass
class Crop[Truth]:
    """The whole of an image or one tile of it, through the loader's item transforms."""

    image: OpenImage[Truth]
    tiling: Tiling | None
    window: Window
    prepared: MappedImage[Tensor]


def _read_ahead[Job, Value](
    read: Callable[[Job], Value], jobs: Iterable[Job], n_threads: int, depth: int
) -> Generator[Value]:
    """`map(read, jobs)`, with up to `depth` results on their way."""
    if n_threads == 0:
        yield from map(read, jobs)
        return
    pool = ThreadPoolExecutor(n_threads)
    pending: deque[Future[Value]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(read, job))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _named(error: Exception, name: str) -> Exception:
    """An error that names the image. Decoders raise all sorts, such as Pillow's `SyntaxError` for a broken PNG."""
    kind = next((kind for kind in (FileNotFoundError, TypeError, ValueError) if isinstance(error, kind)), OSError)
    named = kind(f"cannot read {name}: {error}")
    named.__cause__ = error
    return named


def _cut(image: RawImage, window: Window) -> RawImage:
    if isinstance(image, Tensor):
        return image[..., window[1] : window[3], window[0] : window[2]].clone()
    tile = image.crop(window)
    tile.__class__ = type(image)  # A loader picks its transforms by the image's subclass.
    return tile


def read_crops[Truth](
    source: ImageSource[Truth], indices: Iterable[int], views: list[SingleView]
) -> Generator[Crop[Truth] | Failure]:
    """The crops that `views` need of each image, from one decoding of it."""
    tilings = dict.fromkeys(view.tiling for view in views)
    tile_sizes = [tiling for tiling in tilings if tiling is not None]

    def read(job: tuple[int, int]) -> Iterable[Crop[Truth] | Failure]:
        position, index = job
        try:
            pixels, truth = source.read(index)
        except MemoryError:
            raise
        except Exception as error:
            return [Failure(position, _named(error, source.name(index)))]
        size = size_of(pixels)
        n_passes = count_passes(views, size)
        cuts: list[tuple[Tiling | None, Window]] = [(None, (0, 0, *size))] if None in tilings else []
        tiles = [(tiling, one) for tiling in tile_sizes for one in windows(size, *tiling)]
        cuts += sorted(tiles, key=lambda tile: tile[1][1])  # From the top down, so that a reducer can let go of it.
        image = OpenImage(position, index, size, truth, n_passes, len(cuts))
        crops = (Crop(image, *cut, source.prepare(pixels if cut[0] is None else _cut(pixels, cut[1]))) for cut in cuts)
        return crops if tile_sizes else list(crops)

    # Images worth tiling are large, so one is held at a time, and its tiles are made as they are needed.
    n_threads = 0 if tile_sizes else source.n_threads
    with closing(_read_ahead(read, enumerate(indices), n_threads, 2 * source.batch_size)) as images:
        for crops in images:
            yield from crops


def batch_alike[Truth](
    crops: Iterable[Crop[Truth]], batch_size: Callable[[Crop[Truth]], int]
) -> Iterator[list[Crop[Truth]]]:
    """Batches of crops with one shape and tiling. However many shapes there are, few crops wait."""
    waiting: dict[object, list[Crop[Truth]]] = {}
    n_waiting = 0
    for crop in crops:
        key = crop.tiling, crop.prepared.pixels.shape, crop.prepared.loader_size
        waiting.setdefault(key, []).append(crop)
        n_waiting += 1
        is_full = len(waiting[key]) >= batch_size(crop)
        if is_full or n_waiting >= _WAITING_BATCHES * batch_size(crop):
            batch = waiting.pop(key if is_full else max(waiting, key=lambda other: len(waiting[other])))
            n_waiting -= len(batch)
            yield batch
    while waiting:
        yield waiting.pop(next(iter(waiting)))
