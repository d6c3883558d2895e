"""Running views on a learner's model and data, without firing any of its events."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import Learner
from fastai.torch_core import get_model
from fastprogress.fastprogress import progress_bar
from torch import Tensor

from ..adapters import Decode, Detector, Stats, adapt
from ..data.labelling import vocab_in
from ..data.source import LoaderSource, new_dataset
from ..detections import Detections, DetectionSet
from ..distributed import gather, own_share, unsharded
from ..tta import ViewRunner
from ..views import SingleView, as_views
from .batches import renormalize

Sources = tuple[list[DetectionSet], DetectionSet | None]
"""One set of predictions per view, and the truth if there is any."""


class DetectorSettings(NamedTuple):
    """What `detection_learner` was told of its model."""

    classes: list[str] | None = None
    decode: Decode | None = None
    stats: Stats | None = None


def detector_of(learn: Learner, decode: Decode | None = None) -> Detector:
    """The adapter for the learner's model, with the settings that `detection_learner` was given."""
    settings = vars(learn).get("detector_settings")  # `getattr` on a learner falls through to its model.
    classes, own_decode, stats = settings or DetectorSettings()
    detector = adapt(get_model(learn.model), vocab_in(learn.dls), decode or own_decode, classes)
    # Any other learner's model gets its input as the loader makes it, for so it was trained.
    detector.stats = None if settings is None else stats or detector.stats
    return detector


class Inference:
    """The views of one data set through one learner."""

    def __init__(
        self, learn: Learner, loader: Any, items: Any, views: Iterable[SingleView] | None, decode: Decode | None
    ) -> None:
        loader = unsharded(loader)
        if not hasattr(loader, "dataset"):
            raise TypeError(f"`dl` is a {type(loader).__name__}; pass a `DataLoader`, such as `dls.test_dl(files)`")
        self.learn, self.detector = learn, detector_of(learn, decode)
        # As in validation, the model goes where the data is.
        weights = next(learn.model.to(getattr(learn.dls, "device", None)).parameters(), None)
        self.device = None if weights is None else weights.device

        def finish(images: Tensor) -> Tensor:
            images = renormalize(images, loader, self.detector.stats)
            return images if weights is None else images.to(weights)

        dataset = loader.dataset if items is None else new_dataset(loader.dataset, items)
        relatives = [getattr(one, "dataset", None) for one in (loader, learn.dls[0])]
        self.source = LoaderSource(loader, dataset, self.detector.vocab, relatives, finish)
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
        known, vocab = self.detector.known_labels(), self.detector.vocab
        if known is None and vocab is not None and facts["vocab"] != vocab:
            known = list(range(len(vocab)))
        own_facts = {**facts, "known_labels": known}
        views = range(len(self.runner.views))
        sources = [DetectionSet(image[view] for image in found).described(**own_facts) for view in views]
        has_truth = truths and all(truth is not None for truth in truths)
        return sources, DetectionSet(truths).described(**facts) if has_truth else None


def run_views(
    learn: Learner, ds_idx: int, dl: Any, items: Any, views: Iterable[SingleView] | None, decode: Decode | None
) -> Sources:
    """The sources for `items`, or else for `dl`, or else for the learner's loader `ds_idx`."""
    if not isinstance(ds_idx, int):
        raise TypeError(f"`ds_idx` is a {type(ds_idx).__name__}; pass new images as `items=`, or a loader as `dl=`")
    if isinstance(items, str | os.PathLike) and Path(items).is_dir():
        raise ValueError(f"`items` is the folder {items}; pass its files, as `get_image_files(folder)` lists them")
    inference = Inference(learn, learn.dls[ds_idx] if dl is None else dl, items, views, decode)
    if items is None and not len(inference.source):
        raise ValueError("the loader is empty, as in a learner from `load_learner`; pass the images as `items=`")
    return inference.run_all()
