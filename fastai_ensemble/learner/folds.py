"""Keeping the images that one learner trained on out of another's score."""

import filecmp
import os
from collections.abc import Iterator, Sequence

from fastai.learner import Learner

from ..data.contents import files_of, items_of
from ..data.internals import column_steps
from ..formats.paths import File, name_of
from ..messages import warn

_OUT_OF_FOLD = "from `oof_preds(learners)`, or for masks add up each one's `tta_masks()`"


def _files(learn: Learner, ds_idx: int) -> list[File]:
    return _files_in(getattr(learn.dls[ds_idx], "dataset", None))


def _files_in(dataset: object) -> list[File]:
    return [file for file in files_of(dataset) or items_of(dataset) or () if isinstance(file, str | os.PathLike)]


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
        if held_out and not any(len(loader.dataset) for loader in learn.dls.loaders):
            warn(
                f"learner {position} was exported, and cannot tell whether it trained on learner 0's validation set; "
                "if they are folds, a score on it is too good"
            )
        if seen := next(_shared(held_out, _files(learn, 0)), None):
            raise ValueError(
                f"learner {position} trains on images of learner 0's validation set, such as {seen}, so a score on it "
                "would be too good. Pass `items=` to run on other images; to score folds, take their out-of-fold "
                f"predictions {_OUT_OF_FOLD}; or give all the learners one split, with one `seed`"
            )


def check_held_out(learners: Sequence[Learner], dataset: object) -> None:
    """Refuse to score on a labelled data set that some learners train on and others do not, as one fold's is."""
    if len(column_steps(dataset)) == 1:
        return
    files = _files_in(dataset)
    seen = [set(_shared(files, _files(learn, 0))) for learn in learners]
    for position, own in enumerate(seen):
        if leaked := own - set.intersection(*seen):
            raise ValueError(
                f"learner {position} trains on images of `dl`, such as {min(leaked, key=str)}, so a score on it "
                f"would be too good. To score folds, take their out-of-fold predictions {_OUT_OF_FOLD}"
            )


def check_folds(learners: Sequence[Learner]) -> None:
    """Refuse learners that train on their own validation images, or share some, which would count twice."""
    earlier: list[File] = []
    for position, learn in enumerate(learners):
        valid = _files(learn, 1)
        if not len(learn.dls[1].dataset):
            raise ValueError(
                f"learner {position} has no validation set; after `load_learner`, set its `dls` to its fold's"
            )
        if seen := next(_shared(valid, _files(learn, 0)), None):
            raise ValueError(f"learner {position} trains on {seen}, which is in its own validation set")
        if twice := next(_shared(valid, earlier), None):
            raise ValueError(
                f"{twice} is in the validation sets of learner {position} and of an earlier one, so they are no folds; "
                "for models that share a validation set, call `ensemble_preds`"
            )
        earlier += valid
