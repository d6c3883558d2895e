"""One way to call every kind of detector. This package knows models, and nothing of fastai."""

from collections.abc import Sequence

from torch import nn

from .base import Decode, Detector, Stats
from .torchvision import TorchvisionDetector
from .transformers import TransformersDetector

__all__ = ["Decode", "Detector", "Stats", "adapt"]


def adapt(
    model: nn.Module, vocab: list[str] | None, decode: Decode | None = None, classes: Sequence[str] | None = None
) -> Detector:
    """The adapter for `model`, or for the known detector that it wraps."""
    for module in model.modules():
        for adapter in (TorchvisionDetector, TransformersDetector):
            if adapter.recognises(module):
                return adapter(model, module, vocab, decode, classes)
    return Detector(model, model, vocab, decode, classes)
