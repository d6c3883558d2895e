"""Several learners on the same images, with their classes matched by name."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastai.learner import Learner
from fastcore.meta import delegates

from ..data.source import image_inputs
from ..detections import DetectionSet
from ..detections.alignment import shared_catalog
from ..detections.vocab import BACKGROUND, joint_vocab
from ..fusion import check_options, fuse
from ..fusion.options import as_weights
from ..views import SingleView, as_views
from .inference import Sources, run_views


def _views_per_learner(learners: Sequence[Learner], views: Any) -> list[list[SingleView]]:
    if isinstance(learners, Learner) or not len(learners) or not all(isinstance(one, Learner) for one in learners):
        raise TypeError("`learners` must be a list of fastai `Learner`s")
    if not isinstance(views, list | tuple) or all(isinstance(view, SingleView) for view in views):
        return [as_views(views)] * len(learners)
    if len(views) != len(learners):
        raise ValueError(f"`views` has {len(views)} entries for {len(learners)} learners; pass one `Views` for each")
    return [as_views(own) for own in views]


def _joint_vocab(sets: Sequence[DetectionSet]) -> list[str]:
    if any(one.vocab is None for one in sets):
        raise ValueError("one of `learners` has no vocab, so its classes cannot be matched to the others' by name")
    return joint_vocab([BACKGROUND], [one.vocab or [] for one in sets])


def ensemble_preds(learners: Sequence[Learner], items: Any = None, views: Any = None) -> Sources:
    """`tta_preds` for several learners: `(sources, targs)`, with a set for each view of each, all in one vocab.

    The arguments are those of `ensemble_wbf`.
    """
    per_learner = _views_per_learner(learners, views)
    items = list(items) if isinstance(items, Iterator) else items
    sources, targs = run_views(learners[0], 1, None, items, per_learner[0], None)
    # The first learner's validation images stand for all, since the others may have split theirs otherwise.
    items = image_inputs(learners[0].dls[1].dataset) if items is None else items
    for learn, own_views in zip(learners[1:], per_learner[1:]):
        own_sources, _ = run_views(learn, 1, None, items, own_views, None)
        sources += [source.described(items=None, image_ids=None) for source in own_sources]
    vocab = _joint_vocab(sources)
    sources = [source.with_vocab(vocab) for source in sources]
    targs = None if targs is None else targs.with_vocab(vocab).described(known_labels=None)
    facts = {name: value for name, value in vars(shared_catalog(sources)).items() if name != "known_labels"}
    return [source.described(**facts) for source in sources], targs


@delegates(fuse, but=["sources"])
def ensemble_wbf(
    learners: Sequence[Learner],
    items: Any = None,
    views: Any = None,
    weights: Iterable[float] | None = None,
    **kwargs: Any,
) -> tuple[DetectionSet, DetectionSet | None]:
    """`tta_wbf` for several learners, each through its own loader, as `(preds, targs)`.

    Classes are matched by name, and a model does not vote against a class that it does not know.

    Args:
        learners: The learners. The result has the first one's vocab, followed by the classes that the others add.
        items: The images. By default, the first learner's validation set, which gives `targs` too.
        views: The views for all, or a list with a `Views` for each learner.
        weights: One for each learner, shared out among its views; or one for each source of `ensemble_preds`, as
            `tune_fusion` gives them. By default the learners count equally.
        kwargs: The other options of `fuse`.
    """
    per_learner = _views_per_learner(learners, views)
    counts = [len(own) for own in per_learner]
    weights = [1.0] * len(counts) if weights is None else list(weights)
    if len(weights) == len(counts):
        weights = [weight / n for weight, n in zip(as_weights(weights, len(counts)), counts) for _ in range(n)]
    check_options(sum(counts), weights=weights, **kwargs)
    sources, targs = ensemble_preds(learners, items, per_learner)
    return fuse(sources, weights=weights, **kwargs), targs
