"""Segmentation on one learner or several: their adapters, and a run's masks as sets."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from fastai.data.core import Datasets
from fastai.learner import Learner

from ..data.contents import image_inputs
from ..data.internals import Loader, column_steps, flip_axes, unsharded
from ..data.items import Items, new_dataset
from ..data.mask_probe import with_mask
from ..data.mask_truth import MaskTruth
from ..detections.catalog import Lookup, Picked
from ..distributed import failing_together, gather
from ..formats.mask_files import check_replaceable, mask_names
from ..formats.masks import MaskFormat
from ..fusion.options import as_weights
from ..geometry import Size
from ..learner import DetectionLearner
from ..learner.runs import Errors, LearnerRun, Outcome, pick_data
from ..tta import Finished
from ..tta.masks import ClassMap, MaskReducer
from ..tta.votes import Ballot
from ..views import SingleView, Views, ViewsLike, as_views
from .block import OpenClassMask
from .cautions import warn_of_shrinking
from .codes import block_void_of, codes_of, resolve_void
from .mask_set import MaskClasses, MaskSet, SavedMasks, check_distinct
from .metrics import SegmentationMetric
from .options import Counting, CountingOptions
from .segmenter import Segmenter
from .voting import make_ballot

Masks = tuple[MaskSet, MaskSet | None]
"""The predictions, and the truth if there is any."""
_LET_GO = np.empty(0, np.uint8)
"""What stands for a mask that is in a file."""


def _views_of(learn: Learner, views: ViewsLike) -> list[SingleView]:
    if views is None:  # A model that never saw a mirror image may lose by one.
        return list(Views(flip_axes(learn.dls[0]), 1))
    # Unlike a box, a pixel needs no view of the whole, which for a large image would be blurred or would not fit.
    return [view for view in as_views(views) if view.tile or not (isinstance(views, Views) and views.tile)]


def _counting_of(learn: Learner, options: CountingOptions) -> Counting:
    own = next((one.counting for one in learn.metrics if isinstance(one, SegmentationMetric)), Counting())
    if unknown := options.keys() - asdict(own).keys():
        raise TypeError(
            f"`{unknown.pop()}` is no argument of `tta_masks`; flips, scales and tiles go in `views=Views(...)`"
        )
    return Counting.checked(**asdict(own) | {name: value for name, value in options.items() if value is not None})  # type: ignore[arg-type]


def _stated_format(learn: Learner) -> MaskFormat | None:
    """That of the learner's `ClassMaskBlock`, if it was given `colors` or `ids`."""
    steps = (step for column in column_steps(getattr(learn.dls[0], "dataset", None)) for step in column)
    own = next((step.mask_format for step in steps if isinstance(step, OpenClassMask)), None)
    return own if own and (own.colors or own.is_stated) else None


@dataclass(frozen=True)
class _TrueMasks:
    """A data set's masks, read when they are asked for."""

    dataset: Sequence
    truths: MaskTruth

    def __getitem__(self, index: int) -> np.ndarray:
        return np.asarray(self.truths.from_target(self.dataset[index][1:]))


class MaskRun:
    """The `views` of each of `learners` on `items`, or else on `dl`, or else on the first one's loader `ds_idx`.

    `labelled` is the loader whose transforms and codes are the truth's, if that is another.
    """

    def __init__(
        self,
        learners: Sequence[Learner],
        views: Sequence[ViewsLike],
        weights: Iterable[float] | None,
        ds_idx: int,
        dl: Loader,
        items: Items | None,
        options: CountingOptions,
        labelled: Loader = None,
    ) -> None:
        if any(isinstance(learn, DetectionLearner) for learn in learners):
            raise ValueError("this is a detector's learner; call `tta_wbf`, which keeps any masks of its objects")
        self.weights, self.views = as_weights(weights, len(learners)), [*map(_views_of, learners, views)]
        if not any(self.weights):
            raise ValueError(f"`weights` is {self.weights}, which silences every learner; give one a weight above 0")
        items = list(items) if isinstance(items, Iterator) else items
        loader, dataset = pick_data(learners[0], ds_idx, dl, items)
        self.labelled, self.options = unsharded(loader if labelled is None else labelled), options
        self.keeps_probabilities: bool | None = False
        self.has_new_images = items is not None
        self.truths = MaskTruth(self.labelled)
        self._voting: tuple[Ballot, MaskClasses] | None = None
        self.segmenters = [
            Segmenter(learn, _counting_of(learn, options), self.truths, member) for member, learn in enumerate(learners)
        ]
        self.runner = self._member(0, loader, dataset)
        if len(learners) > 1 and items is None and isinstance(dataset, Datasets):
            items = image_inputs(dataset)
        for member, learn in enumerate(learners[1:], 1):
            own = unsharded(learn.dls[1])
            self.runner.join(self._member(member, own, dataset if items is None else new_dataset(own.dataset, items)))
        self.names = mask_names(self.runner.source.files or [None] * len(dataset))

    def _member(self, member: int, loader: Loader, dataset: Sequence[object]) -> LearnerRun:
        one, views, truths = self.segmenters[member], self.views[member], None if member else self.truths
        return LearnerRun(one.learn, loader, dataset, views, one, one.input, self._new_reducer, truths, with_mask)

    def _new_reducer(self, size: Size) -> MaskReducer:
        return MaskReducer(size, self.views, self._ballot, self.keeps_probabilities)

    def _ballot(self) -> Ballot | None:
        channels = [one.channels for one in self.segmenters if one.channels]
        if self._voting is None and len(channels) == len(self.segmenters):
            n_views, void_is_stated = [*map(len, self.views)], self.options.get("void") is not None
            ballot, classes = make_ballot(channels, self.weights, n_views, void_is_stated)
            is_firsts = classes.codes == codes_of(self.segmenters[0].learn.dls)
            own_format = _stated_format(self.segmenters[0].learn) if is_firsts else None
            self._voting = ballot, classes._replace(mask_format=own_format)
        return self._voting and self._voting[0]

    @property
    def classes(self) -> MaskClasses:
        """Those of the predictions. Until the models have run, all that is known is the first learner's codes."""
        if self._voting is not None:
            return self._voting[1]
        codes = codes_of(self.segmenters[0].learn.dls)
        return MaskClasses(len(codes or ()), codes, resolve_void(None, codes), False)

    def _true_classes(self) -> MaskClasses:
        """Those of the predictions, unless the loader has codes of its own."""
        own, codes = self.classes, codes_of(self.labelled)
        if codes == codes_of(self.segmenters[0].learn.dls) and (first := self.segmenters[0].channels):
            codes = first.names  # As the metrics' options and the model's channels amend them.
        if codes is None or codes == own.codes:
            return own
        void_names = [name for index, name in enumerate(own.names) if index in own.void]
        named = [index for index, code in enumerate(codes) if code in void_names]
        beyond = [value for value in own.void if not 0 <= value < max(own.n_classes, len(codes))]
        void = resolve_void(None, codes, named + beyond, block_void_of(self.labelled))
        return MaskClasses(len(codes), codes, void, own.is_multilabel)

    def _has_misread(self) -> bool:
        """Whether scores that were taken for probabilities turned out to be logits. All ranks must call this."""
        ranks = gather(([(one.gives_logits, one.was_read_as_probabilities) for one in self.segmenters], self._voting))
        flags, self._voting = np.any([own for own, _ in ranks], 0), next((own for _, own in ranks if own), None)
        for one, (gives_logits, _) in zip(self.segmenters, flags.tolist()):
            one.gives_logits, one.was_read_as_probabilities = gives_logits, False
        return bool(flags.all(1).any())

    def _as_sets(self, outcome: Outcome[ClassMap, np.ndarray], folder: Path | None) -> Masks:
        indices, images = [index for index, _ in outcome.finished], [image for _, image in outcome.finished]
        catalog, names = self.runner.catalog_of(outcome), [self.names[index] for index in indices]
        probs = [torch.from_numpy(one) for image in images if (one := image.result.probabilities) is not None]
        masks: Lookup[np.ndarray] = [image.result.mask for image in images]
        true: Lookup[np.ndarray] = [image.truth for image in images if image.truth is not None]
        if folder is not None:
            masks = SavedMasks(self.classes, folder, names)
            true = Picked(_TrueMasks(self.runner.source.dataset, self.truths), indices)
        preds = MaskSet.wrap(masks, catalog, self.classes, names, probs if probs or self.keeps_probabilities else None)
        is_labelled = images and all(image.truth is not None for image in images)
        return preds, MaskSet.wrap(true, catalog, self._true_classes(), names) if is_labelled else None

    def run(
        self,
        errors: Errors,
        keeps_probabilities: bool | None,
        save_to: str | os.PathLike[str] | None = None,
        indices: Sequence[int] | None = None,
    ) -> Masks:
        """All the images, or all of `indices`. `None` keeps the probabilities only where they have a threshold."""
        self.keeps_probabilities, folder = keeps_probabilities, None if save_to is None else Path(save_to).absolute()

        def write(index: int, image: Finished[ClassMap, np.ndarray]) -> Finished[ClassMap, np.ndarray]:
            self.classes.write(image.result.mask, Path(folder or ""), self.names[index])
            truth = None if image.truth is None else _LET_GO
            return image._replace(result=image.result._replace(mask=_LET_GO), truth=truth)

        if folder is not None:
            with failing_together():
                check_distinct(self.names, self.runner.source.files)
                check_replaceable(folder / f"{name}.png" for name in self.names)
        outcome = self.runner.run_all(errors, indices, None if folder is None else write)
        if isinstance(outcome.error, Exception | None) and self._has_misread():
            outcome = self.runner.run_all(errors, indices, None if folder is None else write)
        if self.has_new_images and outcome.finished and not any(view.tile for view in self.views[0]):
            warn_of_shrinking(self.segmenters[0].learn, max((image.size for _, image in outcome.finished), key=max))
        return outcome.deliver(self._as_sets(outcome, folder))
