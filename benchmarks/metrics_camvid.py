"""Train a U-Net on CamVid with `seg_metrics()`, and compare the eight values with scikit-learn's."""

import sys
from pathlib import Path

import numpy as np
from common import data_folder, pretrained_resnet, print_header, print_row
from fastai.vision.all import (
    DataBlock,
    FuncSplitter,
    ImageBlock,
    MaskBlock,
    Resize,
    get_image_files,
    set_seed,
    unet_learner,
)

from fastai_ensemble import seg_metrics

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracles import sklearn_scores


def main():
    set_seed(0)
    path = data_folder("camvid")
    codes, valid = (path / "codes.txt").read_text().split(), (path / "valid.txt").read_text().split()
    block = DataBlock(
        (ImageBlock, MaskBlock(codes)),
        get_y=lambda file: path / "labels" / f"{file.stem}_P.png",
        splitter=FuncSplitter(lambda file: file.name in valid),
        item_tfms=Resize((180, 240), "squish"),
    )
    dls = block.dataloaders(get_image_files(path / "images"), bs=4)
    learn = unet_learner(dls, lambda **_: pretrained_resnet(18), metrics=seg_metrics(), cut=-2)
    learn.fit_one_cycle(2, 1e-3)

    rows = []
    for bs in (1, 4, 25):
        loader = dls.valid.new(bs=bs)
        logits, masks = learn.get_preds(dl=loader, act=lambda logits: logits)
        ours, theirs = learn.validate(dl=loader)[1:], sklearn_scores(logits.argmax(1), masks, [codes.index("Void")])
        rows.append([bs, *(f"{value:.6f}" for value in ours), f"{np.abs(np.subtract(list(ours), theirs)).max():.0e}"])
    print_header("batch size", *(metric.name for metric in learn.metrics), "largest difference from scikit-learn")
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
