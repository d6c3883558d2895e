"""The one pass over a loader from which a report is made: on its own batches, or on the masks of `tta_masks`."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.data.core import Datasets
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import Tensor

from ..data.internals import as_validation, input_getter, is_sharded, shard_start, unsharded
from ..detections.catalog import Photo
from ..distributed import world_size
from ..formats.images import open_upright
from ..modes import modes_restored
from ..plotting.axes import displayable
from ..plotting.boxes import image_of
from .mask_set import MaskSet
from .pairing import MaskPairs
from .runs import MaskRun
from .shapes import as_tensor
from .survey import Survey
from .tally import Tally

_IMAGES_AT_ONCE = 16
_UNLABELLED = "the loader has no targets to compare with; pass one with labels"


def _image_name(loader: DataLoader, position: int) -> str:
    """The name of the file at `position` of a loader that does not shuffle, if it has files."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, Datasets):
        index = loader.get_idxs()[position]
        item = dataset.items.iloc[index] if isinstance(dataset.items, pd.DataFrame) else dataset.items[index]
        opened = input_getter(dataset)(item)
        for candidate in (opened, item):
            if isinstance(candidate, str | os.PathLike):
                return Path(candidate).name
    return f"image {position}"


class _SurveyCallback(Callback):
    def __init__(self, survey: Survey) -> None:
        self.gathered, self.n_images = survey, 0

    def _describe(self, row: int) -> tuple[int, Tensor]:
        """An input of the batch, with the loader's normalisation undone."""
        sample, loader = tuple(part[row : row + 1] for part in (*self.xb, *self.yb)), unsharded(self.dl)
        image = as_tensor((loader.decode(sample) if hasattr(loader, "decode") else sample)[0])[0]
        return shard_start(self.dl) + self.n_images + row, image.detach().float().cpu()

    def after_batch(self) -> None:
        survey = self.gathered
        if not self.yb:
            raise ValueError(_UNLABELLED)
        if not survey.tally.n_batches:
            survey.tally = Tally(survey.tally.counting, survey.averaging.per_image, self.learn)
        batch, rules = survey.tally.add_from(self.learn)
        survey.add(batch, rules, self._describe)
        self.n_images += len(batch.targets)

    def after_validate(self) -> None:
        self.gathered.finish(partial(_image_name, unsharded(self.dl)), is_sharded(self.dl))


def survey_batches(survey: Survey, learn: Learner, ds_idx: int, dl: DataLoader | None) -> None:
    """Run `survey` through `get_preds`, which logging and checkpoints sit out, and keep the record of training."""
    loader = learn.dls[ds_idx] if dl is None else dl
    if isinstance(loader, DataLoader):
        loader = unsharded(loader)
        loader = loader.new(as_validation(loader.dataset), shuffle=False, drop_last=False)
    recorded = [(vars(cb), dict(vars(cb))) for cb in learn.cbs]
    final_record = vars(learn).get("final_record")
    try:
        with modes_restored(learn.model):
            learn.get_preds(dl=loader, with_preds=False, with_targs=False, reorder=False, cbs=_SurveyCallback(survey))
    finally:
        for state, saved in recorded:
            state.update(saved)
        learn.final_record = final_record


def _describe_mask(preds: MaskSet, row: int, position: int, _: int) -> tuple[int, Tensor]:
    image = image_of(Photo(preds.catalog, row))
    if image is None:
        return position, torch.zeros(1, 1, 1)
    pixels = displayable(open_upright(image) if isinstance(image, str | os.PathLike) else image)
    return position, torch.tensor(np.atleast_3d(pixels)).movedim(-1, 0)


def _add_masks(survey: Survey, preds: MaskSet, targs: object, start: int) -> None:
    if targs is None:
        raise ValueError(_UNLABELLED)
    pairs = MaskPairs(preds, targs, survey.tally.counting)
    for row, (found, truth) in enumerate(pairs.batches(as_probabilities=preds.classes.has_threshold)):
        survey.add(*survey.tally.add_pair(pairs.reader, found, truth), partial(_describe_mask, preds, row, start + row))


def survey_masks(survey: Survey, preds: MaskSet, targs: object) -> None:
    _add_masks(survey, preds, targs, 0)
    survey.finish(preds.names.__getitem__)


def survey_views(survey: Survey, run: MaskRun) -> None:
    """A few images at a time, so that the probabilities of all are never held."""
    indices, step = range(len(run.names)), _IMAGES_AT_ONCE * world_size()
    for start in indices[::step]:
        _add_masks(survey, *run.run("raise", None, indices=indices[start : start + step]), start)
    survey.finish(run.names.__getitem__)
