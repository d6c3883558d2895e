"""The one way to fusion, for an image or a whole set: cut the images into jobs, and run the kernels on each."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from .._native.threads import run_jobs
from .options import Options
from .pipeline import ANY_LABEL, Inputs, InvalidBox, Output, Pile, run_kernels
from .viewing import NOTHING_KNOWN, Viewing

MAX_BOXES = 2_000_000
"""The most boxes that one image may have, over all its sources."""
_BOXES_PER_JOB = 16_384
"""A job's table then stays in a core's cache."""
_LEAST_BOXES_PER_JOB = 1_500
_JOBS_PER_WAVE = 64


def _name(image: int, n_images: int) -> str:
    return "the image" if n_images == 1 else f"image {image}"


def _split_into_jobs(starts: list[int]) -> list[tuple[int, int]]:
    """Runs of images with about equal numbers of boxes, from where each image `starts`."""
    total, n_threads = starts[-1], torch.get_num_threads()
    n_jobs = max(1, min(total // _LEAST_BOXES_PER_JOB, n_threads * -(-total // (_BOXES_PER_JOB * n_threads))))
    cuts = [bisect_left(starts, job * total / n_jobs) for job in range(1, n_jobs)]
    return list(pairwise(sorted({0, *cuts, len(starts) - 1})))


def _run_in_waves(job: Callable[[int, int, Output], object], starts: list[int], output: Output) -> int:
    """Run `job(first image, last image, its output)` on threads, and return the number of fused boxes."""

    def work(span: tuple[int, int, int]) -> None:
        first, last, place = span
        (boxes, scores, labels), own = (column[place:] for column in output[:3]), slice(starts[first], starts[last])
        job(
            first,
            last,
            Output(boxes, scores, labels, output.counts[first:last], output.links[own], output.weights[own]),
        )

    # A job's buffer can hold all its input. Closing the gaps after each wave leaves the spare memory untouched.
    jobs, n_fused = _split_into_jobs(starts), 0
    for start in range(0, len(jobs), _JOBS_PER_WAVE):
        shift = n_fused - starts[jobs[start][0]]
        wave = [(first, last, starts[first] + shift) for first, last in jobs[start : start + _JOBS_PER_WAVE]]
        run_jobs(work, wave)
        for first, last, place in wave:
            n = int(output.counts[first:last].sum())
            for column in output[:3]:
                column[n_fused : n_fused + n] = column[place : place + n]
            n_fused += n
    return n_fused


def fuse_images(
    inputs: Inputs,
    offsets: np.ndarray,
    starts: list[int],
    options: Options,
    viewing: Callable[[int, int], Viewing] | None = None,
    n_labels: int = ANY_LABEL,
) -> Output:
    """Fuse each image. Raises `InvalidBox` for a value that is not valid.

    Args:
        offsets: `[sources, images + 1]`: source `s` has its boxes `offsets[s, i]` to `offsets[s, i + 1]` in image `i`.
        starts: Their sum over the sources.
        viewing: How the sources looked at the images from the first given up to the second.
        n_labels: Every label must be below this.
    """
    n_images, total, width = len(starts) - 1, starts[-1], inputs[0][0].shape[1]
    sizes = [total] if n_images < 2 else np.diff(starts).tolist()
    if (most := max(sizes)) > MAX_BOXES:
        raise ValueError(
            f"{_name(sizes.index(most), n_images)} has {most:,} boxes, and the limit is {MAX_BOXES:,}; drop those "
            "with low scores first, as in `found[found.scores > 0.01]`"
        )
    dtype = np.float64 if options.is_lenient else np.float32
    boxes, scores, labels = np.empty((total, width), dtype), np.empty(total, dtype), np.empty(total, np.int64)
    links = np.empty((total, 2), np.int16 if most < 2**15 else np.int32)
    weights = np.empty((total, 2), np.uint16)
    output = Output(boxes, scores, labels, np.zeros(n_images, np.int64), links, weights)

    def job(first: int, last: int, own: Output) -> int:
        parts, bounds, largest = inputs, offsets, total
        if n_images > 1:
            bounds, largest = offsets[:, first : last + 1].copy(), max(sizes[first:last])
            spans = [slice(start, stop) for start, stop in offsets[:, [first, last]].tolist()]
            parts = [[array[span] for array, span in zip(column, spans)] for column in inputs]
        try:
            seen = viewing(first, last) if viewing and options.method == "wbf" else NOTHING_KNOWN
            return run_kernels(parts, bounds, largest, n_labels, options, seen, own)
        except InvalidBox as error:
            raise InvalidBox(error.source, first + error.image) from None
        except Pile as error:
            raise error.explain(_name(first + error.image, n_images)) from None

    if n_images == 1:  # Too little to divide, or to be worth giving the spare memory back.
        n = job(0, 1, output)
        return Output(boxes[:n], scores[:n], labels[:n], output.counts, links, weights)
    n = _run_in_waves(job, starts, output)
    boxes.resize((n, width), refcheck=False)
    scores.resize(n, refcheck=False)
    labels.resize(n, refcheck=False)
    return output


def one_image(counts: list[int]) -> tuple[np.ndarray, list[int]]:
    """The `offsets` and `starts` of one image, whose sources have `counts` boxes each."""
    offsets = np.zeros((len(counts), 2), np.int64)
    offsets[:, 1] = counts
    return offsets, [0, sum(counts)]
