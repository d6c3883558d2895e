"""One way to call every kind of model. This package knows models, and nothing of fastai."""

from torch import nn

from .base import Detector
from .classes import Classes, names_of
from .effdet import EffdetDetector
from .exported import ExportedDetector, ScriptedTorchvisionDetector, as_module
from .matching import Decode
from .spec import Adapter, InputSpec, InvalidOutput, Preprocessing, Stats
from .torchvision import TorchvisionDetector
from .transformers import TransformersDetector
from .yolo import YoloDetector

__all__ = [
    "Adapter",
    "Classes",
    "Decode",
    "Detector",
    "InputSpec",
    "InvalidOutput",
    "Preprocessing",
    "Stats",
    "adapt",
    "as_module",
    "family_of",
]

FAMILIES: list[type[Detector]] = [
    TorchvisionDetector,
    TransformersDetector,
    EffdetDetector,
    YoloDetector,
    ScriptedTorchvisionDetector,
]


def adapt(
    model: nn.Module, vocab: list[str] | None, decode: Decode | None = None, classes: Classes | None = None
) -> Detector:
    """The adapter for `model`, or for the known detector that it wraps."""
    modules = [module for module in model.modules() if not hasattr(module, "_orig_mod")]  # Less torch.compile's.
    for module in modules:
        for family in FAMILIES:
            if family.recognises(module):
                return family(model, module, vocab, decode, classes)
    kind = ExportedDetector if ExportedDetector.recognises(model) else Detector
    return kind(model, next(filter(names_of, modules), modules[0]), vocab, decode, classes)


def family_of(model: nn.Module, classes: Classes | None = None) -> Detector:
    """The adapter for asking about the model itself. With a `decode` that is never called, no output is refused."""
    return adapt(model, None, lambda *_: [], classes)
