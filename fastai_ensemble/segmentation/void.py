"""From what a user calls void to the target values that count for nothing."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ..distributed import unsharded

Void = str | int | Iterable[str | int] | None
VoidSpec = tuple[str | int, ...] | None


def as_void_spec(void: Any) -> VoidSpec:
    """`void` as a tuple of names and indices, or `None` for finding it."""
    if void is None:
        return None
    void = void.tolist() if hasattr(void, "tolist") else void
    entries = list(void) if isinstance(void, Iterable) and not isinstance(void, str | bytes) else [void]
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, str | Integral):
            raise TypeError(
                f"`void` holds {reprlib.repr(entry)}; pass a class name, an index, several of them, or () for none. "
                "In a learner, write `metrics=seg_metrics()`, with the parentheses"
            )
    return tuple(str(entry) if isinstance(entry, str) else int(entry) for entry in entries)


def as_codes(codes: Any) -> list[str] | None:
    """Class names as plain text, less the spaces and the byte-order mark that a codes.txt leaves on them."""
    if isinstance(codes, str):
        raise TypeError(f"`codes` is {codes!r}; pass the list of class names")
    if isinstance(codes, Mapping):  # From index to name, as transformers' `id2label`, or the other way.
        is_by_name = all(isinstance(index, Integral) for index in codes.values())
        names = {int(value if is_by_name else key): key if is_by_name else value for key, value in codes.items()}
        codes = [names.get(index, index) for index in range(max(names, default=-1) + 1)]
    return None if codes is None else [str(code).strip("\ufeff \t\r\n") for code in codes]


def codes_of(learn: Any) -> list[str] | None:
    """The class names that a learner's data has, if any."""
    dls = getattr(learn, "dls", None)
    loader = unsharded(getattr(dls, "train", dls))
    codes = getattr(getattr(loader, "after_item", None), "vocab", None)
    return as_codes(getattr(dls, "vocab", None) if codes is None else codes)


def ignore_index_of(learn: Any) -> int | None:
    """The target value that a learner's loss ignores, if any."""
    loss = getattr(learn, "loss_func", None)
    keywords = getattr(loss, "keywords", {})  # Those of a `partial`.
    index = getattr(getattr(loss, "func", loss), "ignore_index", keywords.get("ignore_index"))
    return getattr(loss, "ignore_index", None) if index is None else index


def _named(name: str, codes: list[str]) -> list[int]:
    return [index for index, code in enumerate(codes) if code.casefold() == name.casefold()]


def _look_up(name: str, codes: list[str] | None) -> list[int]:
    if codes is None:
        raise ValueError(
            f"`void` is {name!r}, but the classes have no names; pass its index, or give `codes=` to the loader "
            "or to the metric"
        )
    indices = [index for index, code in enumerate(codes) if code == name] or _named(name, codes)
    if not indices:
        nearest = difflib.get_close_matches(name, codes, n=5, cutoff=0)
        raise ValueError(
            f"`void` is {name!r}, which is no class; pass an index, or one of the codes, such as {nearest}"
        )
    return indices


def resolve_void(spec: VoidSpec, codes: list[str] | None, ignore_index: int | None = None) -> tuple[int, ...]:
    """The sorted target values that `spec` makes void."""
    if spec is None:
        return tuple(sorted({*_named("void", codes or []), *([] if ignore_index is None else [int(ignore_index)])}))
    groups = (_look_up(entry, codes) if isinstance(entry, str) else [entry] for entry in spec)
    return tuple(sorted({index for group in groups for index in group}))
