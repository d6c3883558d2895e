"""The one pass over a loader from which a report is made."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from fastai.callback.core import Callback
from fastai.data.core import Datasets
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import Tensor

from ..data.internals import as_validation, input_getter, is_sharded, shard_start, unsharded
from ..distributed import gather
from ..modes import modes_restored
from .counting import Rules, count_batch
from .counts import as_indices, is_void
from .decisions import Reading, decide, is_thresholded, rules_out_probabilities
from .options import Averaging, Counting
from .scores import ClassCounts
from .shapes import Batch, as_tensor
from .tally import Tally
from .thresholds import Curve, count_at_thresholds, has_threshold
from .worst import VOID, WorstImage, as_pictures, missed_classes, rank, worst_first


@dataclass
class Findings:
    """What a report needs beyond the counts, under one reading of the scores."""

    curve: Curve
    confused: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The pixels of each true class that were given another."""
    worst: list[WorstImage] = field(default_factory=list)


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


class Survey(Callback):
    """Gathers the counts, the confused pairs, the worst images and the threshold curve, and keeps no logits."""

    def __init__(self, counting: Counting, averaging: Averaging, n_worst: int) -> None:
        self.tally, self.averaging, self.n_worst = Tally(counting), averaging, n_worst
        self.by_reading = {Reading.LOGITS: Findings(Curve(averaging))}
        self.n_pixels = self.n_images = 0

    def read_table(self, table: np.ndarray) -> ClassCounts:
        return ClassCounts.from_table(table, self.tally.reader.void, self.tally.codes, self.tally.is_multilabel)

    def after_batch(self) -> None:
        if not self.yb:
            raise ValueError("the loader has no targets to compare with; pass one with labels")
        if not self.tally.n_batches:
            self.tally = Tally(self.tally.counting, self.averaging.per_image, self.learn)
            self.by_reading = {reading: Findings(Curve(self.averaging)) for reading in self.tally.readings}
        batch, rules = self.tally.add_from(self.learn)
        # An image at a time: the upsampled logits of a batch can take gigabytes.
        step = 1 if len(batch.size) > 1 or self.averaging.per_image else max(1, len(batch.targets))
        for row in range(0, len(batch.targets), step):
            image = batch.images(row, row + step).upsampled()
            if not has_threshold(image) or rules_out_probabilities(image, rules.overshoot):
                self.by_reading.pop(Reading.PROBABILITIES, None)
            for reading, findings in self.by_reading.items():
                self._survey(image, rules, row, reading, findings)
        self.n_pixels += batch.targets.numel()
        self.n_images += len(batch.targets)

    def _survey(self, image: Batch, rules: Rules, row: int, reading: Reading, findings: Findings) -> None:
        if has_threshold(image):
            findings.curve.add(count_at_thresholds(image, rules.void, reading), self.read_table)
        predicted, truth = decide(image, rules.thresh, reading), as_indices(image.targets)
        truth = truth.masked_fill(is_void(truth, rules.void), VOID)
        if not image.is_multilabel:
            wrong = (truth != VOID) & (predicted != truth)
            pairs, counts = (truth[wrong] << 32 | predicted[wrong] & 0xFFFFFFFF).unique(return_counts=True)
            findings.confused.update(dict(zip(zip((pairs >> 32).tolist(), pairs.int().tolist()), counts.tolist())))
        if len(image.size) > 1 and self.n_worst:
            key = reading if is_thresholded(image, rules.thresh) else None
            table = count_batch(image, rules, [reading])[key].on_host().table
            counts = self.read_table(np.asarray(table)).averaged(replace(self.averaging, per_image=False))
            self._rank(counts, truth[0], predicted[0], row, findings)

    def _rank(self, counts: ClassCounts, truths: Tensor, predictions: Tensor, row: int, findings: Findings) -> None:
        iou = float(np.nan_to_num(counts.macro("iou"), nan=1))

        def is_kept(has_missed: bool) -> bool:
            if len(findings.worst) < self.n_worst:
                return True
            return rank(has_missed, iou) < rank(bool(findings.worst[-1].missed), findings.worst[-1].iou)

        if not is_kept(has_missed=True):
            return
        truth, predicted, channel = truths.cpu().numpy(), predictions.cpu().numpy(), None
        missed = missed_classes(truth, predicted, counts)
        if not is_kept(bool(missed)):
            return
        if counts.is_multilabel:
            channel = missed[0] if missed else int(counts.classes[counts.per_class("iou", 1).argmin()])
            truth, predicted = truth[channel], predicted[channel]
        position, pictures = shard_start(self.dl) + self.n_images + row, as_pictures(self._input(row), truth, predicted)
        findings.worst = worst_first(
            [*findings.worst, WorstImage("", position, iou, missed, *pictures, channel)], self.n_worst
        )

    def _input(self, row: int) -> Tensor:
        """An input of the batch, with the loader's normalisation undone."""
        sample = tuple(part[row : row + 1] for part in (*self.xb, *self.yb))
        loader = unsharded(self.dl)
        return as_tensor((loader.decode(sample) if hasattr(loader, "decode") else sample)[0])[0].detach().float().cpu()

    def after_validate(self) -> None:
        self.tally.counts()  # Every rank asks now, while the process group stands.
        state = self.by_reading, self.n_pixels
        ranks = gather(state) if is_sharded(self.dl) else [state]
        reading = [reading for reading in self.by_reading if all(reading in own for own, _ in ranks)][-1]
        self.findings, self.n_pixels = Findings(Curve(self.averaging)), sum(n_pixels for _, n_pixels in ranks)
        for own, _ in ranks:
            self.findings.curve.merge(own[reading].curve.sums)
            self.findings.confused += own[reading].confused
            self.findings.worst = worst_first([*self.findings.worst, *own[reading].worst], self.n_worst)
        loader = unsharded(self.dl)
        self.findings.worst = [one._replace(name=_image_name(loader, one.position)) for one in self.findings.worst]


def run_survey(learn: Learner, survey: Survey, ds_idx: int, dl: DataLoader | None) -> None:
    """Run `survey` through `get_preds`, which logging and checkpoints sit out, and keep the record of training."""
    loader = learn.dls[ds_idx] if dl is None else dl
    if isinstance(loader, DataLoader):
        loader = unsharded(loader)
        loader = loader.new(as_validation(loader.dataset), shuffle=False, drop_last=False)
    recorded = [(vars(cb), dict(vars(cb))) for cb in learn.cbs]
    final_record = vars(learn).get("final_record")
    try:
        with modes_restored(learn.model):
            learn.get_preds(dl=loader, with_preds=False, with_targs=False, reorder=False, cbs=survey)
    finally:
        for state, saved in recorded:
            state.update(saved)
        learn.final_record = final_record
