"""The adapter for torchvision's Faster R-CNN, RetinaNet, FCOS and SSD, and all that leans on their internals."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ..modes import modes_restored
from .base import Detector, ImageBoxes, Target
from .classes import labels_by_position
from .spec import UNNORMALISED, InputSpec, InvalidOutput


class _Records(list):
    """A model's records, with a flag for each image whose heads gave only finite values."""

    is_finite: Tensor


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
        resize = transform.min_size[-1], transform.max_size
        return InputSpec(UNNORMALISED, stride, min_side=1, fixed_size=transform.fixed_size, resize=resize)

    def box_heads(self) -> list[nn.Module]:
        core = self.core
        return [core.rpn.head, core.roi_heads.box_predictor] if isinstance(core, GeneralizedRCNN) else [core.head]

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        core = self.core
        if isinstance(core, GeneralizedRCNN):
            n_outputs = core.roi_heads.box_predictor.cls_score.out_features
        else:
            head = core.head.classification_head
            n_outputs = head.num_columns if isinstance(core, SSD) else head.num_classes
        return labels_by_position(n_outputs, vocab, needs_background=isinstance(core, GeneralizedRCNN | SSD))

    def forward(self, images: Tensor) -> object:
        # Left alone, the model would resize every scale back to its own.
        transform = self.core.transform
        limits = transform.min_size, transform.max_size
        transform.min_size, transform.max_size = (min(images.shape[-2:]),), max(images.shape[-2:])
        # Their thresholds drop NaN, so a diverged model would seem to find nothing.
        flags: list[Tensor] = []
        try:
            with ExitStack() as hooks:
                for head in self.box_heads():
                    hooks.enter_context(
                        head.register_forward_hook(lambda *call: flags.extend(_finite_images(call[2], len(images))))
                    )
                output = super().forward(images)
        finally:
            transform.min_size, transform.max_size = limits
        if type(output) is not list or not flags:
            return output
        records = _Records(output)
        records.is_finite = torch.stack(flags).all(0)
        return records

    def split(self, output: object, images: Tensor) -> list[ImageBoxes | InvalidOutput]:
        flags = output.is_finite.tolist() if isinstance(output, _Records) else [True] * len(images)
        return [
            found if is_finite else InvalidOutput() for found, is_finite in zip(super().split(output, images), flags)
        ]

    @property
    def has_loss(self) -> bool:
        arguments = inspect.signature(self.model.forward).parameters.values()
        return len(arguments) > 1 or any(one.kind is one.VAR_POSITIONAL for one in arguments)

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
