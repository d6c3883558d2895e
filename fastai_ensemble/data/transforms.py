"""The fastai transforms of `DetectionDataLoaders`. Exported learners refer to them by these names."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fastai.data.core import TfmdLists
from fastai.data.transforms import ToTensor
from fastai.torch_core import TensorImage, TensorMask, TensorMultiCategory
from fastai.vision.core import BBoxLabeler, PILImage, PILMask, TensorBBox
from fasttransform import DisplayedTransform, Transform
from PIL import Image

from ..adapters.sizing import Sizing
from ..detections import Detections, DetectionSet
from ..formats.ids import number_key
from ..formats.paths import File
from ..geometry import Size
from .instances import as_layers, as_regions
from .internals import replace_steps
from .reading import as_pil_image


def load_upright(item: Path | str | torch.Tensor | np.ndarray | bytes | Image.Image) -> PILImage:
    """What opens the images of a learner that 0.1.0 exported, which was trained on the top 8 of 16 bits."""
    return as_pil_image(item, lambda pixels: (0, 65535) if pixels.itemsize == 2 else (0, 255))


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
        resample = Image.Resampling.NEAREST if isinstance(image, PILMask) else Image.Resampling.BILINEAR
        return image if size == tuple(image.size) else image.resize(size, resample)

    def encodes(self, boxes: TensorBBox):  # type: ignore[no-untyped-def, no-redef]  # noqa: F811
        return TensorBBox(boxes.clone(), img_size=self._fit(boxes.img_size))


class DefaultSize(ResizeShorter):
    """Stands where the user chose no size. It only shrinks large images, and a model's own size takes its place."""

    def __init__(self, size: int = 800, max_size: int = 1333) -> None:
        super().__init__(size, max_size, enlarge=False)


class ResizeForModel(Transform):
    """Resize an image by a model's own rule. Boxes are shares of the image by then, and so stay right."""

    order = ToTensor.order + 1

    def __init__(self, sizing: Sizing) -> None:
        super().__init__()
        self.sizing = sizing

    def encodes(self, image: TensorImage):  # type: ignore[no-untyped-def]
        return self.sizing.resize(image.as_subclass(torch.Tensor)[None])[0].as_subclass(type(image))


class MaskBookkeeping(Transform):
    """The base of our transforms that touch only masks, and change none that was not padded."""


def _inode(file: File) -> tuple[int, int] | None:
    """What all the paths and links to one file have in common, where its file system tells."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


class Annotations:
    """The truth of a data set, by image file."""

    def __init__(self, truth: DetectionSet) -> None:
        self.truth = truth
        self._position = {item: position for position, item in enumerate(truth.items or ())}

    @cached_property
    def _files_of_inode(self) -> dict[tuple[int, int] | None, list[Path]]:
        files: dict[tuple[int, int] | None, list[Path]] = {}
        for file in map(Path, map(str, self._position)):
            files.setdefault(_inode(file), []).append(file)
        return files

    @cached_property
    def taken_ids(self) -> frozenset[str]:
        """The `number_key` of each image's id."""
        return frozenset(map(number_key, self.truth.catalog.image_ids or ()))

    def find(self, item: object) -> int | None:
        """The position of an image file, however its path is spelled, or `None` if it is not among these."""
        if not isinstance(item, str | os.PathLike):
            return None
        if (position := self._position.get(Path(item))) is not None or (inode := _inode(item)) is None:
            return position
        # A deleted file's inode is used again, and duplicates may be links to one.
        twins = [file for file in self._files_of_inode.get(inode, ()) if _inode(file) == inode]
        return self._position[min(twins, key=lambda file: file.name != Path(item).name)] if twins else None

    def position(self, item: object) -> int:
        position = self.find(item)
        if position is None:
            raise ValueError(f"{item} is not among the annotated images; leave out `with_labels` for new ones")
        return position

    def emptied(self) -> Annotations:
        """The classes and their ids alone."""
        return Annotations(DetectionSet([], [], self.truth.vocab, category_ids=self.truth.catalog.category_ids))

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


class GetMasks(GetBoxes):
    """From an image file to the masks of its boxes, as `as_regions` gives them."""

    def encodes(self, item):  # type: ignore[no-untyped-def]
        return as_regions(self.annotations.objects(item))


class AnnotatedColumn(TfmdLists):
    """A data set's boxes, names or masks. Its empty copy, which is all that an export holds, has no annotations."""

    def new_empty(self) -> TfmdLists:
        empty = super().new_empty()
        replace_steps(
            empty, lambda step: type(step)(step.annotations.emptied()) if isinstance(step, GetBoxes) else step
        )
        return empty


class BoxLabeler(BBoxLabeler):
    """fastai's own, which keeps the last boxes that it showed, but does not store them."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "bbox": None, "lbls": None}


def stretch_samples(samples: list) -> list:
    """Stretch images to the largest, for a batch that is resized as one: padding would shrink the smaller ones more."""
    width, height = (max(sample[0].shape[axis] for sample in samples) for axis in (-1, -2))
    stretch = ResizeForModel(Sizing("squish", (width, height)))
    return [(stretch(image), *target) for image, *target in samples]


def pad_samples(samples: list) -> list:  # fastai dispatches on these annotations, and takes plain classes only.
    """Make samples stackable: pad images with black at the right and bottom, and boxes with rows of label 0.

    Unlike fastai's `bb_pad`, it takes images of any size, images without boxes, samples without labels, and masks.
    """
    width, height = (max(sample[0].shape[axis] for sample in samples) for axis in (-1, -2))
    n_rows = max(1, *(len(sample[1]) if len(sample) > 1 else 0 for sample in samples))
    n_layers = max((sample[3][1].shape[1] for sample in samples if len(sample) > 3), default=0)
    padded = []
    for image, *target in samples:
        own_height, own_width = image.shape[-2:]
        if any(margins := (0, width - own_width, 0, height - own_height)):
            image = F.pad(image, margins)
        if target:
            corners = target[0].as_subclass(torch.Tensor).view(-1, 2, 2).clamp(-1, 1)
            kept = (corners[:, 1] > corners[:, 0]).all(1)
            corners = (corners[kept] + 1) * torch.tensor([own_width / width, own_height / height]) - 1
            boxes = F.pad(corners.view(-1, 4), (0, 0, 0, n_rows - len(corners)))
            labels = F.pad(target[1].as_subclass(torch.Tensor)[kept].long(), (0, n_rows - len(corners)))
            layers = [as_layers(regions, rows_in, kept, (own_width, own_height)) for regions, rows_in in target[2:]]
            masks = (F.pad(one, (*margins, 0, n_layers - len(one))) for one in layers)
            target = [TensorBBox(boxes, img_size=(width, height)), TensorMultiCategory(labels), *map(TensorMask, masks)]
        padded.append((image, *target))
    return padded
