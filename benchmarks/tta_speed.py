"""Time `tta_wbf` against its bare forward passes, against a loop written by hand, and at ten times the size."""

import argparse
import resource
import tempfile
import time
import warnings
from pathlib import Path

import ensemble_boxes
import numpy as np
import torch
import torch.nn.functional as F
from common import best_times, data_folder, print_header, print_row, seconds
from detectors import quiet_learner, small_fcos
from fastai.vision.all import Resize
from PIL import Image
from torch import nn
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from fastai_ensemble import DetectionDataLoaders, Views

warnings.filterwarnings("ignore")


class LightDetector(nn.Module):
    """A few convolutions that give the `n` best cells as `[B, n, 6]`."""

    def __init__(self, n):
        super().__init__()
        self.n, self.body = n, nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 8, 3, 2, 1))

    def forward(self, images):
        cells = self.body(images)
        scores, best = cells[:, 0].flatten(1).sigmoid().topk(self.n)
        own = cells.flatten(2).mT.take_along_dim(best[..., None], 1)
        centres = 16 * torch.stack([best % cells.shape[3], best // cells.shape[3]], -1) + 8
        halves, labels = 40 * own[..., 1:3].sigmoid(), 1 + own[..., 3:6].argmax(-1, keepdim=True)
        return torch.cat([centres - halves, centres + halves, scores[..., None], labels], -1)


def by_hand(learn):
    """A pass over the loader for each view, then ensemble-boxes for each image."""
    per_view = []
    with torch.no_grad():
        for view in Views():
            per_view.append([])
            for images, *_ in learn.dls.valid:
                images = images.as_subclass(torch.Tensor)
                images = images if view.scale == 1 else F.interpolate(images, scale_factor=view.scale, mode="bilinear")
                rows = learn.model(images.flip(-1) if view.flip else images).cpu().numpy()
                rows[..., :4] = (rows[..., :4] / (images.shape[:1:-1] * 2)).clip(0, 1)
                if view.flip:
                    rows[..., [0, 2]] = 1 - rows[..., [2, 0]]
                per_view[-1] += list(rows)
    return [
        ensemble_boxes.weighted_boxes_fusion(*([rows[:, part] for rows in image] for part in (slice(4), 4, 5)))
        for image in zip(*per_view)
    ]


def smears(n_images, device, **kwargs):
    path, split = data_folder("bccd"), lambda files: ([0], np.arange(n_images) % len(files))
    return DetectionDataLoaders.from_voc(
        path / "Annotations", path / "JPEGImages", splitter=split, device=device, **kwargs
    )


def overhead(learn):
    """The seconds of `tta_wbf`, and those of them spent in the model."""
    ticks = []
    learn.tta_wbf(items=learn.dls.valid_ds.items[:4])
    learn.model.register_forward_pre_hook(lambda *_: ticks.append(-time.perf_counter()))
    learn.model.register_forward_hook(lambda *_: ticks.append(time.perf_counter()))
    return seconds(learn.tta_wbf), sum(ticks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    print_header("one 10,000×10,000 image", "passes", "seconds", "growth of peak memory")
    learn, views = quiet_learner(smears(1, device), LightDetector(100)), Views("h", (1,), tile=640)
    with tempfile.TemporaryDirectory() as folder:
        Image.new("L", (10_000, 10_000)).save(Path(folder) / "large.png")
        learn.tta_wbf(items=Image.new("L", (900, 900)), views=views)  # Loading the kernels is no part of it.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        taken = seconds(lambda: learn.tta_wbf(items=Path(folder) / "large.png", views=views))
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    n_passes = sum(view.passes((10_000, 10_000)) for view in views)
    print_row("light detector, a flip, tiles of 640", n_passes, f"{taken:.1f}", f"{growth / 1024:.0f} MB")

    print_header("light detector", "images", "`tta_wbf`, ms an image", "by hand / `tta_wbf`")
    for size, n_boxes, n_images in [((480, 640), 100, 32), ((480, 640), 100, 320), ((480, 640), 10, 96), (256, 10, 96)]:
        learn = quiet_learner(smears(n_images, device, item_tfms=Resize(size, "squish"), bs=16), LightDetector(n_boxes))
        ours, theirs = best_times(learn.tta_wbf, lambda learn=learn: by_hand(learn), rounds=2)
        print_row(f"{size}, {n_boxes} boxes", n_images, f"{1e3 * ours / n_images:.1f}", f"{theirs / ours:.1f}×")

    if device.type == "cpu":
        print_header("real detector", "images", "ms an image", "over its forward passes")
        untrained = {"weights": None, "weights_backbone": None, "num_classes": 4}
        for name, model, n_images in [
            ("FCOS, ResNet-18", small_fcos(4), 4),
            ("FCOS, ResNet-18", small_fcos(4), 40),
            ("SSDlite", ssdlite320_mobilenet_v3_large(**untrained), 16),
        ]:
            total, in_model = overhead(quiet_learner(smears(n_images, device, bs=4), model))
            print_row(name, n_images, f"{1e3 * total / n_images:.0f}", f"{total / in_model - 1:.1%}")


if __name__ == "__main__":
    main()
