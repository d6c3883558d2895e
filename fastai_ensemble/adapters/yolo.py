"""The adapter for Ultralytics' YOLO, which is never imported here."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import box_convert

from ..detections.masks import MASKS
from ..detections.vocab import classes_in, match_names
from ..geometry import size_of
from .base import Detector, Target
from .classes import Classes, labels_by_name, labels_by_position
from .grid import MAX_BOXES, in_order, read_grid
from .instances import nan_flags, read_logits, warn_of_loss
from .matching import Decode
from .outputs import BatchBoxes, from_rows, is_box
from .sizing import Sizing
from .spec import UNNORMALISED, InputSpec, Preprocessing

_GREY = 114 / 255
_LOSS_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
"""Ultralytics' defaults, since a loaded checkpoint forgets its own."""


def _kinds(value: object) -> set[str]:
    """The names of Ultralytics' classes that `value` is an instance of."""
    return {kind.__name__ for kind in type(value).__mro__ if kind.__module__.partition(".")[0] == "ultralytics"}


def inner_module(model: Any) -> object:
    """The network inside a `YOLO(...)`, whose own `train` starts Ultralytics' trainer. Any other model as it is."""
    if "Model" not in _kinds(model):
        return model
    if not isinstance(model.model, nn.Module):
        raise ValueError(
            f"this YOLO is the exported file {model.model}; load its .pt checkpoint, or pass a function that runs the "
            "file, with `classes=` and `fixed_size=`"
        )
    model.predictor = None  # It holds a copy of the weights, which training would leave stale.
    return model.model


def _first_tensor(output: object) -> object:
    """In eval mode the boxes come first, and then what the loss needs."""
    return _first_tensor(output[0]) if isinstance(output, tuple | list) and output else output


def _with_masks(found: BatchBoxes, cells: Tensor, coefficients: Tensor, output: object, images: Tensor) -> BatchBoxes:
    """A box's mask is a sum of the output's `[B, n, h, w]` prototypes, by its cell's `[B, cells, n]` `coefficients`."""
    fitting = (len(images), coefficients.shape[2])
    prototypes = next(
        (one for one in tree_leaves(output) if getattr(one, "ndim", 0) == 4 and one.shape[:2] == fitting), None
    )
    if prototypes is None:
        warn_of_loss("the coefficients of masks without their prototypes")
        return found
    masks, spoiled, boxes = [], [], torch.as_tensor(found.boxes).split(found.counts)
    for image, own in enumerate(cells.to(coefficients.device).split(found.counts)):
        with torch.autocast(images.device.type, enabled=False):
            logits = torch.tensordot(coefficients[image, own].float(), prototypes[image].float(), 1)
        masks.append(read_logits(logits, boxes[image].numpy(), size_of(images)))
        spoiled.append(nan_flags(logits))
    return found._replace(scores=torch.cat(spoiled) + found.scores, fields={MASKS: np.concatenate(masks)})


def _classifier(layer: nn.Conv2d, old_classes: list[int], stride: float) -> nn.Conv2d:
    """The last layer of a head for other classes. Those that were one of its `old_classes` keep their weights."""
    new: Any = nn.Conv2d(layer.in_channels, len(old_classes), 1).to(layer.weight)
    kept = [index for index, old in enumerate(old_classes) if old >= 0]
    with torch.no_grad():
        new.bias.fill_(math.log(5 / len(old_classes) / (640 / stride) ** 2))  # About five objects an image.
        for mine, theirs in zip(new.parameters(), layer.parameters()):
            mine[kept] = theirs[[old_classes[index] for index in kept]]
    return new


class YoloDetector(Detector):
    """Its head gives every cell's box, for NMS; or, if it is `end2end`, `[B, N, 6]` rows. Classes count from 0."""

    core: Any

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return bool(_kinds(module) & {"Model", "BaseModel"})

    def __init__(
        self,
        model: nn.Module,
        core: nn.Module,
        vocab: list[str] | None,
        decode: Decode | None = None,
        classes: Classes | None = None,
    ) -> None:
        if "Model" in _kinds(core):
            raise TypeError(
                "`train()` on a `YOLO(...)` starts Ultralytics' own trainer, so no learner can hold it; pass it "
                "to `detection_learner`, or use its `.model`"
            )
        kinds = _kinds(core.model[-1])  # type: ignore[index]
        self.core, self._is_served = core, "Detect" in kinds and not kinds & {"OBB", "WorldDetect", "YOLOEDetect"}
        if not self._is_served and decode is None and core is getattr(model, "_orig_mod", model):
            raise ValueError(
                f"{type(core).__name__} cannot be served, for its head, {type(self._head).__name__}, is none of "
                "YOLO's for upright boxes of fixed classes. Rotated boxes and prompts cannot be carried; pass `decode=`"
            )
        super().__init__(model, core, vocab, decode, classes)
        self._has_criterion = False

    @property
    def _head(self) -> Any:
        return self.core.model[-1]

    @property
    def _arguments(self) -> dict[str, Any]:
        own = getattr(self.core, "args", {})
        return own if isinstance(own, dict) else vars(own)

    @property
    def input(self) -> InputSpec:
        return InputSpec(stride=None if self.is_wrapped else int(self.core.stride.max()), fill=_GREY)

    def preprocessing(self, processor: object | None = None) -> Preprocessing:
        height, width = np.broadcast_to(self._arguments.get("imgsz") or 640, 2).tolist()
        return Preprocessing(UNNORMALISED, Sizing("fit", (width, height), antialias=False, rounds_shorter=True))

    def float_layers(self) -> list[nn.Module]:
        # The anchors take the type of the features.
        return [*super().float_layers(), *(self.core.model[index] for index in np.ravel(self._head.f))]

    def n_classes(self) -> int:
        return self._head.nc

    def max_boxes(self) -> tuple[int, str]:
        return getattr(self._head, "max_det", MAX_BOXES), "model[-1].max_det"

    def _is_unnamed(self, names: Sequence[str], classes: Sequence[str]) -> bool:
        """Whether `names` are the numbers that a model from a YAML starts with, and not the `classes` of the data."""
        return list(names) == [str(index) for index in range(len(names))] and not set(classes) <= set(names)

    def match_classes(self, classes: Sequence[str], vocab: list[str]) -> np.ndarray:
        if self._is_unnamed(classes, classes_in(vocab)):
            return labels_by_position(len(classes), vocab, needs_background=False)
        return super().match_classes(classes, vocab)

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        names = self.own_names() or []
        if self._is_unnamed(names, classes_in(vocab)):
            return labels_by_position(self.n_classes(), vocab, needs_background=False)
        return labels_by_name(names, vocab)

    def needs_new_head(self, vocab: list[str]) -> bool:
        is_unnamed = self._is_unnamed(self.own_names() or [], vocab)
        return is_unnamed and self._is_served and not self.is_wrapped and self.n_classes() != len(vocab)

    def replace_head(self, names: list[str]) -> None:
        if not self._is_served:
            return super().replace_head(names)
        head, old_classes = self._head, match_names(names, self.names or self.own_names() or [])
        for branches in filter(None, (head.cv3, getattr(head, "one2one_cv3", None))):
            for branch, stride in zip(branches, head.stride.tolist()):
                branch[-1] = _classifier(branch[-1], old_classes, stride)
        head.no, head.nc = head.no - head.nc + len(names), len(names)
        self.core.names, self.core.nc, self.core.yaml["nc"] = dict(enumerate(names)), len(names), len(names)

    @property
    def _is_end_to_end(self) -> bool:
        return bool(getattr(self._head, "end2end", False))

    def plant(self, output: object, rows: Tensor, images: Tensor) -> object:
        planted = torch.zeros_like(_first_tensor(output))  # type: ignore[arg-type]
        rows = rows[: planted.shape[1 if self._is_end_to_end else 2]].to(planted)
        if self._is_end_to_end:
            planted[:, : len(rows), :6] = rows
        else:
            planted[:, :4, : len(rows)] = box_convert(rows[:, :4], "xyxy", "cxcywh").T
            planted[:, 4 + rows[:, 5].long(), torch.arange(len(rows))] = rows[:, 4]
        return (planted, *output[1:]) if isinstance(output, tuple) else planted

    def read(self, output: object, images: Tensor) -> BatchBoxes | None:
        values = _first_tensor(output) if self._is_served else None
        # A wrapper may hand on the head's own output, or boxes of its own making.
        if not isinstance(values, Tensor) or values.ndim != 3 or (self.is_wrapped and values.shape[2] == 6):
            return super().read(output, images)
        if self._is_end_to_end:
            rows = torch.cat([in_order(values[..., :4].float()), values[..., 4:6]], -1)
            found, cells, extras = from_rows(rows), is_box(rows).nonzero()[:, 1], values[..., 6:]
        else:
            found, cells = read_grid(values, self.n_classes(), self.max_boxes()[0])
            extras = values[:, 4 + self.n_classes() :].mT
        if "Pose" in _kinds(self._head):
            warn_of_loss("keypoints")
        if "Segment" in _kinds(self._head) and extras.shape[2]:
            found = _with_masks(found, cells, extras, output, images)
        return found._replace(are_own_classes=True)

    def why_no_loss(self) -> str:
        if "Pose" in _kinds(self._head):
            return "needs keypoints for its loss, which these loaders cannot carry"
        return "is trained here only with a plain detection head" if not self.is_wrapped else super().why_no_loss()

    @property
    def has_loss(self) -> bool:
        return not self.is_wrapped and _kinds(self._head) <= {"Detect", "v10Detect"} and self._head.cv2 is not None

    def _make_criterion(self) -> None:
        """Anew for each pass, since it holds a device and the number of classes."""
        core, own = self.core, getattr(self.core, "args", {})
        core.args = SimpleNamespace(**_LOSS_GAINS | self._arguments)
        try:
            core.criterion, self._has_criterion = core.init_criterion(), True
        finally:
            core.args = own

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        if not self._has_criterion:
            self._make_criterion()
        self._batch_size = len(images)
        boxes, classes = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
        owners = torch.cat([torch.full_like(target["labels"], image) for image, target in enumerate(targets)])
        boxes = box_convert(boxes / boxes.new_tensor(size_of(images) * 2), "xyxy", "cxcywh")
        return ({"img": images, "batch_idx": owners, "cls": classes, "bboxes": boxes},)

    def loss(self, output: Any) -> Tensor:
        return output[0].sum() / self._batch_size

    def before_training(self) -> None:
        """Ultralytics saves its checkpoints frozen, and in 16 bits."""
        if next(self.core.parameters()).is_cpu:
            self.core.float()
        if not any(one.requires_grad for one in self.core.parameters()):
            for one in set(self.core.parameters()) - set(self.constants()):
                one.requires_grad_()

    def before_export(self) -> None:
        vars(self.core).pop("criterion", None)

    def constants(self) -> list[nn.Parameter]:
        return [one for name, one in self.core.named_parameters() if ".dfl." in name]

    def backbone(self) -> nn.Module | None:
        return self.core.model[: len(self.core.yaml["backbone"])]
