"""Callbacks that show a learner's metrics the detections and targets of the original images."""

from contextlib import nullcontext
from typing import Unpack

from fastai.callback.core import Callback, CancelBatchException
from fastai.learner import Recorder
from fastai.torch_core import find_bs
from fastcore.meta import delegates

from ..adapters import Decode
from ..data.internals import has_callback, is_sharded, shard_start
from ..detections import DetectionSet
from ..distributed import failing_together
from ..fusion import FuseOptions, check_options, fuse
from ..views import SingleView, ViewsLike, as_views
from .inference import Inference, only_predicts
from .training import no_loss


class _OriginalPixels(Callback):
    """After each validation batch and its loss, puts `DetectionSet`s in `learn.pred` and `learn.yb`.

    They are of as many images as the batch had, taken from the data set in order.
    """

    order, run_train = Recorder.order - 1, False
    _stateattrs = ("inference",)
    tta_views: list[SingleView]
    tta_decode: Decode | None = None

    def is_needed(self) -> bool:
        raise NotImplementedError

    def merge(self, sources: list[DetectionSet]) -> DetectionSet:
        raise NotImplementedError

    def before_validate(self) -> None:
        self.inference: Inference | None = None
        self.n_done = 0

    def after_batch(self) -> None:
        if self.is_needed():
            with failing_together() if is_sharded(self.dl) else nullcontext():
                self._replace_batch()

    def _replace_batch(self) -> None:
        if self.inference is None:
            self.inference = Inference(self.learn, dl=self.dl, views=self.tta_views, decode=self.tta_decode)
        start, n_images = shard_start(self.dl) + self.n_done, find_bs(self.xb)
        self.n_done += n_images
        n_all = len(self.inference.run.source)
        sources, targs = self.inference.sources_of(index % n_all for index in range(start, start + n_images))
        self.inference.warn_of_limits(sources[0], targs)
        self.learn.pred, self.learn.yb = self.merge(sources), () if targs is None else (targs,)

    def after_validate(self) -> None:
        self.inference = None


class WBFCallback(_OriginalPixels):
    """Validate with test-time augmentation: metrics see the predictions of `tta_wbf`, as `DetectionSet`s.

    Use it as `learn.validate(cbs=WBFCallback())`, or in `fit`. The validation loss stays that of the plain batches.
    `views`, `decode` and the options of `fuse` are those of `tta_wbf`.
    """

    @delegates(fuse, but=["sources"])
    def __init__(self, views: ViewsLike = None, decode: Decode | None = None, **kwargs: Unpack[FuseOptions]) -> None:
        self.tta_views, self.tta_decode, self.fusion = as_views(views), decode, kwargs
        check_options(len(self.tta_views), **kwargs)

    def is_needed(self) -> bool:
        return not has_callback(self.learn, "gather_preds")

    def merge(self, sources: list[DetectionSet]) -> DetectionSet:
        return fuse(sources, **self.fusion)

    def before_batch(self) -> None:
        if only_predicts(self.learn) and self.is_needed():  # Without a loss, the plain pass has no use.
            self.learn.loss = no_loss(self.xb[0])
            raise CancelBatchException


class PlainDetections(_OriginalPixels):
    """Gives a `detection_learner`'s metrics the predictions of `get_preds`, unless a `WBFCallback` gives fused ones."""

    def __init__(self) -> None:
        self.tta_views = [SingleView()]

    def merge(self, sources: list[DetectionSet]) -> DetectionSet:
        return sources[0]

    def is_needed(self) -> bool:
        return bool(self.metrics and self.yb) and not any(isinstance(cb, WBFCallback) for cb in self.cbs)
