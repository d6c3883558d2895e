"""What a report gathers from each image."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from ..distributed import gather
from .counting import Rules, count_batch
from .counts import as_indices, is_void
from .decisions import Reading, decide, is_thresholded, rules_out_probabilities
from .options import Averaging, Counting
from .scores import ClassCounts
from .shapes import Batch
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


Describe = Callable[[int], tuple[int, Tensor]]
"""For a row of the batch at hand, its position among all the images and its picture."""


class Survey:
    """Gathers the counts, the confused pairs, the worst images and the threshold curve, and keeps no logits."""

    def __init__(self, counting: Counting, averaging: Averaging, n_worst: int) -> None:
        self.tally, self.averaging, self.n_worst = Tally(counting, averaging.per_image), averaging, n_worst
        self.by_reading = {Reading.LOGITS: Findings(Curve(averaging))}
        self.n_pixels = 0

    def read_table(self, table: np.ndarray) -> ClassCounts:
        return ClassCounts.from_table(table, self.tally.reader.void, self.tally.codes, self.tally.is_multilabel)

    def add(self, batch: Batch, rules: Rules, describe: Describe) -> None:
        """Take in the batch that `tally` has just counted."""
        if not self.n_pixels:
            readings = self.tally.readings if has_threshold(batch) else self.tally.readings[:1]
            self.by_reading = {reading: Findings(Curve(self.averaging)) for reading in readings}
        # An image at a time: the upsampled logits of a batch can take gigabytes.
        step = 1 if len(batch.size) > 1 or self.averaging.per_image else max(1, len(batch.targets))
        for row in range(0, len(batch.targets), step):
            image = batch.images(row, row + step).upsampled()
            if len(self.by_reading) > 1 and rules_out_probabilities(image, rules.overshoot):
                self.by_reading.pop(Reading.PROBABILITIES)
            for reading, findings in self.by_reading.items():
                self._survey(image, rules, partial(describe, row), reading, findings)
        self.n_pixels += batch.targets.numel()

    def _survey(
        self,
        image: Batch,
        rules: Rules,
        describe: Callable[[], tuple[int, Tensor]],
        reading: Reading,
        findings: Findings,
    ) -> None:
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
            self._rank(counts, truth[0], predicted[0], describe, findings)

    def _rank(
        self,
        counts: ClassCounts,
        truths: Tensor,
        predictions: Tensor,
        describe: Callable[[], tuple[int, Tensor]],
        findings: Findings,
    ) -> None:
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
        position, picture = describe()
        pictures = as_pictures(picture, truth, predicted)
        findings.worst = worst_first(
            [*findings.worst, WorstImage("", position, iou, missed, *pictures, channel)], self.n_worst
        )

    def finish(self, name_of: Callable[[int], str], is_partial: bool = False) -> None:
        """Settle the `findings`, with those of the other ranks if each has seen a part."""
        self.tally.counts()  # Every rank asks now, while the process group stands.
        state = self.by_reading, self.n_pixels
        ranks = gather(state) if is_partial else [state]
        reading = [reading for reading in self.by_reading if all(reading in own for own, _ in ranks)][-1]
        self.findings, self.n_pixels = Findings(Curve(self.averaging)), sum(n_pixels for _, n_pixels in ranks)
        for own, _ in ranks:
            self.findings.curve.merge(own[reading].curve.sums)
            self.findings.confused += own[reading].confused
            self.findings.worst = worst_first([*self.findings.worst, *own[reading].worst], self.n_worst)
        self.findings.worst = [one._replace(name=name_of(one.position)) for one in self.findings.worst]
