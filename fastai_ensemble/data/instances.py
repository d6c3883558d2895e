"""Objects' masks on their way through a loader.

A sample has one image of regions, in each of which the same objects overlap, so fastai moves it as any mask. A batch
has `[B, layers, H, W]` row numbers from 1, with as many layers as objects overlap. No mask is made dense before a model
needs that.
"""

import numpy as np
import torch
import torch.nn.functional as F
from fastai.vision.core import PILMask
from PIL import Image
from torch import Tensor

from ..detections import Detections


def as_regions(objects: Detections) -> tuple[PILMask, np.ndarray]:
    """The image of regions, and `[regions, layers]` row numbers of the objects in each, from 1."""
    width, height = objects.size or (1, 1)
    regions = np.zeros((height, width), np.int32)
    rows_in: list[tuple[int, ...]] = [()]
    for row, (left, top, flags) in enumerate(objects.cropped_masks() if len(objects) else (), 1):
        window, inside = regions[top : top + len(flags), left : left + flags.shape[1]], flags.numpy()
        covered, places = np.unique(window[inside], return_inverse=True)
        window[inside] = len(rows_in) + places
        rows_in += [(*rows_in[region], row) for region in covered.tolist()]
    depth = max(1, *map(len, rows_in))
    return PILMask(Image.fromarray(regions)), np.array([own + (0,) * (depth - len(own)) for own in rows_in])


def as_layers(regions: Tensor, rows_in: np.ndarray, is_kept: Tensor, size: tuple[int, int]) -> Tensor:
    """`[layers, H, W]` for an image of `size`, with the rows numbered anew for the boxes that are kept."""
    regions = regions.as_subclass(Tensor)
    if regions.shape != (size[1], size[0]):  # A model's own resizing acts on the image alone.
        regions = F.interpolate(regions[None, None].float(), (size[1], size[0]), mode="nearest-exact")[0, 0]
    new_row = F.pad(is_kept.cumsum(0) * is_kept, (1, 0))
    return new_row[torch.from_numpy(rows_in)].T[:, regions.long()]


def dense_masks(layers: Tensor, rows: Tensor, n_rows: int) -> Tensor:
    """`[len(rows), H, W]` uint8 masks of those of an image's `n_rows` boxes."""
    plane_of_row = torch.full((n_rows + 1,), len(rows), device=layers.device)
    plane_of_row[rows + 1] = torch.arange(len(rows), device=layers.device)
    planes = torch.zeros(len(rows) + 1, *layers.shape[1:], dtype=torch.uint8, device=layers.device)
    return planes.scatter_(0, plane_of_row[layers.as_subclass(Tensor)], 1)[:-1]
