"""The counts of one pass over a data set, summed over its batches and over the ranks."""

import copy
import weakref
from dataclasses import asdict
from functools import cached_property
from typing import Self

import numpy as np
from fastai.learner import Learner
from torch import Tensor

from ..data.internals import count_unpadded, is_sharded
from ..distributed import gather
from . import refusals
from .codes import with_background
from .counting import ByReading, Rules, count_batch
from .counts import NO_FLAGS, Counts, add_counts
from .decisions import Reading
from .loss_hints import hints_of
from .mask_set import MaskSet
from .options import Counting
from .pairing import MaskPairs
from .reader import BatchReader, may_be_masks
from .scores import ClassCounts
from .shapes import Batch, as_scores, as_tensor, main_output

_BATCHES_PER_SUM = 16


class Tally:
    """Running counts. One may serve several metrics, and holds no logits.

    Floats of one channel may be logits, probabilities or masks. They are counted in each way that every batch so far
    allows, so that the result does not depend on how the batches fall.
    """

    def __init__(self, counting: Counting, per_image: bool = False, learn: Learner | None = None) -> None:
        self.counting, self.per_image = counting, per_image
        self.n_batches = 0
        self.serves_several = False
        self.first_output: weakref.ref[object] | None = None
        """The learner's output while it is on the first batch, by which other metrics tell that they may join."""
        self.n_classes: int | None = None
        """Of channels, if multi-label. `None` for masks without codes, which may hold any."""
        self.is_multilabel = False
        self.readings = list(Reading)
        if learn is not None:
            self.reader = BatchReader.of(
                counting, getattr(learn, "dls", None), hints_of(getattr(learn, "loss_func", None), learn.pred, learn.yb)
            )
            # A model's floats are never masks.
            self.readings = [Reading.LOGITS] if self.reader.loss.takes_logits else self.readings[:2]
        self._parts: dict[Reading | None, list[Counts]] = {}
        self._doubts = refusals.Doubts()
        self._is_partial = False
        self._result: ClassCounts | None = None

    @cached_property
    def reader(self) -> BatchReader:
        """Made on first use, since a metric that waits for a learner may name classes that only the learner knows."""
        return BatchReader.of(self.counting)

    @property
    def codes(self) -> list[str] | None:
        return with_background(self.reader.codes, self.n_classes)

    @property
    def reading(self) -> Reading:
        return self.readings[-1]

    def copy(self) -> Self:
        other = type(self).__new__(type(self))
        parts = {reading: list(own) for reading, own in self._parts.items()}
        vars(other).update(vars(self), _parts=parts, _doubts=copy.copy(self._doubts), serves_several=False)
        return other

    def add(self, output: object, targs: object) -> None:
        """Count a batch that comes from no learner."""
        if isinstance(output, MaskSet):
            pairs = MaskPairs(output, targs, self.counting)
            for preds, targets in pairs.batches():
                self.add_pair(pairs.reader, preds, targets)
            return None
        refusals.check_one_output(output)
        preds, targets = as_tensor(main_output(output)).detach(), as_tensor(targs)
        if self.reader.multilabel or Reading.MASKS not in self.readings or not may_be_masks(preds, targets):
            return self._take(count_batch(*self._read(preds, targets), self.readings))
        as_masks = count_batch(*self._read(preds.long(), targets), ())
        counts: ByReading = {Reading.MASKS: as_masks[None]} if as_masks else {}
        if as_scores(preds, targets, self.reader.axis) and self.reader.has_binary_targets(targets):
            counts |= count_batch(*self.reader.read(preds, targets, self.per_image), self.readings)
        self._take(counts)

    def add_pair(self, reader: BatchReader, preds: Tensor, targets: Tensor) -> tuple[Batch, Rules]:
        """Count one of `MaskPairs.batches`, and return how it was read."""
        self.reader, self.readings = reader, [Reading.PROBABILITIES]
        batch, rules = self._read(preds, targets)
        self._take(count_batch(batch, rules, self.readings))
        return batch, rules

    def add_from(self, learn: Learner) -> tuple[Batch, Rules]:
        """Count a learner's current batch, less the duplicates that even out the ranks, and return how it was read."""
        output, loader = main_output(learn.pred), getattr(learn, "dl", None)
        preds, targets = as_tensor(output), as_tensor(learn.yb[0])
        if preds.requires_grad:
            preds = preds.detach()
        if is_sharded(loader):
            self._is_partial, n_own = True, count_unpadded(loader, len(targets))
            preds, targets = preds[:n_own], targets[:n_own]
        self.first_output = None if self.n_batches else weakref.ref(output)
        batch, rules = self._read(preds, targets)
        if not self.n_batches:
            self.reader.check_loss_skips_void(batch.targets)
        self._take(count_batch(batch, rules, self.readings))
        return batch, rules

    def _read(self, preds: Tensor, targets: Tensor) -> tuple[Batch, Rules]:
        reader = self.reader
        batch, rules = reader.read(preds, targets, self.per_image)
        if self._parts and batch.is_multilabel != self.is_multilabel:
            raise ValueError("some batches are multi-label and some are not; pass `multilabel=` to say which holds")
        if reader.multilabel is None and not (batch.is_multilabel or reader.loss.has_softmax) and targets.numel():
            self._doubts.note(preds, targets, reader.axis, len(reader.codes or ()))
        self.is_multilabel, self.n_classes = batch.is_multilabel, reader.stated_classes(batch) or self.n_classes
        return batch, rules

    def _take(self, counts: ByReading) -> None:
        for own in (own for own in counts.values() if own.flags is not NO_FLAGS):
            # A device must not be waited for, one rank must not fail alone, and floats may not be masks after all.
            if isinstance(own.flags, np.ndarray) and not self._is_partial and Reading.MASKS not in counts:
                self._check_strays(own)
        if counts and None not in counts:
            self.readings = [reading for reading in self.readings if reading in counts]
        for reading, own in counts.items():
            parts = self._parts.setdefault(reading, [])
            parts.append(own)
            if len(parts) >= _BATCHES_PER_SUM and not self.per_image:
                parts[:] = [add_counts(parts, per_image=False)]
        self.n_batches, self._result = self.n_batches + 1, None

    def _check_strays(self, counts: Counts) -> None:
        for value, what in zip(counts.strays(), ("targets", "predicted masks")):
            if value:
                n_classes = 2 if self.is_multilabel else counts.table.shape[1]
                raise refusals.stray_error(value, n_classes, self.reader.void, what)

    def _settle(self) -> None:
        """Bring all counts to the host, from every rank, and drop the readings that they rule out."""
        totals = {reading: add_counts(own, self.per_image).on_host() for reading, own in self._parts.items()}
        state = totals, self.readings, self._doubts
        ranks, self._is_partial, self._parts = gather(state) if self._is_partial else [state], False, {}
        for totals, readings, doubts in ranks:
            self._doubts.merge(doubts)
            ruled_out = [reading for reading, total in totals.items() if total.is_ruled_out()]
            self.readings = [one for one in self.readings if one in readings and one not in ruled_out]
            for reading, total in totals.items():
                self._parts.setdefault(reading, []).append(total)

    def counts(self) -> ClassCounts:
        """All that has been counted, as `[images or 1, classes]`. After sharded batches, every rank must ask."""
        if self._result is not None:
            return self._result
        if not self.n_batches:
            return ClassCounts.from_table(np.zeros((1, 0, 3), np.int64), (), None, False)
        self._settle()
        if not self.readings:
            raise ValueError("some batches hold whole numbers as masks do, and some do not; pass masks as integers")
        total = add_counts([*self._parts.get(None, ()), *self._parts.get(self.reading, ())], self.per_image)
        self._check_strays(total)
        table = np.asarray(total.table)
        table = table if self.n_classes else refusals.fold_white(table)
        self._doubts.check(table.sum(0))
        if self.n_classes is None:
            refusals.check_unnamed_masks(table.sum(0), are_floats=Reading.MASKS in self._parts)
        self._result = ClassCounts.from_table(table, self.reader.void, self.codes, self.is_multilabel)
        return self._result

    def __getstate__(self) -> dict[str, object]:
        return asdict(self.counting)

    def __setstate__(self, counting: dict) -> None:
        Tally.__init__(self, Counting(**counting))
