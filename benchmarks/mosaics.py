"""Large images with small objects: 3×3 mosaics of the COCO images."""

import numpy as np
from common import CACHE
from PIL import Image
from recorded import truth

from fastai_ensemble import Detections, DetectionSet

CELL, SIDE = np.array([640, 480]), 3


def _mosaic(targs, file):
    """Each image is stretched to fill its cell."""
    canvas, boxes = Image.new("RGB", tuple(CELL * SIDE)), []
    for place, (item, found) in enumerate(zip(targs.items, targs)):
        corner = CELL * (place % SIDE, place // SIDE)
        canvas.paste(Image.open(item).convert("RGB").resize(tuple(CELL), Image.Resampling.LANCZOS), tuple(corner))
        boxes.append(found.boxes.numpy() * np.tile(CELL / found.size, 2) + np.tile(corner, 2))
    canvas.save(file, quality=95)
    return Detections(np.vstack(boxes), None, targs.columns.labels, canvas.size, crowd=targs.columns.crowd)


def mosaics():
    """Their truth, with their files as its items."""
    targs, n_cells = truth("detr_coco"), SIDE**2
    (CACHE / "mosaics").mkdir(parents=True, exist_ok=True)
    files = [CACHE / f"mosaics/{index}.jpg" for index in range(len(targs) // n_cells)]
    truths = [_mosaic(targs[index * n_cells : (index + 1) * n_cells], file) for index, file in enumerate(files)]
    return DetectionSet(truths, files, targs.vocab)
