"""Matching a model's classes to the labels of a vocab."""

from collections.abc import Sequence

import numpy as np

from ..detections import BACKGROUND
from ..detections.vocab import first_class, match_names


def _preview(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + ", ..." * (len(names) > 6)


def labels_by_name(classes: Sequence[str], vocab: list[str]) -> np.ndarray:
    """The vocab's label for each class of the model, or -1 where it has none."""
    labels = np.array(match_names(classes, vocab), np.int64)
    labels[labels < first_class(vocab)] = -1
    if (labels < 0).all():
        raise ValueError(
            f"none of the model's classes ({_preview(classes)}) is in the vocab ({_preview(vocab)}). To train on "
            "new classes, give the model a new head, as in `from_pretrained(name, id2label=..., "
            "ignore_mismatched_sizes=True)`; to rename its classes, pass `classes=` to `detection_learner`"
        )
    return labels


def labels_by_position(n_outputs: int, vocab: list[str], needs_background: bool) -> np.ndarray:
    """The same for a head without names, whose outputs are the vocab's classes in order, after a background or not."""
    classes = np.arange(first_class(vocab), len(vocab))
    if n_outputs == len(classes) + 1:
        return np.concatenate([[-1], classes])
    if n_outputs == len(classes) and not needs_background:
        return classes
    raise ValueError(
        f"the model's head has {n_outputs} classes without names, which does not fit a vocab of {len(classes)} "
        f"classes and the background {BACKGROUND!r}. Build the model with {len(classes) + 1} classes, or name the "
        "head's with `detection_learner(..., classes=weights.meta['categories'])`"
    )
