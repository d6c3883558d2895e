"""Bringing the outputs and masks that people have into one form."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from fastcore.foundation import L
from torch import Tensor

NO_CLASS = -1
"""The prediction at a pixel with a NaN logit."""
_UNLABELLED = -1
_INTERPOLATION = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Batch(NamedTuple):
    """Predictions and their targets, on one device.

    With one class a pixel, the targets are `[N, ...]`, and the predictions are integer masks like them or float
    scores `[N, C, ...]`. With several labels, both are `[N, C, ...]`. Scores may be smaller than the targets.
    """

    preds: Tensor
    targets: Tensor
    is_multilabel: bool = False

    @property
    def size(self) -> torch.Size:
        """The size of one image's targets."""
        return self.targets.shape[2 if self.is_multilabel else 1 :]

    @property
    def holds_masks(self) -> bool:
        return not self.preds.is_floating_point()

    @property
    def is_full_size(self) -> bool:
        return self.holds_masks or self.preds.shape[2:] == self.size

    def images(self, start: int, stop: int) -> Batch:
        return Batch(self.preds[start:stop], self.targets[start:stop], self.is_multilabel)

    def upsampled(self) -> Batch:
        """With scores at the targets' size, resampled as transformers does for its loss."""
        if self.is_full_size:
            return self
        return self._replace(preds=F.interpolate(self.preds.float(), self.size, mode=_INTERPOLATION[len(self.size)]))


def as_tensor(value: object) -> Tensor:
    """A plain tensor, since fastai's subclasses refuse to mix."""
    if type(value) is Tensor:
        return value
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return Tensor.as_subclass(value, Tensor)
    return torch.from_numpy(np.array(value))


def main_output(output: object) -> object:
    """The main head of a model's output: torchvision's `out`, transformers' `logits`, or the first of a tuple."""
    if isinstance(output, Tensor | np.ndarray):
        return output
    if isinstance(output, Mapping):
        for key in ("out", "logits"):
            if key in output:
                return main_output(output[key])
        if len(output) == 1:
            return main_output(*output.values())
        raise ValueError(f"the model's output has the keys {list(output)}; put its logits under 'out' or 'logits'")
    if isinstance(output, tuple | list | L) and output:
        if not isinstance(output[0], Tensor | Mapping):
            return output  # Nested lists of numbers.
        # transformers' tuples start with the loss, where there is one.
        return main_output(next((part for part in output if getattr(part, "ndim", 1)), output[0]))
    if hasattr(output, "logits"):
        return output.logits
    raise TypeError(f"the model's output is a {type(output).__name__}; return logits, or a dict or tuple of them")


def _is_strided(small: torch.Size, large: torch.Size) -> bool:
    """Whether a network's stride, rounding either way, could make `small` of `large`. A volume's depth has its own."""
    if len(small) not in _INTERPOLATION or not all(0 < own <= full for own, full in zip(small, large)):
        return False
    strides = [{s for s in range(1, full + 1) if abs(full / s - own) < 1} for own, full in zip(small, large)]
    return all(strides) and bool(set.intersection(*strides[-2:]))


def fits(preds: Tensor, size: torch.Size) -> bool:
    """Whether `[N, C, ...]` predictions are of `size`, or are scores at a stride."""
    own = preds.shape[2:]
    return len(own) == len(size) and (own == size or (preds.is_floating_point() and _is_strided(own, size)))


def as_scores(preds: Tensor, targets: Tensor, axis: int) -> Batch | None:
    """Float predictions as a score for each class, or one for class 1, if their shape allows it."""
    if preds.ndim == targets.ndim > 1 and targets.shape[axis] == 1:
        targets = targets.squeeze(axis)
    # One channel with its axis squeezed away. At other ranks the targets are likelier one-hot or multi-label.
    if preds.shape == targets.shape and preds.ndim in (1, 3):
        return Batch(preds.unsqueeze(1), targets)
    if 0 < preds.ndim == targets.ndim - 1 and preds.unsqueeze(1).shape == targets.shape:
        return Batch(preds.unsqueeze(1), targets.squeeze(1))
    if preds.ndim != targets.ndim + 1 or not targets.ndim:
        return None
    preds = preds if axis == 1 else preds.movedim(axis, 1)
    is_fitting = preds.shape[0] == targets.shape[0] and preds.shape[1] and fits(preds, targets.shape[1:])
    return Batch(preds, targets) if is_fitting else None


def _as_multilabel(preds: Tensor, targets: Tensor, axis: int) -> Batch | None:
    if preds.ndim == targets.ndim + 1 > 1 and preds.shape[axis] == 1:
        targets = targets.unsqueeze(axis)
    if not preds.ndim == targets.ndim > 1:
        return None
    if axis != 1:
        preds, targets = preds.movedim(axis, 1), targets.movedim(axis, 1)
    is_fitting = preds.shape[:2] == targets.shape[:2] and preds.shape[1] and fits(preds, targets.shape[2:])
    return Batch(preds, targets, True) if is_fitting else None


def _as_masks(preds: Tensor, targets: Tensor, axis: int) -> Batch | None:
    if preds.ndim == targets.ndim + 1 and preds.shape[axis] > 1:  # One-hot, or votes.
        return as_scores(preds.float(), targets, axis)
    if preds.squeeze().shape != targets.squeeze().shape:
        return None
    if targets.ndim > 3 and targets.shape[axis] == 1:
        targets = targets.squeeze(axis)
    targets = torch.atleast_1d(targets)
    return Batch(preds.reshape(targets.shape), targets)


def align(preds: Tensor, targets: Tensor, axis: int = 1, is_multilabel: bool = False) -> Batch:
    """Plain tensors as a `Batch`, or an error that says why their shapes do not fit."""
    if targets.device != preds.device:  # MPS lacks float64.
        targets = targets.to(preds.device, torch.float32 if targets.dtype == torch.float64 else targets.dtype)
    if preds.ndim > 1 and not -preds.ndim <= axis < preds.ndim:
        raise ValueError(f"`axis` is {axis}, but the predictions have the shape {list(preds.shape)}")
    read = _as_multilabel if is_multilabel else as_scores if preds.is_floating_point() else _as_masks
    if (batch := read(preds, targets, axis)) is not None:
        return batch
    if is_multilabel:
        advice = "with `multilabel`, both are [N, classes, ...], and the targets hold 0 and 1"
    elif preds.ndim == targets.ndim > 1 and preds.shape[:2] == targets.shape[:2]:
        advice = (
            "if a pixel may have several classes, pass `multilabel=True`; for one-hot targets, pass their class "
            "indices, `targs.argmax(1)`; and give one channel of scores its axis, `preds.unsqueeze(1)`"
        )
    else:
        advice = "pass logits [N, classes, ...] or integer masks [N, ...], and targets [N, ...] of class indices"
    raise ValueError(
        f"predictions of shape {list(preds.shape)} do not fit targets of shape {list(targets.shape)}; {advice}. If the "
        "classes are on another axis, set `axis`"
    )


def split_void(batch: Batch, void: tuple[int, ...]) -> tuple[Batch, tuple[int, ...]]:
    """The batch, and the target values to skip. Of several labels, a void one voids all where it is on."""
    channels = [index for index in void if 0 <= index < batch.targets.shape[1]] if batch.is_multilabel else []
    if not channels:
        return batch, void
    is_unlabelled = torch.stack([batch.targets[:, channel] == 1 for channel in channels], 1).any(1, keepdim=True)
    targets = batch.targets.float().masked_fill(is_unlabelled, _UNLABELLED)
    return batch._replace(targets=targets), tuple({_UNLABELLED, *void} - set(channels))
