"""Refusing what would give a wrong number, with advice that leads to the right one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from fastcore.foundation import L
from torch import Tensor

from .codes import indices_of
from .counts import NOT_WHOLE
from .options import Averaging
from .scores import HIT, MISSED, PREDICTED
from .shapes import Batch

_MARKERS = (*range(250, 256), 65535)
"""Values that masks hold for white or for unlabelled pixels."""
_FEW_CLASSES = 200
_GREY_LEVEL = 32
_LEAST_IMAGE_SIDE = 16
_MIN_ONE_HOT = 16
"""With fewer pixels than this, a mask may look one-hot by chance."""


def stray_error(value: int, n_classes: int, void: tuple[int, ...], what: str = "targets") -> ValueError:
    """The error for a value that is neither a class nor void."""
    if value == NOT_WHOLE:
        return ValueError(
            "the targets hold fractions; a mask must hold class indices, so resize masks by the nearest pixel, and "
            "round soft labels"
        )
    fault = f"the {what} hold {value}, which is neither one of the {n_classes} classes nor void"
    fault += f" (void is {list(void) or 'nothing'})"
    if n_classes == 2 and value > 1:
        return ValueError(
            f"{fault}. In a mask of 0 and {value}, {value} may mean class 1: then read the files with "
            f"`ClassMaskBlock`, or pass `masks == {value}`. Only if it marks unlabelled pixels, and class 1 is stored "
            f"as 1, pass `void={value}`"
        )
    return ValueError(
        f"{fault}. If it marks unlabelled pixels, pass `void={value}`; otherwise check that the masks hold class "
        "indices, as `ClassMaskBlock` reads them, and that the model has an output for each"
    )


def check_one_output(output: object) -> None:
    """Outside a learner, a list is likelier several models, batches or images than one model's heads."""
    if isinstance(output, list | L) and len(output) > 1 and isinstance(output[0], Tensor | Mapping):
        raise ValueError(
            f"the predictions are a list of {len(output)}, and only one would be scored. Average several models' "
            "(`torch.stack(preds).mean(0)`), join batches (`torch.cat`) or images (`torch.stack`), pass each to "
            "`update`, or pick a model's main head"
        )


def check_thresh(thresh: tuple[float, ...] | None, batch: Batch) -> None:
    if thresh is None or batch.holds_masks:
        return
    n_channels = batch.preds.shape[1]
    if n_channels > 2 and not batch.is_multilabel:
        raise ValueError(
            f"`thresh` is for two classes or for several labels, but the likeliest of {n_channels} classes wins here; "
            "leave it out, or pass `multilabel=True`"
        )
    if len(thresh) not in (1, n_channels if batch.is_multilabel else 1):
        raise ValueError(f"`thresh` has {len(thresh)} values; pass one, or one for each channel of a multi-label model")


def check_has_images(batch: Batch) -> None:
    """Refuse a lone `[H, W]` mask where each image is scored alone."""
    shape = batch.targets.shape
    if batch.holds_masks and not batch.is_multilabel and len(shape) == 2 and min(shape) >= _LEAST_IMAGE_SIDE:
        raise ValueError(
            f"with `per_image`, each row of a mask of shape {list(shape)} would be an image. For one image pass "
            "`mask[None]`, and for a batch of flat ones `masks[:, None]`"
        )


def check_averaging(
    averaging: Averaging, codes: list[str] | None, n_classes: int | None, void: tuple[int, ...]
) -> None:
    """Refuse `classes` and `exclude` that name no class, or leave none. `n_classes` is `None` if unknown."""
    excluded = set(indices_of(averaging.exclude or (), codes, "exclude"))
    chosen = set(indices_of(averaging.classes or (), codes, "classes"))
    for argument, indices in (("exclude", excluded - set(void)), ("classes", chosen)):
        for index in indices:
            if index in void:
                raise ValueError(
                    f"`classes` holds the void class {index}, which has no score; to count it, pass `void=()`"
                )
            if index < 0 or (n_classes is not None and index >= n_classes):
                raise ValueError(f"`{argument}` holds {index}, but the classes go from 0 to {(n_classes or 1) - 1}")
    if averaging.classes is not None:
        is_any_left = bool(chosen - excluded)
    else:
        is_any_left = n_classes is None or not excluded or len({*excluded, *_within(void, n_classes)}) < n_classes
    if not is_any_left:
        raise ValueError("`classes` and `exclude` leave no class to score")


def _within(void: tuple[int, ...], n_classes: int) -> list[int]:
    return [index for index in void if 0 <= index < n_classes]


def check_false_positives_count(n_classes: int, void: tuple[int, ...], codes: list[str] | None) -> None:
    """With all classes but one void, a false positive can only fall on a void pixel, so precision is always 1."""
    classes = _within(void, n_classes)
    if classes and len(classes) == n_classes - 1:
        name = codes[classes[0]] if codes and classes[0] < len(codes) else classes[0]
        raise ValueError(
            f"with {name!r} void, one class is left, and a model that paints it everywhere would score 1. To leave a "
            f"class out of the average but count its pixels, pass `exclude={name!r}` in place of `void` (and "
            "`void=()` if it was found by its name or in the loss)"
        )


def _is_one_hot(values: Tensor, axis: int) -> bool:
    values = values.movedim(axis, -1)
    first = values[(0,) * (values.ndim - 1)]  # Nearly every mask shows here that it is not.
    return all(bool(((part == 1).sum(-1) == 1).all() & ((part == 0) | (part == 1)).all()) for part in (first, values))


@dataclass
class Doubts:
    """What predictions of their targets' own shape may be, other than masks. Only the whole pass tells."""

    shape: tuple[int, ...] = ()
    may_be_stacked: bool = False
    """Whether they may be a mask for each class, and not volumes."""
    may_be_one_hot: bool = True

    def note(self, preds: Tensor, targets: Tensor, axis: int, n_codes: int) -> None:
        """Take in a batch as it was given."""
        if preds.shape != targets.shape or preds.ndim < 2 or preds.shape[axis] == 1 or preds.is_meta:
            self.may_be_one_hot = False
            return
        shape = self.shape = tuple(preds.shape)
        # The codes of stacked masks name their channels, perhaps after a background.
        may_be_channels = n_codes in (0, shape[axis], shape[axis] + 1) or n_codes == shape[-1] > 2
        self.may_be_stacked |= (
            may_be_channels if preds.ndim > 3 else preds.ndim == 3 and n_codes > 2 and n_codes in shape
        )
        # In a square image, one pixel to a row or column is a line.
        axes = [] if preds.ndim == 3 and shape[1] == shape[2] and shape[1] > 16 else [axis, -1]
        sides = [targets] if preds.is_floating_point() else [targets, preds]
        self.may_be_one_hot = self.may_be_one_hot and any(
            shape[one] > 1 and all(_is_one_hot(side, one) for side in sides) for one in axes
        )

    def merge(self, other: Doubts) -> None:
        self.shape = self.shape or other.shape
        self.may_be_stacked |= other.may_be_stacked
        self.may_be_one_hot &= other.may_be_one_hot

    def check(self, table: np.ndarray) -> None:
        """Refuse what the `[rows, 3]` counts of the whole pass leave ambiguous."""
        is_binary = table[:2].any() and not table[2:].any()
        is_one_hot = self.may_be_one_hot and table[1:2, [MISSED, HIT]].sum() >= _MIN_ONE_HOT
        if self.shape and is_binary and (self.may_be_stacked or is_one_hot):
            raise ValueError(
                f"predictions and targets of shape {list(self.shape)} with only 0 and 1 can be read in several ways. "
                "For a mask for each class, pass `multilabel=True`; for one-hot classes, their indices, "
                "`argmax(1)`; and for plain masks or volumes of two classes, `multilabel=False`"
            )


def check_unnamed_masks(table: np.ndarray, are_floats: bool) -> None:
    """Refuse masks whose `[rows, 3]` counts show other values than class indices, where nothing tells the classes."""
    true = np.flatnonzero(table[:, MISSED] + table[:, HIT])
    predicted = np.flatnonzero(table[:, PREDICTED])
    seen = np.union1d(true, predicted)
    if len(seen) and seen[-1] in _MARKERS and len(seen) < _FEW_CLASSES:
        value = seen[-1]
        raise ValueError(
            f"the masks hold {value}, and nothing says how many classes there are. If {value} marks unlabelled pixels, "
            f"pass `void={value}`; in a mask of 0 and {value} it may mean class 1, so pass `masks == {value}`; and if "
            "it is a class of its own, pass `codes=`"
        )
    true, predicted = true[true > 0], predicted[predicted > 0]
    if len(true) and len(predicted):
        gap = max(true[0] - predicted[-1], predicted[0] - true[-1])
        is_graded = true[-1] == 1 and (predicted[-1] >= _GREY_LEVEL or (are_floats and gap > 0))
        if gap >= _GREY_LEVEL or is_graded:
            raise ValueError(
                f"apart from 0, the predictions hold {predicted[:5].tolist()} and the targets {true[:5].tolist()}, so "
                "they seem to number the classes differently. Pass class indices for both (`preds > 0` of logits; "
                "`ClassMaskBlock` for files), or `codes=` if they are right"
            )


def fold_white(table: np.ndarray) -> np.ndarray:
    """`[images, rows, 3]` counts in which both sides hold 0 and 255 alone, as classes 0 and 1; others as they are."""
    is_black_and_white = table.shape[1] == 256 and not table[:, 1:255].any()
    is_on_both_sides = is_black_and_white and table[:, 255, PREDICTED].any() and table[:, 255, [MISSED, HIT]].any()
    return table[:, [0, 255]] if is_on_both_sides else table
