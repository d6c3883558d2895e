"""What a segmenter's output says of the original image's pixels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..geometry import Size, stretch, windows
from ..views import SingleView, Tiling
from .blending import Axis, Placing, Span, sample_axis, span_of
from .passes import ViewOutput

AS_IS, SOFTMAX, SIGMOID, UNOPPOSED = range(4)
"""What makes probabilities of scores. The last is for a lone vote, whose scores rank the classes as they are."""


class ClassScores(NamedTuple):
    """A model's output for one input, which it covers whatever its size."""

    values: np.ndarray
    """`[channels, h, w]` finite float32."""
    activation: int
    member: int
    """Which model of an ensemble gave it."""


class Ballot(NamedTuple):
    """How the channels of all the members add up to one answer."""

    channels: list[np.ndarray]
    """For each member, `[2, n]` int32: the channels that count, and the class of each."""
    gains: list[np.ndarray]
    """For each member, `[n]` float32 weights of one of its views. Over all views, a class's sum to 1."""
    n_classes: int
    candidates: np.ndarray
    """The int32 classes that can be predicted."""
    is_multilabel: bool
    thresholds: np.ndarray | None
    """The float32 probability that each class must exceed, unless the likeliest wins."""


class Vote(NamedTuple):
    """One output, with the image's own axes."""

    activation: int
    scores: np.ndarray
    channels: np.ndarray
    gains: np.ndarray
    xs: Axis
    ys: Axis


def _upright(seen: ViewOutput[ClassScores]) -> tuple[np.ndarray, list[Placing]]:
    """The scores with any quarter turn undone, and where they lie along x and y."""
    scores = seen.output.values
    matrix = seen.to_original @ stretch((scores.shape[2], scores.shape[1]), seen.input_size)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        scores, matrix = torch.from_numpy(scores).mT.contiguous().numpy(), matrix[:, [1, 0, 2]]
    if abs(matrix[0, 1]) + abs(matrix[1, 0]) > 1e-3 * abs(matrix[0, 0]):
        raise ValueError("a transform of the loader slants the image; set its `split_idx = 0` to keep it to training")
    return scores, [Placing(matrix[axis, axis], matrix[axis, 2], scores.shape[2 - axis]) for axis in range(2)]


@lru_cache(64)
def _tile_spans(size: Size, tiling: Tiling | None) -> list[frozenset[Span]]:
    tiles = windows(size, *(tiling or (size, 0)))
    return [frozenset((tile[axis], tile[axis + 2]) for tile in tiles) for axis in range(2)]


def votes_of(parts: Sequence[ViewOutput[ClassScores]], view: SingleView, size: Size, ballot: Ballot) -> list[Vote]:
    """Those of all the outputs for one view of one tile, or of a whole image of `size`."""
    (_, activation, member), window = parts[0].output, parts[0].window
    scores, placings = zip(*map(_upright, parts))
    axes: list[list[Axis | None]] = []
    for axis, tiles in enumerate(_tile_spans(size, view.tiling)):
        tile = window[axis], window[axis + 2]
        spans = [span_of(own[axis], tile) for own in placings] if len(parts) > 1 else [tile]
        filled = frozenset(span for span in spans if span[1] > span[0])
        pairs = zip((own[axis] for own in placings), spans)
        axes.append([sample_axis(own, span, filled, tile, tiles) if span in filled else None for own, span in pairs])
    channels, gains = ballot.channels[member], ballot.gains[member]
    return [Vote(activation, own, channels, gains, xs, ys) for own, xs, ys in zip(scores, *axes) if xs and ys]
