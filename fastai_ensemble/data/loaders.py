"""`DataLoaders` for detection, from annotation files."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IntToFloatTensor, MultiCategorize, RandomSplitter
from fastai.vision.data import BBoxBlock
from fastcore.foundation import L
from fastcore.meta import delegates
from fasttransform import Transform

from ..detections import BACKGROUND, DetectionSet
from ..detections.catalog import Catalog
from ..detections.turns import Frame
from ..formats.coco import read_coco
from ..formats.depth import PixelRange, as_pixel_range
from ..formats.images import Header
from ..formats.voc import read_voc
from .annotations import as_set, check_truth
from .fitting import without_reflection
from .frames import header_of, in_upright_frame
from .internals import cast_targets
from .reading import ReadImage, usual_ranges
from .transforms import AnnotatedColumn, Annotations, BoxLabeler, DefaultSize, GetBoxes, GetNames, pad_samples

PathLike = str | os.PathLike[str]
Transforms: TypeAlias = Transform | Sequence[Transform] | None


def _check_repeats(truth: DetectionSet, files: list[Path]) -> None:
    """A file may stand twice, to be drawn more often, but a loader knows one set of boxes for it."""
    first_of_file: dict[Path, int] = {}
    for image, file in enumerate(files):
        if (first := first_of_file.setdefault(file, image)) != image and truth[first] != truth[image]:
            raise ValueError(f"images {first} and {image} are both {file}, with different boxes; join them in one")


def _random_split(files: list[Path], valid_pct: float, seed: int | None) -> tuple[list[int], list[int]]:
    """A file that stands twice is on one side only, and in validation once."""
    position_of_file = {file: position for position, file in reversed(list(enumerate(files)))}
    firsts = sorted(position_of_file.values())
    valid = sorted(firsts[drawn] for drawn in RandomSplitter(valid_pct, seed)(firsts)[1])
    held_out = {files[position] for position in valid}
    return [position for position, file in enumerate(files) if file not in held_out], valid


def _as_annotations(truth: DetectionSet, files: list[Path], headers: list[Header], frame: Frame | None) -> Annotations:
    """`truth` checked, upright, without scores, and with the background first in its vocab."""
    _check_repeats(truth, files)
    vocab = [BACKGROUND, *(name for name in truth.vocab or () if name != BACKGROUND)]
    truth = in_upright_frame(truth.with_vocab(vocab), files, headers, frame)
    check_truth(truth)
    catalog = Catalog(
        truth.catalog.sizes,
        [*files],
        truth.catalog.image_ids,
        vocab,
        truth.catalog.category_ids,
        turns=truth.catalog.turns,
    )
    return Annotations(DetectionSet.wrap(truth.columns._replace(scores=None), truth.offsets, catalog))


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
        *,
        frame: Frame | None = None,
        pixel_range: PixelRange | None = None,
        **kwargs: Any,
    ) -> Self:
        """Create from true boxes whose `items` are image files.

        Args:
            truth: The boxes in pixels, with `items` and a `vocab`. For predictions, see `DetectionSet.as_truth`.
            valid_pct: The share of images, drawn at random, for validation. 1 makes a loader for scoring only.
            seed: The seed of that draw.
            splitter: A fastai splitter of the image files, in place of the draw.
            item_tfms: Unless these or `batch_tfms` resize, a `detection_learner` gives its model the size that it was
                built for. For any other model, images shrink to 800×1333 if larger. A batch is padded.
            batch_tfms: Such as `aug_transforms()`. They pad with black, since a reflection paints unboxed objects.
            bs: The batch size.
            frame: Whether the boxes of turned photos were drawn on the `'upright'` picture or on the `'stored'` pixels.
                By default, what their stated sizes show, or else upright.
            pixel_range: The values that are black and white in images of more than 8 bits, such as `(0, 4095)`.
            kwargs: Passed to `DataBlock.dataloaders`.
        """
        if not truth.items or not truth.vocab:
            raise ValueError("the data set has no images or no classes; `truth` needs both `items` and a `vocab`")
        if not 0 <= valid_pct <= 1:
            raise ValueError(f"`valid_pct` is {valid_pct}; pass a share from 0 to 1")
        found, pixel_range = truth.catalog.image_files() or [None], as_pixel_range(pixel_range)
        files = [Path(file) for file in found if file is not None]
        if len(files) != len(found):
            raise TypeError("the `items` of `truth` must be image files")
        headers = [header_of(file) for file in files]
        annotations = _as_annotations(truth, files, headers, frame)
        deep_files = [file for file, header in zip(files, headers) if header.is_deep]
        read = ReadImage(pixel_range, {} if pixel_range else usual_ranges(deep_files))
        names = (annotations.truth.vocab or [])[1:]
        train, valid = map(list, splitter(files)) if splitter else _random_split(files, valid_pct, seed)
        labels = TransformBlock(MultiCategorize(names, add_na=True), item_tfms=BoxLabeler)
        block = DataBlock(
            blocks=(TransformBlock(read, batch_tfms=IntToFloatTensor), BBoxBlock, labels),
            n_inp=1,
            get_y=[GetBoxes(annotations), GetNames(annotations)],
            splitter=lambda _: (train or valid, valid),  # fastai sets its transforms up on a training image.
            item_tfms=DefaultSize() if item_tfms is None else L(item_tfms).map(without_reflection),
            batch_tfms=L(batch_tfms).map(without_reflection),
        )
        options = {"before_batch": pad_samples, "drop_last": len(train) >= bs, **kwargs}
        dls = block.dataloaders(files, bs=bs, **options)
        for loader in dls.loaders:
            cast_targets(loader.dataset, AnnotatedColumn)
        train_dl = dls.train if train else dls.train.new(dls.train_ds.new_empty())
        return cls(train_dl, dls.valid, path=dls.path, device=dls.device)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_coco(cls, json_file: PathLike, image_folder: PathLike, **kwargs: Any) -> Self:
        """Create from a COCO annotation file and the folder that its `file_name`s are in.

        Images without boxes are kept. Crowd boxes are left out of training and known to `mean_ap`.
        See `from_detections` for the other arguments.
        """
        return cls.from_detections(as_set(read_coco(Path(json_file), Path(image_folder))), **kwargs)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_voc(cls, xml_folder: PathLike, image_folder: PathLike, **kwargs: Any) -> Self:
        """Create from a folder of Pascal VOC files and the folder of their images, each with its subfolders.

        Files without objects are kept, and `difficult` objects count as any other.
        See `from_detections` for the other arguments.
        """
        return cls.from_detections(as_set(read_voc(Path(xml_folder), Path(image_folder))), **kwargs)
