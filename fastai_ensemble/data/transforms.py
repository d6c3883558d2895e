"""The fastai transforms of `DetectionDataLoaders`. Exported learners refer to them by these names."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import PILImage, TensorBBox
from fasttransform import DisplayedTransform, Transform
from PIL import Image

from ..detections import Detections, DetectionSet
from ..formats.images import open_upright, upright_rgb
from ..geometry import Size
from .internals import fresh_header


def load_upright(item: Path | str | torch.Tensor | np.ndarray | bytes | Image.Image) -> PILImage:
    """`PILImage.create`, but always RGB, and turned as the EXIF orientation says."""
    if isinstance(item, Image.Image):
        item = item.copy()  # Loads a file that is only opened, and keeps fastai from changing the caller's class.
    image = open_upright(item) if isinstance(item, Path | str) else upright_rgb(PILImage.create(item))
    return PILImage(fresh_header(image))


class ResizeShorter(DisplayedTransform):
    """Resize an image so that its shorter side is `size`, keeping its aspect, with no crop and no padding.

    Args:
        size: The shorter side. Pretrained COCO detectors expect 800.
        max_size: A limit on the longer side, which wins over `size`.
        enlarge: Whether small images grow too.

    Images of different shapes then go in one batch only in `DetectionDataLoaders`, which pads them.
    """

    order = 2  # After `PointScaler`, where boxes are shares of the image and so stay right.

    def __init__(self, size: int = 800, max_size: int = 1333, enlarge: bool = True) -> None:
        super().__init__()
        self.size, self.max_size, self.enlarge = size, max_size, enlarge

    def _fit(self, size: Size) -> Size:
        zoom = min(self.size / min(size), self.max_size / max(size), np.inf if self.enlarge else 1)
        return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))

    def encodes(self, image: Image.Image):  # type: ignore[no-untyped-def]  # A return type would be cast to.
        size = self._fit(image.size)
        return image if size == tuple(image.size) else image.resize(size, Image.Resampling.BILINEAR)

    def encodes(self, boxes: TensorBBox):  # type: ignore[no-untyped-def, no-redef]  # noqa: F811
        return TensorBBox(boxes.clone(), img_size=self._fit(boxes.img_size))


class Annotations:
    """The truth of a data set, by image file."""

    def __init__(self, truth: DetectionSet) -> None:
        self.truth = truth
        self._position = {item: position for position, item in enumerate(truth.items or ())}

    def __contains__(self, item: object) -> bool:
        return isinstance(item, Path | str) and Path(item) in self._position

    def position(self, item: object) -> int:
        if not isinstance(item, Path | str) or item not in self:
            raise ValueError(f"{item} is not among the annotated images; leave out `with_labels` for new ones")
        return self._position[Path(item)]

    def objects(self, item: object) -> Detections:
        """The boxes to train on: a crowd is no object."""
        truth = self.truth[self.position(item)]
        return truth[~truth.crowd]


class GetBoxes(Transform):
    """From an image file to its boxes."""

    def __init__(self, annotations: Annotations) -> None:
        super().__init__()
        self.annotations = annotations

    def encodes(self, item):  # type: ignore[no-untyped-def]
        return self.annotations.objects(item).boxes.numpy()


class GetNames(GetBoxes):
    """From an image file to the class names of its boxes."""

    def encodes(self, item):  # type: ignore[no-untyped-def]
        return self.annotations.objects(item).names


def pad_samples(samples: list) -> list:  # fastai dispatches on these annotations, and takes plain classes only.
    """Make samples stackable: pad images with black at the right and bottom, and boxes with rows of label 0.

    Unlike fastai's `bb_pad`, it takes images of any size, images without boxes, and samples without labels.
    """
    width, height = (max(sample[0].shape[axis] for sample in samples) for axis in (-1, -2))
    n_rows = max(1, *(len(sample[1]) if len(sample) > 1 else 0 for sample in samples))
    padded = []
    for image, *target in samples:
        own_height, own_width = image.shape[-2:]
        if (own_width, own_height) != (width, height):
            image = F.pad(image, (0, width - own_width, 0, height - own_height))
        if target:
            corners = target[0].as_subclass(torch.Tensor).view(-1, 2, 2).clamp(-1, 1)
            kept = (corners[:, 1] > corners[:, 0]).all(1)
            corners = (corners[kept] + 1) * torch.tensor([own_width / width, own_height / height]) - 1
            boxes = F.pad(corners.view(-1, 4), (0, 0, 0, n_rows - len(corners)))
            labels = F.pad(target[1].as_subclass(torch.Tensor)[kept].long(), (0, n_rows - len(corners)))
            target = [TensorBBox(boxes, img_size=(width, height)), TensorMultiCategory(labels)]
        padded.append((image, *target))
    return padded
