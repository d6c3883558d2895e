"""`DataLoaders` for detection, from annotation files."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IntToFloatTensor, RandomSplitter
from fastai.vision.data import BBoxBlock, BBoxLblBlock
from fastcore.meta import delegates
from fasttransform import Transform

from ..detections import BACKGROUND, DetectionSet
from ..formats.coco import read_coco
from ..formats.voc import read_voc
from .annotations import as_truth
from .internals import replace_steps
from .transforms import Annotations, GetBoxes, GetNames, ResizeShorter, load_upright, pad_samples

PathLike = str | os.PathLike[str]
Transforms: TypeAlias = Transform | Sequence[Transform] | None


def _without_annotations(step: Transform) -> Transform:
    return type(step)(Annotations(step.annotations.truth[:0])) if isinstance(step, GetBoxes) else step


class DetectionDataLoaders(DataLoaders):
    """`DataLoaders` of images, boxes and labels. The items are the image files, and label 0 is the background."""

    @classmethod
    @delegates(DataLoaders.from_dblock, but=["bs"])
    def from_detections(
        cls,
        truth: DetectionSet,
        valid_pct: float = 0.2,
        seed: int | None = None,
        splitter: Callable[[list[Path]], Iterable[Iterable[int]]] | None = None,
        item_tfms: Transforms = None,
        batch_tfms: Transforms = None,
        bs: int = 8,
        **kwargs: Any,
    ) -> Self:
        """Create from true boxes whose `items` are image files, in the pixels of the upright images.

        Args:
            truth: The boxes, with `items` and a `vocab`.
            valid_pct: The share of images, drawn at random, for validation. 1 makes a loader for scoring only.
            seed: The seed of that draw.
            splitter: A fastai splitter of the image files, in place of the draw.
            item_tfms: By default images keep their aspect, shrink to 800×1333 if larger, and are padded in a batch.
            batch_tfms: For `aug_transforms`, pass `pad_mode='zeros'`: a reflection paints objects without boxes.
            bs: The batch size.
            kwargs: Passed to `DataBlock.dataloaders`.
        """
        if not truth.items or not truth.vocab:
            raise ValueError("the data set has no images or no classes; `truth` needs both `items` and a `vocab`")
        if not 0 <= valid_pct <= 1:
            raise ValueError(f"`valid_pct` is {valid_pct}; pass a share from 0 to 1")
        files = [Path(str(item)) for item in truth.items]
        names = [name for name in truth.vocab if name != BACKGROUND]
        truth = truth.with_vocab([BACKGROUND, *names])
        annotations = Annotations(truth.with_catalog(replace(truth.catalog, items=[*files], known_labels=None)))
        train, valid = map(list, splitter(files) if splitter else map(sorted, RandomSplitter(valid_pct, seed)(files)))
        block = DataBlock(
            blocks=(TransformBlock(load_upright, batch_tfms=IntToFloatTensor), BBoxBlock, BBoxLblBlock(names)),
            n_inp=1,
            get_y=[GetBoxes(annotations), GetNames(annotations)],
            splitter=lambda _: (train or valid, valid),  # fastai sets its transforms up on a training image.
            item_tfms=ResizeShorter(enlarge=False) if item_tfms is None else item_tfms,
            batch_tfms=batch_tfms,
        )
        options = {"before_batch": pad_samples, "drop_last": len(train) >= bs, **kwargs}
        dls = block.dataloaders(files, bs=bs, **options)
        train_dl = dls.train if train else dls.train.new(dls.train_ds.new_empty())
        return cls(train_dl, dls.valid, path=dls.path, device=dls.device)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_coco(cls, json_file: PathLike, image_folder: PathLike, **kwargs: Any) -> Self:
        """Create from a COCO annotation file and the folder that its `file_name`s are in.

        Images without boxes are kept. Crowd boxes are left out of training and known to `mean_ap`.
        See `from_detections` for the other arguments.
        """
        return cls.from_detections(as_truth(read_coco(Path(json_file), Path(image_folder))), **kwargs)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_voc(cls, xml_folder: PathLike, image_folder: PathLike, **kwargs: Any) -> Self:
        """Create from a folder of Pascal VOC files and the folder of their images.

        Files without objects are kept, and `difficult` objects count as any other.
        See `from_detections` for the other arguments.
        """
        return cls.from_detections(as_truth(read_voc(Path(xml_folder), Path(image_folder))), **kwargs)

    def new_empty(self) -> Self:
        """The same transforms with no items and no annotations, so that an exported learner holds no data."""
        empty = super().new_empty()
        for loader in empty.loaders:
            replace_steps(loader.dataset, _without_annotations)
        return empty
