"""Training a detector on fastai's batches. Exported learners refer to these by name."""

from contextlib import ExitStack

import torch
from fastai.callback.core import Callback
from fastai.vision.augment import DihedralItem, FlipItem
from torch import Tensor, nn

from ..adapters import Detector, family_of
from ..adapters.precision import float_outputs
from ..adapters.probe import probe
from ..data.fitting import fit_loader
from ..data.internals import Loader, autocast_dtype, transforms_of, unsharded
from ..data.labelling import vocab_in
from ..geometry import size_of
from ..modes import modes_restored
from ..tta.scaling import pad_batch
from .batches import batch_targets, black_pixel, boxes_after_padding, label_table, renormalizer
from .inference import detector_of, input_of


def model_loss(pred: object, *targets: Tensor) -> Tensor:
    """The loss function of a model that computes its own, which `DetectionCallback` leaves in `learn.pred`."""
    return pred if isinstance(pred, Tensor) and pred.ndim == 0 else no_loss(targets[0])


def no_loss(like: Tensor) -> Tensor:
    """What stands for the loss of a model that has none. NCCL can gather it only on the device of `like`."""
    return torch.full((), torch.nan, device=like.device)


def backbone_and_head(model: nn.Module) -> list[list[nn.Parameter]]:
    """The parameter groups for `freeze` and for discriminative learning rates."""
    detector = family_of(model)
    backbone, constants = detector.backbone(), set(detector.constants())
    for constant in constants:
        constant.requires_grad_(False)
    early = set() if backbone is None else set(backbone.parameters())
    head = [one for one in model.parameters() if one not in early and one not in constants]
    # `unfreeze` trains whatever is in a group, so what is fixed in a head that is not frozen whole stays out.
    head = [one for one in head if one.requires_grad] or head
    return [group for group in ([one for one in model.parameters() if one in early], head) if group]


def _check_transforms(loader: Loader) -> None:
    """Refuse the fastai transforms that would silently train on wrong boxes."""
    for tfm in transforms_of(loader, "after_item") + transforms_of(loader, "after_batch"):
        if isinstance(tfm, FlipItem | DihedralItem):
            raise ValueError(
                f"fastai's {type(tfm).__name__} misplaces or deletes bounding boxes; use the batch transform `Flip` or "
                "`Dihedral`"
            )


class DetectionCallback(Callback):
    """Hands the model its images and targets in the form that it expects, and takes the loss from its output."""

    order = 9.5  # After `CastToTensor`, and before `MixedPrecision` casts an output that holds more than tensors.
    _stateattrs = ("detector", "contexts", "fitted", "renormalize", "classes", "images")
    detector: Detector

    def _init_state(self) -> None:
        self.contexts = ExitStack()

    def __init__(self) -> None:
        self._init_state()

    def _begin_pass(self) -> None:
        self.contexts.close()
        self.detector = detector = detector_of(self.learn)
        self.fitted = fit_loader(
            self.dl, input_of(self.learn, detector, unsharded(self.dl)), self.dls[0], is_padded=True
        )
        self.learn.dl, self.renormalize = self.fitted.loader, renormalizer(unsharded(self.dl), self.fitted.spec.stats)
        self.classes: Tensor | None = None

    def _class_table(self, images: Tensor) -> Tensor | None:
        """From the batch's labels to the model's classes."""
        if self.classes is None:
            if self.detector.is_wrapped:
                self.detector.prepare(images)
            classes = label_table(self.detector.vocab, vocab_in(self.dl), self.detector.class_of_label())
            self.classes = None if classes is None else classes.to(images.device)
        return self.classes

    def before_validate(self) -> None:
        self._begin_pass()

    def before_train(self) -> None:
        if getattr(self.dl, "n", None) == 0:
            raise ValueError("the learner has no training images; build it on loaders that have some, or set its `dls`")
        self._begin_pass()
        _check_transforms(unsharded(self.dl))
        detector = self.detector
        if self.loss_func is model_loss and not detector.has_loss:
            raise ValueError(
                f"{type(detector.model).__name__} {detector.why_no_loss()}; to train it, pass `loss_func=`, a function "
                "of its output and the batch's boxes, labels and any masks"
            )
        if unmatched := detector.describe_unmatched():
            raise ValueError(f"{unmatched}. To train on them, give it a new head")

    def _computes_loss(self) -> bool:
        if self.loss_func is not model_loss or not self.detector.has_loss or not self.yb:
            return False
        if self.detector.needs_masks and len(self.yb) < 3 and self.training:
            raise ValueError(
                f"{type(self.detector.core).__name__} trains on the objects' masks, and the batches have none; pass "
                "`masks=True` to `DetectionDataLoaders.from_coco` or `from_yolo`, or give `from_detections` a set "
                "with masks"
            )
        return len(self.yb) > 2 or not self.detector.needs_masks

    def _sized(self, images: Tensor) -> Tensor:
        """The batch at a size that the model takes, with the learner's boxes to match."""
        _, spec, is_resized = self.fitted
        if spec.resizes_inside:
            if is_resized:
                self.contexts.enter_context(self.detector.sized_input_mode(images))
            return images
        if spec.sizing is not None and not is_resized:
            images = spec.sizing.resize(images)
        if spec.stride is None and not spec.takes_loader_size_only:
            with modes_restored(self.detector.model), torch.no_grad():
                self.detector.model.eval()
                spec = probe(self.detector, spec, images)
            self.fitted = self.fitted._replace(spec=spec)
        size = size_of(images)
        padded = spec.only_size(size) or spec.padded(size)
        if padded != size and self.yb:
            self.learn.yb = boxes_after_padding(self.yb[0], size, padded), *self.yb[1:]

        return pad_batch(
            images, padded, lambda: spec.padding(self.renormalize(black_pixel(unsharded(self.dl), images)))
        )

    def before_batch(self) -> None:
        images = self._sized(self.renormalize(self.xb[0]))
        self.learn.xb = (images,)
        if images.is_cpu and (dtype := autocast_dtype(self.learn, "cpu")):  # `MixedPrecision` acts on CUDA alone.
            self.contexts.enter_context(torch.autocast("cpu", dtype))
            self.contexts.enter_context(float_outputs(self.detector.float_layers()))
        if not self._computes_loss():
            return
        if isinstance(self.model, nn.DataParallel):
            raise ValueError(
                "`parallel_ctx` divides the images among the GPUs, but not the list of their targets, so each would "
                "train on other images' boxes; use `distrib_ctx`"
            )
        layers = self.yb[2] if self.detector.needs_masks else None
        targets = batch_targets(images, self.yb[0], self.yb[1], self._class_table(images), layers)
        self.images, self.learn.xb = images, self.detector.loss_inputs(images, targets)
        if not self.training:
            self.contexts.enter_context(self.detector.validation_loss_mode())

    def after_pred(self) -> None:
        self.contexts.close()
        if self._computes_loss():
            self.learn.xb, self.learn.pred = (self.images,), self.detector.loss(self.pred)
            del self.images

    def after_fit(self) -> None:
        self.contexts.close()
