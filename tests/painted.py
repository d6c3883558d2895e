"""Images whose colours tell their masks, and a model that reads them pixel by pixel."""

import numpy as np
import torch
from fastai.vision.all import DataBlock, ImageBlock, IndexSplitter, Learner
from PIL import Image
from torch import nn

from fastai_ensemble import ClassMaskBlock

CODES = ["background", "red", "green", "blue"]
COLOURS = np.array([[40, 40, 40], [240, 40, 40], [40, 240, 40], [40, 40, 240]], np.uint8)
SIZES = [(150, 97), (83, 141), (150, 97), (201, 120), (64, 64)]


def mask_of(size, shift=0):
    """Off centre, unlike in every mirror, and with a class on two borders."""
    width, height = size
    mask = np.zeros((height, width), np.uint8)
    mask[height // 8 : height // 2, width // 10 + shift : width // 3 + shift] = 1
    mask[height * 3 // 5 : height * 9 // 10, width // 4 : width * 2 // 3] = 2
    mask[: height // 3, width * 3 // 4 :] = 3
    return mask


def write_pairs(folder, sizes=SIZES, store=Image.fromarray):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        Image.fromarray(COLOURS[mask_of(size, index % 5)]).save(folder / f"images/{index}.png")
        store(mask_of(size, index % 5)).save(folder / f"masks/{index}.png")
    return [folder / f"images/{index}.png" for index in range(len(sizes))]


def mask_file(file):
    return file.parents[1] / "masks" / file.name


class NearestColour(nn.Module):
    """`finish` turns its logits into the output. `sizes` notes those of its inputs."""

    def __init__(self, order=(0, 1, 2, 3), finish=None, stride=1):
        super().__init__()
        self.colours = nn.Parameter(torch.tensor(COLOURS[list(order)] / 255).float())
        self.finish, self.stride, self.sizes = finish, stride, []

    def forward(self, images):
        if images.shape[-1] % self.stride or images.shape[-2] % self.stride:
            raise RuntimeError("sizes do not match")
        self.sizes.append(tuple(images.shape))
        logits = -20 * ((images.as_subclass(torch.Tensor)[:, None] - self.colours[..., None, None]) ** 2).sum(2)
        return logits if self.finish is None else self.finish(logits)


def painted_learner(files, model=None, block=None, bs=2, train=(), loss=None, metrics=None, **transforms):
    """It validates on all of `files`. Without `train`, it trains on the first."""
    every = [*files, *(train or files[:1])]
    block = DataBlock(
        (ImageBlock, block or ClassMaskBlock(CODES)),
        get_y=mask_file,
        splitter=IndexSplitter(range(len(files))),
        **transforms,
    )
    dls = block.dataloaders(every, bs=bs, num_workers=0, device="cpu", drop_last=False)
    learn = Learner(dls, model or NearestColour(), loss, metrics=metrics)
    return learn.remove_cb(learn.progress)


def assert_same_but_for_edges(found, truth, reach=2):
    """Resampling may round a corner, but no pixel that is `reach` from every edge may differ."""
    found, truth = torch.as_tensor(found).long(), torch.as_tensor(truth).long()
    assert found.shape == truth.shape
    planes = truth.float().view(-1, 1, *truth.shape[-2:])
    highest, lowest = (nn.functional.max_pool2d(sign * planes, 2 * reach + 1, 1, reach) for sign in (1, -1))
    assert torch.equal(*(side[(highest == -lowest).view(truth.shape)] for side in (found, truth)))
    assert (found == truth).float().mean() > 1 - 0.015 * reach
