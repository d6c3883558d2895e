"""The adapter for torchvision's Faster R-CNN, RetinaNet, FCOS and SSD, and all that leans on their internals."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ..modes import modes_restored
from .base import Detector, ImageBoxes, Target
from .classes import labels_by_position
from .outputs import BatchBoxes
from .sizing import Sizing
from .spec import UNNORMALISED, InputSpec, InvalidOutput


class _Watched(NamedTuple):
    """A model's output, and what was seen on the way to it."""

    output: object
    is_finite: Tensor | None
    """Whether each image's heads gave only finite values."""
    own_boxes: list[Tensor]
    """The `_signatures` of what the detector handed to a wrapper."""


def _signatures(scores: Tensor | np.ndarray, labels: Tensor | np.ndarray) -> Tensor:
    """A number for each box, which stays the same as long as its score and its label do."""
    return torch.as_tensor(scores).cpu().double() + 2 * torch.as_tensor(labels).cpu()


def _finite_images(output: object, n_images: int) -> list[Tensor]:
    """`[n_images]` flags for each tensor of a head's output. One whose rows are no images speaks for all."""
    if isinstance(output, Tensor):
        sums = output.flatten(1).sum(1, dtype=torch.float32)
        return [(sums if len(sums) == n_images else sums.sum().expand(n_images)).isfinite()]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [flags for part in parts for flags in _finite_images(part, n_images)]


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

    def box_heads(self) -> list[nn.Module]:
        core = self.core
        return [core.rpn.head, core.roi_heads.box_predictor] if isinstance(core, GeneralizedRCNN) else [core.head]

    def n_classes(self) -> int:
        core = self.core
        if isinstance(core, GeneralizedRCNN):
            return core.roi_heads.box_predictor.cls_score.out_features
        head = core.head.classification_head
        return head.num_columns if isinstance(core, SSD) else head.num_classes

    def max_boxes(self) -> tuple[int, str] | None:
        if isinstance(self.core, GeneralizedRCNN):
            return self.core.roi_heads.detections_per_img, "roi_heads.detections_per_img"
        return self.core.detections_per_img, "detections_per_img"

    def match_head(self, vocab: list[str]) -> np.ndarray:
        return labels_by_position(self.n_classes(), vocab, isinstance(self.core, GeneralizedRCNN | SSD))

    def may_give_background(self) -> bool:
        return self.n_classes() == len(self.vocab or ())  # RetinaNet and FCOS score their background as any class.

    def _may_be_shifted(self) -> bool:
        """Whether the head's classes are not the vocab's labels, and a wrapper may or may not make up for that."""
        return bool(self.vocab) and self.is_wrapped and self.label_of_class is None and not self.may_give_background()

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
        own_boxes: list[Tensor] = []

        def note_flags(_: nn.Module, __: object, output: object) -> None:
            flags.extend(_finite_images(output, len(images)))

        def note_boxes(_: nn.Module, __: object, records: list[dict[str, Tensor]]) -> None:
            own_boxes.extend(_signatures(record["scores"], record["labels"]) for record in records)

        # Left alone, the model would resize every scale back to its own.
        with self._limits((min(images.shape[-2:]),), max(images.shape[-2:])), ExitStack() as hooks:
            for head in self.box_heads():  # Their thresholds drop NaN, so a diverged model would seem to find nothing.
                hooks.enter_context(head.register_forward_hook(note_flags))
            if self._may_be_shifted():
                hooks.enter_context(self.core.register_forward_hook(note_boxes))
            output = super().forward(images)
        return _Watched(output, torch.stack(flags).all(0) if flags else None, own_boxes)

    def find(self, output: object, images: Tensor) -> BatchBoxes:
        output, _, own_boxes = output if isinstance(output, _Watched) else (output, None, [])
        found = super().find(output, images)
        if not own_boxes or not sum(found.counts) or self.vocab is None or self.custom_decode is not None:
            return found
        # A wrapper that hands the labels on unchanged speaks in the detector's classes.
        is_handed_on = torch.isin(_signatures(found.scores, found.classes), torch.cat(own_boxes)).all()
        return found._replace(label_of_class=self.match_head(self.vocab)) if is_handed_on else found

    def split(self, output: object, images: Tensor) -> list[ImageBoxes | InvalidOutput]:
        found = super().split(output, images)
        if not isinstance(output, _Watched) or output.is_finite is None:
            return found
        return [one if is_finite else InvalidOutput() for one, is_finite in zip(found, output.is_finite.tolist())]

    @property
    def has_loss(self) -> bool:
        arguments = inspect.signature(self.model.forward).parameters.values()
        return len(arguments) > 1 or any(one.kind is one.VAR_POSITIONAL for one in arguments)

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        return images, targets

    def target_mode(self, targets: list[Target]) -> AbstractContextManager[object]:
        if not self._may_be_shifted():
            return nullcontext()
        given = torch.cat([target["labels"] for target in targets])

        def relabel(_: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> None:
            received = keywords.get("targets", arguments[-1] if arguments else None) or []
            if len(given) and torch.equal(torch.cat([target["labels"] for target in received]), given):
                first_label = int(self.match_head(self.vocab or [])[-1]) + 1 - self.n_classes()
                for target in received:
                    target["labels"] = target["labels"] - first_label

        return self.core.register_forward_pre_hook(relabel, with_kwargs=True)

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
