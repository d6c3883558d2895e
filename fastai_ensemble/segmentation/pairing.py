"""A `MaskSet` and its truth, image by image, in the form that is counted."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..detections.vocab import joint_vocab, match_names
from .codes import is_background, resolve_void
from .mask_set import MaskSet
from .options import Counting
from .reader import NO_CLASS_HOT, BatchReader
from .shapes import as_tensor

_SAME_ASPECT = 0.02


def _at_size(values: Tensor, size: torch.Size, name: str) -> Tensor:
    """`[..., H, W]` values by the nearest pixel, for a true mask that is stored at another size than its image."""
    height, width = values.shape[-2:]
    if (height, width) == size:
        return values
    if abs(width * size[0] / (height * size[1]) - 1) > _SAME_ASPECT:
        raise ValueError(f"the mask of {name} is {width}×{height}, and its truth {size[1]}×{size[0]}")
    rows, columns = (((torch.arange(new) + 0.5) * old / new).long() for old, new in zip((height, width), size))
    return values[..., rows[:, None], columns]


class MaskPairs:
    """`preds` in the classes of `targs`, which is a set too, or a sequence of masks in the same order."""

    def __init__(self, preds: MaskSet, targs: object, counting: Counting) -> None:
        if not isinstance(targs, Sequence | Tensor | np.ndarray):
            raise TypeError(f"`targs` is a {type(targs).__name__}; pass the true masks of the same images")
        if len(targs) != len(preds):
            raise ValueError(f"there are {len(preds)} predicted masks and {len(targs)} true ones")
        self.preds, self.targs = preds, targs.in_order_of(preds) if isinstance(targs, MaskSet) else targs
        classes, truth = preds.classes, targs.classes if isinstance(targs, MaskSet) else preds.classes
        codes, self.new_class = classes.names, None
        if classes.codes and truth.codes and classes.codes != truth.codes:
            # What the truth has no class for, it calls background, or else does not tell of.
            unknown = next((index for index, name in enumerate(truth.codes) if is_background(name)), -1)
            has_place = unknown >= 0 or classes.is_multilabel
            codes = truth.codes if has_place else joint_vocab(truth.codes, [codes])
            places = torch.tensor(match_names(classes.names, codes))
            self.new_class = places.masked_fill(places < 0, len(codes) if classes.is_multilabel else unknown)
        self.n_classes, padding = len(codes), [value for value in truth.void if not 0 <= value < len(codes)]
        codes = counting.codes or codes
        void = truth.void if counting.void is None else resolve_void(counting.void, codes, (), padding)
        self.has_probs = preds.probs is not None and self.new_class is None
        thresh = counting.thresh or (classes.thresh if self.new_class is None else None)
        self.reader = BatchReader.of(Counting(void, codes, 1, classes.is_multilabel, thresh))
        self.thresholds_anew = counting.thresh not in (None, classes.thresh)
        if self.thresholds_anew and not self.has_probs:
            raise ValueError("these masks are decided already; pass `thresh` to `tta_masks`, or `probs=True`")

    def _in_truths_classes(self, values: Tensor) -> Tensor:
        if self.new_class is None:
            return values
        if values.ndim == 2:
            return self.new_class[values.long()]
        return values.new_zeros(self.n_classes + 1, *values.shape[1:]).index_copy_(0, self.new_class, values)[:-1]

    def _truth(self, row: int) -> Tensor:
        truth = as_tensor(self.targs[row]).cpu()
        if self.preds.classes.is_multilabel:
            return truth[None] if truth.ndim == 2 else truth
        if truth.ndim == 2 or len(truth) == 1:
            return truth.reshape(truth.shape[-2:])
        if truth.sum(0).max() > 1:
            raise ValueError("a pixel of the true masks has several classes; pass `multilabel=True` to `tta_masks`")
        self.reader = self.reader._replace(void=tuple({NO_CLASS_HOT, *self.reader.void}))
        return truth.byte().argmax(0).masked_fill(truth.sum(0) == 0, NO_CLASS_HOT)

    def batches(self, as_probabilities: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Each image's prediction and truth, as a batch of one."""
        probs = self.preds.probs if self.has_probs and (as_probabilities or self.thresholds_anew) else None
        for row, name in enumerate(self.preds.names):
            truth, found = self._truth(row), self.preds[row] if probs is None else probs[row]
            yield _at_size(self._in_truths_classes(found), truth.shape[-2:], name)[None], truth[None]
