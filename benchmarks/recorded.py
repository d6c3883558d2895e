"""The recorded predictions of three detectors, as the eight cases that fusion is scored on."""

from functools import cache

import numpy as np
from common import data_folder

from fastai_ensemble import Detections, DetectionSet
from fastai_ensemble.data.annotations import as_set
from fastai_ensemble.formats.coco import read_coco

_BCCD = ("bccd", "instances_eval.json", "JPEGImages")
_TRUTH = {"detr_coco": ("coco_val", "instances.json", "images"), "frcnn_bccd": _BCCD, "retinanet_bccd": _BCCD}


def _views(model, sides, flips):
    return [(model, f"{side}_{flip}") for side in sides for flip in flips]


_FLIP, _FOUR = ("id", "h"), ("id", "h", "v", "hv")
# The first source of a case is the single view that gains are measured from.
CASES = {
    "DETR, flip": _views("detr_coco", [800], _FLIP),
    "DETR, 3 scales × flip": _views("detr_coco", [800, 640, 960], _FLIP),
    "Faster R-CNN, flip": _views("frcnn_bccd", [480], _FLIP),
    "Faster R-CNN, 3 scales × flip": _views("frcnn_bccd", [480, 400, 576], _FLIP),
    "RetinaNet, flip": _views("retinanet_bccd", [480], _FLIP),
    "RetinaNet, 3 scales × flip": _views("retinanet_bccd", [480, 400, 576], _FLIP),
    "2 models": [("frcnn_bccd", "480_id"), ("retinanet_bccd", "480_id")],
    "2 models × 4 flips": _views("frcnn_bccd", [480], _FOUR) + _views("retinanet_bccd", [480], _FOUR),
}
TILES = [("detr_coco", view) for view in ("800_id", "tile0", "tile1", "tile2", "tile3")]


@cache
def truth(model):
    name, annotations, images = _TRUTH[model]
    return as_set(read_coco(data_folder(name) / annotations, data_folder(name) / images))


def tile_region(view, size):
    if not view.startswith("tile"):
        return None
    width, height, corner = int(0.6 * size[0]), int(0.6 * size[1]), int(view[-1])
    left, top = (size[0] - width) * (corner % 2), (size[1] - height) * (corner // 2)
    return [left, top, left + width, top + height]


@cache
def source(model, view):
    rows, targs = np.load(data_folder("recorded") / f"{model}.npz")[view], truth(model)
    label_of_id = {category: label for label, category in enumerate(targs.catalog.category_ids)}
    rows = rows[np.isin(rows[:, 6], targs.catalog.category_ids[1:])]
    images = []
    for image_id, size in zip(targs.catalog.image_ids, targs.catalog.sizes):
        own = rows[rows[:, 0] == image_id]
        labels = [label_of_id[int(category)] for category in own[:, 6]]
        images.append(Detections(own[:, 1:5], own[:, 5], labels, size, tile_region(view, size)))
    return DetectionSet(images, targs.items, targs.vocab)


def load(views):
    """`(sources, targs)` for one of `CASES`, or `TILES`."""
    return [source(*view) for view in views], truth(views[0][0])
