"""Mean average precision as a fastai metric."""

from dataclasses import fields
from itertools import repeat

from fastai.learner import Learner, Metric

from ..adapters import InvalidOutput
from ..data.internals import count_unpadded, is_sharded
from ..data.labelling import vocab_in
from ..detections import Detections, DetectionSet
from ..detections.evaluation import IouType, MeanAPResult, check_iou_type, has_objects, mean_ap
from ..detections.ids import complete_ids
from ..distributed import gather
from ..formats.ids import Id
from ..formats.paths import File
from ..geometry import size_of
from .batches import batch_targets, label_table
from .inference import detector_of

_Image = tuple[Detections, Detections, File | None, Id | None]
"""The predictions and the truth, the file and the id."""
_FIGURES = [field.name for field in fields(MeanAPResult) if field.type is float]


def _in_batch_pixels(learn: Learner, with_masks: bool) -> tuple[list[Detections], DetectionSet]:
    """The predictions and the truth of a learner of the user's own making."""
    detector, images = detector_of(learn), learn.xb[0]
    detector.prepare(images)
    preds = []
    for found in detector.split(learn.pred, images):
        if isinstance(found, InvalidOutput):
            raise found
        preds.append(Detections.wrap(found.columns, size_of(images), vocab=detector.vocab))
    boxes, labels = learn.yb[0].cpu(), learn.yb[1].cpu()
    layers = learn.yb[2].cpu() if with_masks and len(learn.yb) > 2 else None
    table = label_table(detector.vocab, vocab_in(learn.dl))
    return preds, DetectionSet(batch_targets(images, boxes, labels, table, layers))


class MeanAP(Metric):
    """COCO's mAP@[.5:.95] over the validation set, as `mean_ap` gives it. It is `None` for training batches.

    Args:
        figure: Another field of `mean_ap`'s result to report, such as `'ap50'`. It names the metric too.
        max_dets: The number of boxes scored per image and class, as in `mean_ap`.
        iou_type: `'segm'` scores the masks, under a name that starts with `mask_`.
    """

    iou_type: IouType = "bbox"  # For one that 0.1.0 exported.

    def __init__(self, figure: str = "map", max_dets: int | None = None, iou_type: IouType = "bbox") -> None:
        check_iou_type(iou_type)
        if figure not in _FIGURES:
            raise ValueError(f"`figure` is {figure!r}; pass one of {_FIGURES}, and for masks `iou_type='segm'`")
        self.figure, self.max_dets, self.iou_type = figure, max_dets, iou_type
        self.reset()

    def reset(self) -> None:
        self._pairs: list[_Image] = []
        self._is_partial = False

    def accumulate(self, learn: Learner) -> None:
        if learn.training:
            return
        preds, targs = (
            (learn.pred, learn.y)
            if isinstance(learn.pred, DetectionSet)
            else _in_batch_pixels(learn, self.iou_type == "segm")
        )
        self._is_partial = is_sharded(learn.dl)
        files, ids = targs.catalog.image_files() or repeat(None), targs.catalog.image_ids or repeat(None)
        self._pairs += list(zip(preds, targs, files, ids))[: count_unpadded(learn.dl, len(preds))]

    @property
    def value(self) -> float | None:
        if self._is_partial:
            self._pairs, self._is_partial = [pair for shard in gather(self._pairs) for pair in shard], False
        if not self._pairs:
            return None
        found, truths, files, listed = zip(*self._pairs)
        preds = DetectionSet(found)
        targs = DetectionSet(truths, image_ids=complete_ids(files, listed))  # The ids order tied scores.
        return getattr(mean_ap(preds, targs, self.max_dets, self.iou_type), self.figure) if has_objects(targs) else None

    @property
    def name(self) -> str:
        return "mask_" * (self.iou_type == "segm") + ("mean_ap" if self.figure == "map" else self.figure)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_pairs": [], "_is_partial": False}
