"""The adapter for the DETR family in transformers, which is never imported here."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from .base import UNNORMALISED, Detector, Found, Stats, Target, keep_rows
from .classes import labels_by_name, labels_by_position

_IMAGENET: Stats = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_TRAINED_UNNORMALISED = {"rt_detr", "rt_detr_v2", "d_fine"}


class TransformersDetector(Detector):
    """These models give `logits` and `pred_boxes`, as `cx, cy, w, h` in shares of the image, for each query."""

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        # A classifier used as the backbone of the user's own detector has a config too, but no box head.
        if not hasattr(getattr(module, "config", None), "id2label"):
            return False
        kinds = [kind.__name__ for kind in type(module).__mro__]
        return "PreTrainedModel" not in kinds or any(kind.endswith("ForObjectDetection") for kind in kinds)

    def expected_stats(self) -> Stats | None:
        return UNNORMALISED if getattr(self.core.config, "model_type", None) in _TRAINED_UNNORMALISED else _IMAGENET

    def box_heads(self) -> list[nn.Module]:
        names = ("bbox_predictor", "bbox_embed", "enc_bbox_head")
        heads = [module for name, module in self.core.named_modules() if name.split(".")[-1] in names]
        return [one for head in heads for one in (head if isinstance(head, nn.ModuleList) else [head])]

    def _names(self) -> list[str]:
        named = {int(index): name for index, name in self.core.config.id2label.items()}
        return [named.get(index, "N/A") for index in range(max(named) + 1)]

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        names = self._names()
        if names == [f"LABEL_{index}" for index in range(len(names))]:
            return labels_by_position(len(names), vocab, needs_background=False)
        return labels_by_name(names, vocab)

    def read(self, output: Any, images: Tensor) -> Found | None:
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if "logits" not in fields or "pred_boxes" not in fields:
            return super().read(output, images)
        if self.label_of_class is None and self.vocab is not None:  # A wrapper has handed on the model's own classes.
            self.label_of_class = self.match_head(self.vocab)
        logits, boxes = (fields[name].as_subclass(Tensor).float() for name in ("logits", "pred_boxes"))
        n_queries, n_outputs = logits.shape[1:]
        n_classes = len(self._names())
        if n_outputs == n_classes + 1:  # A softmax, with "no object" last.
            scores, classes = logits.softmax(-1)[..., :-1].max(-1)
        elif n_outputs == n_classes:  # A sigmoid for each class, so one query may name several.
            scores, best = logits.sigmoid().flatten(1).topk(n_queries)
            boxes, classes = boxes.take_along_dim(best[..., None] // n_outputs, 1), best % n_outputs
        else:
            raise ValueError(
                f"the model gives {n_outputs} logits per box, but `config.id2label` names {n_classes} classes; "
                "after changing the head, set `id2label` to match"
            )
        boxes = box_convert(boxes, "cxcywh", "xyxy") * _extent(images)
        rows = torch.cat([boxes, scores[..., None], classes[..., None]], -1)
        return keep_rows(rows, torch.ones(scores.shape, dtype=torch.bool))

    @property
    def has_loss(self) -> bool:
        return not self.is_wrapped

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[Any, ...]:
        extent = _extent(images)
        labels = [
            {"class_labels": target["labels"], "boxes": box_convert(target["boxes"] / extent, "xyxy", "cxcywh")}
            for target in self.to_classes(targets)
        ]
        # A Learner passes no keywords, so fill in the arguments before `labels`.
        call = inspect.signature(self.core.forward).bind(images, labels=labels)
        call.apply_defaults()
        return call.args

    def loss(self, output: Any) -> Tensor:
        return output["loss"]

    def backbone(self) -> nn.Module | None:
        modules = self.core.named_modules()
        return next((module for name, module in modules if name.split(".")[-1] in ("backbone", "vit")), None)


def _extent(images: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    return torch.tensor([width, height, width, height], dtype=torch.float32, device=images.device)
