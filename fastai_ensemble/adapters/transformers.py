"""The adapter for the DETR family in transformers, which is never imported here."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from ..detections.masks import MASKS
from ..geometry import size_of
from .base import Detector, Target
from .classes import Classes, labels_by_name, labels_by_position
from .instances import read_logits, warn_of_lost_keys
from .matching import Decode
from .outputs import BatchBoxes
from .processors import checkpoint_processor, read_processor
from .sizing import Sizing
from .spec import IMAGENET, UNNORMALISED, InputSpec, Preprocessing, Stats

_KINDS_OF_HEAD = ("ForObjectDetection", "DetrForSegmentation", "DetrForInstanceSegmentation")
_ANY_SIZE = {"detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer", "yolos"}
_REAL_TIME = {"rt_detr", "rt_detr_v2", "d_fine", "deimv2"}
_LAYOUT = {"pp_doclayout_v2", "pp_doclayout_v3"}
_WINDOWED = {"lw_detr", "rf_detr"}
_UNSERVED = {
    "pp_ocr": "gives a map of where text is, and no boxes",
    "pp_doclayout_v4": "gives quadrilaterals, and no upright boxes",
    **dict.fromkeys(("grounding-dino", "mm-grounding-dino", "omdet", "owl"), "needs a text prompt with each image"),
}
_CLASSES_PER_QUERY, _LEAST_RUNNER_UP = 5, 0.001
"""A softmax's runners-up are boxes too, for the class that one view puts second another may put first."""


def _min_side(n_queries: int, strides: Sequence[float]) -> int:
    """A model that picks its queries among the cells of its feature maps needs as many cells."""
    return math.ceil(math.sqrt(n_queries / sum(stride**-2 for stride in strides)))


def _widens(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and layer.out_features >= 4 * layer.in_features > 256


class TransformersDetector(Detector):
    """These models give `logits` and `pred_boxes`, as `cx, cy, w, h` in shares of the image, for each query."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        # A classifier used as the backbone of the user's own detector has a config too, but no box head.
        if not hasattr(getattr(module, "config", None), "id2label"):
            return False
        kinds = [kind.__name__ for kind in type(module).__mro__]
        return "PreTrainedModel" not in kinds or any(kind.endswith(_KINDS_OF_HEAD) for kind in kinds)

    def __init__(
        self,
        model: nn.Module,
        core: nn.Module,
        vocab: list[str] | None,
        decode: Decode | None = None,
        classes: Classes | None = None,
    ) -> None:
        self.family: str = getattr(core.config, "model_type", "")
        reason = next((reason for start, reason in _UNSERVED.items() if self.family.startswith(start)), None)
        if reason and decode is None and core is getattr(model, "_orig_mod", model):
            raise ValueError(
                f"{type(core).__name__} cannot be served, for it {reason}. Wrap it in a module that takes images and "
                "returns a list of {'boxes', 'scores', 'labels'}"
            )
        super().__init__(model, core, vocab, decode, classes)

    @property
    def input(self) -> InputSpec:
        spec = self._own_input()
        # A wrapper may have needs of its own, which only the probe finds, and only where they are powers of two.
        return replace(spec, stride=None) if self.is_wrapped and (spec.stride or 1).bit_count() == 1 else spec

    def _own_input(self) -> InputSpec:
        config = self.core.config
        if self.family in _WINDOWED:
            vit = config.backbone_config
            strides = [vit.patch_size / factor for factor in getattr(config, "projector_scale_factors", [1])]
            stride = vit.patch_size * getattr(vit, "num_windows_side", vit.num_windows)
            # RF-DETR mixes up the width and the height of its windows.
            return InputSpec(None, stride, _min_side(config.num_queries, strides), is_square=self.family == "rf_detr")
        if self.family in _REAL_TIME | _LAYOUT:
            spec = InputSpec(None, max(config.feat_strides), _min_side(config.num_queries, config.feat_strides))
            if not (fixed := config.anchor_image_size or config.eval_size):
                return spec
            size = fixed[1], fixed[0]
            return replace(spec, fixed_size=size, sizing=Sizing("squish", size), is_binding=True)
        if getattr(config, "two_stage", False):
            strides = [32, 16, 8][: config.num_feature_levels]
            return InputSpec(stride=1, min_side=_min_side(config.two_stage_num_proposals, strides))
        return InputSpec(stride=1 if self.family in _ANY_SIZE else None)

    def _usual_preprocessing(self) -> tuple[Stats, Sizing]:
        """That of the family's processor, for a model that was not saved with one."""
        if self.family in _REAL_TIME:
            return UNNORMALISED, Sizing("squish", (640, 640))
        if self.family in _LAYOUT:
            return UNNORMALISED, Sizing("squish", (800, 800), "bicubic", antialias=False)
        if self.family in _WINDOWED:  # The default of their processors is a size that they cannot take.
            side = self.core.config.backbone_config.image_size
            return IMAGENET, Sizing(
                "squish", self._own_input().padded((side, side)), antialias=self.family != "rf_detr"
            )
        return IMAGENET, Sizing(
            "shorter", (800, 1333), rounds_shorter=True, multiple=16 if self.family == "yolos" else 1
        )

    def preprocessing(self, processor: object | None = None) -> Preprocessing:
        (stats, sizing), processor = self._usual_preprocessing(), processor or checkpoint_processor(self.core)
        if processor is not None:
            return read_processor(processor, sizing)
        if getattr(self.core.config, "num_channels", 3) != 3:  # Those statistics are of red, green and blue.
            stats = [float(np.mean(stats[0]))], [float(np.mean(stats[1]))]
        return Preprocessing(stats, sizing if self.family in _ANY_SIZE | _REAL_TIME | _LAYOUT | _WINDOWED else None)

    def float_layers(self) -> list[nn.Module]:
        # No box starts in the backbone, or inside a feed-forward block, where a layer widens.
        inner = set(backbone.modules()) if (backbone := self.backbone()) is not None else set()
        return [one for one in super().float_layers() if one not in inner and not _widens(one)]

    def _names(self) -> list[str]:
        named = {int(index): name for index, name in self.core.config.id2label.items()}
        return [named.get(index, "N/A") for index in range(max(named) + 1)]

    def own_names(self) -> list[str] | None:
        names = self._names()
        return None if names == [f"LABEL_{index}" for index in range(len(names))] else names

    def n_classes(self) -> int:
        return len(self._names())

    def max_boxes(self) -> tuple[int, str] | None:
        name = next((name for name in ("num_queries", "num_detection_tokens") if hasattr(self.core.config, name)), None)
        return None if name is None else (getattr(self.core.config, name), f"config.{name}")

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        names = self.own_names()
        return labels_by_name(names, vocab) if names else labels_by_position(self.n_classes(), vocab, False)

    def plant(self, output: Any, rows: Tensor, images: Tensor) -> object:
        output, n_queries = copy.copy(output), output["logits"].shape[1]
        rows = rows[torch.arange(n_queries) % len(rows)]
        logits = torch.full_like(output["logits"], -9)
        logits[:, torch.arange(n_queries), rows[:, 5].long()] = rows[:, 4].logit().to(logits)
        logits[..., self.n_classes() :] = 0  # "No object", which a softmax then weighs each class against.
        boxes = box_convert(rows[:, :4] / rows.new_tensor(size_of(images) * 2), "xyxy", "cxcywh")
        output["logits"], output["pred_boxes"] = logits, boxes.repeat(len(logits), 1, 1)
        return output

    def read(self, output: object, images: Tensor) -> BatchBoxes | None:
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if "logits" not in fields or "pred_boxes" not in fields:
            return super().read(output, images)
        logits, boxes = (fields[name].as_subclass(Tensor).float() for name in ("logits", "pred_boxes"))
        _, n_queries, n_outputs = logits.shape
        n_classes = len(self._names())
        if n_outputs == n_classes + 1:  # A softmax, with "no object" last.
            n_ranks = min(_CLASSES_PER_QUERY if self.feeds_fusion else 1, n_classes)
            scores, classes = (one.mT.flatten(1) for one in logits.softmax(-1)[..., :-1].topk(n_ranks))
            queries = torch.arange(n_queries, device=logits.device).repeat(len(logits), n_ranks)
        elif n_outputs == n_classes:  # A sigmoid for each class, so one query may name several.
            scores, best = logits.sigmoid().flatten(1).topk(n_queries)
            queries, classes = best // n_outputs, best % n_outputs
        else:
            raise ValueError(
                f"the model gives {n_outputs} logits per box, but `config.id2label` names {n_classes} classes; "
                "after changing the head, set `id2label` to match"
            )
        boxes = boxes.take_along_dim(queries[..., None], 1)
        rows = torch.cat([box_convert(boxes, "cxcywh", "xyxy"), scores[..., None], classes[..., None]], -1)
        rows = rows.cpu()  # One copy to the host.
        is_kept = (torch.arange(rows.shape[1]) < n_queries) | (rows[..., 4] >= _LEAST_RUNNER_UP)
        rows = rows[is_kept]
        corners = rows[:, :4] * torch.tensor(size_of(images) * 2)
        found = BatchBoxes(corners, rows[:, 4], rows[:, 5], is_kept.sum(1).tolist(), are_own_classes=True)
        warn_of_lost_keys(fields)
        if fields.get("pred_masks") is None:
            return found
        planes = zip(fields["pred_masks"], queries.cpu(), is_kept, corners.split(found.counts))
        size = size_of(images)
        masks = [read_logits(own[picked[kept]], within.numpy(), size) for own, picked, kept, within in planes]
        return found._replace(fields={MASKS: np.concatenate(masks)})

    @property
    def has_loss(self) -> bool:
        takes_labels = "labels" in inspect.signature(self.core.forward).parameters
        is_segmenter = type(self.core).__name__.endswith("Segmentation")
        return takes_labels and not self.is_wrapped and self.family not in _LAYOUT and not is_segmenter

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        boxes = torch.cat([target["boxes"] for target in targets])
        boxes = box_convert(boxes / boxes.new_tensor(size_of(images) * 2), "xyxy", "cxcywh")
        per_image = boxes.split([len(target["boxes"]) for target in targets])
        labels = [{"class_labels": target["labels"], "boxes": own} for target, own in zip(targets, per_image)]
        # A Learner passes no keywords, so fill in the arguments before `labels`.
        call = inspect.signature(self.core.forward).bind(images, labels=labels)
        call.apply_defaults()
        return call.args

    def loss(self, output: Mapping[str, Tensor]) -> Tensor:
        return output["loss"]

    def before_export(self) -> None:
        # These hooks cannot be pickled, and the next call puts them back.
        for module in self.core.modules():
            vars(module).pop("_output_capturing_hooks_installed", None)
            for key, hook in list(module._forward_hooks.items()):
                if getattr(hook, "__name__", "") == "output_capturing_hook":
                    del module._forward_hooks[key]

    def constants(self) -> list[nn.Parameter]:
        # By name, since `from_pretrained` forgets that they need no gradient.
        return [
            one for name, one in self.core.named_parameters() if name.endswith((".decoder.up", ".decoder.reg_scale"))
        ]

    def backbone(self) -> nn.Module | None:
        endings = (".backbone", ".vit", ".conv_encoder.model")
        return next((module for name, module in self.core.named_modules() if f".{name}".endswith(endings)), None)
