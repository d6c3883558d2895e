"""The adapter for torchvision's Faster R-CNN, RetinaNet, FCOS and SSD."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from ..geometry import Size
from ..modes import modes_restored
from .base import UNNORMALISED, Detector, Stats, Target
from .classes import labels_by_position


class TorchvisionDetector(Detector):
    """These models normalise and resize inside, and give a loss only in train mode."""

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return isinstance(module, GeneralizedRCNN | RetinaNet | FCOS | SSD)

    @property
    def fixed_size(self) -> Size | None:  # type: ignore[override]
        return self.core.transform.fixed_size

    def expected_stats(self) -> Stats | None:
        return UNNORMALISED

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

    def zoom(self, size: Size) -> tuple[float, float]:
        if self.fixed_size is not None:
            return self.fixed_size[0] / size[0], self.fixed_size[1] / size[1]
        zoom = min(self.core.transform.min_size[-1] / min(size), self.core.transform.max_size / max(size))
        return zoom, zoom

    def forward(self, images: Tensor) -> Any:
        # Left alone, the model would resize every scale back to its own.
        transform = self.core.transform
        limits = transform.min_size, transform.max_size
        transform.min_size, transform.max_size = (min(images.shape[-2:]),), max(images.shape[-2:])
        try:
            return super().forward(images)
        finally:
            transform.min_size, transform.max_size = limits

    @property
    def has_loss(self) -> bool:
        arguments = inspect.signature(self.model.forward).parameters.values()
        return len(arguments) > 1 or any(one.kind is one.VAR_POSITIONAL for one in arguments)

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[Any, ...]:
        return images, self.to_classes(targets)

    def loss(self, output: Any) -> Tensor:
        return torch.stack([part.float() for part in output.values()]).sum()

    @contextmanager
    def validation_loss_mode(self) -> Iterator[None]:
        # Only the modules that choose between loss and boxes switch, so batch norm learns nothing from validation.
        # Faster R-CNN samples its proposals; a fixed seed makes the losses of two epochs comparable.
        device = next(self.core.parameters()).device
        gpus = [device.index] if device.type == "cuda" else []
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
