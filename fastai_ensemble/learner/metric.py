"""Mean average precision as a fastai metric."""

from dataclasses import fields
from typing import Any

from fastai.learner import Learner, Metric

from ..data.labelling import vocab_in
from ..detections import Detections, DetectionSet
from ..distributed import count_unpadded, gather, is_sharded
from ..evaluation import MAX_DETS, MeanAPResult, has_objects, mean_ap
from .batches import batch_targets
from .inference import detector_of

_FIGURES = [field.name for field in fields(MeanAPResult) if field.type is float]


class MeanAP(Metric):
    """COCO's mAP@[.5:.95] over the validation set, as `mean_ap` gives it. It is `None` for training batches.

    Args:
        figure: Another field of `mean_ap`'s result to report, such as `'ap50'`. It names the metric too.
        max_dets: The number of boxes scored per image and class.
    """

    def __init__(self, figure: str = "map", max_dets: int = MAX_DETS) -> None:
        if figure not in _FIGURES:
            raise ValueError(f"`figure` is {figure!r}; pass one of {_FIGURES}")
        self.figure, self.max_dets = figure, max_dets
        self.reset()

    def reset(self) -> None:
        self._pairs: list[tuple[Detections, Detections]] = []
        self._is_partial = False

    def accumulate(self, learn: Learner) -> None:
        if learn.training:
            return
        if isinstance(learn.pred, DetectionSet):
            preds, targs = learn.pred, learn.y
        else:  # A learner of the user's own making, with boxes in the batch's pixels.
            detector = detector_of(learn)
            preds = detector.decode(learn.pred, learn.xb[0])
            targs = DetectionSet(
                batch_targets(learn.xb[0], learn.yb[0], learn.yb[1], detector.vocab, vocab_in(learn.dl))
            )
        self._is_partial = is_sharded(learn.dl)
        self._pairs += list(zip(preds, targs))[: count_unpadded(learn.dl, len(preds))]

    @property
    def value(self) -> float | None:
        if self._is_partial:
            self._pairs, self._is_partial = [pair for share in gather(self._pairs) for pair in share], False
        preds, targs = (DetectionSet(pair[side] for pair in self._pairs) for side in (0, 1))
        return getattr(mean_ap(preds, targs, self.max_dets), self.figure) if has_objects(targs) else None

    @property
    def name(self) -> str:
        return "mean_ap" if self.figure == "map" else self.figure

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pairs": [], "_is_partial": False}
