"""Running views on a learner's model and data, whatever the task, without firing any of its events."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from fastai.learner import Learner
from fastprogress.fastprogress import progress_bar
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..adapters import Adapter, InputSpec
from ..data.contents import check_files_exist
from ..data.internals import Loader, autocast_dtype, has_callback, unsharded
from ..data.items import Items, new_dataset
from ..data.probes import Probe, with_boxes
from ..data.source import LoaderSource, OpenedImages, TruthReader
from ..detections.catalog import Catalog, Picked, Skipped
from ..distributed import any_failure, failing_together, gather, own_shard, world_size
from ..geometry import Size
from ..messages import warn
from ..tta import Finished, Passes, Reducer, run_views
from ..views import SingleView
from .batches import renormalizer

Errors = Literal["raise", "skip"]
type Store[Result, Truth] = Callable[[int, Finished[Result, Truth]], Finished[Result, Truth]]
"""Given an image's index in the data set as soon as it is finished, this returns what is to be kept of it."""


@dataclass
class Outcome[Result, Truth]:
    """How far a run got. Images go by their index in the data set."""

    finished: list[tuple[int, Finished[Result, Truth]]] = field(default_factory=list)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    error: BaseException | None = None
    seconds: list[float] = field(default_factory=list)
    """What each view's passes took an image, on this rank."""

    def deliver[Value](self, results: Value) -> Value:
        """Return what was made of the finished images, or raise the run's error with that as its `results`."""
        if self.error is None:
            return results
        vars(self.error)["results"] = results
        self.error.add_note(f"This error's `results` hold the {len(self.finished):,} images that were finished.")
        raise self.error


def pick_data(learn: Learner, ds_idx: int, dl: Loader, items: Items | None) -> tuple[Loader, Sequence[object]]:
    """The loader whose transforms apply, and the data set: of `items`, or else of `dl`, or else of loader `ds_idx`."""
    if not isinstance(ds_idx, int):
        raise TypeError(f"`ds_idx` is a {type(ds_idx).__name__}; pass new images as `items=`, or a loader as `dl=`")
    if dl is None and ds_idx >= len(learn.dls.loaders):
        raise ValueError(
            f"`ds_idx` is {ds_idx}, but the learner has {len(learn.dls.loaders)} loaders; pass `items=` or `dl=`"
        )
    loader = unsharded(learn.dls[ds_idx] if dl is None else dl)
    if not hasattr(loader, "dataset"):
        raise TypeError(f"`dl` is a {type(loader).__name__}; pass a `DataLoader`, such as `dls.test_dl(files)`")
    if items is None and not len(loader.dataset):
        raise ValueError(
            "the loader is empty, as without `dls`, after `load_learner` or in a split of very few images; "
            "pass the images as `items=`"
        )
    return loader, loader.dataset if items is None else new_dataset(loader.dataset, items)


def _place_model(learn: Learner) -> Tensor | None:
    """Move a model that is still on the CPU to the loaders' device, as `fit` would, and return one of its weights.

    Any other stays where it is. Under `distrib_ctx` the loaders name the same GPU on every rank.
    """
    weights, wanted = next(learn.model.parameters(), None), getattr(learn.dls, "device", None)
    if weights is None or wanted is None or not weights.is_cpu or isinstance(learn.model, DistributedDataParallel):
        return weights
    is_one_of_many = world_size() > 1 and torch.device(wanted).type == "cuda"
    return next(learn.model.to(torch.cuda.current_device() if is_one_of_many else wanted).parameters())


class LearnerRun[Output, Result, Truth]:
    """The views of one data set through one learner. A task brings its adapter, its truth and its reducer.

    The `stats` of `spec` take the place of the loader's own normalisation, unless they are `None`.
    """

    def __init__(
        self,
        learn: Learner,
        loader: Loader,
        dataset: Sequence[object],
        views: list[SingleView],
        adapter: Adapter[Output],
        spec: InputSpec,
        new_reducer: Callable[[Size], Reducer[Output, Result]],
        truths: TruthReader[Truth] | None = None,
        probe: Probe = with_boxes,
    ) -> None:
        weights, renormalize = _place_model(learn), renormalizer(loader, spec.stats)
        self.learn, self.device_type = learn, "" if weights is None else weights.device.type

        def finish(images: Tensor) -> Tensor:
            return renormalize(images) if weights is None else renormalize(images).to(weights)

        self.source, self.new_reducer = LoaderSource(loader, dataset, truths, finish, probe), new_reducer
        self.members = [partial(Passes, adapter, spec, self.source, views, self._autocast)]

    def join(self, other: LearnerRun[Output, Result, Truth]) -> None:
        """Have another learner, on the same images, feed this run's reducers too."""
        other.source.share_images(self.source)
        self.members += other.members

    def _autocast(self) -> AbstractContextManager[object]:
        dtype = autocast_dtype(self.learn, self.device_type)
        return nullcontext() if dtype is None else torch.autocast(self.device_type, dtype)

    def _run(
        self, indices: Sequence[int], errors: Errors, is_whole_run: bool, store: Store[Result, Truth] | None = None
    ) -> Outcome[Result, Truth]:
        finished: list[Finished[Result, Truth]] = []
        outcome: Outcome[Result, Truth] = Outcome()
        has_bar = is_whole_run and has_callback(self.learn, "progress") and len(indices) > 1
        shown: Iterable[int] = progress_bar(indices, leave=False) if has_bar else indices
        members = [new_passes(len(indices)) for new_passes in self.members]

        def keep(image: Finished[Result, Truth]) -> None:
            finished.append(image if store is None else store(indices[image.position], image))

        try:
            failures = run_views(members, shown, self.new_reducer, keep, skips_failures=errors == "skip")
            if errors == "skip":
                outcome.skipped = [(indices[position], str(error)) for position, error in failures]
            elif failures:
                outcome.error = failures[0].error
                if is_whole_run:
                    outcome.error.add_note("With `errors='skip'`, the run goes on past such an image.")
        except (Exception, KeyboardInterrupt) as error:
            outcome.error = error
        outcome.finished = [(indices[one.position], one) for one in sorted(finished, key=lambda one: one.position)]
        outcome.seconds = [seconds for passes in members for seconds in passes.seconds]
        return outcome

    def catalog_of(self, outcome: Outcome[Result, Truth]) -> Catalog:
        """What is known of the images that were finished, and of those that were skipped."""
        source, indices = self.source, [index for index, _ in outcome.finished]
        if outcome.skipped:
            n_skipped, (_, why) = len(outcome.skipped), outcome.skipped[0]
            n_images = n_skipped + len(indices)
            warn(f"skipped {n_skipped:,} of {n_images:,} images, which `.skipped` lists. The first: {why}")
        skipped = [Skipped(source.items[index] if source.items else index, why) for index, why in outcome.skipped]
        catalog = Catalog(
            [image.size for _, image in outcome.finished],
            None if source.items is None else [source.items[index] for index in indices],
            images=Picked(OpenedImages(source.dataset), indices),
            skipped=tuple(skipped),
        )
        files = [source.files[index] for index in indices] if source.files else []
        return replace(catalog, files=files) if any(files) and files != catalog.image_files() else catalog

    def run_some(self, indices: Sequence[int]) -> Outcome[Result, Truth]:
        """The images `indices`, on this rank alone."""
        return self._run(indices, "raise", is_whole_run=False)

    def run_all(
        self, errors: Errors, indices: Sequence[int] | None = None, store: Store[Result, Truth] | None = None
    ) -> Outcome[Result, Truth]:
        """All the images, or all of `indices`. Each rank runs a shard and gets the whole; if one fails, all do."""
        if errors not in ("raise", "skip"):
            raise ValueError(f"`errors` is {errors!r}; pass 'raise' or 'skip'")
        indices, files = range(len(self.source)) if indices is None else indices, self.source.files
        if errors == "raise":
            with failing_together():
                check_files_exist(files[index] for index in indices if files)
        own = self._run([indices[place] for place in own_shard(len(indices))], errors, True, store)
        if isinstance(own.error, Exception | None):  # After Ctrl-C, wait for no other rank.
            own.error, ranks = any_failure(own.error), gather((own.finished, own.skipped))
            own.finished = [image for finished, _ in ranks for image in finished]
            own.skipped = [image for _, skipped in ranks for image in skipped]
        return own
