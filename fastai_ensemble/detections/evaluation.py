"""COCO's figures for a `DetectionSet`, computed by hotcoco."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

import hotcoco
import numpy as np
from numpy.typing import ArrayLike

from ..messages import naming
from .alignment import common_catalog, in_one_order
from .columns import AREA
from .ids import ids_of, sort_key
from .outcomes import Outcomes
from .saving import encoded_masks
from .sets import DetectionSet

_COCO_MAX_DETS = 100
"""COCO scores this many boxes per image and class."""
IouType = Literal["bbox", "segm"]
ALL_DETS = 2**31 - 1
ANY_AREA = {"area_rng": [[0, 1e30]], "area_rng_lbl": ["all"]}


@dataclass(frozen=True, order=True)
class MeanAPResult:
    """COCO's figures, each in [0, 1], or NaN where the truth has no such object. `float()` gives `map`."""

    map: float
    """Average precision over the IoU thresholds 0.5, 0.55, ..., 0.95 and over the classes."""
    ap50: float
    """The same at an IoU of 0.5 alone."""
    ap75: float
    """The same at 0.75."""
    ap_small: float
    """`map` of the objects under 32×32 pixels."""
    ap_medium: float
    """`map` of those up to 96×96."""
    ap_large: float
    """`map` of the larger ones."""
    recall: float
    """Average recall, over the same thresholds and classes as `map`."""
    per_class: dict[str, float] = field(repr=False, compare=False)
    """`map` for each class that the truth holds."""
    precision_curves: np.ndarray = field(repr=False, compare=False)
    """`[10 IoU thresholds, 101 recalls, classes]` precisions, with the classes in the order of `per_class`."""

    def __eq__(self, other: object) -> bool:
        """NaN stands for a size of object that the truth lacks, so it equals NaN."""
        if not isinstance(other, MeanAPResult):
            return NotImplemented
        names = [one.name for one in fields(self) if one.compare]
        mine, theirs = ([getattr(result, name) for name in names] for result in (self, other))
        return np.array_equal(mine, theirs, equal_nan=True)

    def __float__(self) -> float:
        return self.map

    def __round__(self, digits: int | None = None) -> float:
        return round(self.map, digits)

    def __format__(self, spec: str) -> str:
        return format(self.map, spec) if spec else repr(self)

    def __repr__(self) -> str:
        return (
            f"mAP {self.map:.4f}  AP50 {self.ap50:.4f}  AP75 {self.ap75:.4f}  small {self.ap_small:.4f}  "
            f"medium {self.ap_medium:.4f}  large {self.ap_large:.4f}  recall {self.recall:.4f}"
        )


def check_iou_type(iou_type: IouType) -> None:
    if iou_type not in get_args(IouType):
        raise ValueError(f"`iou_type` is {iou_type!r}; pass 'bbox' for boxes, or 'segm' for masks")


def at_one_overlap(iou_thr: float) -> dict[str, object]:
    """The evaluator's parameters for matching every box at one IoU."""
    return {**ANY_AREA, "iou_thrs": [iou_thr], "max_dets": [ALL_DETS]}


def has_objects(targs: DetectionSet) -> bool:
    """Whether `targs` holds a box that counts, without which precision is undefined."""
    return not targs.columns.crowd.all()


def count_objects(targs: DetectionSet) -> np.ndarray:
    """The number of boxes that count in each image."""
    return np.bincount(targs.image_of_each_box()[~targs.columns.crowd], minlength=len(targs))


def check_targs(targs: object) -> None:
    if targs is None:
        raise TypeError(
            "`targs` is None, so the images have no labels to score against. Those of `items=` never have any; run on "
            "the validation set, or on a labelled `dl=`"
        )
    if not isinstance(targs, DetectionSet):
        raise TypeError(f"`targs` is a {type(targs).__name__}; pass the ground truth as a `DetectionSet`")


def _most_objects(targs: DetectionSet) -> int:
    """The most objects that one image has of one class."""
    _, classes = np.unique(targs.columns.labels, return_inverse=True)
    keys = (classes * len(targs) + targs.image_of_each_box())[~targs.columns.crowd]
    return int(np.unique(keys, return_counts=True)[1].max(initial=0))


class Truth:
    """Targets, prepared once for scoring many sets of predictions.

    Predictions of a class without true boxes are in no average, and are passed over unless it is in `more_labels`.
    """

    def __init__(
        self, targs: DetectionSet, max_dets: int | None = None, more_labels: ArrayLike = (), iou_type: IouType = "bbox"
    ) -> None:
        check_iou_type(iou_type)
        check_targs(targs)
        if not has_objects(targs):
            raise ValueError("`targs` holds no true box, so mAP is undefined; score images that have objects")
        if max_dets is None:
            max_dets = _COCO_MAX_DETS if _most_objects(targs) <= _COCO_MAX_DETS else ALL_DETS
        if not isinstance(max_dets, int) or max_dets <= 10:
            raise ValueError(f"`max_dets` is {max_dets!r}; pass a whole number above 10 (COCO uses 100)")
        with naming("`targs`"):
            targs.columns.check(targs.vocab)
        self.targs, self.max_dets, self.iou_type = targs, max_dets, iou_type
        ids, columns = ids_of(targs.catalog), targs.columns
        self.ranks = np.argsort(sorted(range(len(targs)), key=lambda image: sort_key(ids[image])))
        """The evaluator's id for each image. Boxes whose scores tie count in the order of their images' own ids."""
        self.labels = np.union1d(columns.labels[~columns.crowd], np.array(more_labels, np.int64))
        counted = np.isin(columns.labels, self.labels)
        masks = self._segmentations(targs, counted, "`targs`")
        columns, sizes = columns.take(counted), [size or (0, 0) for size in targs.catalog.sizes]
        has_own_areas = masks is None or AREA in columns.fields
        self.coco = hotcoco.COCO.from_arrays(
            [{"id": image, "width": size[0], "height": size[1]} for image, size in zip(self.ranks.tolist(), sizes)],
            [{"id": label, "name": str(label)} for label in self.labels.tolist()],
            self.ranks[targs.image_of_each_box()[counted]],
            columns.labels,
            columns.xywh(),
            area=columns.area if has_own_areas else hotcoco.mask.area(masks or []).astype(float),
            iscrowd=columns.crowd,
            segmentation=masks,
        )

    def _segmentations(self, one: DetectionSet, is_counted: np.ndarray, name: str) -> list[Any] | None:
        """The masks of the counted boxes, if those are what is scored."""
        if self.iou_type == "bbox" or not len(one.columns.boxes):
            return None
        if one.columns.masks is None:
            raise ValueError(
                f"`iou_type` is 'segm', but {name} has no masks. The truth gets them from `masks=True` in `from_coco` "
                "or `from_yolo`, and predictions from a model such as Mask R-CNN"
            )
        sizes = [own or true for own, true in zip(one.catalog.sizes, self.targs.catalog.sizes)]
        counted = one.with_rows(is_counted)
        masks = encoded_masks(counted.columns, counted.offsets, replace(one.catalog, sizes=sizes))
        return [mask.as_json() for mask in masks or ()]

    def aligned(self, preds: DetectionSet) -> DetectionSet:
        """`preds` checked, and in the order of the truth's images."""
        if not isinstance(preds, DetectionSet):
            raise TypeError(f"`preds` is a {type(preds).__name__}; pass the predictions as a `DetectionSet`")
        _, preds = in_one_order([self.targs, preds])
        common_catalog([preds, self.targs], ["`preds`", "`targs`"])
        columns = preds.columns
        if columns.scores is None and len(columns.boxes):
            raise ValueError("`preds` has no scores; the predictions come first and the truth second")
        with naming("`preds`"):
            columns.check(preds.vocab)
        return preds

    def match(self, preds: DetectionSet, params: Mapping[str, object] | None = None) -> hotcoco.COCOeval:
        """Match `preds` to the truth. `params` narrow the evaluator's, where fewer figures are needed sooner."""
        return self._match_aligned(self.aligned(preds), params)

    def _match_aligned(self, preds: DetectionSet, params: Mapping[str, object] | None) -> hotcoco.COCOeval:
        columns, scores = preds.columns, preds.columns.predicted_scores("`preds`")
        rows = np.column_stack([self.ranks[preds.image_of_each_box()], columns.xywh(), scores, columns.labels])
        is_counted = np.isin(columns.labels, self.labels)
        found = self.coco.load_res(rows[is_counted], segmentation=self._segmentations(preds, is_counted, "`preds`"))
        evaluator = hotcoco.COCOeval(self.coco, found, self.iou_type)
        for name, value in {"max_dets": [1, 10, self.max_dets], **(params or {})}.items():
            setattr(evaluator.params, name, value)
        evaluator.evaluate()
        return evaluator

    def outcomes(self, preds: DetectionSet, iou_thr: float) -> Outcomes:
        """Those of all the predictions, however many an image has."""
        preds = self.aligned(preds)
        labels, scores = preds.columns.labels, preds.columns.predicted_scores("`preds`")
        status = self._match_aligned(preds, at_one_overlap(iou_thr)).image_diagnostics(iou_thr)["dt_status"]
        matched = np.flatnonzero(np.isin(labels, self.labels))[np.fromiter(status, int) - 1]  # Its ids count from 1.
        is_hit, counts = np.zeros(len(labels), bool), ~np.isin(labels, self.labels)
        is_hit[matched], counts[matched] = [one == "tp" for one in status.values()], True
        return Outcomes(np.arange(len(labels)), preds.image_of_each_box(), labels, scores, is_hit).take(counts)

    def summarize(self, evaluator: hotcoco.COCOeval) -> MeanAPResult:
        """The figures of a `match` with COCO's own parameters."""
        evaluator.accumulate()
        tables = evaluator.eval or {}
        precision, recall = np.asarray(tables["precision"])[..., -1], np.asarray(tables["recall"])[..., -1]
        curves, vocab = precision[..., 0], self.targs.vocab
        names = [vocab[label] if vocab else str(label) for label in self.labels.tolist()]
        small, medium, large = (_mean(precision[..., area]) for area in (1, 2, 3))
        per_class = dict(zip(names, curves.mean((0, 1)).tolist()))
        figures = _mean(curves), _mean(curves[0]), _mean(curves[5]), small, medium, large, _mean(recall[..., 0])
        return MeanAPResult(*figures, per_class, curves.copy())


def _mean(table: np.ndarray) -> float:
    """COCO's tables hold -1 where there is no true object."""
    defined = table[table >= 0]
    return float(defined.mean()) if defined.size else math.nan


def mean_ap(
    preds: DetectionSet, targs: DetectionSet, max_dets: int | None = None, iou_type: IouType = "bbox"
) -> MeanAPResult:
    """Score `preds` against `targs` as COCO does. `float()` of the result is mAP@[.5:.95], in [0, 1].

    Args:
        preds: The predictions.
        targs: The truth for the same images, in any order. Predictions inside its crowd boxes are ignored.
        max_dets: The number of boxes scored per image and class. By default COCO's 100, or all of them if the truth
            has more than 100 objects of a class in an image.
        iou_type: What overlaps are measured on: the boxes, `'bbox'`, or the masks, `'segm'`.
    """
    truth = Truth(targs, max_dets, iou_type=iou_type)
    return truth.summarize(truth.match(preds))
