"""COCO's `segmentation`s: polygons, and run lengths down the columns of the whole image.

hotcoco checks, draws and compresses them. It decodes only whole images, so the way to and from a crop is here.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from hotcoco import mask as coco_mask

from ..geometry import Size

Polygons = tuple[np.ndarray, ...]
"""The `[points, 2]` outlines of an object's parts."""
_MAX_SIDE = 65_535
"""Run lengths have 32 bits."""


class RunLengths(NamedTuple):
    size: Size
    counts: bytes
    """Compressed."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> RunLengths:
        """From a dict with compressed or plain `counts`."""
        height, width = map(int, record["size"])
        if not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
            raise ValueError(f"a mask of {width}×{height} is past the limit of {_MAX_SIDE:,} pixels a side, or empty")
        counts = record["counts"]
        if not isinstance(counts, str | bytes):
            counts = coco_mask.rle_to_string({"size": [height, width], "counts": counts})
        return cls((width, height), counts if isinstance(counts, bytes) else counts.encode())

    def as_json(self) -> dict[str, Any]:
        return {"size": [self.size[1], self.size[0]], "counts": self.counts.decode()}

    def lengths(self) -> np.ndarray:
        """Those of the runs, which are off and on by turns."""
        codes = np.frombuffer(self.counts or b"0", np.uint8).astype(np.int64) - ord("0")
        lasts = np.flatnonzero(codes < 32)  # Five bits a character, with the sign in the last, until bit 6 is off.
        firsts = np.concatenate([[0], lasts[:-1] + 1])
        digits = codes & 31
        digits[lasts] -= (digits[lasts] & 16) << 1
        lengths = np.add.reduceat(digits << 5 * (np.arange(len(codes)) - firsts.repeat(lasts + 1 - firsts)), firsts)
        for first in (1, 2):  # From the fourth on, each is stored as its difference from the last but one.
            lengths[first::2] = lengths[first::2].cumsum()
        return lengths

    def as_kaggle(self) -> str:
        """The start, from 1, and the length of each run that is on."""
        lengths = self.lengths()
        runs = np.column_stack([lengths.cumsum()[:-1:2] + 1, lengths[1::2]])
        return " ".join(map(str, runs[runs[:, 1] > 0].ravel().tolist()))

    def crop(self) -> tuple[int, int, np.ndarray]:
        """The left, the top and the `[h, w]` flags of the box around the mask."""
        left, top, width, height = map(int, coco_mask.to_bbox(self.as_json()))
        edges = self.lengths().cumsum()
        starts, stops = edges[:-1:2], edges[1::2]
        starts, lengths = starts[stops > starts], (stops - starts)[stops > starts]
        starts = (starts // self.size[1] - left) * height + starts % self.size[1] - top
        steps = np.zeros(width * height + 1, np.int8)
        steps[starts] = 1
        steps[starts + lengths] -= 1
        return left, top, np.cumsum(steps[:-1], dtype=np.int8).view(bool).reshape(width, height).T

    @classmethod
    def of_crop(cls, left: int, top: int, flags: np.ndarray, size: Size) -> RunLengths:
        """`[h, w]` flags that lie within an image of `size`."""
        columns = np.zeros((flags.shape[1], flags.shape[0] + 2), bool)
        columns[:, 1:-1] = flags.T
        xs, ys = np.nonzero(columns[:, 1:] != columns[:, :-1])
        edges = (xs + left) * size[1] + ys + top
        if len(flags) == size[1]:  # A run may go on in the next column.
            edges, n_times = np.unique(edges, return_counts=True)
            edges = edges[n_times == 1]
        lengths = [stop - start for start, stop in pairwise([0, *edges.tolist(), size[0] * size[1]])]
        return cls.of({"size": size[::-1], "counts": lengths if lengths[-1] else lengths[:-1]})

    @classmethod
    def of_polygons(cls, polygons: Polygons, size: Size) -> RunLengths:
        parts = [coco_mask.fr_poly(one.ravel().tolist(), size[1], size[0]) for one in polygons]
        return cls.of(coco_mask.merge(parts) if parts else {"size": size[::-1], "counts": [size[0] * size[1]]})


Segmentation = RunLengths | Polygons


def as_polygons(outlines: Sequence[Sequence[float]]) -> Polygons:
    """From lists of `x, y, x, y...`. One of fewer than three points holds no pixel."""
    arrays = [np.array(one, np.float64).ravel() for one in outlines]
    if any(len(one) % 2 or not (abs(one) < _MAX_SIDE).all() for one in arrays):
        raise ValueError(f"a polygon must hold pairs of x and y, within {_MAX_SIDE:,} pixels")
    return tuple(one.reshape(-1, 2) for one in arrays if len(one) >= 6)


def polygons_in_pixels(masks: Iterable[Any], sizes: Sequence[Size], images: np.ndarray) -> list[Segmentation | None]:
    """Polygons in shares of the `sizes` of their `images`."""
    return [tuple(one * sizes[image] for one in polygons) for polygons, image in zip(masks, images.tolist())]


def as_segmentation(value: object) -> Segmentation | None:
    """A record's `segmentation`, checked, or `None` if it is empty."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):
        value = value[0]
    if isinstance(value, Mapping) and value:
        coco_mask.area((runs := RunLengths.of(value)).as_json())  # It refuses counts that do not fit.
        return runs
    if value and not isinstance(value, list):
        raise ValueError("it is neither a list of polygons nor run lengths")
    if not isinstance(value, list) or not any(value):
        return None
    # Some tools leave out the outer list, around numbers or around points.
    is_one_outline = not isinstance(value[0], list) or all(np.shape(one) == (2,) for one in value)
    return as_polygons([value] if is_one_outline else value)


def box_of(segmentation: Segmentation) -> tuple[float, float, float, float]:
    """COCO's `x, y, width, height`."""
    if isinstance(segmentation, RunLengths):
        left, top, width, height = coco_mask.to_bbox(segmentation.as_json()).tolist()
    else:
        points = np.concatenate(segmentation or [np.zeros((1, 2))])
        (left, top), (width, height) = points.min(0).tolist(), np.ptp(points, axis=0).tolist()
    return left, top, width, height
