"""`DataLoaders` for detection, from annotation files."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import torch
from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IntToFloatTensor, MultiCategorize
from fastai.vision.data import BBoxBlock
from fastcore.foundation import L
from fastcore.meta import delegates
from fasttransform import Transform
from PIL import Image

from ..adapters.classes import Classes, as_names
from ..detections import BACKGROUND, Detections, DetectionSet
from ..detections.catalog import Catalog
from ..detections.turns import Frame
from ..formats import tables
from ..formats.annotations import AnnotationFile
from ..formats.boxes import BoxFormat
from ..formats.coco import read_coco
from ..formats.coco_splits import read_coco_splits
from ..formats.csv_files import CsvFile
from ..formats.depth import PixelRange, as_pixel_range
from ..formats.images import Header
from ..formats.table_columns import Column, Stated
from ..formats.voc import read_voc
from ..formats.yolo import read_yolo
from .annotations import as_set, check_truth, warn_of_twins
from .fitting import fit_for_boxes
from .frames import header_of, in_upright_frame
from .internals import cast_targets
from .labelling import annotations_in
from .reading import ReadImage, usual_ranges
from .showing import DetectionDL
from .splits import Splitter, choose_splits
from .transforms import AnnotatedColumn, Annotations, BoxLabeler, DefaultSize, GetBoxes, GetMasks, GetNames, pad_samples

PathLike = str | os.PathLike[str]
type Transforms = Transform | Sequence[Transform] | None


def _check_repeats(truth: DetectionSet, files: list[Path]) -> None:
    """A file may stand twice, to be drawn more often, but a loader knows one set of boxes for it."""
    first_of_file: dict[Path, int] = {}
    for image, file in enumerate(files):
        if (first := first_of_file.setdefault(file, image)) != image and truth[first] != truth[image]:
            raise ValueError(f"images {first} and {image} are both {file}, with different boxes; join them in one")


def _files_of(truth: DetectionSet | AnnotationFile) -> list[Path]:
    if not isinstance(truth, DetectionSet | AnnotationFile):
        raise TypeError(f"`truth` is a {type(truth).__name__}; pass a `DetectionSet`")
    found = (
        truth.files if isinstance(truth, AnnotationFile) else truth.items and (truth.catalog.image_files() or [None])
    )
    if not found or not (truth.names if isinstance(truth, AnnotationFile) else truth.vocab):
        raise ValueError("the data set has no images or no classes; `truth` needs both `items` and a `vocab`")
    if any(file is None for file in found):
        raise TypeError("the `items` of `truth` must be image files")
    return [file if isinstance(file, Path) else Path(str(file)) for file in found]


def _as_annotations(truth: DetectionSet, files: list[Path], headers: list[Header], frame: Frame | None) -> Annotations:
    """`truth` checked, upright, without scores, and with the background first in its vocab."""
    _check_repeats(truth, files)
    vocab = [BACKGROUND, *(name for name in truth.vocab or () if name != BACKGROUND)]
    truth = in_upright_frame(truth.with_vocab(vocab), files, headers, frame)
    check_truth(truth)
    warn_of_twins(vocab)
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
    @delegates(DataBlock.dataloaders, but=["source", "bs"])
    def from_detections(
        cls,
        truth: DetectionSet | AnnotationFile,
        valid_pct: float | None = None,
        seed: int | None = None,
        splitter: Splitter | None = None,
        item_tfms: Transforms = None,
        batch_tfms: Transforms = None,
        bs: int = 8,
        *,
        frame: Frame | None = None,
        pixel_range: PixelRange | None = None,
        **kwargs: Any,
    ) -> Self:
        """Create from true boxes whose `items` are image files. If they have masks, so have the batches.

        Args:
            truth: The boxes in pixels, with `items` and a `vocab`. For predictions, see `DetectionSet.as_truth`.
            valid_pct: The share of images, drawn at random, for validation. 1 makes a loader for scoring only. By
                default a data set's own split is kept, or else 0.2 are drawn. Its test split is `dls[2]` either way.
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
        if valid_pct is not None and not 0 <= valid_pct <= 1:
            raise ValueError(f"`valid_pct` is {valid_pct}; pass a share from 0 to 1")
        files, pixel_range = _files_of(truth), as_pixel_range(pixel_range)
        headers, own_splits = [*map(header_of, files)], truth.splits if isinstance(truth, AnnotationFile) else {}
        if isinstance(truth, AnnotationFile):
            sizes = [header.stored_size if frame == "stored" else header.size for header in headers]
            truth = as_set(truth, sizes)
        annotations = _as_annotations(truth, files, headers, frame)
        deep_files = [file for file, header in zip(files, headers) if header.is_deep]
        read = ReadImage(pixel_range, {} if pixel_range else usual_ranges(deep_files))
        names = (annotations.truth.vocab or [])[1:]
        train, valid, *test = choose_splits(files, own_splits, valid_pct, seed, splitter)
        labels = TransformBlock(MultiCategorize(names, add_na=True), item_tfms=BoxLabeler)
        has_masks = annotations.truth.columns.masks is not None
        block = DataBlock(
            blocks=(
                TransformBlock(read, batch_tfms=IntToFloatTensor),
                BBoxBlock,
                labels,
                *[TransformBlock] * has_masks,
            ),
            dl_type=DetectionDL,
            n_inp=1,
            get_y=[GetBoxes(annotations), GetNames(annotations), *[GetMasks(annotations)] * has_masks],
            splitter=lambda _: (train or valid, valid, *test),  # fastai sets its transforms up on a training image.
            item_tfms=DefaultSize() if item_tfms is None else L(item_tfms).map(fit_for_boxes),
            batch_tfms=L(batch_tfms).map(fit_for_boxes),
        )
        options = {"before_batch": pad_samples, "drop_last": len(train) >= bs, **kwargs}
        dls = block.dataloaders(files, bs=bs, **options)
        for loader in dls.loaders:
            cast_targets(loader.dataset, AnnotatedColumn)
        train_dl = dls.train if train else dls.train.new(dls.train_ds.new_empty())
        return cls(train_dl, *dls.loaders[1:], path=dls.path, device=dls.device)

    def truth(self, ds_idx: int = 1) -> DetectionSet:
        """The true boxes of a loader's images in their own pixels, as `get_preds` gives them, without a model.

        Args:
            ds_idx: 0 for the training images, 1 for the validation images, and 2 for a labelled test split.
        """
        if not 0 <= ds_idx < len(self.loaders):
            raise ValueError(f"`ds_idx` is {ds_idx}, but there are {len(self.loaders)} loaders")
        dataset = self[ds_idx].dataset
        if (annotations := annotations_in(dataset)) is None or not len(annotations.truth):
            raise ValueError(f"loader {ds_idx} has no labelled images, as after `load_learner`")
        return annotations.truth[[*map(annotations.position, dataset.items)]]

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_coco(
        cls, json_file: PathLike, image_folder: PathLike | None = None, masks: bool = False, **kwargs: Any
    ) -> Self:
        """Create from COCO annotations. Images without boxes are kept, and crowd boxes are left out of training.

        Args:
            json_file: The annotation file, or a folder with one for each split, as Roboflow exports it.
            image_folder: Where the images are. By default, the folder of the file or of the split.
            masks: Whether to read each object's polygons or run lengths too, as Mask R-CNN and `iou_type='segm'` need.
            kwargs: See `from_detections`.
        """
        path, images = Path(json_file), None if image_folder is None else Path(image_folder)
        read = read_coco_splits(path, images, masks) if path.is_dir() else read_coco(path, images or path.parent, masks)
        return cls.from_detections(read, **kwargs)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_voc(cls, xml_folder: PathLike, image_folder: PathLike, **kwargs: Any) -> Self:
        """Create from Pascal VOC annotations. Files without objects are kept, and `difficult` objects count too.

        Args:
            xml_folder: Where the XML files are. Its subfolders are read too.
            image_folder: Where the images are, with its subfolders.
            kwargs: See `from_detections`.
        """
        return cls.from_detections(read_voc(Path(xml_folder), Path(image_folder)), **kwargs)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_yolo(
        cls,
        path: PathLike,
        image_folder: PathLike | None = None,
        classes: Classes | None = None,
        masks: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Create from a YOLO data set. A polygon becomes the box around it, and a `download` script is never run.

        Args:
            path: Its YAML or Darknet's `.data` file, or its folder.
            image_folder: Where the images are, if `path` is a folder of label files alone.
            classes: The name of each class from 0, in place of the data set's.
            masks: Whether to keep the polygons too, as the objects' masks.
            kwargs: See `from_detections`.
        """
        images = None if image_folder is None else Path(image_folder)
        names = None if classes is None else as_names(classes)
        return cls.from_detections(read_yolo(Path(path), images, names, masks), **kwargs)

    @classmethod
    @delegates(from_detections.__func__, but=["truth"])
    def from_df(
        cls,
        df: pd.DataFrame | CsvFile,
        image_folder: PathLike = ".",
        fn_col: Column | None = None,
        box_cols: Column | Sequence[Column] | None = None,
        label_col: Column | Literal[False] | None = None,
        box_format: BoxFormat | None = None,
        normalized: bool | None = None,
        valid_col: Column | Literal[False] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Create from a table with a row for each box. A row with an empty box stands for an image without objects.

        A column goes by its name or its position. Those that are not given are found by their usual names.

        Args:
            df: The table.
            image_folder: Where the images are, with its subfolders.
            fn_col: Each image's file, with or without its suffix.
            box_cols: Four columns, or one of lists or of text such as `'[1, 2, 3, 4]'`.
            label_col: The class. `False` makes every box an `'object'`, as does a table without such a column.
            box_format: `'xyxy'`, `'xywh'`, `'cxcywh'` or `'yxyx'`. It is needed unless the columns' names tell it.
            normalized: Whether the boxes are in shares of the image. By default only Open Images' `XMin`... are.
            valid_col: True for validation, or the name of each image's split. `False` takes none.
            kwargs: See `from_detections`.
        """
        stated = Stated(fn_col, box_cols, label_col, box_format, normalized, valid_col)
        table = tables.read_table(df, stated) if isinstance(df, CsvFile) else tables.as_table(df, stated)
        return cls.from_detections(tables.as_annotations(table, Path(image_folder), stated), **kwargs)

    @classmethod
    @delegates(from_df.__func__, but=["df"])
    def from_csv(
        cls, csv_file: PathLike, image_folder: PathLike | None = None, header: bool | None = None, **kwargs: Any
    ) -> Self:
        """Create from a CSV file with a row for each box.

        Args:
            csv_file: The file, in UTF-8, with commas, semicolons or tabs between its cells.
            image_folder: Where the images are. By default, the file's own folder.
            header: Whether the first line names the columns. By default it does, unless it holds a box. Without names,
                the columns are taken to be the file, the box and the class.
            kwargs: See `from_df` and `from_detections`.
        """
        path = Path(csv_file)
        if not isinstance(header, bool | None):
            raise TypeError(f"`header` is {header!r}; pass True if the first line names the columns, or else False")
        return cls.from_df(CsvFile(path, header), path.parent if image_folder is None else image_folder, **kwargs)


def empty_loaders(classes: Iterable[str], device: torch.device) -> DetectionDataLoaders:
    """Loaders without images, for a learner that only predicts."""
    with tempfile.TemporaryDirectory() as folder:  # fastai sets its transforms up on an image.
        Image.new("RGB", (64, 64)).save(file := Path(folder) / "blank.png")
        blank = DetectionSet([Detections([], None, [])], [file], classes)
        return DetectionDataLoaders.from_detections(blank, device=device).new_empty()
