"""The learner for object detection."""

import os
import random
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.torch_core import default_device
from fastcore.basics import PrettyString
from fastcore.foundation import L
from fastcore.meta import delegates
from torch import Tensor, nn

from ..adapters import Classes, Decode, Preprocessing, Stats, as_module, family_of
from ..adapters.classes import NO_CLASS, as_classes, names_of
from ..adapters.exported import ExportedDetector
from ..adapters.spec import IMAGENET, UNNORMALISED
from ..adapters.transformers import TransformersDetector
from ..data.internals import Loader
from ..data.items import Item, Items
from ..data.labelling import vocab_in
from ..data.loaders import empty_loaders
from ..data.reading import check_depth
from ..detections import Detections, checks, mean_ap
from ..detections.vocab import classes_in
from ..geometry import Size
from ..messages import naming, warn
from .inference import DetectorSettings, Inference, Predictions, detector_of
from .runs import Errors
from .training import DetectionCallback, backbone_and_head, model_loss
from .validation import PlainDetections


def _as_in_0_1_0(learn: DetectionLearner) -> DetectorSettings:
    """The settings under which a learner that 0.1.0 exported goes on with its own size, statistics and labels."""
    settings, vocab = learn.detector_settings, vocab_in(learn.dls)
    detector, stats = family_of(learn.model), None
    if isinstance(detector, TransformersDetector):
        stats = UNNORMALISED if detector.family in ("rt_detr", "rt_detr_v2", "d_fine") else IMAGENET
    elif settings.classes is None and (settings.decode or detector.n_classes() is None):
        settings = settings._replace(classes=vocab)
    return settings._replace(preprocessing=Preprocessing(stats), vocab=vocab)


class DetectionLearner(Learner):
    """A `Learner` whose `get_preds`, `predict` and `show_results` work with boxes. `detection_learner` makes one."""

    detector_settings: DetectorSettings

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if self.detector_settings.preprocessing is None:
            self.detector_settings = _as_in_0_1_0(self)

    def export(self, fname: str | os.PathLike[str] = "export.pkl", *args: object, **kwargs: object) -> None:
        """Write the learner, without its data, to the file `fname` in its `path`, for `load_learner`."""
        detector_of(self).before_export()
        super().export(fname, *args, **kwargs)

    def one_batch(self, i: int, b: tuple[object, ...]) -> None:
        try:
            super().one_batch(i, b)
        finally:  # fastai fires no event after an error, and the model must not stay as it was set for the batch.
            for callback in self.cbs:
                if isinstance(callback, DetectionCallback):
                    callback.contexts.close()

    def get_preds(
        self,
        ds_idx: int = 1,
        dl: Loader = None,
        items: Items | None = None,
        reorder: bool = True,
        errors: Errors = "raise",
    ) -> Predictions:
        """`(preds, targs)` for `items`, `dl` or the loader `ds_idx`: what `tta_wbf` gives, without augmentation.

        They are in the items' order, whatever `reorder` is.
        """
        outcome, ((preds,), targs) = Inference(self, ds_idx, dl, items).run_all(errors)
        return outcome.deliver((preds, targs))

    def summary(self) -> str:
        """The parameters of each part of the model. fastai's table of layers cannot follow a detector's outputs."""
        rows = {
            name: [
                sum(one.numel() for one in part.parameters() if one.requires_grad or is_all) for is_all in (True, False)
            ]
            for name, part in [*self.model.named_children(), ("total", self.model)]
        }
        table = pd.DataFrame(rows, ["parameters", "trainable"]).T.rename_axis(columns=type(self.model).__name__)
        return PrettyString(table.map("{:,}".format).to_string())

    def tta(self, *args: object, **kwargs: object) -> NoReturn:
        """Not for detectors: see `tta_wbf`."""
        raise TypeError("`tta` averages class scores, which a detector's boxes cannot be; call `tta_wbf`")

    def predict(self, item: Item) -> Detections:
        """The `Detections` in one `item`, which is a file, a PIL image or an array. They are sorted by score."""
        if isinstance(item, str | os.PathLike) and os.path.isdir(item):
            raise ValueError(f"`item` is the folder {item}; for all its images, call `get_preds(items=...)`")
        (preds,), _ = Inference(self, items=[item]).sources_of([0])
        return preds[0]

    def show_results(
        self, ds_idx: int = 1, dl: Loader = None, max_n: int = 9, shuffle: bool = True, **kwargs: object
    ) -> None:
        """Draw the predictions on some images, with the truth dashed.

        Args:
            ds_idx: The loader to take them from: 1 for validation, 0 for training.
            dl: A loader to take them from instead.
            max_n: The number of images.
            shuffle: Whether to draw them at random, or take the first.
            kwargs: Passed to `DetectionSet.show`, such as `min_score`.
        """
        inference = Inference(self, ds_idx, dl)
        n_images = len(inference.run.source)
        indices = random.sample(range(n_images), min(max_n, n_images)) if shuffle else range(n_images)[:max_n]
        (preds,), targs = inference.sources_of(indices)
        preds.show(targs, max_n=max_n, **kwargs)


def _loaders_without_data(model: nn.Module, classes: Classes | None) -> DataLoaders:
    detector = family_of(model, classes)
    if not (names := detector.names or names_of(model) or detector.own_names()):
        raise ValueError(
            "with no `dls`, the classes are the model's, and it names none; pass `classes=` with a name for each "
            "of its outputs, such as torchvision's `weights.meta['categories']`"
        )
    # What is not an ordinary module cannot be moved, and gets its images on the CPU or where its weights are.
    device = torch.device("cpu") if isinstance(detector, ExportedDetector) else default_device()
    return empty_loaders([name for name in dict.fromkeys(names) if name not in NO_CLASS], device)


def _make_ready(
    model: nn.Module, vocab: list[str] | None, classes: Classes | None, new_head: bool, decodes: bool
) -> None:
    detector, names = family_of(model, classes), classes_in(vocab)
    detector.before_training()
    if new_head:
        detector.replace_head(names)
    elif names and classes is None and not decodes and detector.needs_new_head(names):
        detector.replace_head(names)
        warn(f"the model's classes have no names and are not the vocab's {len(names)}, so it has a new head to train")


def _as_fixed_size(fixed_size: bool | int | Size) -> bool | Size:
    if isinstance(fixed_size, bool | np.bool_):
        return bool(fixed_size)
    with naming("`fixed_size`"):
        return checks.as_size(np.broadcast_to(fixed_size, 2))


@delegates(Learner.__init__)
def detection_learner(
    dls: DataLoaders | None,
    model: nn.Module | Callable[[Tensor], object],
    classes: Classes | None = None,
    decode: Decode | None = None,
    stats: Stats | None = None,
    stride: int | None = None,
    fixed_size: bool | int | Size = False,
    processor: object | None = None,
    new_head: bool = False,
    **kwargs: Any,
) -> DetectionLearner:
    """Build a learner that trains, validates and predicts with a torchvision, transformers or YOLO detector.

    The model gets the size and the normalisation that it was built for, unless the loader's transforms resize.

    Args:
        dls: Images, boxes and labels, as `DetectionDataLoaders` or a `DataBlock` with `n_inp=1` gives them.
            `None` makes a learner that only predicts, for the model's own classes or for `classes`.
        model: The detector. Any other module that `tta_wbf` understands predicts too, and trains with a `loss_func`.
            TorchScript and plain functions of `[B, 3, H, W]` images predict.
        classes: The names of the model's outputs, to match a pretrained head to the vocab by name, such as
            torchvision's `weights.meta['categories']`. For a model that brings its own, a dict that renames some of
            them: `{'tv': 'tvmonitor'}`.
        decode: For a model whose output is not understood: `decode(output, images)` gives a list of `Detections`.
        stats: The `(mean, std)` that the model's input is normalised by, if not its own.
        stride: Pad the input to a multiple of this. By default the family or a probe tells.
        fixed_size: Give the model the loader's own size alone; or, with a number or `(width, height)`, that size.
        processor: The image processor of a transformers model, if not the one that was saved with its checkpoint.
        new_head: Give a YOLO a head for the vocab's classes, in place, to train it on those.
        kwargs: Passed to `Learner`. The default `splitter` parts the backbone from the rest.
    """
    model, classes = as_module(model), None if classes is None else as_classes(classes)
    dls = _loaders_without_data(model, classes) if dls is None else dls
    if getattr(dls, "n_inp", 1) != 1:
        raise ValueError(f"`dls` has n_inp={dls.n_inp}, so its boxes count as input; pass `n_inp=1` to the `DataBlock`")
    if mean_ap in L(kwargs.get("metrics")):
        raise TypeError("`metrics` holds the function `mean_ap`, which would be averaged over batches; pass `MeanAP()`")
    if stride is not None and not (isinstance(stride, int) and 0 < stride <= 1024):
        raise ValueError(f"`stride` is {stride!r}; pass a whole number of pixels from 1 to 1024, or None")
    check_depth(getattr(dls.train, "dataset", None))
    defaults = {"loss_func": model_loss, "splitter": backbone_and_head}
    options = {**kwargs, **{name: kwargs.get(name) or value for name, value in defaults.items()}}
    options["cbs"] = [DetectionCallback(), PlainDetections(), *L(kwargs.get("cbs"))]
    _make_ready(model, vocab_in(dls), classes, new_head, decodes=decode is not None)
    classes = None if new_head else classes  # They were those of the old one.
    learn = DetectionLearner(dls, model, **options)
    learn.detector_settings = settings = DetectorSettings(
        classes, decode, stats, stride, _as_fixed_size(fixed_size), vocab=vocab_in(dls)
    )
    detector = detector_of(learn)  # A head that does not fit the vocab is refused now, and not after an epoch.
    if processor is not None and not isinstance(detector, TransformersDetector):
        raise TypeError(
            "`processor` is for transformers' detectors; for another, pass `stats=` and resize in the loader"
        )
    learn.detector_settings = settings._replace(preprocessing=detector.preprocessing(processor))
    if unmatched := detector.describe_unmatched():
        warn(unmatched)
    return learn
