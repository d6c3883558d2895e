"""What a learner's loss tells of its targets and of its model's output."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Integral, Real
from types import CodeType
from typing import NamedTuple

from fastai.learner import Learner
from torch import nn

from .loss import SegmentationLoss

_MAX_DEPTH = 5
_BCE_ON_LOGITS = {"binary_cross_entropy_with_logits", "multilabel_soft_margin_loss", "sigmoid_focal_loss"}
_BCE_ON_PROBABILITIES = "binary_cross_entropy"


class LossHints(NamedTuple):
    ignored: tuple[int, ...] = ()
    """The target values that any part of the loss ignores."""
    is_per_channel: bool = False
    """Whether it takes each channel as a yes or no of its own."""
    is_multilabel: bool = False
    """Whether it says that each is a label, so that one channel is not two classes."""
    takes_logits: bool = False
    """Whether it puts each channel through a sigmoid."""
    thresh: float | None = None
    """The probability above which fastai decodes a yes."""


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


def _function_of(part: object) -> object:
    return part if inspect.isroutine(part) else getattr(type(part), "forward", type(part).__call__)


def _passed_as_ignore_index(code: CodeType, members: dict[str, object]) -> Iterator[object]:
    """The numbers and variables that `code` passes by that keyword, as in `F.cross_entropy(..., ignore_index=255)`."""
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        keywords = code.co_consts[step.arg or 0] if step.opname in ("KW_NAMES", "LOAD_CONST") else None
        if isinstance(keywords, tuple) and "ignore_index" in keywords:
            # The keywords' values are the last loads before their names, unless one of them takes working out.
            loads = steps[keywords.index("ignore_index") - len(keywords) :]
            if all(load.opname.startswith("LOAD_") and not isinstance(load.argval, tuple) for load in loads):
                yield members.get(loads[0].argval) if isinstance(loads[0].argval, str) else loads[0].argval
        steps[len(steps) - (step.opname == "LOAD_ATTR") :] = [step]  # `self.void` is one load.


def hints_of(loss: object) -> LossHints:
    """Read a loss function, be it a module, a function, a partial, or a sum of several."""
    ignored: set[int] = set()
    calls: set[str] = set()
    has_sigmoid, is_multilabel, takes_logits, thresh = False, False, False, None
    for part, members in _parts(loss, set()):
        function = _function_of(part)
        code = getattr(function, "__code__", None)
        stated = members.get("ignore_index")
        indices = [*stated] if isinstance(stated, list | tuple) else [stated]
        indices.extend(_passed_as_ignore_index(code, members) if code else ())
        ignored |= {int(index) for index in indices if isinstance(index, Integral)}
        calls |= {getattr(function, "__name__", ""), *(code.co_names if code else ())}
        if hasattr(part, "decodes") and isinstance(own := members.get("thresh"), Real):
            thresh = float(own)
        has_sigmoid |= members.get("sigmoid") is True  # As MONAI's losses say it.
        is_multilabel |= members.get("multilabel") is True or str(members.get("mode")) == "multilabel"
        takes_logits |= isinstance(part, SegmentationLoss)
    on_logits, on_probabilities = has_sigmoid or bool(calls & _BCE_ON_LOGITS), _BCE_ON_PROBABILITIES in calls
    is_per_channel = on_logits or on_probabilities
    takes_logits |= on_logits and not on_probabilities
    return LossHints(tuple(sorted(ignored)), is_per_channel, is_multilabel, takes_logits, thresh)
