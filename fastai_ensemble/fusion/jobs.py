"""The one way to fusion, for an image or a whole set: cut the images into jobs, and run the kernels on each."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import DTypeLike

from .._native.threads import run_jobs
from .options import Options
from .pipeline import InvalidBox, Output, Pile, run_kernels
from .visibility import ALL_VISIBLE, Visibility

MAX_BOXES = 2_000_000
"""The most boxes that one image may have, over all its sources."""
ANY_LABEL = 2**53
_BOXES_PER_JOB = 16_384
"""A job's table then stays in a core's cache."""
_LEAST_BOXES_PER_JOB = 1_500
_JOBS_PER_WAVE = 64

Inputs = Sequence[Sequence[np.ndarray]]
"""Every source's boxes, every source's scores, and every source's labels."""


def _all_visible(first: int, last: int) -> Visibility:
    return ALL_VISIBLE


def _name(image: int, n_images: int) -> str:
    return "the image" if n_images == 1 else f"image {image}"


def _split_into_jobs(starts: list[int]) -> list[tuple[int, int]]:
    """Runs of images with about equal numbers of boxes, from where each image `starts`."""
    total, n_threads = starts[-1], torch.get_num_threads()
    n_jobs = max(1, min(total // _LEAST_BOXES_PER_JOB, n_threads * -(-total // (_BOXES_PER_JOB * n_threads))))
    cuts = [bisect_left(starts, job * total / n_jobs) for job in range(1, n_jobs)]
    return list(pairwise(sorted({0, *cuts, len(starts) - 1})))


def _run_in_waves(
    fuse_job: Callable[[Inputs, int, int, Output], int],
    inputs: Inputs,
    offsets: np.ndarray,
    starts: list[int],
    output: Output,
) -> int:
    """Run `fuse_job(inputs, first image, last image, output)` on threads, and return the number of fused boxes."""

    def work(job: tuple[int, int, int]) -> None:
        first, last, place = job
        spans, own = offsets[:, [first, last]].tolist(), slice(starts[first], starts[last])
        parts = [[array[start:stop] for array, (start, stop) in zip(column, spans)] for column in inputs]
        boxes, scores, labels = (column[place:] for column in output[:3])
        fuse_job(
            parts,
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
    options: Options,
    visibility: Callable[[int, int], Visibility] = _all_visible,
    n_labels: int = ANY_LABEL,
    dtype: DTypeLike | None = None,
) -> Output:
    """Fuse each image. Raises `InvalidBox` for a value that is not valid.

    Args:
        offsets: `[sources, images + 1]`: source `s` has its boxes `offsets[s, i]` to `offsets[s, i + 1]` in image `i`.
        visibility: What the sources could see of the images from the first given up to the second.
        n_labels: Every label must be below this.
        dtype: A type to read the inputs as, and to give boxes and scores in. By default, that of the boxes.
    """
    n_images, starts = offsets.shape[1] - 1, np.add.reduce(offsets).tolist()
    sizes, total = [stop - start for start, stop in pairwise(starts)], starts[-1]
    if total > MAX_BOXES and (largest := max(sizes)) > MAX_BOXES:
        raise ValueError(
            f"{_name(sizes.index(largest), n_images)} has {largest:,} boxes, and the limit is {MAX_BOXES:,}; drop "
            "those with low scores first, as in `found[found.scores > 0.01]`"
        )

    def fuse_job(parts: Inputs, first: int, last: int, own: Output) -> int:
        joined = [np.concatenate(column, dtype=dtype) for column in parts]
        bounds = offsets if last - first == n_images else offsets[:, first : last + 1].copy()
        try:
            return run_kernels(joined, bounds, max(sizes[first:last]), n_labels, options, visibility(first, last), own)
        except InvalidBox as error:
            raise InvalidBox(error.source, first + error.image) from None
        except Pile as error:
            raise error.explain(_name(first + error.image, n_images)) from None

    example = inputs[0][0]
    floats = dtype or example.dtype
    boxes, scores, labels = (
        np.empty((total, example.shape[1]), floats),
        np.empty(total, floats),
        np.empty(total, np.int64),
    )
    links, weights = np.empty((total, 2), np.int32), np.empty((total, 2), np.float32)
    output = Output(boxes, scores, labels, np.zeros(n_images, np.int64), links, weights)
    n = (
        fuse_job(inputs, 0, 1, output)
        if n_images == 1
        else _run_in_waves(fuse_job, inputs, offsets, starts, output)
        if n_images
        else 0
    )
    boxes.resize((n, boxes.shape[1]), refcheck=False)
    scores.resize(n, refcheck=False)
    labels.resize(n, refcheck=False)
    return output
