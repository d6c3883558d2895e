"""From what an annotation file says to a set of true boxes, and whether such a set can be right."""

from collections.abc import Sequence

import numpy as np

from ..detections import BACKGROUND, DetectionSet
from ..detections.catalog import Catalog
from ..detections.columns import BoxColumns, by_image, offsets_of
from ..detections.masks import from_segmentations
from ..detections.saving import check_mask_sizes
from ..detections.vocab import loose_name
from ..formats.annotations import AnnotationFile
from ..formats.boxes import to_pixels
from ..formats.coco_masks import polygons_in_pixels
from ..geometry import Size
from ..messages import warn

_FAINT = 0.3
_MOST_ODD_BOXES = 1 / 3
"""Real sets have some objects that reach far out of the picture, and the odd box of one pixel."""


def as_set(annotations: AnnotationFile, real_sizes: Sequence[Size] = ()) -> DetectionSet:
    """Every image's boxes and size as they are stated. The vocab is the background and then the file's names.

    Boxes in shares are of the `real_sizes`, whatever size is stated.
    """
    files, sizes, boxes, owners, classes, names, fields, image_ids, category_ids, _, are_shares, masks = annotations
    if are_shares:
        sizes, boxes = [*real_sizes], to_pixels(boxes, real_sizes, owners)
        masks = masks and polygons_in_pixels(masks, real_sizes, owners)
    vocab = list(dict.fromkeys([BACKGROUND, *names]))
    label_of_name = {name: label for label, name in enumerate(vocab)}
    labels = np.array([label_of_name[name] for name in names], np.int64)[classes]
    scores = fields.get("score", np.empty(0))  # Some tools give every drawn box a score of 0 or 1.
    columns = BoxColumns(
        boxes.astype(np.float32),
        np.nan_to_num(scores).clip(0, 1).astype(np.float32) if ((scores > 0) & (scores < 1)).any() else None,
        labels,
        {name: values for name, values in fields.items() if name != "score"},
    )
    columns = columns.with_masks(None if masks is None else from_segmentations(masks))
    id_of_name = dict(zip(names, category_ids or ()))
    ids = None if category_ids is None else [id_of_name.get(name) for name in vocab]
    offsets = offsets_of(np.bincount(owners, minlength=len(files)))
    catalog = Catalog(sizes, [*files], image_ids, vocab, ids)
    return DetectionSet.wrap(columns.take(by_image(owners)), offsets, catalog)


def warn_of_twins(names: Sequence[str]) -> None:
    """Classes that differ by a slip of the hand. Single letters, as in reading text, are meant to differ by case."""
    first_of: dict[str, str] = {}
    for name in names:
        if len(name) > 1 and (twin := first_of.setdefault(loose_name(name).rstrip("."), name)) != name:
            return warn(f"the classes {twin!r} and {name!r} are taken for two; if they are one, spell them alike")


def check_truth(truth: DetectionSet) -> None:
    """Refuse boxes that are evidently no truth for their images, whose sizes `truth` must know."""
    (boxes, scores, labels, _), images = truth.columns, truth.image_of_each_box()

    def first_of(is_odd: np.ndarray) -> str:
        row = is_odd.argmax()
        (width, height), file = truth.catalog.sizes[images[row]] or (0, 0), (truth.items or [])[images[row]]
        box = ", ".join(f"{edge:g}" for edge in boxes[row])
        return f"{is_odd.sum():,} of the {len(boxes):,} boxes, such as [{box}] in {file} of {width}×{height},"

    check_mask_sizes(truth.columns, truth.offsets, truth.catalog)
    if scores is not None and (is_faint := scores < np.float32(_FAINT)).any():
        raise ValueError(
            f"{first_of(is_faint)} score under {_FAINT}, so these are raw predictions. Keep those that you trust as "
            "pseudo-labels, with `preds.as_truth(min_score=0.5)` or in their file"
        )
    if (labels == 0).any():
        raise ValueError(
            f"{first_of(labels == 0)} have the label of the background, {BACKGROUND!r}. If the labels count the "
            "classes from 0, leave that name out of the vocab"
        )
    if len(boxes) and truth.columns.crowd.all():
        raise ValueError(
            "every box is marked as a crowd, as some tools mark masks, so none would be trained on or scored; set "
            "`iscrowd` to 0 where a box is one object"
        )
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    if (is_tiny := (np.abs(boxes) < 1.5).all(1) & (areas > 0)).sum() > _MOST_ODD_BOXES * len(boxes):
        raise ValueError(
            f"{first_of(is_tiny)} lie within a pixel of the corner, so they seem to be shares of the image, from 0 to "
            "1. For a table pass `normalized=True`; otherwise multiply them by its width and height"
        )
    sizes = np.array(truth.catalog.sizes)[images]
    is_shifted = (abs(boxes[:, 2:] - boxes[:, :2] - sizes) < 0.01).all(1) & (abs(boxes[:, :2]) > 1).any(1)
    if is_shifted.sum() > _MOST_ODD_BOXES * len(boxes):
        raise ValueError(f"{first_of(is_shifted)} have their image's width and height; in a table, pass `box_cols=`")
    inside = boxes.clip(0, np.tile(sizes, 2))
    if (is_outside := (inside[:, 2:] - inside[:, :2]).prod(1) < areas / 2).sum() > _MOST_ODD_BOXES * len(boxes):
        raise ValueError(
            f"{first_of(is_outside)} lie mostly outside their images. Check the boxes' format, and that they were "
            "drawn on images of this size; if they are right, clip them"
        )
