"""Which images of a data set are for training, for validation and for testing."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fastai.data.transforms import RandomSplitter

from ..formats.annotations import Split
from ..messages import warn

Splitter = Callable[[list[Path]], Iterable[Iterable[int]]]
_USUAL_SHARE = 0.2


def _random_split(files: list[Path], valid_pct: float, seed: int | None) -> tuple[list[int], list[int]]:
    """A file that stands twice is on one side only, and in validation once."""
    position_of_file = {file: position for position, file in reversed(list(enumerate(files)))}
    firsts = sorted(position_of_file.values())
    valid = sorted(firsts[drawn] for drawn in RandomSplitter(valid_pct, seed)(firsts)[1])
    held_out = {files[position] for position in valid}
    return [position for position, file in enumerate(files) if file not in held_out], valid


def choose_splits(
    files: list[Path],
    own: Mapping[Split, list[int]],
    valid_pct: float | None,
    seed: int | None,
    splitter: Splitter | None,
) -> list[list[int]]:
    """The positions for training, for validation, and for testing if the data set has its `own` for that.

    The user's `splitter` or `valid_pct` takes the place of its own split, and leaves its test images alone.
    """
    train, valid, test = (own.get(split, []) for split in ("train", "valid", "test"))
    if not train and not valid:
        valid, test = test, []
    if valid and valid_pct is None and splitter is None:
        if shared := {files[position] for position in train}.intersection(files[position] for position in valid):
            warn(f"the data set validates on {len(shared):,} images that it trains on; `valid_pct=` splits it anew")
    else:
        pool = sorted({*train, *valid}) if own else range(len(files))
        pooled, share = [files[position] for position in pool], _USUAL_SHARE if valid_pct is None else valid_pct
        parts = splitter(pooled) if splitter else _random_split(pooled, share, seed)
        train, valid = ([pool[position] for position in part] for part in parts)
    return [train, valid, test] if test else [train, valid]
