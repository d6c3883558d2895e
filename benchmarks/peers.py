"""The peers' fusion, each called image by image on input prepared in its own format."""

import warnings

import ensemble_boxes
import numpy as np
import supervision
import torch
from torchvision.ops import batched_nms

from fastai_ensemble import Detections, DetectionSet

warnings.filterwarnings("ignore")  # Both peers warn on every image.


def as_lists(sources):
    """For each image, the boxes (as shares of the image), scores and labels of every source."""
    return [
        (
            [np.clip(one.boxes.numpy() / np.float32(one.size * 2), 0, 1) for one in image],
            [one.scores.numpy() for one in image],
            [one.labels.numpy() for one in image],
        )
        for image in zip(*sources)
    ]


def as_supervision(sources):
    def convert(one):
        return supervision.Detections(one.boxes.numpy(), confidence=one.scores.numpy(), class_id=one.labels.numpy())

    return [[convert(one) for one in image] for image in zip(*sources)]


def as_tensors(sources):
    fields = ("boxes", "scores", "labels")
    return [[torch.cat([getattr(one, field) for one in image]) for field in fields] for image in zip(*sources)]


def ensemble_boxes_wbf(sources):
    fused = (ensemble_boxes.weighted_boxes_fusion(*lists) for lists in as_lists(sources))
    return DetectionSet(
        Detections(boxes * (one.size * 2), scores.clip(0, 1), labels)
        for (boxes, scores, labels), one in zip(fused, sources[0])
    )


def supervision_wbf(sources):
    fused = (supervision.Detections.fuse(*image) for image in as_supervision(sources))
    return DetectionSet(Detections(one.xyxy, one.confidence.clip(0, 1), one.class_id) for one in fused)


def torchvision_nms(sources):
    return DetectionSet(Detections(*image)[batched_nms(*image, 0.7)] for image in as_tensors(sources))
