"""Score a pretrained transformers detector on a COCO-format folder: plain, with a flip, and with the default views."""

import argparse
from pathlib import Path

from common import print_header, print_row
from transformers import AutoModelForObjectDetection

from fastai_ensemble import DetectionDataLoaders, detection_learner, fuse, mean_ap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--annotations", default="instances.json", help="within the folder")
    parser.add_argument("--images", default="images", help="within the folder")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    args = parser.parse_args()

    dls = DetectionDataLoaders.from_coco(args.folder / args.annotations, args.folder / args.images, valid_pct=1, bs=1)
    learn = detection_learner(dls, AutoModelForObjectDetection.from_pretrained(args.model))
    sources, targs = learn.tta_preds()
    unscaled = [source for source in sources if source.view.scale == 1]
    plain, flipped = learn.get_preds()[0], fuse(unscaled)

    print_header(f"{len(targs)} images", "mAP", "gain")
    base = 100 * mean_ap(plain, targs).map
    for name, preds in {"one view": plain, "with a flip": flipped, "default views": fuse(sources)}.items():
        score = 100 * mean_ap(preds, targs).map
        print_row(name, f"{score:.2f}", f"{score - base:+.2f}")


if __name__ == "__main__":
    main()
