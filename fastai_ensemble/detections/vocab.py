"""Lists of class names, and matching one to another."""

import unicodedata
from collections.abc import Iterable, Sequence

BACKGROUND = "#na#"
"""fastai's name for label 0, which marks the padding rows of a batch."""


def loose_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace("_", " ").strip()


def match_names(names: Sequence[str], vocab: Sequence[str]) -> list[int]:
    """Each name's index in `vocab`, or -1. An exact match wins over one that differs in case, spaces or underscores."""
    exact = {name: label for label, name in enumerate(vocab)}
    near = {loose_name(name): label for label, name in enumerate(vocab)}
    return [exact.get(name, near.get(loose_name(name), -1)) for name in names]


def first_class(vocab: Sequence[str] | None) -> int:
    """The label of the first real class: 1 where label 0 is fastai's background."""
    return int(bool(vocab and vocab[0] == BACKGROUND))


def classes_in(vocab: Sequence[str] | None) -> list[str]:
    """The names without fastai's background."""
    return list(vocab or ())[first_class(vocab) :]


def common_vocab(vocabs: Sequence[list[str] | None], owner: str) -> list[str] | None:
    """The vocab that all have who have one. An error names the one that differs as `owner` and its position."""
    common, first = None, 0
    for position, vocab in enumerate(vocabs):
        if common is None:
            common, first = vocab, position
        elif vocab is not None and vocab is not common and vocab != common:
            label = next((i for i, (a, b) in enumerate(zip(common, vocab)) if a != b), min(len(common), len(vocab)))
            raise ValueError(
                f"the vocabs of {owner} {first} and {owner} {position} disagree at label {label}: "
                f"{common[label : label + 1]} and {vocab[label : label + 1]}. "
                "Match them by name with `DetectionSet.with_vocab`"
            )
    return common


def preview(names: Sequence[str], n_shown: int = 6) -> str:
    """The first few `names`, for a message."""
    return ", ".join(map(repr, names[:n_shown])) + f" and {len(names) - n_shown} more" * (len(names) > n_shown)


def joint_vocab(first: list[str], others: Iterable[Sequence[str]]) -> list[str]:
    """`first`, followed by the classes that each of `others` adds."""
    joint = list(first)
    for other in others:
        joint += [name for name, label in zip(other, match_names(other, joint)) if label < 0 and name != BACKGROUND]
    return joint
