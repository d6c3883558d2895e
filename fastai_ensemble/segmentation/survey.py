"""The one pass over a loader from which a report is made."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor

from ..distributed import gather, is_sharded, shard_start, unsharded
from ..modes import modes_restored
from .shapes import predicted_classes
from .tally import Tally


class WorstImage(NamedTuple):
    """One of the images with the largest share of wrong pixels. Of a volume, it is the worst slice."""

    error: float
    position: int
    """Its place in the loader's order."""
    image: Tensor
    wrong: Tensor


def _worst_first(images: list[WorstImage], n: int) -> list[WorstImage]:
    return sorted(images, key=lambda one: (-one.error, one.position))[:n]


class Survey(Callback):
    """Gathers the counts, the confused pairs and the worst images, and keeps no logits."""

    def __init__(self, tally: Tally, n_worst: int) -> None:
        self.tally, self.n_worst = tally, n_worst
        self.confused: Counter[tuple[int, int]] = Counter()
        self.worst: list[WorstImage] = []
        self.n_pixels = self.n_images = 0

    def after_batch(self) -> None:
        if not self.yb:
            raise ValueError("the loader has no targets to compare with; pass one with labels")
        self.tally.add_from(self.learn)
        # An image at a time: the upsampled logits of a batch can take gigabytes.
        preds, targets = self.tally.own_batch(self.learn)
        step = 1 if targets.ndim > 2 else max(1, len(targets))
        for start in range(0, len(targets), step):
            self._survey(preds[start : start + step], targets[start : start + step].long(), start)
        self.n_pixels += targets.numel()
        self.n_images += len(targets)

    def _survey(self, preds: Tensor, targets: Tensor, row: int) -> None:
        predicted = predicted_classes(preds, targets.shape[1:])
        counted = ~torch.isin(targets, targets.new_tensor(self.tally.void))
        wrong = counted & (predicted != targets)
        pairs, counts = (targets[wrong] << 32 | predicted[wrong] & 0xFFFFFFFF).unique(return_counts=True)
        self.confused.update(dict(zip(zip((pairs >> 32).tolist(), pairs.int().tolist()), counts.tolist())))
        if targets.ndim < 3 or not self.n_worst:
            return
        error = int(wrong.sum()) / max(1, int(counted.sum()))
        if len(self.worst) < self.n_worst or error > self.worst[-1].error:
            image, mask = self._decoded(row), wrong[0].cpu()
            while mask.ndim > 2:
                worst_slice = int(mask.flatten(1).sum(1).argmax())
                image, mask = image[:, worst_slice * image.shape[1] // len(mask)], mask[worst_slice]
            position = shard_start(self.dl) + self.n_images + row
            self.worst = _worst_first([*self.worst, WorstImage(error, position, image.clone(), mask)], self.n_worst)

    def _decoded(self, row: int) -> Tensor:
        """An input of the batch, with the loader's normalisation undone."""
        sample: Any = tuple(part[row : row + 1] for part in (*self.xb, *self.yb))
        loader = unsharded(self.dl)
        image = (loader.decode(sample) if hasattr(loader, "decode") else sample)[0]
        return image.as_subclass(Tensor)[0].detach().float().cpu()

    def after_validate(self) -> None:
        self.class_counts = self.tally.counts()
        if is_sharded(self.dl):
            shares = gather((self.confused, self.worst, self.n_pixels))
            self.confused = sum((confused for confused, _, _ in shares), Counter())
            self.worst = _worst_first([image for _, worst, _ in shares for image in worst], self.n_worst)
            self.n_pixels = sum(n_pixels for _, _, n_pixels in shares)


def run_survey(learn: Learner, survey: Survey, ds_idx: int, dl: Any) -> None:
    """Run `survey` through `get_preds`, which logging and checkpoints sit out, and keep the record of training."""
    recorded = [(vars(cb), dict(vars(cb))) for cb in learn.cbs]
    final_record = vars(learn).get("final_record")
    try:
        with modes_restored(learn.model):
            learn.get_preds(ds_idx, dl, with_preds=False, with_targs=False, reorder=False, cbs=survey)
    finally:
        for state, saved in recorded:
            state.update(saved)
        learn.final_record = final_record
