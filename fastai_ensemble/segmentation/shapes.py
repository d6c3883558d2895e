"""Bringing the outputs and masks that people have into one form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NO_CLASS = -1
"""The prediction at a pixel with a NaN logit."""
_INTERPOLATION = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _plain(value: Any) -> Tensor:
    if type(value) is Tensor:
        return value
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return Tensor.as_subclass(value, Tensor)
    return torch.from_numpy(np.array(value))


def main_output(output: Any) -> Any:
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
    if isinstance(output, tuple | list) and output:
        if not isinstance(output[0], Tensor | Mapping):
            return output  # Nested lists of numbers.
        # transformers' tuples start with the loss, where there is one.
        return main_output(next((part for part in output if getattr(part, "ndim", 1)), output[0]))
    if hasattr(output, "logits"):
        return output.logits
    raise TypeError(f"the model's output is a {type(output).__name__}; return logits, or a dict or tuple of them")


def _whole_numbers(targets: Tensor) -> Tensor:
    if not targets.is_floating_point():
        return targets
    whole = targets.long()
    if targets.is_cpu and not torch.equal(whole.to(targets.dtype), targets):
        raise ValueError(f"the targets hold {targets[whole != targets][0].item():g}; a mask must hold class indices")
    return whole if targets.is_cpu else whole.masked_fill_(whole != targets, torch.iinfo(torch.int64).max)


def _is_strided(small: torch.Size, large: torch.Size) -> bool:
    """Whether a network's stride, rounding either way, could make `small` of `large`. A volume's depth has its own."""
    if len(small) not in _INTERPOLATION or not all(0 < own <= full for own, full in zip(small, large)):
        return False
    strides = [{s for s in range(1, full + 1) if abs(full / s - own) < 1} for own, full in zip(small, large)]
    return all(strides) and bool(set.intersection(*strides[-2:]))


def as_unambiguous(output: Any, targets: Any) -> Tensor:
    """Predictions that come from no model: whole floats are a mask, and what may be probabilities is refused."""
    preds, targets = _plain(main_output(output)), _plain(targets)
    if not preds.is_floating_point() or preds.numel() != targets.numel() or preds.is_meta or not preds.numel():
        return preds
    if bool((preds >= 0).all()):
        if torch.equal(preds, preds.round()) and bool(preds.isfinite().all()):
            return preds.long()
        if bool((preds <= 1).all()):
            raise ValueError(
                "the predictions have one channel and lie in [0, 1], so they look like probabilities, as `get_preds` "
                "gives them; pass the mask `preds > 0.5`, or logits"
            )
    return preds


def align(output: Any, targets: Any, axis: int = 1) -> tuple[Tensor, Tensor]:
    """`(predictions, targets)` with integer targets `[N, ...]`, and logits `[N, C, ...]` or masks `[N, ...]`.

    The logits may still be smaller than the targets.
    """
    preds, targets = _plain(main_output(output)), _plain(targets)
    given = preds.shape, targets.shape
    if preds.requires_grad:
        preds = preds.detach()
    if targets.device != preds.device:
        targets = targets.to(preds.device)
    if not preds.is_floating_point():
        if preds.ndim == targets.ndim + 1 and preds.shape[axis] > 1:
            preds = preds.float()
        elif preds.squeeze().shape == targets.squeeze().shape:
            return preds.reshape(targets.shape), _whole_numbers(targets)
    if preds.is_floating_point() and preds.ndim:
        if preds.ndim == targets.ndim > 1 and targets.shape[axis] == 1:
            targets = targets.squeeze(axis)
        # One channel of logits, with its axis squeezed away. At other ranks these are likelier one-hot targets.
        if preds.shape == targets.shape and preds.ndim in (1, 3):
            preds = preds.unsqueeze(1)
        elif preds.ndim + 1 == targets.ndim and preds.unsqueeze(1).shape == targets.shape:
            preds, targets = preds.unsqueeze(1), targets.squeeze(1)
        elif axis != 1:
            preds = preds.movedim(axis, 1)
        own, wanted = preds.shape, targets.shape
        has_class_axis = len(own) == len(wanted) + 1 > 1 and own[0] == wanted[0] and own[1]
        if has_class_axis and (own[2:] == wanted[1:] or _is_strided(own[2:], wanted[1:])):
            return preds, _whole_numbers(targets)
    raise ValueError(
        f"predictions of shape {list(given[0])} do not fit targets of shape {list(given[1])}; pass logits "
        "[N, classes, ...] or integer masks [N, ...], and targets [N, ...] of class indices. If the classes are on "
        "another axis, set `axis`"
    )


def upsampled(logits: Tensor, size: torch.Size) -> Tensor:
    """Logits at the targets' `size`, resampled as transformers does for its loss."""
    if logits.shape[2:] == size:
        return logits
    return F.interpolate(logits.float(), size, mode=_INTERPOLATION[len(size)])


def predicted_classes(preds: Tensor, size: torch.Size) -> Tensor:
    """The int64 class of each pixel of aligned predictions. One channel holds the logit of class 1."""
    if not preds.is_floating_point():
        return preds.long()
    best, classes = upsampled(preds, size).max(1)
    return (classes if preds.shape[1] > 1 else (best > 0).long()).masked_fill_(best.isnan(), NO_CLASS)
