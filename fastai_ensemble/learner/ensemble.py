"""Several learners on the same images, with their classes matched by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from fastai.learner import Learner
from fastcore.meta import delegates

from ..data.contents import files_of, image_inputs, opens_files, opens_upright
from ..data.internals import Loader, unsharded, with_dataset
from ..data.items import Items, new_dataset
from ..detections import DetectionSet
from ..detections.alignment import common_catalog
from ..detections.catalog import Skipped
from ..detections.vocab import BACKGROUND, joint_vocab
from ..formats.images import read_header
from ..fusion import FuseOptions, check_options, fuse
from ..fusion.options import OptionsBeyondWeights, as_weights, of_each_source
from ..views import SingleView, ViewsLike, as_views
from .folds import check_folds, check_held_out, check_unseen
from .inference import Inference, Predictions, Sources, fuse_or_keep
from .runs import Errors, pick_data

ViewsOfEach = ViewsLike | Sequence[ViewsLike]
"""The views for all learners, or a list with those of each."""


def views_per_learner(learners: Sequence[Learner], views: ViewsOfEach) -> list[Any]:
    """What was passed as `views` for each of `learners`."""
    if isinstance(learners, Learner) or not len(learners) or not all(isinstance(one, Learner) for one in learners):
        raise TypeError("`learners` must be a list of fastai `Learner`s")
    if not isinstance(views, list | tuple) or all(isinstance(view, SingleView | Mapping) for view in views):
        return [list(views) if isinstance(views, Iterator) else views] * len(learners)
    if len(views) != len(learners):
        raise ValueError(f"`views` has {len(views)} entries for {len(learners)} learners; pass one `Views` for each")
    return list(views)


def _check_one_frame(learners: Sequence[Learner], first: Loader, items: Items | None) -> None:
    """Refuse turned photos, if some learners see them upright and others as they are stored."""
    datasets = [first.dataset, *(learn.dls[1].dataset for learn in learners[1:])]
    if len({opens_upright(dataset) for dataset in datasets if opens_files(dataset)}) < 2:
        return
    for file in files_of(datasets[0] if items is None else new_dataset(datasets[0], items)) or ():
        with suppress(OSError):  # The run names it, and can skip it.
            if file is not None and read_header(file).turn is not None:
                raise ValueError(
                    f"{file} has an orientation, which `DetectionDataLoaders` applies and fastai's `ImageBlock` does "
                    "not, so the learners' boxes would not agree; make all their loaders in one way"
                )


def _joint_vocab(sets: Sequence[DetectionSet]) -> list[str]:
    if any(one.vocab is None for one in sets):
        raise ValueError("one of `learners` has no vocab, so its classes cannot be matched to the others' by name")
    return joint_vocab([BACKGROUND], [one.vocab or [] for one in sets])


def _joined(
    runs: list[tuple[list[int], list[DetectionSet]]], targs: DetectionSet | None, skipped: tuple[Skipped, ...]
) -> Sources:
    """Each learner's finished images and sources, as sources of the images that all finished, in one vocab."""
    common = sorted(set.intersection(*(set(indices) for indices, _ in runs)))
    vocab = _joint_vocab([source for _, own in runs for source in own])

    def aligned(one: DetectionSet, indices: list[int]) -> DetectionSet:
        return (one if indices == common else one[np.searchsorted(indices, common)]).with_vocab(vocab)

    sources = [aligned(source, indices) for indices, own in runs for source in own]
    # The others ran on what the first learner's items stand for, so only it knows the items and their ids.
    unnamed = [one.with_catalog(replace(one.catalog, items=None, image_ids=None, files=None)) for one in sources[1:]]
    catalog = replace(common_catalog([sources[0], *unnamed]), skipped=skipped)
    if targs is not None:
        targs = aligned(targs, runs[0][0])
        targs = targs.with_catalog(replace(targs.catalog, known_labels=None, skipped=catalog.skipped))
    return [one.with_catalog(one.catalog.of_source(catalog)) for one in sources], targs


def first_loader(learners: Sequence[Learner], dl: Loader, items: Items | None) -> Loader:
    """The first learner's own, with the images of `dl` if that is given: another learner may have made it."""
    own = learners[0].dls[1]
    if dl is None:
        if items is None:
            check_unseen(learners)
        return own
    if items is not None:
        raise ValueError("both `items` and `dl` are given; pass one")
    loader, dataset = pick_data(learners[0], 1, dl, None)
    check_held_out(learners, dataset)
    return with_dataset(unsharded(own), dataset) if opens_files(dataset) and opens_files(own.dataset) else loader


def ensemble_preds(
    learners: Sequence[Learner],
    items: Items | None = None,
    views: ViewsOfEach = None,
    errors: Errors = "raise",
    dl: Loader = None,
) -> Sources:
    """`tta_preds` for several learners: `(sources, targs)`, with a set for each view of each, all in one vocab.

    The arguments are those of `ensemble_wbf`.
    """
    per_learner = [*map(as_views, views_per_learner(learners, views))]
    first, items = first_loader(learners, dl, items), list(items) if isinstance(items, Iterator) else items
    _check_one_frame(learners, first, items)
    runs: list[tuple[list[int], list[DetectionSet]]] = []
    skipped: dict[int, Skipped] = {}
    targs = None
    for learn, own_views in zip(learners, per_learner):
        inference = Inference(learn, dl=None if runs else first, items=items, views=own_views)
        outcome = inference.run.run_all(errors)
        sources, own_targs = inference.as_sets(outcome)
        targs = targs if runs else own_targs
        runs.append(([index for index, _ in outcome.finished], sources))
        skipped = {index: one for (index, _), one in zip(outcome.skipped, sources[0].catalog.skipped)} | skipped
        outcome.deliver(([source for _, own in runs for source in own], targs))
        # The first learner's validation images stand for all, since the others may have split theirs otherwise.
        items = image_inputs(first.dataset) if items is None else items
    return _joined(runs, targs, tuple(skipped[index] for index in sorted(skipped)))


def oof_preds(learners: Sequence[Learner], views: ViewsLike = None, errors: Errors = "raise") -> Sources:
    """Out-of-fold predictions: `tta_preds` of each learner on its own validation set, joined as `(sources, targs)`.

    Every image is predicted by a model that did not train on it, so a score of these is a fair one for the folds.
    `learners` are the folds of a cross-validation, and `views` and `errors` are those of `tta_wbf`.
    """
    per_learner = views_per_learner(learners, as_views(views))
    check_folds(learners)
    sources: list[DetectionSet] = []
    targs = None
    for learn, own_views in zip(learners, per_learner):
        outcome, (own_sources, own_targs) = Inference(learn, views=own_views).run_all(errors)
        targs = own_targs if targs is None or own_targs is None else targs + own_targs
        sources = [earlier + own for earlier, own in zip(sources, own_sources)] if sources else own_sources
        outcome.deliver((sources, targs))
    return sources, targs


def _spread(
    values: Iterable[float], per_learner: list[list[SingleView]], per_view: bool, name: str
) -> tuple[list[float], bool]:
    """`values` for each source, and whether they were given for each learner."""
    listed, views = list(values), [view for own in per_learner for view in own]
    if len(listed) == len(per_learner) and not (per_view and len(listed) == len(set(views))):
        return [value for value, own in zip(as_weights(listed, len(listed), name), per_learner) for _ in own], True
    return list(of_each_source(listed, views, name) or ()), False


@delegates(fuse, but=["sources"])
def ensemble_wbf(
    learners: Sequence[Learner],
    items: Items | None = None,
    views: ViewsOfEach = None,
    weights: Iterable[float] | None = None,
    errors: Errors = "raise",
    score_scales: Iterable[float] | None = None,
    dl: Loader = None,
    per_view: bool = False,
    **kwargs: Unpack[OptionsBeyondWeights],
) -> Predictions:
    """`tta_wbf` for several learners, each through its own loader, as `(preds, targs)`.

    Classes are matched by name, and a model does not vote against a class that it does not know.

    Args:
        learners: The learners. The result has the first one's vocab, followed by the classes that the others add.
        items: The images. By default, the first learner's validation set, which gives `targs` too. That is refused if
            another learner trains on some of it, as another fold does.
        views: The views for all, or a list with a `Views` for each learner.
        weights: One for each learner, divided among its views; or one for each source of `ensemble_preds`; or one for
            each view. By default the learners count equally.
        errors: As in `tta_wbf`. An image that one learner skips is left out for all. An error's `results` are unfused:
            `(sources, targs)`, in which the last learner's sources end where it stopped.
        score_scales: As in `fuse`, with one for each learner, source or view.
        dl: A loader whose images to run on, with their truth if it has any.
        per_view: Whether those two are for each view, even if there are as many learners. `tune_fusion` sets it.
        kwargs: The other options of `fuse`.
    """
    per_learner = [*map(as_views, views_per_learner(learners, views))]
    if weights is None:
        weights, are_of_learners = _spread([1.0] * len(learners), per_learner, False, "weights")
    else:
        weights, are_of_learners = _spread(weights, per_learner, per_view, "weights")
    shares = [len(own) for own in per_learner for _ in own]
    weights = [weight / n for weight, n in zip(weights, shares)] if are_of_learners else weights
    scales = None if score_scales is None else _spread(score_scales, per_learner, per_view, "score_scales")[0]
    options: FuseOptions = {**kwargs, "weights": weights, "score_scales": scales}
    check_options(len(shares), **options)
    return fuse_or_keep(*ensemble_preds(learners, items, per_learner, errors, dl), options)
