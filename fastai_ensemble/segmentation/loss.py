"""A loss that leaves out the same void as the metrics."""

import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders
from torch import Tensor, nn

from .codes import Classes, Codes, as_class_spec, as_codes, block_void_of, codes_of, resolve_void
from .counts import as_indices, is_void
from .decisions import Reading, decide
from .options import Thresh, as_thresholds, check_choice
from .refusals import check_false_positives_count, stray_error
from .shapes import Batch, align, as_tensor, main_output, split_void

_IGNORED = -100


class SegmentationLoss(nn.Module):
    """Cross-entropy over the pixels that are not void: of a softmax, or of a sigmoid for one channel or several labels.

    It takes logits in every shape that the metrics read, and the metrics leave out what it does.

    Args:
        data: The `DataLoaders`, or their codes, in which to find void as the metrics do.
        void: A class name, an index (in range or not), or several, in place of those found.
        weight: A weight for each class; under a sigmoid, that of each channel's true pixels.
        label_smoothing: The share of each target that is spread over all classes.
        multilabel: Whether each channel is a label of its own, with targets `[N, C, ...]` of 0 and 1.
        thresh: The probability above which a binary or multi-label model says yes, or one for each channel; 0.5.
        reduction: `'mean'` over the pixels that count, which is 0 if there are none; `'sum'`; or `'none'`.
    """

    weight: Tensor | None

    def __init__(
        self,
        data: DataLoaders | Codes = None,
        void: Classes = None,
        *,
        weight: Tensor | list[float] | None = None,
        label_smoothing: float = 0.0,
        multilabel: bool = False,
        thresh: Thresh = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        if isinstance(data, str | int):
            raise TypeError(f"`data` is {data!r}; pass the `DataLoaders` first, and void as `void={data!r}`")
        dls = data if isinstance(data, DataLoaders) else None
        codes = as_codes(data) if dls is None else codes_of(dls)
        if codes is None and void is None and not multilabel:
            raise ValueError(
                "there are no codes to find void in; pass loaders that have them, or `void=` (() for none)"
            )
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.ignore_index = resolve_void(as_class_spec(void, "void"), codes, (), block_void_of(dls))
        self.label_smoothing, self.multilabel, self.thresh = label_smoothing, multilabel, as_thresholds(thresh)
        self.reduction = reduction
        self.register_buffer("weight", None if weight is None else as_tensor(weight).float())

    def _has_sigmoid(self, logits: Tensor) -> bool:
        return self.multilabel or logits.shape[1] == 1

    def forward(self, output: object, targs: Tensor) -> Tensor:
        batch = align(as_tensor(main_output(output)), as_tensor(targs), is_multilabel=self.multilabel).upsampled()
        batch, void = split_void(batch, self.ignore_index)
        logits, targets = batch.preds, batch.targets
        skipped, weight = is_void(targets, void), None if self.weight is None else self.weight.to(logits.device)
        if not self.multilabel:
            check_false_positives_count(max(logits.shape[1], 2), void, None)
        if weight is not None and weight.numel() != logits.shape[1]:
            raise ValueError(
                f"`weight` has {weight.numel()} values; pass one for each of the {logits.shape[1]} channels"
            )
        if targets.is_cpu:
            self._check(targets.masked_fill(skipped, 0), 2 if self._has_sigmoid(logits) else logits.shape[1], void)
        if self._has_sigmoid(logits):
            losses, sizes = self._binary(logits.view(targets.shape), targets.masked_fill(skipped, 0), weight), ~skipped
            losses = losses.masked_fill(skipped, 0)
        else:
            targets = as_indices(targets).masked_fill(skipped, _IGNORED)
            losses = F.cross_entropy(logits, targets, weight, reduction="none", label_smoothing=self.label_smoothing)
            sizes = ~skipped if weight is None else weight[targets.clamp(min=0)] * ~skipped
        if self.reduction == "none":
            return losses
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        return total if self.reduction == "sum" else total / sizes.sum().clamp(min=1e-12)

    def _binary(self, logits: Tensor, targets: Tensor, weight: Tensor | None) -> Tensor:
        smoothed = targets.to(logits) * (1 - self.label_smoothing) + self.label_smoothing / 2
        weight = None if weight is None else weight.view(-1, *[1] * (logits.ndim - 2))
        return F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weight, reduction="none")

    @staticmethod
    def _check(targets: Tensor, n_classes: int, void: tuple[int, ...]) -> None:
        for value in (targets.max().item(), targets.min().item()):
            if not 0 <= value <= n_classes - 1:
                raise stray_error(int(value), n_classes, void)

    def activation(self, output: object) -> Tensor:
        """The probabilities for a model's `output`, as `get_preds` gives them."""
        logits = as_tensor(main_output(output))
        return logits.sigmoid() if self._has_sigmoid(logits) else logits.softmax(1)

    def decodes(self, probabilities: Tensor) -> Tensor:
        """The masks for those `probabilities`, as `predict` and `show_results` give them."""
        preds = as_tensor(probabilities)
        like_targets = preds if self.multilabel else preds[:, 0]
        thresh = self.thresh if self.multilabel or preds.shape[1] <= 2 else None
        return decide(Batch(preds, like_targets, self.multilabel), thresh, Reading.PROBABILITIES).clamp(min=0)

    def extra_repr(self) -> str:
        return f"void={self.ignore_index}"
