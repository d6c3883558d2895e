"""Class names, and from the names and indices that a user passes to the classes that they mean."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral

from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader

from ..data.internals import unsharded

Classes = str | int | Iterable[str | int] | None
"""A class name, an index, or several."""
ClassSpec = tuple[str | int, ...] | None
Codes = Iterable[object] | Mapping[int, str] | Mapping[str, int] | None
"""Class names in order, or a dict between indices and names."""

_VOID_NAME = re.compile(r"void|unlabell?ed|unannotated|not(labell?ed|annotated)|ignored?(index|label)?|dontcare")


def as_class_spec(value: Classes, argument: str) -> ClassSpec:
    """What a user passed as `argument`, as a tuple of names and indices."""
    if value is None:
        return None
    plain = value.tolist() if hasattr(value, "tolist") else value
    entries = list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str | bytes) else [plain]
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, str | Integral):
            raise TypeError(
                f"`{argument}` holds {reprlib.repr(entry)}; pass a class name, an index, several of them, or () for "
                "none. In a learner, write `metrics=seg_metrics()`, with the parentheses"
            )
    return tuple(str(entry) if isinstance(entry, str) else int(entry) for entry in entries)


def as_codes(codes: Codes) -> list[str] | None:
    """Class names as plain text, less the spaces and the byte-order mark that a codes.txt leaves on them."""
    if codes is None:
        return None
    if isinstance(codes, str):
        raise TypeError(f"`codes` is {codes!r}; pass the list of class names")
    if isinstance(codes, Mapping):  # From index to name, as transformers' `id2label`, or the other way.
        is_by_name = all(isinstance(index, Integral) for index in codes.values())
        names = {int(value if is_by_name else key): key if is_by_name else value for key, value in codes.items()}
        codes = [names.get(index, index) for index in range(max(names, default=-1) + 1)]
    return [str(code).strip("\ufeff \t\r\n") for code in codes]


def is_background(name: str) -> bool:
    return name.casefold().strip("_") in ("background", "bg")


def with_background(codes: list[str] | None, n_classes: int | None) -> list[str] | None:
    """A lone name for two classes is that of class 1."""
    return ["background", *codes] if codes and len(codes) == 1 and n_classes == 2 else codes


def _from_item_transforms(dls: DataLoaders | None, name: str) -> object:
    loader = unsharded(dls if isinstance(dls, DataLoader) else getattr(dls, "train", dls))
    return getattr(getattr(loader, "after_item", None), name, None)


def codes_of(dls: DataLoaders | None) -> list[str] | None:
    """The class names of some loaders, if they have any."""
    codes = _from_item_transforms(dls, "vocab")
    codes = getattr(dls, "vocab", None) if codes is None else codes
    return as_codes(codes) if isinstance(codes, Iterable) else None


def block_void_of(dls: DataLoaders | None) -> tuple[int, ...]:
    """The values that a `ClassMaskBlock` gives to unlabelled pixels and to padding."""
    void = _from_item_transforms(dls, "void_values")
    return void if isinstance(void, tuple) else ()


def _look_up(name: str, codes: list[str] | None, argument: str) -> list[int]:
    if codes is None:
        raise ValueError(
            f"`{argument}` is {name!r}, but the classes have no names; pass its index, or give `codes=` to the loader "
            "or to the metric"
        )
    exact = [index for index, code in enumerate(codes) if code == name]
    indices = exact or [index for index, code in enumerate(codes) if code.casefold() == name.casefold()]
    if not indices:
        nearest = difflib.get_close_matches(name, codes, n=5, cutoff=0)
        raise ValueError(
            f"`{argument}` is {name!r}, which is no class; pass an index, or one of the codes, such as {nearest}"
        )
    return indices


def indices_of(spec: Iterable[str | int], codes: list[str] | None, argument: str) -> tuple[int, ...]:
    """The sorted indices that `spec`, which was passed as `argument`, stands for."""
    groups = (_look_up(entry, codes, argument) if isinstance(entry, str) else [entry] for entry in spec)
    return tuple(sorted({index for group in groups for index in group}))


def resolve_void(
    spec: ClassSpec, codes: list[str] | None, ignored: Iterable[int] = (), block_void: Iterable[int] = ()
) -> tuple[int, ...]:
    """The sorted target values that count for nothing.

    Without a `spec` they are the classes named as void, those `ignored` by the loss, and the `block_void`.
    """
    if spec is None:
        letters = (re.sub(r"[\W_]", "", code.casefold()) for code in codes or ())
        named = [index for index, name in enumerate(letters) if _VOID_NAME.fullmatch(name)]
        return tuple(sorted({*named, *ignored, *block_void}))
    padding = [value for value in block_void if not 0 <= value < len(codes or ())]
    return indices_of([*spec, *padding], codes, "void")
