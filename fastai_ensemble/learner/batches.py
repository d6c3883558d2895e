"""Converting between fastai's batches and what detectors take."""

from typing import Any

import torch
from fastai.data.transforms import Normalize
from torch import Tensor

from ..adapters import Stats
from ..adapters.base import Target
from ..data.source import transforms_of
from ..detections.vocab import first_class, match_names


def batch_targets(
    images: Tensor, boxes: Tensor, labels: Tensor, vocab: list[str] | None, own_vocab: list[str] | None = None
) -> list[Target]:
    """Each image's boxes in pixels, less the padding rows and the boxes that augmentation pushed out of the frame.

    Labels that index the batch's `own_vocab` are matched to `vocab` by name, and dropped where it lacks them.
    """
    height, width = images.shape[-2:]
    boxes, labels = boxes.as_subclass(Tensor).float(), labels.as_subclass(Tensor).long()
    boxes = (boxes.clamp(-1, 1) + 1) / 2 * boxes.new_tensor([width, height, width, height])
    if vocab is not None and own_vocab not in (None, vocab):
        labels = labels.new_tensor(match_names(own_vocab or [], vocab))[labels]
    kept = (labels >= first_class(vocab)) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
    return [{"boxes": own[keep], "labels": names[keep]} for own, names, keep in zip(boxes, labels, kept)]


def renormalize(images: Tensor, loader: Any, stats: Stats | None) -> Tensor:
    """`images` from `loader`, normalised by `stats` in place of the loader's own. `None` leaves them."""
    if stats is None:
        return images
    mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in stats)
    gain, bias = 1 / std, -mean / std
    for tfm in transforms_of(loader, "after_batch"):
        if isinstance(tfm, Normalize):
            own_mean, own_std = (torch.as_tensor(value).as_subclass(Tensor).cpu() for value in (tfm.mean, tfm.std))
            gain, bias = gain * own_std, bias + gain * own_mean
    if (gain - 1).abs().max() < 1e-6 and bias.abs().max() < 1e-6:
        return images
    return torch.addcmul(bias.to(images), images, gain.to(images))
