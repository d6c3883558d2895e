"""What a learner's loss tells of its targets and of its model's output."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from fastai.learner import Learner
from fastai.losses import BaseLoss
from fastai.torch_core import apply
from torch import nn
from torch.overrides import TorchFunctionMode

from .loss import SegmentationLoss

_MAX_DEPTH = 5
_ENTROPY, _BCE_ON_LOGITS, _BCE = "cross_entropy", "binary_cross_entropy_with_logits", "binary_cross_entropy"
_CALL_OF_MODULE = {
    nn.CrossEntropyLoss: _ENTROPY,
    nn.NLLLoss: "nll_loss",
    nn.BCEWithLogitsLoss: _BCE_ON_LOGITS,
    nn.BCELoss: _BCE,
    nn.MSELoss: "mse_loss",
    nn.L1Loss: "l1_loss",
}
_ENTROPIES, _SOFTMAXES = {_ENTROPY, "nll_loss"}, {"softmax", "log_softmax"}
_OVERLAP_LOSS = re.compile(r"dice|jaccard|tversky|iou|lovasz", re.IGNORECASE)
_SIGMOIDS = {_BCE_ON_LOGITS, "multilabel_soft_margin_loss", "log_sigmoid"}


class LossHints(NamedTuple):
    ignored: tuple[int, ...] = ()
    """The target values that it ignores."""
    is_per_channel: bool = False
    """Whether it takes each channel as a yes or no of its own."""
    is_multilabel: bool = False
    """Whether it says that each is a label, so that one channel is not two classes."""
    has_softmax: bool = False
    takes_logits: bool = False
    is_regression: bool = False
    """Whether it draws the output itself towards 0 and 1, which the output then overshoots."""
    thresh: tuple[float, ...] | None = None
    """The probability above which fastai decodes a yes."""
    is_torchs_own: bool = False
    """Whether it is one of torch's losses alone, which skips nothing but `ignored`."""


class _Recorder(TorchFunctionMode):
    """Notes which of torch's functions a loss calls, and the `ignore_index` of its cross-entropies."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: set[str] = set()
        self.ignored: set[int] = set()

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        name = getattr(func, "__name__", "")
        self.calls.add(name)
        if name in _ENTROPIES and kwargs and "ignore_index" in kwargs:
            self.ignored.add(int(kwargs["ignore_index"]))
        return func(*args, **(kwargs or {}))


def _members(part: object) -> dict[str, object]:
    """The values that a part of a loss holds or refers to, by name."""
    if isinstance(part, Mapping):
        return {str(key): value for key, value in part.items()}
    if isinstance(part, list | tuple):
        return {str(index): value for index, value in enumerate(part)}
    if isinstance(part, partial):
        return {"func": part.func, "args": part.args, **part.keywords}
    if inspect.ismethod(part):
        return {"self": part.__self__, "func": part.__func__}
    if inspect.isfunction(part):
        closure, parameters = inspect.getclosurevars(part), inspect.signature(part).parameters.values()
        return {**closure.globals, **closure.nonlocals, **{one.name: one.default for one in parameters}}
    members = {"ignore_index": getattr(part, "ignore_index", None), **getattr(part, "__dict__", {})}
    return {**members, **dict(part.named_children())} if isinstance(part, nn.Module) else members


def _parts(part: object, seen: set[int], depth: int = 0) -> Iterator[tuple[object, dict[str, object]]]:
    """A loss and the losses inside it, however they are held, each with its members."""
    if id(part) in seen or depth > _MAX_DEPTH or isinstance(part, type | Learner):
        return
    seen.add(id(part))
    members = _members(part)
    yield part, members
    # torch's own functions hold nothing of the user's.
    if not (inspect.isfunction(part) and (part.__module__ or "").startswith("torch")):
        for member in members.values():
            if callable(member) or isinstance(member, list | tuple | dict):
                yield from _parts(member, seen, depth + 1)


def _stated_indices(members: dict[str, object]) -> set[int]:
    stated = members.get("ignore_index")
    return {int(one) for one in (stated if isinstance(stated, list | tuple) else [stated]) if isinstance(one, Integral)}


def runs_on(loss: Any, output: object, targets: Sequence[object]) -> bool:
    """Whether `loss` takes these. It is called on a copy, which keeps what it notes on itself as it was."""
    with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        copy.copy(loss)(output, *targets)
        return True
    return False


def _watch(loss: object, output: object, targets: Sequence[object]) -> _Recorder:
    """Run the loss on the first image of a batch, for its code may hold branches that it never takes."""
    output, targets = apply(lambda part: part[:1] if getattr(part, "ndim", 0) else part, (output, targets))
    with _Recorder() as recorder:
        runs_on(loss, output, targets)  # One that fails on one image tells what it can.
    return recorder


def hints_of(loss: Any, output: object, targets: Sequence[object]) -> LossHints:
    """Read a loss, be it a module, a function, a partial, or a sum of several, given a batch that it takes."""
    if isinstance(loss, SegmentationLoss):
        return LossHints(loss.ignore_index, is_multilabel=loss.multilabel, takes_logits=True, thresh=loss.thresh)
    inner = loss.func if isinstance(loss, BaseLoss) else loss
    is_torchs_own = type(inner) in _CALL_OF_MODULE and type(loss).__module__.startswith(("torch.", "fastai."))
    watched = _Recorder() if is_torchs_own else _watch(loss, output, targets)
    calls, parts = {_CALL_OF_MODULE[type(inner)]} if is_torchs_own else watched.calls, list(_parts(loss, set()))
    ignored, threshs = watched.ignored | _stated_indices(_members(loss)) | _stated_indices(_members(inner)), []
    for part, members in parts:
        # Beside a cross-entropy, what a Dice ignores is a class that it leaves out, and whose pixels still count.
        if not (watched.ignored and _OVERLAP_LOSS.search(getattr(part, "__name__", type(part).__name__))):
            ignored |= _stated_indices(members)
        if hasattr(part, "decodes") and isinstance(thresh := members.get("thresh"), Real):
            threshs.append((float(thresh),))
    flags = {name for _, members in parts for name, value in members.items() if value is True}
    calls_softmax, calls_sigmoid = bool(calls & (_ENTROPIES | _SOFTMAXES)), bool(calls & {*_SIGMOIDS, _BCE, "sigmoid"})
    return LossHints(
        ignored=tuple(sorted(ignored)),
        is_per_channel=calls_sigmoid and not calls_softmax,
        is_multilabel="multilabel" in flags or any(str(members.get("mode")) == "multilabel" for _, members in parts),
        has_softmax=calls_softmax and ("softmax" in flags or not calls_sigmoid),
        # A bare sigmoid proves less: many a Dice loss applies one to what are probabilities already.
        takes_logits=bool(calls & _SIGMOIDS) or "sigmoid" in flags,
        is_regression=bool(calls & {"mse_loss", "l1_loss", "smooth_l1_loss"}) and not (calls_softmax or calls_sigmoid),
        thresh=threshs[0] if threshs else None,
        is_torchs_own=is_torchs_own,
    )
