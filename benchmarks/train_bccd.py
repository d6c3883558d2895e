"""Train a torchvision detector on BCCD through `detection_learner`, and score it without and with `tta_wbf`."""

import argparse

from common import print_header, print_row
from detectors import bccd_loaders, small_fcos
from fastai.vision.all import set_seed

from fastai_ensemble import MeanAP, detection_learner, mean_ap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--export", help="a file for the trained learner")
    args = parser.parse_args()

    set_seed(0)
    dls = bccd_loaders()
    learn = detection_learner(dls, small_fcos(len(dls.vocab)), wd=0.05)
    learn.fine_tune(args.epochs, 1e-3, lr_mult=3)
    if args.export:
        learn.export(args.export)

    learn.metrics = MeanAP()
    plain, fused = mean_ap(*learn.get_preds()), mean_ap(*learn.tta_wbf())
    print_header(f"{len(dls.valid_ds)} images", "mAP", "AP50", "AP75")
    for name, result in (("get_preds", plain), ("tta_wbf", fused)):
        print_row(name, *(f"{100 * figure:.2f}" for figure in (result.map, result.ap50, result.ap75)))


if __name__ == "__main__":
    main()
