"""Counts summed over batches and ranks, with one pass over a batch however many metrics ask."""

import threading
import weakref
from typing import Any

from torch import nn

from ..distributed import count_unpadded, gather, is_sharded
from .counting import BatchCounts, add_counts, count_batch, settle
from .scores import ClassCounts
from .shapes import align, as_unambiguous, main_output
from .void import Void, as_codes, as_void_spec, codes_of, ignore_index_of, resolve_void

_BATCHES_PER_SUM = 16


class _LastBatch(threading.local):
    """The batch that this thread counted last, held weakly so that its logits are freed as usual."""

    entry: tuple[Any, Any, Any, BatchCounts, bool, set[int]] | None = None


_last = _LastBatch()


def _ends_in_sigmoid(learn: Any) -> bool:
    """Whether a learner's loss shows that its model gives probabilities."""
    loss = getattr(learn, "loss_func", None)
    loss = getattr(loss, "func", loss)
    return isinstance(loss, nn.BCELoss) or loss is nn.functional.binary_cross_entropy


class Tally:
    """Running counts, and the settings that say what to count."""

    def __init__(self, void: Void = None, codes: Any = None, axis: int = 1) -> None:
        self.void_spec, self.given_codes, self.axis = as_void_spec(void), as_codes(codes), axis
        if self.given_codes is not None:
            resolve_void(self.void_spec, self.given_codes)  # A wrong name is refused now, not after an epoch.
        self.reset()

    def reset(self) -> None:
        self.codes = self.given_codes
        self.void: tuple[int, ...] = ()
        self._settings: tuple[Any, ...] | None = None
        self._batches: list[BatchCounts] = []
        self._is_partial = False
        _last.entry = None

    def _resolve(self, learn: Any) -> None:
        self.codes = self.given_codes or codes_of(learn)
        self.void = resolve_void(self.void_spec, self.codes, ignore_index_of(learn))
        self._settings = self.void, self.axis, len(self.codes or ())

    def _add(self, counts: BatchCounts) -> None:
        self._batches.append(counts)
        if len(self._batches) == _BATCHES_PER_SUM:
            self._batches = [add_counts(self._batches, self.void)]

    def add(self, output: Any, targets: Any) -> None:
        """Count a batch that comes from no learner."""
        if self._settings is None:
            self._resolve(None)
        self._add(
            count_batch(*align(as_unambiguous(output, targets), targets, self.axis), self.void, len(self.codes or ()))
        )

    def own_batch(self, learn: Any) -> tuple[Any, Any]:
        """The learner's predictions and targets, aligned, less the duplicates that even out the ranks."""
        preds, targets = align(learn.pred, learn.yb[0], self.axis)
        if preds.is_floating_point() and preds.shape[1] == 1 and _ends_in_sigmoid(learn):
            preds = preds - 0.5
        loader = getattr(learn, "dl", None)
        if not is_sharded(loader):
            return preds, targets
        n_own = count_unpadded(loader, len(targets))
        return preds[:n_own], targets[:n_own]

    def add_from(self, learn: Any) -> None:
        """Count a learner's current batch, or take the counts that another metric has just made of it."""
        if self._settings is None:
            self._resolve(learn)
        output, targets, entry = main_output(learn.pred), learn.yb[0], _last.entry
        # A tally that has had these counts already is being shown a new batch in the same buffers.
        if (
            entry is None
            or entry[0]() is not output
            or entry[1]() is not targets
            or entry[2] != self._settings
            or id(self) in entry[5]
        ):
            counts = count_batch(*self.own_batch(learn), self.void, len(self.codes or ()))
            is_partial = is_sharded(getattr(learn, "dl", None))
            entry = _last.entry = weakref.ref(output), weakref.ref(targets), self._settings, counts, is_partial, set()
        entry[5].add(id(self))
        self._is_partial = entry[4]
        self._add(entry[3])

    def counts(self) -> ClassCounts:
        """All that has been counted. After sharded batches, every rank must ask."""
        total = BatchCounts(settle(add_counts(self._batches, self.void), self.void))
        if self._is_partial:
            total, self._is_partial = add_counts(gather(total), self.void), False
        self._batches = [total]
        return ClassCounts.from_table(total.table, self.void)

    def __getstate__(self) -> dict[str, Any]:
        return {"void": self.void_spec, "codes": self.given_codes, "axis": self.axis}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        Tally.__init__(self, **settings)
