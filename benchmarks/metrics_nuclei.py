"""Train a U-Net on the nuclei straight from their 0/255 files, and compare its per-image Dice with MONAI's."""

import argparse

import matplotlib.pyplot as plt
from common import data_folder, pretrained_resnet, print_header, print_row
from fastai.vision.all import DataBlock, ImageBlock, RandomSplitter, Resize, get_image_files, set_seed, unet_learner
from monai_peer import DiceMetric

from fastai_ensemble import ClassMaskBlock, MeanDice, SegmentationReport


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--figures", help="a prefix for the files of the report's plots")
    args = parser.parse_args()
    set_seed(0)
    path = data_folder("nuclei")
    block = DataBlock(
        (ImageBlock, ClassMaskBlock(["background", "nucleus"])),
        get_y=lambda file: path / "masks" / f"{file.stem}.png",
        splitter=RandomSplitter(0.25, seed=0),
        item_tfms=Resize(128, "squish"),
    )
    dls = block.dataloaders(get_image_files(path / "images").sorted(), bs=8)
    dice = MeanDice(exclude="background", per_image=True, empty=1.0)
    learn = unet_learner(dls, lambda **_: pretrained_resnet(18), metrics=dice, cut=-2)
    learn.fit_one_cycle(args.epochs, 1e-3)

    rows = []
    for bs in (1, 8, 48):
        loader = dls.valid.new(bs=bs)
        _, masks, decoded = learn.get_preds(dl=loader, with_decoded=True)
        peer = DiceMetric(include_background=False, ignore_empty=False, num_classes=2)
        peer(decoded[:, None], masks[:, None])
        ours, theirs = learn.validate(dl=loader)[1], float(peer.aggregate())
        rows.append([bs, f"{ours:.7f}", f"{theirs:.7f}", f"{abs(ours - theirs):.0e}"])
    report = SegmentationReport.from_learner(learn)
    print_header("batch size", "per-image Dice", "MONAI", "difference")
    for row in rows:
        print_row(*row)
    print(f"\n{report}")
    if args.figures:
        report.plot_worst(4)
        plt.savefig(f"{args.figures}worst.png")
        report.plot_thresholds().figure.savefig(f"{args.figures}thresholds.png")


if __name__ == "__main__":
    main()
