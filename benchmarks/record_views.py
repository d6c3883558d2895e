"""Record what a detector finds in each view, in the format that `recorded.py` reads."""

import argparse
from pathlib import Path

import detectors
import numpy as np
from PIL import Image
from recorded import tile_region, truth

from fastai_ensemble import SingleView

_SCALED = [(scale, flip) for scale in (0.8, 1.2) for flip in ("", "h")]
_BCCD_VIEWS = [(1, flip) for flip in ("", "h", "v", "hv")] + [(400 / 480, ""), (400 / 480, "h"), *_SCALED[2:]]
RECORDINGS = {
    "detr_coco": (detectors.detr, 800, [(1, ""), (1, "h"), *_SCALED]),
    "frcnn_bccd": (detectors.faster_rcnn, 480, _BCCD_VIEWS),
    "retinanet_bccd": (detectors.retinanet, 480, _BCCD_VIEWS),
}


def as_rows(preds, targs, shifts):
    """`image_id, x1, y1, x2, y2, score, category_id` for each box, whose image is moved by one of `shifts`."""
    images, (boxes, scores, labels, _) = preds.image_of_each_box(), preds.with_vocab(targs.vocab).columns
    ids, categories = np.array(targs.catalog.image_ids), np.array([0, *targs.catalog.category_ids[1:]])
    return np.column_stack([ids[images], boxes + np.tile(shifts, 2)[images], scores, categories[labels]]).astype("f4")


def record(name, n_images):
    make_learner, side, views = RECORDINGS[name]
    learn, targs, rows = make_learner(), truth(name)[:n_images], {}
    for scale, flip in views:  # One at a time, which gives the model's own boxes and no runners-up.
        (preds,), _ = learn.tta_preds(items=targs.items, views=[SingleView(flip, scale)])
        rows[f"{round(side * scale)}_{flip or 'id'}"] = as_rows(preds, targs, np.zeros((len(targs), 2)))
    for tile in [f"tile{corner}" for corner in range(4) if name == "detr_coco"]:
        regions = np.array([tile_region(tile, size) for size in targs.catalog.sizes])
        crops = [Image.open(file).crop(region.tolist()) for file, region in zip(targs.items, regions)]
        rows[tile] = as_rows(learn.get_preds(items=crops)[0], targs, regions[:, :2])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the .npz files")
    parser.add_argument("names", nargs="*", default=list(RECORDINGS), help=f"some of {list(RECORDINGS)}")
    parser.add_argument("--images", type=int, help="record only the first so many")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        np.savez_compressed(args.folder / f"{name}.npz", **record(name, args.images))


if __name__ == "__main__":
    main()
