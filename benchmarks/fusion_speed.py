"""Time fusion beside ensemble-boxes, supervision and torchvision, and on scenes and sets far past the usual size."""

import tracemalloc
from statistics import geometric_mean

import ensemble_boxes
import numpy as np
import peers
import supervision
from common import best_times, print_header, print_row
from recorded import CASES, load
from torchvision.ops import batched_nms

from fastai_ensemble import Detections, DetectionSet, fuse
from fastai_ensemble import ensemble_boxes as ours
from fastai_ensemble.fusion import METHODS


def each(call, images):
    return lambda: [call(*image) for image in images]


def time_case(sources):
    """The microseconds of `fuse` for an image of the set, and how many times faster each of our calls is."""
    lists, images = peers.as_lists(sources), [[list(image)] for image in zip(*sources)]
    theirs = {
        "wbf": each(ensemble_boxes.weighted_boxes_fusion, lists),
        "supervision": each(supervision.Detections.fuse, peers.as_supervision(sources)),
        "torchvision": each(lambda *image: batched_nms(*image, 0.5), peers.as_tensors(sources)),
        "nms": each(ensemble_boxes.nms, lists),
        "soft_nms": each(ensemble_boxes.soft_nms, lists),
        "nmw": each(ensemble_boxes.non_maximum_weighted, lists),
    }
    rows = {
        "set / ensemble-boxes": (lambda: fuse(sources), "wbf"),
        "set / supervision": (lambda: fuse(sources), "supervision"),
        "one image": (each(fuse, images), "wbf"),
        "`weighted_boxes_fusion`": (each(ours.weighted_boxes_fusion, lists), "wbf"),
        "`nms`": (each(ours.nms, lists), "nms"),
        "`soft_nms`": (each(ours.soft_nms, lists), "soft_nms"),
        "`non_maximum_weighted`": (each(ours.non_maximum_weighted, lists), "nmw"),
        "set `'nms'` / torchvision": (lambda: fuse(sources, "nms"), "torchvision"),
    }
    their_times = dict(zip(theirs, best_times(*theirs.values(), rounds=2)))
    our_times = [best_times(call, rounds=9)[0] for call, _ in rows.values()]
    ratios = {name: their_times[peer] / time for (name, (_, peer)), time in zip(rows.items(), our_times)}
    return 1e6 * our_times[0] / len(images), ratios


def scene(n_boxes, n_sources=4, n_labels=1, seed=0):
    """Sources of one image at a fixed density, with boxes 15 to 45 pixels wide that often touch."""
    rng, n = np.random.default_rng(seed), n_boxes // n_sources
    centres, halves = rng.uniform(0, 45 * n**0.5, (n, 2)), rng.uniform(7.5, 22.5, (n, 2))
    boxes, labels = np.hstack([centres - halves, centres + halves]), rng.integers(n_labels, size=n)
    return [Detections(boxes + rng.uniform(-2, 2, (n, 4)), rng.uniform(0.05, 1, n), labels) for _ in range(n_sources)]


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def time_cases():
    results = {name: time_case(load(views)[0]) for name, views in CASES.items()}
    columns = list(next(iter(results.values()))[1])
    print_header("case", "µs an image", *columns)
    for name, (microseconds, ratios) in results.items():
        print_row(name, f"{microseconds:.1f}", *(f"{ratio:.3g}×" for ratio in ratios.values()))
    means = (geometric_mean(ratios[column] for _, ratios in results.values()) for column in columns)
    print_row("geometric mean", "", *(f"{mean:.3g}×" for mean in means))


def time_crowds():
    print_header("one image, one class", "10,000 boxes", "100,000 boxes", "time ratio", "memory ratio")
    for method in METHODS:
        calls = [each(fuse, [(scene(n), method)]) for n in (10_000, 100_000)]
        (small, large), peaks = best_times(*calls, rounds=15), [peak_bytes(call) for call in calls]
        times = f"{1e3 * small:.1f} ms", f"{1e3 * large:.1f} ms"
        print_row(f"`'{method}'`", *times, f"{large / small:.1f}", f"{peaks[1] / peaks[0]:.1f}")


def time_large_sets():
    print_header("images of 600 boxes", "µs an image", "input and peak over it, as a multiple of the input")
    few = [DetectionSet(source) for source in zip(*(scene(600, 6, 10, seed) for seed in range(1000)))]
    for n_images in (1000, 100_000):
        sources = [source[np.arange(n_images) % 1000] for source in few]
        size = sum(column.nbytes for source in sources for column in source.columns[:3])
        call = each(fuse, [(sources,)])
        (time,) = best_times(call, rounds=2)
        print_row(f"{n_images:,}", f"{1e6 * time / n_images:.1f}", f"{1 + peak_bytes(call) / size:.2f}")


if __name__ == "__main__":
    time_cases()
    time_crowds()
    time_large_sets()
