"""Models that can only be called: TorchScript and plain functions. Exported learners refer to `Function` by name."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .base import Detector
from .classes import names_of
from .outputs import BatchBoxes
from .spec import InputSpec
from .torchvision import TorchvisionDetector
from .yolo import inner_module


class Function(nn.Module):
    """A callable as a module, which a `Learner` needs. It may give arrays for tensors, as an ONNX session does."""

    def __init__(self, function: Callable[[Tensor], object]) -> None:
        super().__init__()
        vars(self)["function"], self.names = function, names_of(function)  # It is no submodule, to be put in a mode.

    def forward(self, images: Tensor) -> object:
        output = vars(self)["function"](images.as_subclass(Tensor))
        return tree_map_only(np.ndarray, torch.tensor, output)


def as_module(model: object) -> nn.Module:
    """What a user passed as a model, as one that a `Learner` can hold."""
    model = inner_module(model)
    if isinstance(model, nn.Module) and "eval" not in vars(model):  # That of `torch.export` refuses `eval`.
        return model
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            f"`model` is {model!r:.80}; pass a module, or a function of `[B, 3, H, W]` images, such as "
            "`lambda images: session.run(None, {'images': images.cpu().numpy()})`"
        )
    return Function(model)


class ExportedDetector(Detector):
    """It gets one image at a time. A trace fixes the batch's size, and may then find nothing in the other images."""

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return isinstance(module, Function | torch.jit.ScriptModule)

    @property
    def input(self) -> InputSpec:
        return InputSpec(takes_batches=False)

    def read(self, output: object, images: Tensor) -> BatchBoxes | None:
        is_lone_tensor = isinstance(output, list | tuple) and len(output) == 1 and isinstance(output[0], Tensor)
        return super().read(output[0] if is_lone_tensor else output, images)  # type: ignore[index]


class ScriptedTorchvisionDetector(TorchvisionDetector):
    """Scripted, these take a list of images, give their losses before their boxes, and take no hooks."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        transform = getattr(module, "transform", None) if isinstance(module, torch.jit.ScriptModule) else None
        return getattr(transform, "original_name", "") == "GeneralizedRCNNTransform" and hasattr(transform, "min_size")

    def forward(self, images: Tensor) -> object:
        # It finds its zoom in float32, where a side over itself may be just under 1, and then drops a row of pixels.
        shorter, longer = (side + int(side / torch.tensor(float(side)) < 1) for side in sorted(images.shape[-2:]))
        with self._limits((shorter,) * len(self.core.transform.min_size), longer):
            return self.model(images) if self.is_wrapped else self.model(list(images))[1]

    @property
    def has_loss(self) -> bool:
        return False
