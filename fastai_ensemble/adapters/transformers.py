"""The adapter for the DETR family in transformers, which is never imported here."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from .base import Detector, Target
from .classes import labels_by_name, labels_by_position
from .outputs import BatchBoxes
from .spec import UNNORMALISED, InputSpec, Stats

_IMAGENET: Stats = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_REAL_TIME = {"rt_detr", "rt_detr_v2", "d_fine"}
_ANY_SIZE = {"detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer", "yolos"}


class TransformersDetector(Detector):
    """These models give `logits` and `pred_boxes`, as `cx, cy, w, h` in shares of the image, for each query."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        # A classifier used as the backbone of the user's own detector has a config too, but no box head.
        if not hasattr(getattr(module, "config", None), "id2label"):
            return False
        kinds = [kind.__name__ for kind in type(module).__mro__]
        return "PreTrainedModel" not in kinds or any(kind.endswith("ForObjectDetection") for kind in kinds)

    @property
    def input(self) -> InputSpec:
        config = self.core.config
        family = getattr(config, "model_type", None)
        stats = UNNORMALISED if family in _REAL_TIME else _IMAGENET
        if self.is_wrapped or family not in _REAL_TIME | _ANY_SIZE or getattr(config, "two_stage", False):
            return InputSpec(stats)
        if family in _ANY_SIZE:
            return InputSpec(stats, stride=1)
        # They pick their queries among the cells of their feature maps, so there must be as many.
        min_side = math.ceil(math.sqrt(config.num_queries / sum(stride**-2 for stride in config.feat_strides)))
        is_fixed = bool(config.anchor_image_size or config.eval_size)
        return InputSpec(stats, max(config.feat_strides), min_side, takes_loader_size_only=is_fixed)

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

    def read(self, output: object, images: Tensor) -> BatchBoxes | None:
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if "logits" not in fields or "pred_boxes" not in fields:
            return super().read(output, images)
        is_handed_on = self.label_of_class is None  # By a wrapper, so the classes are the model's own after all.
        label_of_class = self.match_head(self.vocab) if is_handed_on and self.vocab is not None else None
        logits, boxes = (fields[name].as_subclass(Tensor).float() for name in ("logits", "pred_boxes"))
        n_images, n_queries, n_outputs = logits.shape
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
        rows = torch.cat([box_convert(boxes, "cxcywh", "xyxy"), scores[..., None], classes[..., None]], -1)
        rows = rows.flatten(0, 1).cpu()  # One copy to the host.
        corners = rows[:, :4] * torch.tensor(_extent(images))
        return BatchBoxes(corners, rows[:, 4], rows[:, 5], [n_queries] * n_images, label_of_class=label_of_class)

    @property
    def has_loss(self) -> bool:
        return not self.is_wrapped

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        boxes = torch.cat([target["boxes"] for target in targets])
        boxes = box_convert(boxes / boxes.new_tensor(_extent(images)), "xyxy", "cxcywh")
        per_image = boxes.split([len(target["boxes"]) for target in targets])
        labels = [{"class_labels": target["labels"], "boxes": own} for target, own in zip(targets, per_image)]
        # A Learner passes no keywords, so fill in the arguments before `labels`.
        call = inspect.signature(self.core.forward).bind(images, labels=labels)
        call.apply_defaults()
        return call.args

    def loss(self, output: Mapping[str, Tensor]) -> Tensor:
        return output["loss"]

    def backbone(self) -> nn.Module | None:
        modules = self.core.named_modules()
        return next((module for name, module in modules if name.split(".")[-1] in ("backbone", "vit")), None)


def _extent(images: Tensor) -> list[int]:
    height, width = images.shape[-2:]
    return [width, height, width, height]
