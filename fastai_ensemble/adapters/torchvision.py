"""The adapter for torchvision's R-CNNs, RetinaNet, FCOS and SSD, and all that leans on their internals."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ..detections.masks import MASKS, from_patches
from ..modes import modes_restored
from .base import Detector, ImageBoxes, Target
from .classes import labels_by_position
from .instances import as_bytes, nan_flags
from .outputs import BatchBoxes
from .sizing import Sizing
from .spec import UNNORMALISED, InputSpec, InvalidOutput

_PATCHES = "mask_patches"
_MASK_SHIFT = 0.25
"""A mask lies half a pixel past its box, since the pooling takes a pixel's corner for its centre. Resizing the true
masks in training, by the nearest pixel, takes up to all of that back."""


class _Flagged(NamedTuple):
    """A model's output, with a flag for each image whose heads gave only finite values."""

    output: object
    is_finite: Tensor


def _finite_images(output: object, n_images: int) -> list[Tensor]:
    """`[n_images]` flags for each tensor of a head's output. One whose rows are no images speaks for all."""
    if isinstance(output, Tensor):
        sums = output.flatten(1).sum(1, dtype=torch.float32)
        return [(sums if len(sums) == n_images else sums.sum().expand(n_images)).isfinite()]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [flags for part in parts for flags in _finite_images(part, n_images)]


def _withhold_masks(_: nn.Module, __: object, output: Any) -> None:
    """Keep the small masks of the boxes from the model, which would paste each into a whole image."""
    for record in output[0]:
        record[_PATCHES] = record.pop(MASKS)


def _placed(patches: Tensor, boxes: np.ndarray, is_exact: bool) -> np.ndarray:
    """`[N, 1, M, M]` probabilities for `[N, 4]` boxes, where the model learned them or else where it pastes them."""
    if is_exact:
        return from_patches(as_bytes(patches[:, 0]), boxes + _MASK_SHIFT)
    margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-1, -1, 1, 1] / patches.shape[-1]
    return from_patches(
        as_bytes(F.pad(patches[:, 0], (1, 1, 1, 1))), np.trunc(boxes + margins) + np.array([0, 0, 1, 1])
    )


class TorchvisionDetector(Detector):
    """These models normalise and resize inside, and give a loss only in train mode."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return isinstance(module, GeneralizedRCNN | RetinaNet | FCOS | SSD)

    @property
    def input(self) -> InputSpec:
        transform, stride = self.core.transform, None if self.is_wrapped else 1
        fixed, limits = transform.fixed_size, (transform.min_size[-1], transform.max_size)
        sizing = Sizing("squish", fixed, antialias=False) if fixed else Sizing("shorter", limits, antialias=False)
        return InputSpec(UNNORMALISED, stride, 1, fixed, sizing=sizing, is_binding=True, resizes_inside=True)

    def _is_two_stage(self) -> bool:
        return hasattr(self.core, "roi_heads")

    def _has_background(self) -> bool:
        """Whether class 0 is one that it never reports."""
        return self._is_two_stage() or hasattr(self.core.head.classification_head, "num_columns")

    def _heads(self) -> list[nn.Module]:
        core = self.core
        return [core.rpn.head, core.roi_heads.box_predictor] if self._is_two_stage() else [core.head]

    def float_layers(self) -> list[nn.Module]:
        return [self.core.backbone, *self._heads()]  # The anchors take the type of the features.

    def n_classes(self) -> int:
        if self._is_two_stage():
            return self.core.roi_heads.box_predictor.cls_score.out_features
        head = self.core.head.classification_head
        return head.num_columns if self._has_background() else head.num_classes

    def max_boxes(self) -> tuple[int, str] | None:
        if self._is_two_stage():
            return self.core.roi_heads.detections_per_img, "roi_heads.detections_per_img"
        return self.core.detections_per_img, "detections_per_img"

    def match_head(self, vocab: list[str]) -> np.ndarray:
        return labels_by_position(self.n_classes(), vocab, self._has_background())

    def may_give_background(self) -> bool:
        return self.n_classes() == len(self.vocab or ())  # RetinaNet and FCOS score their background as any class.

    def match_classes(self, classes: Sequence[str], vocab: list[str]) -> np.ndarray:
        labels = super().match_classes(classes, vocab)
        if self._has_background() and labels[0] >= 0 and not (self.is_wrapped or self.custom_decode):
            raise ValueError(
                f"`classes` starts with {classes[0]!r}, but class 0 of this model is its background, which it never "
                "reports; build it with one class more, and name that first"
            )
        return labels

    @contextmanager
    def _limits(self, min_size: tuple[float, ...], max_size: float) -> Iterator[None]:
        transform = self.core.transform
        limits = transform.min_size, transform.max_size
        transform.min_size, transform.max_size = min_size, max_size
        try:
            yield
        finally:
            transform.min_size, transform.max_size = limits

    def sized_input_mode(self, images: Tensor) -> AbstractContextManager[None]:
        # Training draws one of several sizes, which keep their ratios to the one of prediction.
        sizes = self.core.transform.min_size
        return self._limits(tuple(min(images.shape[-2:]) * size / sizes[-1] for size in sizes), math.inf)

    def forward(self, images: Tensor) -> object:
        flags: list[Tensor] = []

        def note_flags(_: nn.Module, __: object, output: object) -> None:
            flags.extend(_finite_images(output, len(images)))

        # Left alone, the model would resize every scale back to its own.
        with self._limits((min(images.shape[-2:]),), max(images.shape[-2:])), ExitStack() as hooks:
            for head in self._heads():  # Their thresholds drop NaN, so a diverged model would seem to find nothing.
                hooks.enter_context(head.register_forward_hook(note_flags))
            if self.needs_masks and not (self.is_wrapped or self.custom_decode):
                hooks.enter_context(self.core.roi_heads.register_forward_hook(_withhold_masks))
            output = super().forward(images)
        return _Flagged(output, torch.stack(flags).all(0)) if flags else output

    def read(self, output: Any, images: Tensor) -> BatchBoxes | None:
        found = super().read(output, images)
        if found is None or not isinstance(output, list) or not all(_PATCHES in record for record in output):
            return found
        patches, boxes = torch.cat([record[_PATCHES] for record in output]), torch.as_tensor(found.boxes)
        masks = _placed(patches, boxes.nan_to_num(0, 0, 0).cpu().double().numpy(), self.feeds_fusion)
        scores = torch.as_tensor(found.scores).cpu() + nan_flags(patches)
        return found._replace(scores=scores, fields={MASKS: masks})

    def find(self, output: object, images: Tensor) -> BatchBoxes:
        return super().find(output.output if isinstance(output, _Flagged) else output, images)

    def split(self, output: object, images: Tensor) -> list[ImageBoxes | InvalidOutput]:
        flags = output.is_finite.tolist() if isinstance(output, _Flagged) else [True] * len(images)
        found = super().split(output, images)
        return [one if is_finite else InvalidOutput() for one, is_finite in zip(found, flags)]

    @property
    def has_loss(self) -> bool:
        arguments = inspect.signature(self.model.forward).parameters.values()
        takes_targets = len(arguments) > 1 or any(one.kind is one.VAR_POSITIONAL for one in arguments)
        return takes_targets and not self._has_head("keypoint_predictor")

    def _has_head(self, name: str) -> bool:
        return getattr(getattr(self.core, "roi_heads", None), name, None) is not None

    @property
    def needs_masks(self) -> bool:
        return self._has_head("mask_predictor")

    def before_training(self) -> None:
        last = getattr(self.core.roi_heads.mask_predictor, "mask_fcn_logits", None) if self.needs_masks else None
        if getattr(last, "out_channels", math.inf) < self.n_classes():
            raise ValueError(
                f"the model's `box_predictor` has {self.n_classes()} classes, and its `mask_predictor` fewer; replace "
                f"that too, with a `MaskRCNNPredictor` of {self.n_classes()}"
            )

    def why_no_loss(self) -> str:
        if self._has_head("keypoint_predictor"):
            return "needs keypoints for its loss, which these loaders cannot carry"
        return super().why_no_loss()

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        return images, targets

    def loss(self, output: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([part.float() for part in output.values()]).sum()

    @contextmanager
    def validation_loss_mode(self) -> Iterator[None]:
        # Only the modules that choose between loss and boxes switch, so batch norm learns nothing from validation.
        # Faster R-CNN samples its proposals; a fixed seed makes the losses of two epochs comparable.
        device = next(self.core.parameters()).device
        gpus = [device.index] if device.type == "cuda" and torch.cuda.is_initialized() else []
        with modes_restored(self.core), torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            for module in (self.core, getattr(self.core, "rpn", None), getattr(self.core, "roi_heads", None)):
                if module is not None:
                    module.training = True
            yield

    def backbone(self) -> nn.Module | None:
        # The feature pyramid and SSD's extra layers sit in `backbone` too, but are not pretrained with it.
        backbone = self.core.backbone
        return getattr(backbone, "body", getattr(backbone, "features", backbone))
