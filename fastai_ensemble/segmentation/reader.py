"""What a pass knows before it counts: the options as a learner fills them in, and how they read each batch."""

from typing import NamedTuple

import torch
from fastai.data.core import DataLoaders
from torch import Tensor

from . import refusals
from .codes import block_void_of, codes_of, resolve_void
from .counting import Rules
from .counts import as_indices, is_void
from .decisions import ROUNDING
from .loss_hints import LossHints
from .options import Counting
from .shapes import Batch, align, split_void

MAX_CLASSES = 10_000_000
"""Also the most classes times images in one batch, where images are kept apart."""
NO_CLASS_HOT = -1


def may_be_masks(preds: Tensor, targets: Tensor) -> bool:
    """Whether floats are whole numbers, one for each target."""
    if not preds.is_floating_point() or preds.is_meta or preds.squeeze().shape != targets.squeeze().shape:
        return False
    parts = preds[(slice(1),) * (preds.ndim - 1)], preds  # The first row nearly always shows that they are not.
    return all(bool(((part >= 0) & (part < MAX_CLASSES) & (part == part.round())).all()) for part in parts)


class BatchReader(NamedTuple):
    """`Counting`, with what it leaves open taken from a learner's data and loss."""

    codes: list[str] | None
    void: tuple[int, ...]
    axis: int
    multilabel: bool | None
    thresh: tuple[float, ...] | None
    loss: LossHints
    block_void: tuple[int, ...]

    @classmethod
    def of(cls, counting: Counting, dls: DataLoaders | None = None, loss: LossHints | None = None) -> BatchReader:
        codes, loss = counting.codes or codes_of(dls), loss or LossHints()
        void = resolve_void(counting.void, codes, loss.ignored, block_void_of(dls))
        return cls(codes, void, counting.axis, counting.multilabel, counting.thresh, loss, block_void_of(dls))

    def _is_multilabel(self, preds: Tensor, targets: Tensor) -> bool:
        if self.multilabel is not None or self.loss.is_multilabel:
            return self.multilabel is not False
        if not self.loss.is_per_channel or not self._has_same_channels(preds, targets):
            return False
        # Three axes are one channel of images, unless the codes name the second.
        return preds.ndim != 3 or len(self.codes or ()) == preds.shape[self.axis]

    def _has_same_channels(self, preds: Tensor, targets: Tensor) -> bool:
        return preds.ndim == targets.ndim > 1 and preds.shape[self.axis] == targets.shape[self.axis] > 1

    def check_loss_skips_void(self, targets: Tensor) -> None:
        """Refuse a batch whose padding torch's binary cross-entropy would take for a target far above 1."""
        skips_nothing = self.loss.is_torchs_own and not self.loss.has_softmax
        if skips_nothing and self.block_void and is_void(targets, self.block_void).any():
            raise ValueError(
                f"the masks hold {self.block_void[0]} for padding or void, which the learner's loss takes for a "
                "target; pass `loss_func=SegmentationLoss(dls)`"
            )

    def read(self, preds: Tensor, targets: Tensor, per_image: bool) -> tuple[Batch, Rules]:
        """A batch in its one form, and the rules by which to count it."""
        is_multilabel, void = self._is_multilabel(preds, targets), self.void
        if self.loss.has_softmax and not is_multilabel and self._has_same_channels(preds, targets):
            # One-hot targets, as MONAI's losses take them. A pixel of no class is unlabelled.
            best, classes = targets.float().max(self.axis)
            targets, void = classes.masked_fill_(best == 0, NO_CLASS_HOT), tuple({*void, NO_CLASS_HOT})
        batch, void = split_void(align(preds, targets, self.axis, is_multilabel), void)
        has_sigmoid = not batch.holds_masks and (is_multilabel or batch.preds.shape[1] == 1)
        thresh = self.thresh
        if thresh is None and (has_sigmoid or batch.preds.shape[1:2] == (2,)):
            thresh = self.loss.thresh
        refusals.check_thresh(thresh, batch)
        n_classes = 2 if batch.is_multilabel else self.stated_classes(batch) or self._classes_in_masks(batch)
        if per_image:
            refusals.check_has_images(batch)
        if n_classes * (len(batch.preds) if per_image else 1) > MAX_CLASSES:
            raise ValueError(
                f"{len(batch.preds):,} images of {n_classes:,} classes are over the {MAX_CLASSES:,} counts that a "
                "batch may have; check that the masks hold class indices, and pass `void=` for those that mark none"
            )
        overshoot = 1.0 if self.loss.is_regression and has_sigmoid else ROUNDING
        return batch, Rules(n_classes, void, thresh, per_image, overshoot)

    def stated_classes(self, batch: Batch) -> int | None:
        """The number of classes or labels, if the channels or the codes tell it."""
        n_codes = len(self.codes or ())
        if batch.is_multilabel:
            n_channels = batch.preds.shape[1]
            if n_codes and n_codes != n_channels:
                raise ValueError(
                    f"there are {n_codes} codes for {n_channels} channels, which are read as one label each; pass "
                    "`codes=` with a name for each channel, and `axis` if the channels are elsewhere"
                )
            return n_channels
        if not batch.holds_masks:
            return max(batch.preds.shape[1], 2)
        return max(n_codes, 2) if n_codes or batch.preds.dtype == torch.bool else None

    def _classes_in_masks(self, batch: Batch) -> int:
        sides = [as_indices(side) for side in batch[:2] if side.numel()]
        highest = max((int(side.masked_fill(is_void(side, self.void), 0).max()) for side in sides), default=0)
        if highest >= MAX_CLASSES:
            raise refusals.stray_error(highest, MAX_CLASSES, self.void, "masks")
        return max(highest, 1) + 1

    def has_binary_targets(self, targets: Tensor) -> bool:
        return bool(is_void(as_indices(targets), (0, 1, *self.void)).all())
