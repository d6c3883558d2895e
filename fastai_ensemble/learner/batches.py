"""Converting between fastai's batches and what detectors take."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from fastai.data.transforms import Normalize
from torch import Tensor

from ..adapters import Stats
from ..adapters.base import Target
from ..data.instances import dense_masks
from ..data.internals import Loader, transforms_of
from ..detections.vocab import first_class, match_names
from ..geometry import Size

_SLACK = 3
"""The pixels by which rounding may part a mask from its box."""


def label_table(
    vocab: list[str] | None, own_vocab: list[str] | None = None, class_of_label: np.ndarray | None = None
) -> Tensor | None:
    """From the labels of a batch, which index `own_vocab`, to those of `vocab` by name, and on to a model's classes.

    Returns `[len(own_vocab)]` numbers that are -1 for padding and for what has no match, or `None` without a vocab.
    """
    if vocab is None:
        return None
    labels = np.arange(len(vocab)) if own_vocab in (None, vocab) else np.array(match_names(own_vocab or [], vocab))
    table = labels if class_of_label is None else class_of_label[labels]
    return torch.from_numpy(np.where(labels >= first_class(vocab), table, -1))


def _with_masks(target: Target, masks: Tensor) -> Target:
    """With each box drawn anew around its mask, since a turn or a crop leaves it loose, and without the empty ones."""
    columns, rows = masks.amax(1), masks.amax(2)
    edges = [columns.argmax(1), rows.argmax(1), *(own.shape[1] - own.flip(1).argmax(1) for own in (columns, rows))]
    boxes, is_seen = torch.stack(edges, 1).float(), rows.any(1).bool()
    overlaps = boxes[:, 2:].minimum(target["boxes"][:, 2:]) - boxes[:, :2].maximum(target["boxes"][:, :2])
    is_astray = ((overlaps + _SLACK) < (boxes[:, 2:] - boxes[:, :2]) / 2).any(1) & is_seen
    if is_astray.sum() > is_seen.sum() / 2:
        raise ValueError(
            "an image's masks lie outside their boxes. A transform of your own must move a `PILMask` or a `TensorMask` "
            "as it moves the image and the `TensorBBox`; if there is none, check the annotations"
        )
    return {"boxes": boxes[is_seen], "labels": target["labels"][is_seen], "masks": masks[is_seen]}


def batch_targets(
    images: Tensor, boxes: Tensor, labels: Tensor, table: Tensor | None, layers: Tensor | None = None
) -> list[Target]:
    """Each image's boxes in pixels, less the padding rows and the boxes that augmentation pushed out of the image.

    Args:
        boxes: `[B, N, 4]` in fastai's [-1, 1].
        labels: `[B, N]`, to be put through `table`, which is a `label_table`.
        layers: The batch's masks, if the targets are to have them.
    """
    height, width = images.shape[-2:]
    corners, labels = (boxes.as_subclass(Tensor).float().clamp(-1, 1) + 1) / 2, labels.as_subclass(Tensor).long()
    corners[..., 0::2] *= width
    corners[..., 1::2] *= height
    labels = labels if table is None else table.to(labels.device)[labels]
    kept = (labels >= 0) & (corners[..., 2:] > corners[..., :2]).all(-1)
    # The kept rows go first, so that the host waits for the device once, and not for a mask on each image.
    order = (~kept).to(torch.uint8).argsort(dim=1, stable=True)
    corners, labels = corners.take_along_dim(order[..., None], 1), labels.take_along_dim(order, 1)
    counts = kept.sum(1).tolist()
    targets = [{"boxes": own[:n], "labels": names[:n]} for own, names, n in zip(corners, labels, counts)]
    if layers is None:
        return targets
    layers = F.pad(layers.as_subclass(Tensor), (0, width - layers.shape[-1], 0, height - layers.shape[-2]))
    return [
        _with_masks(target, dense_masks(own, rows[:n], len(rows)))
        for target, own, rows, n in zip(targets, layers, order, counts)
    ]


def normalizers_of(loader: Loader) -> list[tuple[Tensor, Tensor]]:
    """The mean and the standard deviation of each `Normalize` in a loader."""
    tfms = [tfm for tfm in transforms_of(loader, "after_batch") if isinstance(tfm, Normalize)]
    return [
        (torch.as_tensor(tfm.mean).as_subclass(Tensor), torch.as_tensor(tfm.std).as_subclass(Tensor)) for tfm in tfms
    ]


def renormalizer(loader: Loader, stats: Stats | None) -> Callable[[Tensor], Tensor]:
    """What normalises `[B, C, H, W]` images from `loader` by `stats` in place of its own. `None` leaves them."""
    mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in stats or ((0.0,), (1.0,)))
    gain, bias = 1 / std, -mean / std
    for own_mean, own_std in normalizers_of(loader) if stats else ():
        gain, bias = gain * own_std.cpu(), bias + gain * own_mean.cpu()
    is_same = bool((gain - 1).abs().max() < 1e-6 and bias.abs().max() < 1e-6)

    def renormalize(images: Tensor) -> Tensor:
        nonlocal gain, bias
        if is_same:
            return images
        gain, bias = gain.to(images.device), bias.to(images.device)  # A copy on the first batch only.
        return torch.addcmul(bias.to(images.dtype), images, gain.to(images.dtype))

    return renormalize


def black_pixel(loader: Loader, like: Tensor) -> Tensor:
    """What black is in the `[B, C, H, W]` images that `loader` gives, as a `[1, C, 1, 1]` pixel."""
    pixel = like.new_zeros(1, like.shape[1], 1, 1)
    for mean, std in normalizers_of(loader):
        pixel = (pixel - mean.to(pixel)) / std.to(pixel)
    return pixel


def boxes_after_padding(boxes: Tensor, size: Size, padded: Size) -> Tensor:
    """`[B, N, 4]` boxes in fastai's [-1, 1], for images that grew from `size` at the right and bottom."""
    shares = boxes.clamp(-1, 1) + 1
    shares[..., 0::2] *= size[0] / padded[0]
    shares[..., 1::2] *= size[1] / padded[1]
    return shares - 1
