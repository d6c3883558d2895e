"""The adapter for effdet's EfficientDet, which is never imported here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from ..detections import BACKGROUND
from .base import Detector
from .classes import labels_by_position
from .sizing import Sizing
from .spec import IMAGENET, InputSpec, Preprocessing


class EffdetDetector(Detector):
    """`DetBenchPredict` takes one size, with the image at its top left, and gives rows whose classes start at 1."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return any(kind.__name__ in ("DetBenchPredict", "EfficientDet") for kind in type(module).__mro__) and all(
            hasattr(getattr(module, "config", None), name) for name in ("image_size", "num_classes")
        )

    @property
    def input(self) -> InputSpec:
        height, width = np.broadcast_to(self.core.config.image_size, 2).tolist()
        sizing = Sizing("fit", (width, height))
        return InputSpec(stride=1, fixed_size=(width, height), sizing=sizing, is_binding=True, fill=0)

    def preprocessing(self, processor: object | None = None) -> Preprocessing:
        mean, std = (getattr(self.core.config, name, usual) for name, usual in zip(("mean", "std"), IMAGENET))
        return Preprocessing((list(mean), list(std)))

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        return np.concatenate([[-1], labels_by_position(self.core.config.num_classes, vocab, needs_background=False)])

    def match_classes(self, classes: Sequence[str], vocab: list[str]) -> np.ndarray:
        lacks_background = len(classes) == self.core.config.num_classes and self.custom_decode is None
        return super().match_classes([BACKGROUND] * lacks_background + [*classes], vocab)

    def n_classes(self) -> int | None:
        return self.core.config.num_classes + 1

    def backbone(self) -> nn.Module | None:
        return getattr(self.core, "model", self.core).backbone
