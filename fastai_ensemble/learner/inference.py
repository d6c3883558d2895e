"""Detection on a learner: its adapter, and a run's boxes as sets."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fastai.learner import Learner
from fastai.torch_core import get_model

from ..adapters import Classes, Decode, Detector, InputSpec, Preprocessing, Stats, adapt
from ..adapters.sizing import Sizing
from ..data.contents import is_read_by_us
from ..data.fitting import fit_loader
from ..data.internals import Loader
from ..data.items import Items
from ..data.labelling import Labelling, vocab_in
from ..data.reading import check_depth
from ..data.source import scaler_of
from ..detections import Detections, DetectionSet
from ..fusion import FuseOptions, fuse
from ..geometry import Size
from ..tta.boxes import BoxReducer, ViewBoxes
from ..views import ViewsLike, as_views
from .batches import normalizers_of
from .cautions import warn_of_cap, warn_of_unknown_classes
from .runs import Errors, LearnerRun, Outcome, pick_data

Sources = tuple[list[DetectionSet], DetectionSet | None]
"""One set of predictions per view, and the truth if there is any."""
Predictions = tuple[DetectionSet, DetectionSet | None]


class DetectorSettings(NamedTuple):
    """What `detection_learner` was told of its model."""

    classes: Classes | None = None
    decode: Decode | None = None
    stats: Stats | None = None
    stride: int | None = None
    fixed_size: bool | Size = False
    preprocessing: Preprocessing | None = None
    """The model's own, as it was when the learner was made."""
    vocab: list[str] | None = None
    """That of the loaders then, which a head without names goes on numbering its classes by."""


def _settings_of(learn: Learner) -> DetectorSettings | None:
    return vars(learn).get("detector_settings")  # `getattr` on a learner falls through to its model.


def detector_of(learn: Learner, decode: Decode | None = None) -> Detector:
    """The adapter for the learner's model, with the settings that `detection_learner` was given."""
    settings = _settings_of(learn) or DetectorSettings()
    vocab = vocab_in(learn.dls)
    if vocab and settings.vocab and set(vocab) <= set(settings.vocab):
        vocab = settings.vocab
    return adapt(get_model(learn.model), vocab, decode or settings.decode, settings.classes)


def only_predicts(learn: Learner) -> bool:
    """Whether a learner has no loss, or only the one that fastai guesses from its blocks, which cannot take boxes."""
    return not callable(learn.loss_func) or type(learn.loss_func) is type(
        getattr(learn.dls.train_ds, "loss_func", None)
    )


def input_of(learn: Learner, detector: Detector, loader: Loader) -> InputSpec:
    """The model's own input, with what `detection_learner` was told.

    Any other learner's is its loader's batches as they are, unless it can neither train nor was given a normalisation.
    """
    spec, told = detector.input, _settings_of(learn)
    if told is None and only_predicts(learn) and is_read_by_us(learn.dls.train_ds) and not normalizers_of(loader):
        told = DetectorSettings(preprocessing=detector.preprocessing())
    if told is None:
        return replace(spec, stats=None)
    own = told.preprocessing or Preprocessing()
    if isinstance(told.fixed_size, tuple):
        spec = replace(spec, fixed_size=told.fixed_size, sizing=Sizing("fit", told.fixed_size), is_binding=True)
    return replace(
        spec,
        stats=told.stats or own.stats or spec.stats,
        stride=told.stride or spec.stride,
        takes_loader_size_only=bool(told.fixed_size),
        sizing=spec.sizing or (None if told.fixed_size else own.sizing),
    )


def fuse_or_keep(sources: list[DetectionSet], targs: DetectionSet | None, options: FuseOptions) -> Predictions:
    """Fuse what a run found. If that fails, the error carries it unfused, since it took long to make."""
    try:
        return fuse(sources, **options), targs
    except (ValueError, MemoryError, KeyboardInterrupt) as error:
        vars(error)["results"] = sources, targs
        error.add_note("This error's `results` hold the unfused `(sources, targs)`, to pass to `fuse`.")
        raise


class Inference:
    """A `LearnerRun` for boxes: of `items`, or else of `dl`, or else of the learner's loader `ds_idx`."""

    def __init__(
        self,
        learn: Learner,
        ds_idx: int = 1,
        dl: Loader = None,
        items: Items | None = None,
        views: ViewsLike = 1,
        decode: Decode | None = None,
    ) -> None:
        loader, dataset = pick_data(learn, ds_idx, dl, items)
        check_depth(dataset)
        self.detector, self.views = detector_of(learn, decode), as_views(views)
        self.detector.feeds_fusion = len(self.views) > 1
        relatives = [getattr(one, "dataset", None) for one in (loader, *getattr(learn.dls, "loaders", ()))]
        self.labelling = Labelling(dataset, self.detector.vocab, relatives, scaler_of(loader))
        loader, spec, _ = fit_loader(loader, input_of(learn, self.detector, loader), learn.dls[0], is_padded=False)
        self.run = LearnerRun(learn, loader, dataset, self.views, self.detector, spec, BoxReducer, self.labelling)

    def as_sets(self, outcome: Outcome[ViewBoxes, Detections]) -> Sources:
        """The finished images of a run, in their order."""
        catalog = self.labelling.described(replace(self.run.catalog_of(outcome), vocab=self.labelling.vocab))
        images, vocab = [image for _, image in outcome.finished], self.detector.vocab
        known = images[0].result.known_labels if images else None
        if known is None and vocab is not None and catalog.vocab != vocab:
            known = list(range(len(vocab)))
        sources = [
            DetectionSet(image.result.views[index] for image in images).with_catalog(
                replace(catalog, known_labels=known, view=view, zooms=[one.result.views[index].zoom for one in images])
            )
            for index, view in enumerate(self.views)
        ]
        truths = [image.truth for image in images if image.truth is not None]
        return sources, DetectionSet(truths).with_catalog(catalog) if truths and len(truths) == len(images) else None

    def run_all(
        self, errors: Errors, indices: list[int] | None = None
    ) -> tuple[Outcome[ViewBoxes, Detections], Sources]:
        """The outcome for all the images, or all of `indices`, and its sets."""
        outcome = self.run.run_all(errors, indices)
        sources, targs = self.as_sets(outcome)
        self.warn_of_limits(sources[0], targs)
        return outcome, (sources, targs)

    def warn_of_limits(self, source: DetectionSet, targs: DetectionSet | None) -> None:
        """Warn where the model could not score in full, whatever it has learned."""
        if targs is None:
            return
        warn_of_unknown_classes(self.detector, source, targs)
        if all(view.tile is None for view in self.views):
            warn_of_cap(self.detector, targs)

    def sources_of(self, indices: Iterable[int]) -> Sources:
        """The sources of some images, on this rank alone."""
        outcome = self.run.run_some(list(indices))
        if outcome.error is not None:
            raise outcome.error
        return self.as_sets(outcome)
