"""The models that segmentation TTA is measured on. They are trained here, once, and kept in a cache folder."""

from functools import partial

import torch
import torch.nn.functional as F
from common import CACHE, NoValidation, data_folder, has_bf16, pretrained_resnet
from fastai.vision.all import (
    DataBlock,
    FuncSplitter,
    ImageBlock,
    Learner,
    Normalize,
    RandomSplitter,
    Resize,
    aug_transforms,
    get_image_files,
    imagenet_stats,
    set_seed,
)
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.ops import Conv2dNormActivation

from fastai_ensemble import ClassMaskBlock, MeanIoU

_WIDTHS = {"relu": 64, "layer1": 64, "layer2": 128, "layer3": 256, "layer4": 512}


class SmallUnet(nn.Module):
    """A ResNet-18 with a narrow decoder, which two cores can train until it levels off."""

    def __init__(self, n_classes, width=48):
        super().__init__()
        self.encoder = IntermediateLayerGetter(pretrained_resnet(18), {name: name for name in _WIDTHS})
        self.skips = nn.ModuleList(Conv2dNormActivation(own, width, 1) for own in _WIDTHS.values())
        self.merges = nn.ModuleList(Conv2dNormActivation(width, width) for _ in range(len(_WIDTHS) - 1))
        self.head = nn.Conv2d(width, n_classes, 1)

    def forward(self, images):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.training and has_bf16(images.device)):
            *skips, features = (skip(one) for skip, one in zip(self.skips, self.encoder(images).values()))
            for merge, skip in zip(self.merges, reversed(skips)):
                features = merge(skip + F.interpolate(features, skip.shape[-2:]))
            logits = self.head(features)
        return F.interpolate(logits.float(), images.shape[-2:], mode="bilinear")


def _loaders(path, codes, augmentation, **block):
    set_seed(0)
    batch_tfms = [*augmentation, Normalize.from_stats(*imagenet_stats)]
    block = DataBlock((ImageBlock, ClassMaskBlock(codes)), batch_tfms=batch_tfms, **block)
    return block.dataloaders(get_image_files(path / "images").sorted(), bs=4, num_workers=0)


def _trained(name, dls, n_classes, epochs):
    model, file = SmallUnet(n_classes), CACHE / f"{name}.pth"
    learn = Learner(dls, model, metrics=MeanIoU(), wd=0.05)
    if not file.exists():
        model.to(memory_format=torch.channels_last)
        with learn.no_bar():
            learn.fit_one_cycle(epochs, 2e-3, cbs=NoValidation())
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(model.to(memory_format=torch.contiguous_format).state_dict(), file)
    model.load_state_dict(torch.load(file, "cpu"))
    return learn.remove_cb(learn.progress)


def camvid(is_augmented):
    """Trained at 320×240 on 75 frames; the 25 others are scored at 480×360."""
    path = data_folder("camvid")
    codes, valid = (path / "codes.txt").read_text().split(), (path / "valid.txt").read_text().split()
    dls = _loaders(
        path,
        codes,
        aug_transforms() if is_augmented else [],
        get_y=lambda file: path / "labels" / f"{file.stem}_P.png",
        splitter=FuncSplitter(lambda file: file.name in valid),
        item_tfms=Resize((240, 320), "squish"),
    )
    return _trained(f"unet_camvid{'_plain' * (not is_augmented)}", dls, len(codes), 50)


def nuclei(is_augmented):
    """Trained at 256×256 on three quarters of the images; the others are scored at their own sizes."""
    path = data_folder("nuclei")
    dls = _loaders(
        path,
        ["background", "nucleus"],
        aug_transforms(flip_vert=True) if is_augmented else [],
        get_y=lambda file: path / "masks" / f"{file.stem}.png",
        splitter=RandomSplitter(0.25, seed=0),
        item_tfms=Resize(256),
    )
    return _trained(f"unet_nuclei{'_plain' * (not is_augmented)}", dls, 2, 20)


SEGMENTERS = {
    "CamVid, augmented": partial(camvid, True),
    "CamVid, not augmented": partial(camvid, False),
    "nuclei, augmented": partial(nuclei, True),
    "nuclei, not augmented": partial(nuclei, False),
}
