"""The options of the metrics: those that say what to count, and those that say how to average it."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TypedDict

from .codes import Classes, ClassSpec, Codes, as_class_spec, as_codes, indices_of

Thresh = float | Iterable[float] | None
"""One probability, or one for each channel."""


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}; pass {' or '.join(map(repr, choices))}")


def as_thresholds(thresh: Thresh) -> tuple[float, ...] | None:
    if thresh is None:
        return None
    plain = thresh.tolist() if hasattr(thresh, "tolist") else thresh
    values = list(plain) if isinstance(plain, Iterable) else [plain]
    if not values or not all(isinstance(value, Real) for value in values):
        raise TypeError(f"`thresh` is {thresh!r}; pass a probability, or one for each channel")
    if not all(0 < value < 1 for value in values):
        raise ValueError(f"`thresh` is {thresh!r}; pass a probability above 0 and below 1, also for logits")
    return tuple(map(float, values))


class CountingOptions(TypedDict, total=False):
    """The arguments of `Counting.checked`."""

    void: Classes
    codes: Codes
    axis: int
    multilabel: bool | None
    thresh: Thresh


@dataclass(frozen=True)
class Counting:
    """What to count. Metrics that agree on this share one pass."""

    void: ClassSpec = None
    codes: list[str] | None = None
    axis: int = 1
    multilabel: bool | None = None
    thresh: tuple[float, ...] | None = None

    @classmethod
    def checked(
        cls, void: Classes, codes: Codes, axis: int, multilabel: bool | None = None, thresh: Thresh = None
    ) -> Counting:
        check_choice("multilabel", multilabel, (True, False, None))
        counting = cls(as_class_spec(void, "void"), as_codes(codes), axis, multilabel, as_thresholds(thresh))
        if counting.codes is not None:  # A wrong name is refused now, not after an epoch.
            indices_of(counting.void or (), counting.codes, "void")
        return counting


@dataclass(frozen=True)
class Averaging:
    """How counts become one number."""

    classes: ClassSpec = None
    exclude: ClassSpec = None
    per_image: bool = False
    empty: float | None = None

    @classmethod
    def checked(cls, classes: Classes, exclude: Classes, per_image: bool, empty: float | None) -> Averaging:
        check_choice("per_image", per_image, (True, False))
        if empty is not None and not isinstance(empty, Real):
            raise TypeError(f"`empty` is {empty!r}; pass a score such as 1.0, or None to skip an empty class")
        if empty is not None and not 0 <= empty <= 1:
            raise ValueError(f"`empty` is {empty!r}; pass a score from 0 to 1, or None to skip an empty class")
        return cls(as_class_spec(classes, "classes"), as_class_spec(exclude, "exclude"), bool(per_image), empty)
