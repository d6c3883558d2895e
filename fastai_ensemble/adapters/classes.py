"""Matching a model's classes to the labels of a vocab."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import cast

import numpy as np
import pandas as pd
from torch import Tensor, nn

from ..detections import BACKGROUND
from ..detections.vocab import first_class, match_names, preview

Classes = Sequence[str] | Mapping[int, str] | Mapping[str, str]
"""The name of each of a model's outputs, as a list or by index; or new names for some of its own."""
NO_CLASS = ("N/A", "__background__", BACKGROUND)
"""What models call the outputs that stand for nothing."""


def as_classes(classes: Classes) -> Classes:
    """What a user passed as `classes=`, as a plain list or dict."""
    if isinstance(classes, str | Set) or not isinstance(classes, Iterable):
        raise TypeError(f"`classes` is {classes!r}; pass a list of names, or a dict from the model's to the vocab's")
    return dict(classes) if isinstance(classes, Mapping | pd.Series) else [str(name) for name in classes]  # type: ignore[return-value]


def as_names(classes: Classes, own_names: list[str] | None = None) -> list[str]:
    """The name of each output. `own_names` are the model's, if it has any."""
    if not isinstance(classes := as_classes(classes), Mapping):
        return list(classes)
    keys = list(classes)
    positions = match_names([str(key) for key in keys], own_names or [])
    are_indices = all(isinstance(key, Integral) for key in keys) or (
        -1 in positions and all(str(key).isdecimal() for key in keys)
    )
    if are_indices:
        positions = [int(str(key)) for key in keys]
    elif unknown := [str(key) for key, position in zip(keys, positions) if position < 0]:
        known = preview(own_names or []) or "unnamed"
        raise ValueError(
            f"`classes` renames {preview(unknown)}, but the model's classes are {known}. "
            "Map the model's names to the vocab's, or pass a list with a name for each of its outputs"
        )
    names = dict(enumerate(own_names or ())) | dict(zip(positions, map(str, classes.values())))
    return [names.get(index, "N/A") for index in range(max(names, default=-1) + 1)]


def names_of(model: object) -> list[str] | None:
    """The classes in a model's `names`, where YOLO's keep theirs."""
    names = getattr(model, "names", None)
    is_listing = isinstance(names, Collection) and not isinstance(names, str | Set | Tensor | nn.Module)
    return (as_names(cast(Classes, names)) or None) if is_listing else None


def explain_unmatched(missing: Sequence[str], spare: Sequence[str]) -> str:
    """Tell of the data's classes that a model lacks. `spare` are the model's that the data lacks."""
    text = f"the model has no output for the classes {preview(missing, 30)}, so it will find none of them"
    if not spare:
        return text
    _, own, wanted = max(
        (difflib.SequenceMatcher(None, own, wanted).find_longest_match().size / len(own or " "), own, wanted)
        for own in spare[:1000]
        for wanted in missing[:30]
    )
    return (
        f"{text}. Its own {preview([own, *(name for name in spare if name != own)])} match nothing in the vocab. Where "
        f"two are one class, pass `detection_learner` a map such as `classes={{{own!r}: {wanted!r}}}`"
    )


def labels_by_name(classes: Sequence[str], vocab: list[str]) -> np.ndarray:
    """The vocab's label for each class of the model, or -1 where it has none."""
    labels = np.array(match_names(classes, vocab), np.int64)
    labels[labels < first_class(vocab)] = -1
    if (labels < 0).all():
        raise ValueError(
            f"none of the model's classes ({preview(classes)}) is in the vocab ({preview(vocab)}). To train on "
            "new classes, give the model a new head, as in `from_pretrained(name, id2label=..., "
            "ignore_mismatched_sizes=True)`, or a YOLO with `new_head=True`; to rename its classes, pass "
            "`detection_learner` a map from them to the vocab's as `classes=`"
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
