"""Painted L shapes, which no flip or turn leaves alone, and a model that reads them with their masks."""

import json

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from scenes import CLASSES, Reader, read_rectangles

from fastai_ensemble import DetectionDataLoaders


def outline(x1, y1, x2, y2):
    """The arms are a third of the width and half of the height thick."""
    x, y = x1 + (x2 - x1) // 3, y2 - (y2 - y1) // 2
    return [x1, y1, x, y1, x, y, x2, y, x2, y2, x1, y2]


def ell(size, box):
    x1, y1, x, _, _, y, x2, _, _, y2, _, _ = outline(*box)
    mask = np.zeros(size[::-1], bool)
    mask[y1:y2, x1:x] = mask[y:y2, x1:x2] = True
    return mask


ELLS = [
    ((400, 250), {"red": (8, 20, 158, 140), "green": (230, 90, 392, 240)}),
    ((230, 380), {"blue": (50, 130, 200, 330)}),
    ((300, 200), {}),
]


def paint_ells(size, boxes):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for name, box in boxes.items():
        pixels[ell(size, box), 2 - CLASSES.index(name)] = 255
    return Image.fromarray(pixels)


def as_rle(size, box):
    encoded = coco_mask.encode(np.asfortranarray(ell(size, box), np.uint8))
    return {**encoded, "counts": encoded["counts"].decode()}


def as_plain_rle(size, box):
    edges = np.flatnonzero(np.diff(ell(size, box).ravel("F"), prepend=False))
    return {"size": size[::-1], "counts": np.diff(edges, prepend=0, append=size[0] * size[1]).tolist()}


def as_polygon(_, box):
    return [outline(*box)]


def ell_document(scenes=ELLS, encode=as_rle):
    found = [(image, size, *one) for image, (size, boxes) in enumerate(scenes) for one in boxes.items()]
    return {
        "images": [
            {"id": image, "file_name": f"{image}.png", "width": size[0], "height": size[1]}
            for image, (size, _) in enumerate(scenes)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": 1 + CLASSES.index(name),
                "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
                "area": int(ell(size, box).sum()),
                "iscrowd": 0,
                "segmentation": encode(size, box),
            }
            for number, (image, size, name, box) in enumerate(found, 1)
        ],
        "categories": [{"id": 1 + index, "name": name} for index, name in enumerate(CLASSES)],
    }


def ell_loaders(folder, scenes=ELLS, document=None, **kwargs):
    for image, scene in enumerate(scenes):
        paint_ells(*scene).save(folder / f"{image}.png")
    (folder / "instances.json").write_text(json.dumps(document or ell_document(scenes)))
    options = {"masks": True, "valid_pct": 1, "num_workers": 0, "bs": 2, "device": "cpu", **kwargs}
    return DetectionDataLoaders.from_coco(folder / "instances.json", **options)


class MaskReader(Reader):
    """`finish` turns its `[N, H, W]` soft masks into the output's."""

    def __init__(self, finish=lambda masks: masks[:, None], **kwargs):
        super().__init__(**kwargs)
        self.finish = finish

    def forward(self, images):
        super().forward(images)
        records = [read_rectangles(image) for image in images.as_subclass(torch.Tensor)]
        planes = (image.flip(0)[one["labels"] - 1].clamp(0, 1) for image, one in zip(images, records))
        return [record | {"masks": self.finish(own)} for record, own in zip(records, planes)]


def iou(one, other):
    one, other = np.asarray(one, bool), np.asarray(other, bool)
    return (one & other).sum() / (one | other).sum()


def assert_finds_ells(preds, scenes=ELLS, least=0.95):
    for found, (size, boxes) in zip(preds, scenes, strict=True):
        found = found.filter(0.3)
        assert sorted(found.names) == sorted(boxes) and found.masks.shape == (len(boxes), size[1], size[0])
        for name, mask in zip(found.names, found.masks):
            assert iou(mask, ell(size, boxes[name])) > least
