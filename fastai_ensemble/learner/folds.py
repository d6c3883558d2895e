"""Keeping the images that one learner trained on out of another's score."""

import filecmp
import os
from collections.abc import Iterator, Sequence

from fastai.learner import Learner

from ..data.items import files_of
from ..formats.paths import File, name_of


def _files(learn: Learner, ds_idx: int) -> list[File]:
    return [file for file in files_of(getattr(learn.dls[ds_idx], "dataset", None)) or () if file is not None]


def _is_same_image(first: File, other: File) -> bool:
    """Folds may be copied into folders of their own."""
    if os.fspath(first) == os.fspath(other):
        return True
    return os.path.isfile(first) and os.path.isfile(other) and filecmp.cmp(first, other, shallow=False)


def _shared(files: Sequence[File], others: Sequence[File]) -> Iterator[File]:
    """Those of `files` that are among `others`."""
    namesakes: dict[str, list[File]] = {}
    for other in others:
        namesakes.setdefault(name_of(other), []).append(other)
    return (file for file in files if any(_is_same_image(file, other) for other in namesakes.get(name_of(file), ())))


def check_unseen(learners: Sequence[Learner]) -> None:
    """Refuse to score on the first learner's validation set, if another trains on images that the first holds out."""
    valid = _files(learners[0], 1)
    not_held_out = set(_shared(valid, _files(learners[0], 0)))
    held_out = [file for file in valid if file not in not_held_out]
    for position, learn in enumerate(learners[1:], 1):
        if seen := next(_shared(held_out, _files(learn, 0)), None):
            raise ValueError(
                f"learner {position} trains on images of learner 0's validation set, such as {seen}, so a score on it "
                "would be too good. Pass `items=` to run on other images; to score folds, take their out-of-fold "
                "predictions from `oof_preds(learners)`; or give all the learners one split, with one `seed`"
            )


def check_disjoint(learners: Sequence[Learner]) -> None:
    """Refuse learners whose validation sets overlap, since those images would count twice."""
    earlier: list[File] = []
    for position, learn in enumerate(learners):
        valid = _files(learn, 1)
        if twice := next(_shared(valid, earlier), None):
            raise ValueError(
                f"{twice} is in the validation sets of learner {position} and of an earlier one, so they are no folds; "
                "for models that share a validation set, call `ensemble_preds`"
            )
        earlier += valid
