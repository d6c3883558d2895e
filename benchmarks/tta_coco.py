"""Score a pretrained transformers detector on a COCO-format folder: plain, with a flip, and with the default views."""

import argparse
from pathlib import Path

from common import print_header, print_row
from transformers import AutoModelForObjectDetection

from fastai_ensemble import DetectionDataLoaders, ResizeShorter, Views, detection_learner, fuse, mean_ap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--annotations", default="instances.json", help="within the folder")
    parser.add_argument("--images", default="images", help="within the folder")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--size", type=int, default=800, help="the shorter side")
    parser.add_argument("--max-size", type=int, default=1333, help="a limit on the longer side")
    args = parser.parse_args()

    dls = DetectionDataLoaders.from_coco(
        args.folder / args.annotations,
        args.folder / args.images,
        valid_pct=1,
        item_tfms=ResizeShorter(args.size, args.max_size),
        bs=1,
    )
    learn = detection_learner(dls, AutoModelForObjectDetection.from_pretrained(args.model))
    flipped, targs = learn.tta_wbf(views=Views(scales=(1,)))
    sources, _ = learn.tta_preds()
    plain = next(source for source, view in zip(sources, Views()) if view.scale == 1 and not view.flip)

    print_header(f"{len(targs)} images", "mAP", "gain")
    base = 100 * mean_ap(plain, targs).map
    for name, preds in {"one view": plain, "with a flip": flipped, "default views": fuse(sources)}.items():
        score = 100 * mean_ap(preds, targs).map
        print_row(name, f"{score:.2f}", f"{score - base:+.2f}")


if __name__ == "__main__":
    main()
