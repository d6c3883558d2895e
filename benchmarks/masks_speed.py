"""The time that `tta_masks` takes beyond the forward passes, beside ttach and MONAI; and its memory."""

import argparse
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision.transforms.functional as TF
import ttach
from common import best_times, own_process, print_header, print_row
from fastai.vision.all import DataBlock, ImageBlock, Learner, Resize, resnet18, unet_learner
from monai_peer import sliding_window_inference
from PIL import Image
from torch import nn

from fastai_ensemble import ClassMaskBlock, Views, ensemble_masks

BILINEAR = Image.Resampling.BILINEAR


class LightModel(nn.Module):
    """It keeps the time of its own passes, so that what is left is the caller's."""

    def __init__(self, n_classes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.seconds = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, n_classes, 1), 0

    def forward(self, images):
        start = time.perf_counter()
        logits = self.last(self.first(images).relu())
        self.seconds += time.perf_counter() - start
        return logits


def pictures(n_images, width, height):
    rng = np.random.default_rng(0)
    return [
        Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((width, height))
        for _ in range(n_images)
    ]


def learner(n_classes, **transforms):
    block = DataBlock(
        (ImageBlock, ClassMaskBlock([str(index) for index in range(n_classes)])),
        get_y=lambda image: np.zeros(image.size[::-1], np.uint8),
        **transforms,
    )
    learn = Learner(block.dataloaders(pictures(8, 32, 32), bs=4, num_workers=0, device="cpu"), LightModel(n_classes))
    return learn.remove_cb(learn.progress)


def ours(n_classes, images, views, side):
    learn = learner(n_classes, item_tfms=side and Resize(side, "squish"))
    return learn.model, lambda: learn.tta_masks(items=images, views=views)[0]


def theirs(n_classes, images, views, side):
    """They average logits, which spares them the softmax. The masks are their `max`."""
    model = LightModel(n_classes).eval()
    flips = ttach.aliases.d4_transform() if views.rot90 else ttach.aliases.hflip_transform()

    def run():
        batch = torch.stack([TF.to_tensor(image.resize((side, side), BILINEAR) if side else image) for image in images])
        if views.tile:
            return sliding_window_inference(batch, views.tile, 4, model, views.overlap, "gaussian").max(1).indices
        logits = ttach.SegmentationTTAWrapper(model, flips)(batch)
        return (nn.functional.interpolate(logits, images[0].size[::-1], mode="bilinear") if side else logits).max(1)

    return model, torch.no_grad()(run)


def overhead(caller, n_classes, shape, views, side, rounds=5):
    """The least seconds beyond the forward passes, and in all."""
    model, run = caller(n_classes, pictures(*shape), views, side)
    times = []
    for _ in range(rounds + 1):
        model.seconds, start = 0, time.perf_counter()
        run()
        total = time.perf_counter() - start
        times.append((total - model.seconds, total))
    return np.min(times, 0)


CASES = {
    "flips on 4×360×480, 32 classes": (32, (4, 480, 360), Views("h", 1), None),
    "512 px tiles on 3072×3072, 32 classes": (32, (1, 3072, 3072), Views("", 1, tile=512), None),
    "eight symmetries on 16×256×256, 2 classes": (2, (16, 256, 256), Views("hv", 1, True), None),
    "flips at 256 px, back to 4×1200×1600, 12 classes": (12, (4, 1600, 1200), Views("h", 1), 256),
    "256 px tiles on 1500×2100, 2 classes": (2, (1, 2100, 1500), Views("", 1, tile=256), None),
    "flips on 1×97×150, 5 classes": (5, (1, 150, 97), Views("h", 1), None),
}


def unet_seconds(is_ours):
    """A whole call with fastai's U-Net, whose passes are made cheaper too."""
    images, views = pictures(4, 320, 240), Views("h", 1)
    learn = unet_learner(learner(32).dls, resnet18, pretrained=False, normalize=False)
    peer = ttach.SegmentationTTAWrapper(learn.model.eval(), ttach.aliases.hflip_transform())
    learn.remove_cb(learn.progress)
    with torch.no_grad():
        if is_ours:
            return best_times(lambda: learn.tta_masks(items=images, views=views), rounds=2)[0]
        return best_times(lambda: peer(torch.stack([*map(TF.to_tensor, images)])).max(1), rounds=2)[0]


def megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth(items, n_learners, **options):
    """The megabytes by which the peak grows, and the seconds."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    learners = [learner(32) for _ in range(n_learners)]
    learners[0].tta_masks(items=pictures(1, 64, 64))
    before, start = megabytes(), time.perf_counter()
    ensemble_masks(learners, items, **options)
    return f"{megabytes() - before:,.0f} MB", f"{time.perf_counter() - start:.0f} s"


def write_pictures(folder):
    pictures(1, 10_000, 10_000)[0].save(folder / "large.jpg")
    for name, n_images in (("few", 1000), ("many", 10_000)):
        (folder / name).mkdir()
        pictures(1, 256, 192)[0].save(folder / name / "0.jpg")
        for index in range(1, n_images):
            (folder / name / f"{index}.jpg").hardlink_to(folder / name / "0.jpg")


def apart(function, *args, **kwargs):
    with own_process() as process:
        return process.submit(function, *args, **kwargs).result()


def print_memory(folder):
    apart(write_pictures, folder)
    tiles, flips = Views("", 1, tile=512), Views("h", 1)
    print_header("32 classes", "growth of the peak", "time")
    print_row("10,000×10,000 in 512 px tiles", *apart(growth, folder / "large.jpg", 1, views=tiles))
    print_row("the same, two folds with flips", *apart(growth, folder / "large.jpg", 2, views=Views("h", 1, tile=512)))
    print_row("10,000 images of 192×256, whose masks take 469 MB", *apart(growth, folder / "many", 1, views=flips))
    for name, count in (("many", "10,000"), ("few", "1,000")):
        print_row(
            f"{count} with `save_to`", *apart(growth, folder / name, 1, views=flips, save_to=folder / f"{name}_masks")
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "memory"])
    only = parser.parse_args().only
    if only != "memory":
        print_header("work", "peer", "its time beyond the passes", "ours", "ratio", "whole call: its", "ours")
        for name, case in CASES.items():
            (peer, peer_total), (own, total) = (apart(overhead, caller, *case) * 1000 for caller in (theirs, ours))
            times = (
                f"{peer:,.1f} ms",
                f"{own:,.1f} ms",
                f"{peer / own:.1f}×",
                f"{peer_total:,.0f} ms",
                f"{total:,.0f} ms",
            )
            print_row(name, "MONAI" if case[2].tile else "ttach", *times)
        print(f"\nA ResNet-18 U-Net: ttach {apart(unet_seconds, False):.2f} s, ours {apart(unet_seconds, True):.2f} s")
    if only != "time":
        with tempfile.TemporaryDirectory() as folder:
            print_memory(Path(folder))


if __name__ == "__main__":
    main()
