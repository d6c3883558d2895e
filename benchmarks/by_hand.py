"""The peer of `tta_wbf`: plain float32 passes in a loop, with the model's own pre- and post-processing."""

import warnings
from functools import cache

import numpy as np
import supervision
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

warnings.filterwarnings("ignore")  # supervision warns on every image.


@cache
def _processor(name):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name)


def _transformers_pass(model, images, scale):
    processor = _processor(model.name_or_path)
    size = {"shortest_edge": round(800 * scale), "longest_edge": round(1333 * scale)}
    output = model(**processor(images, size=size, return_tensors="pt"))
    return processor.post_process_object_detection(output, 0, [image.size[::-1] for image in images])


def _torchvision_pass(model, images, scale):
    transform = model.transform
    limits = transform.min_size, transform.max_size
    transform.min_size, transform.max_size = (round(limits[0][-1] * scale),), round(limits[1] * scale)
    try:
        return model([to_tensor(image) for image in images])
    finally:
        transform.min_size, transform.max_size = limits


@torch.inference_mode()
def detect(model, images, scale=1):
    """A `supervision.Detections` for each PIL image, from one pass."""
    records = (_transformers_pass if hasattr(model, "config") else _torchvision_pass)(model, images, scale)
    return [
        supervision.Detections(one["boxes"].numpy(), confidence=one["scores"].numpy(), class_id=one["labels"].numpy())
        for one in records
    ]


def tta(model, files, scales, batch_size):
    """Each file plain and mirrored at each scale, fused by supervision. A batch holds images of one size."""
    fused, n_files = [], max(1, batch_size // 2)
    for first in range(0, len(files), n_files):
        images = [Image.open(file).convert("RGB") for file in files[first : first + n_files]]
        both = [one for image in images for one in (image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))]
        found = [
            [
                one
                for start in range(0, len(both), batch_size)
                for one in detect(model, both[start : start + batch_size], scale)
            ]
            for scale in scales
        ]
        for place, image in enumerate(images):
            for own in found:
                boxes = own[2 * place + 1].xyxy
                boxes[:, [0, 2]] = np.float32(image.width) - boxes[:, [2, 0]]
            fused.append(supervision.Detections.fuse(*(own[2 * place + side] for own in found for side in (0, 1))))
    return fused
