"""Training a detector on fastai's batches. Exported learners refer to these by name."""

from contextlib import ExitStack
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.vision.augment import DihedralItem, FlipItem, RandomResizedCropGPU
from torch import Tensor, nn

from ..adapters import adapt
from ..data.labelling import vocab_in
from ..data.source import transforms_of
from ..distributed import unsharded
from .batches import batch_targets, renormalize
from .inference import detector_of


def model_loss(pred: Any, *targets: Tensor) -> Tensor:
    """The loss function of a model that computes its own, which `DetectionCallback` leaves in `learn.pred`."""
    return pred if isinstance(pred, Tensor) and pred.ndim == 0 else torch.tensor(torch.nan)


def backbone_and_head(model: nn.Module) -> list[list[nn.Parameter]]:
    """The parameter groups for `freeze` and for discriminative learning rates."""
    backbone = adapt(model, None).backbone()
    early = set() if backbone is None else set(backbone.parameters())
    groups = [[one for one in model.parameters() if (one in early) == wanted] for wanted in (True, False)]
    return [group for group in groups if group]


def _check_transforms(loader: Any) -> None:
    """Refuse the fastai transforms that would silently train on wrong boxes."""
    for tfm in transforms_of(loader, "after_item") + transforms_of(loader, "after_batch"):
        if isinstance(tfm, RandomResizedCropGPU):
            remedy = "the item transform `RandomResizedCrop`, and leave `min_scale` out of `aug_transforms`"
        elif isinstance(tfm, FlipItem | DihedralItem):
            remedy = "the batch transform `Flip` or `Dihedral`"
        else:
            continue
        raise ValueError(f"fastai's {type(tfm).__name__} misplaces or deletes bounding boxes; use {remedy}")


class DetectionCallback(Callback):
    """Hands the model its images, normalised once, and its targets, and takes the loss from its output."""

    order = 9.5  # After `CastToTensor`, and before `MixedPrecision` casts an output that holds more than tensors.
    _stateattrs = ("detector", "contexts")

    def _init_state(self) -> None:
        self.detector: Any = None
        self.contexts = ExitStack()

    def __init__(self) -> None:
        self._init_state()

    def before_fit(self) -> None:
        self.contexts.close()
        self.detector = detector_of(self.learn)

    def before_train(self) -> None:
        _check_transforms(unsharded(self.dl))
        if self.loss_func is model_loss and not self.detector.has_loss:
            raise ValueError(
                f"{type(self.detector.model).__name__} gives no loss as torchvision's and transformers' detectors do; "
                "to train it, pass `loss_func=`, a function of its output and the batch's boxes and labels"
            )
        known, vocab = self.detector.known_labels(), self.detector.vocab
        if known is not None:
            missing = [name for label, name in enumerate(vocab) if label and label not in known]
            raise ValueError(f"the model has no output for the classes {missing}; give it a new head to train on them")

    def _computes_loss(self) -> bool:
        return self.loss_func is model_loss and self.detector.has_loss and bool(self.yb)

    def before_batch(self) -> None:
        images = renormalize(self.xb[0], unsharded(self.dl), self.detector.stats)
        self.learn.xb = (images,)
        if self._computes_loss():
            targets = batch_targets(images, self.yb[0], self.yb[1], self.detector.vocab, vocab_in(self.dl))
            self.learn.xb = self.detector.loss_inputs(images, targets)
            if not self.training:
                self.contexts.enter_context(self.detector.validation_loss_mode())

    def after_pred(self) -> None:
        self.contexts.close()
        if self._computes_loss():
            self.learn.xb, self.learn.pred = self.xb[:1], self.detector.loss(self.pred)

    def after_fit(self) -> None:
        self.contexts.close()
