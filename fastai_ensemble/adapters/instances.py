"""Reading the masks that detectors give beside their boxes, and telling of what cannot be carried."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..detections import masks as compact
from ..detections.painting import pixel_windows
from ..geometry import Size, map_boxes, stretch
from ..messages import warn

_FAINT = 5
"""Of 255. The crop of a soft mask ends where it falls below this."""
_MAX_STRIDE, _SUREST_LOGIT = 4, 1e4
_NOT_CARRIED = {
    **dict.fromkeys(("keypoints", "kpts", "landmarks", "pred_keypoints"), "keypoints"),
    **dict.fromkeys(("obb", "rboxes", "rotated_boxes", "angles", "angle", "xywhr", "xyxyxyxy"), "rotated boxes"),
}


def warn_of_loss(what: str) -> None:
    warn(f"the model gives {what}, which views and fusion cannot carry; only its upright boxes are kept")


def warn_of_lost_keys(keys: Iterable[str]) -> None:
    for what in {_NOT_CARRIED[key] for key in keys if key in _NOT_CARRIED}:
        warn_of_loss(what)


def as_bytes(probabilities: Tensor) -> np.ndarray:
    """On the host, so that 128 and more stand for over a half."""
    return probabilities.as_subclass(Tensor).float().mul(255).add_(0.499).byte().cpu().numpy()


def nan_flags(planes: Tensor) -> Tensor:
    """`[N]` on the host: NaN for each of `[N, ...]` that holds NaN, and otherwise 0. Added to scores, it marks them."""
    if not planes.is_floating_point() or not len(planes):
        return torch.zeros(len(planes))
    return planes.as_subclass(Tensor).flatten(1).amax(1).float().clamp(0, 1).cpu() * 0


def read_planes(planes: Tensor, size: Size) -> np.ndarray:
    """`[N, h, w]` or `[N, 1, h, w]` flags, probabilities or logits that cover an input of `size`."""
    planes = planes.as_subclass(Tensor)
    planes = planes[:, 0] if planes.ndim == 4 and planes.shape[1] == 1 else planes
    own = planes.shape[-1], planes.shape[-2]
    strides = range(1, _MAX_STRIDE + 1)
    if planes.ndim != 3 or not any(all(abs(full / one - side) < 1 for full, side in zip(size, own)) for one in strides):
        raise ValueError(
            f"the model's masks have the shape {list(planes.shape)}, which does not cover its input of "
            f"{size[0]}×{size[1]}; paste them into [N, H, W], in the model or in a `decode`"
        )
    if planes.is_floating_point():
        low, high = torch.stack(planes.aminmax()).tolist()
        arrays = as_bytes(planes if low >= 0 and high <= 1 else planes.sigmoid())
        arrays *= arrays >= _FAINT
    else:
        arrays = planes.bool().cpu().numpy()
    return compact.map_masks(compact.from_planes(arrays), stretch(own, size))


def read_logits(planes: Tensor, boxes: np.ndarray, size: Size) -> np.ndarray:
    """`[N, h, w]` logits over an input of `size`, which hold only within their `[N, 4]` `boxes`."""
    planes = planes.as_subclass(Tensor).float()
    steps = planes.abs().amax((1, 2), keepdim=True).clamp(1e-9, _SUREST_LOGIT) / 127
    arrays = (planes / steps).add_(127.999).clamp_(0, 255).byte().cpu().numpy()
    own, boxes = (planes.shape[2], planes.shape[1]), np.nan_to_num(boxes, posinf=0, neginf=0)
    windows = (pixel_windows(map_boxes(boxes, stretch(size, own))) + np.array([-1, -1, 1, 1])).clip(0, own * 2)
    patches = (plane[top:bottom, left:right] for plane, (left, top, right, bottom) in zip(arrays, windows.tolist()))
    masks = compact.from_patches(patches, windows.astype(float))
    masks["logit_step"] = steps.flatten().cpu().numpy()
    return compact.clip_masks(compact.map_masks(masks, stretch(own, size)), boxes)
