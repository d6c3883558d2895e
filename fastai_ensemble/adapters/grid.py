"""Reading YOLO's raw output, which has a box and a score for each class in every cell of its grids."""

import math
from typing import TypeGuard

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from .outputs import BatchBoxes

# As Ultralytics validates.
LEAST_SCORE, MAX_BOXES = 0.001, 300
_NMS_IOU, _MAX_CANDIDATES = 0.7, 30_000
_USUAL_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)]


def is_yolo_grid(output: object, images: Tensor) -> TypeGuard[Tensor]:
    """Whether `output` is `[B, 4 + classes, cells]`, with as many cells as one of YOLO's pyramids has for `images`."""
    if not isinstance(output, Tensor) or output.ndim != 3 or output.shape[1] < 5:
        return False
    height, width = images.shape[-2:]
    counts = (sum(math.ceil(height / one) * math.ceil(width / one) for one in strides) for strides in _USUAL_STRIDES)
    return output.shape[2] in counts


def in_order(corners: Tensor) -> Tensor:
    """`[..., 4]` boxes, flat where they were inverted: a head without DFL may give negative distances."""
    return torch.cat([corners[..., :2], corners[..., 2:].maximum(corners[..., :2])], -1)


def _suppress(corners: Tensor, scores: Tensor, max_boxes: int) -> Tensor:
    """`[N, 7]` rows, with the cell last, from one image's `[cells, 4]` corners and `[classes, cells]` scores."""
    classes, cells = (scores > LEAST_SCORE).nonzero().T
    likely = scores[classes, cells]
    if len(likely) > _MAX_CANDIDATES:
        likely, best = likely.topk(_MAX_CANDIDATES)
        classes, cells = classes[best], cells[best]
    # `batched_nms` parts the classes by an offset, which negative corners would reach over.
    kept = batched_nms(corners[cells] - corners.min(), likely, classes, _NMS_IOU)[:max_boxes]
    return torch.column_stack([corners[cells[kept]], likely[kept], classes[kept], cells[kept]])


def read_grid(output: Tensor, n_classes: int, max_boxes: int = MAX_BOXES) -> tuple[BatchBoxes, Tensor]:
    """The boxes that NMS leaves of `[B, 4 + n_classes + extras, cells]`, first `cx, cy, w, h`, and their cells."""
    output = output.as_subclass(Tensor)[:, : 4 + n_classes].float()
    corners = in_order(box_convert(output[:, :4].mT, "cxcywh", "xyxy"))
    are_finite = output.sum((1, 2)).isfinite().tolist()
    images = [
        _suppress(own, scores, max_boxes) if is_finite else output.new_full((1, 7), math.nan)
        for own, scores, is_finite in zip(corners, output[:, 4:], are_finite)
    ]
    rows = torch.cat(images).cpu()
    return BatchBoxes(rows[:, :4], rows[:, 4], rows[:, 5], [len(one) for one in images]), rows[:, 6].nan_to_num().long()
