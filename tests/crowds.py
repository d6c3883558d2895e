"""Seeded predictions of several sources, with the duplicates and near misses that real ones have."""

import numpy as np

from fastai_ensemble import Detections, DetectionSet


def random_boxes(rng, n, extent=100.0, n_dims=2):
    centres, halves = rng.uniform(0.15, 0.85, (n, n_dims)) * extent, rng.uniform(2, 12, (n, n_dims))
    return np.hstack([centres - halves, centres + halves])


def noisy(rng, boxes, labels, jitter=1.0, rate=1.2):
    """A source's boxes, scores and labels for some objects: each is missed, found, or found several times."""
    picks = np.repeat(np.arange(len(boxes)), rng.poisson(rate, len(boxes)))
    found = boxes[picks] + rng.uniform(-jitter, jitter, (len(picks), boxes.shape[1]))
    return found, rng.uniform(0.01, 1, len(picks)), labels[picks]


def random_sources(seed, n_sources=3, n_objects=12, n_labels=3, extent=100.0):
    rng = np.random.default_rng(seed)
    boxes, labels = random_boxes(rng, n_objects, extent), rng.integers(n_labels, size=n_objects)
    return [Detections(*noisy(rng, boxes, labels)) for _ in range(n_sources)]


def random_sets(seed=0, n_images=40, jitters=(1.5, 1.5, 1.5)):
    """`(sources, targs)`, with a source for each of `jitters`."""
    rng, vocab = np.random.default_rng(seed), ["#na#", "cost $5^{ or $6", "_<b>"]
    truths = [(random_boxes(rng, 6), rng.integers(1, 3, 6)) for _ in range(n_images)]
    sources = [
        DetectionSet([Detections(*noisy(rng, *truth, jitter), (100, 100)) for truth in truths], vocab=vocab)
        for jitter in jitters
    ]
    return sources, DetectionSet([Detections(boxes, None, labels, (100, 100)) for boxes, labels in truths], vocab=vocab)


def rows_of(found):
    return np.column_stack(found.columns[:3])
