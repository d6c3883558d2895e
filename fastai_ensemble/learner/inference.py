"""Running views on a learner's model and data, without firing any of its events."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import Datasets, TfmdLists, test_set
from fastai.learner import Learner
from fastai.torch_core import get_model
from fastprogress.fastprogress import progress_bar
from PIL import Image
from torch import Tensor

from ..adapters import Decode, Detector, adapt
from ..data.source import LoaderSource
from ..detections import Detections, DetectionSet
from ..distributed import gather, own_share, unsharded
from ..tta import ViewRunner
from ..views import View, as_views
from .batches import renormalize

Sources = tuple[list[DetectionSet], DetectionSet | None]
"""One set of predictions per view, and the truth if there is any."""


def vocab_of(learn: Learner) -> list[str] | None:
    """The names of the learner's labels, if its data has them."""
    vocab = getattr(learn.dls, "vocab", None)
    return None if vocab is None else [str(name) for name in vocab]


def detector_of(learn: Learner, decode: Decode | None = None) -> Detector:
    """The adapter for the learner's model, with the settings that `detection_learner` was given."""
    settings = vars(learn)  # `getattr` on a learner falls through to its model.
    return adapt(get_model(learn.model), vocab_of(learn), decode or settings.get("decode"), settings.get("classes"))


def _is_one_item(items: Any) -> bool:
    if isinstance(items, np.ndarray | Tensor):
        return items.ndim in (2, 3)
    return isinstance(items, str | bytes | os.PathLike | Image.Image)


def _new_dataset(like: Any, items: Any) -> Any:
    if _is_one_item(items):
        items = [items]
    elif not hasattr(items, "iloc"):
        items = list(items)
    if not len(items) or not isinstance(like, Datasets | TfmdLists):
        return items
    try:
        return test_set(like, items)
    except AssertionError as error:
        raise TypeError(f"`items` are not of a kind that the learner's loader reads. {error}") from None


class Inference:
    """The views of one data set through one learner."""

    def __init__(
        self, learn: Learner, loader: Any, items: Any, views: Iterable[View] | None, decode: Decode | None
    ) -> None:
        loader = unsharded(loader)
        if not hasattr(loader, "dataset"):
            raise TypeError(f"`dl` is a {type(loader).__name__}; pass a `DataLoader`, such as `dls.test_dl(files)`")
        self.learn, self.detector = learn, detector_of(learn, decode)
        stats = (learn.stats or self.detector.stats) if "stats" in vars(learn) else None
        # As in validation, the model goes where the data is.
        weights = next(learn.model.to(getattr(learn.dls, "device", None)).parameters(), None)
        self.device = None if weights is None else weights.device

        def finish(images: Tensor) -> Tensor:
            images = renormalize(images, loader, stats)
            return images if weights is None else images.to(weights)

        dataset = loader.dataset if items is None else _new_dataset(loader.dataset, items)
        self.source = LoaderSource(loader, dataset, self.detector.vocab, finish)
        self.runner = ViewRunner(self.detector, self.source, as_views(views))

    def _autocast(self) -> AbstractContextManager[Any]:
        """What `MixedPrecision` would enter, which acts on CUDA alone."""
        precision = next((cb for cb in self.learn.cbs if isinstance(cb, MixedPrecision)), None)
        if precision is None or self.device is None or self.device.type != "cuda":
            return nullcontext()
        return torch.autocast("cuda", torch.bfloat16 if precision.amp_mode == "bf16" else torch.float16)

    def _run(self, indices: Iterable[int]) -> tuple[list[list[Detections]], list[Detections | None]]:
        with self._autocast():
            return self.runner.run(indices)

    def run_some(self, indices: Sequence[int]) -> Sources:
        """The sources of the images `indices`, on this rank alone."""
        return self._as_sets(indices, *self._run(indices))

    def run_all(self) -> Sources:
        """The sources of all the images. Each rank runs its share, and gets the whole."""
        share = own_share(len(self.source))
        shows_bar = "progress" in vars(self.learn) and len(share) > 1
        shares = gather(self._run(progress_bar(share, leave=False) if shows_bar else share))
        found = [image for own, _ in shares for image in own]
        return self._as_sets(range(len(self.source)), found, [truth for _, own in shares for truth in own])

    def _as_sets(self, indices: Sequence[int], found: list[list[Detections]], truths: list[Any]) -> Sources:
        facts = vars(self.source.catalog(indices, [views[0].size for views in found]))
        own_facts = {**facts, "known_labels": self.detector.known_labels()}
        views = range(len(self.runner.views))
        sources = [DetectionSet(image[view] for image in found).described(**own_facts) for view in views]
        has_truth = truths and all(truth is not None for truth in truths)
        return sources, DetectionSet(truths).described(**facts) if has_truth else None


def run_views(
    learn: Learner, ds_idx: int, dl: Any, items: Any, views: Iterable[View] | None, decode: Decode | None
) -> Sources:
    """The sources for `items`, or else for `dl`, or else for the learner's loader `ds_idx`."""
    if isinstance(items, str | os.PathLike) and Path(items).is_dir():
        raise ValueError(f"`items` is the folder {items}; pass its files, as `get_image_files(folder)` lists them")
    inference = Inference(learn, learn.dls[ds_idx] if dl is None else dl, items, views, decode)
    if items is None and not len(inference.source):
        raise ValueError("the loader is empty, as in a learner from `load_learner`; pass the images as `items=`")
    return inference.run_all()
