"""`learn.tta_masks`, and the same for several learners."""

import os
from collections.abc import Iterable, Sequence
from typing import Unpack

from fastai.learner import Learner
from fastcore.basics import patch

from ..data.internals import Loader
from ..data.items import Items
from ..learner.ensemble import ViewsOfEach, first_loader, views_per_learner
from ..learner.runs import Errors
from ..views import ViewsLike
from .options import CountingOptions
from .runs import MaskRun, Masks


@patch
def tta_masks(
    self: Learner,
    ds_idx: int = 1,
    dl: Loader = None,
    items: Items | None = None,
    views: ViewsLike = None,
    errors: Errors = "raise",
    probs: bool = False,
    save_to: str | os.PathLike[str] | None = None,
    **kwargs: Unpack[CountingOptions],
) -> Masks:
    """Segment with test-time augmentation, and return `(preds, targs)`: `MaskSet`s at the images' own sizes.

    The views' probabilities are averaged in the original image's pixels. Void is never predicted. `targs` is `None`
    without labels.

    Args:
        ds_idx: The learner's loader to run on: 1 for validation, 0 for training (without its augmentation).
        dl: A loader to run on instead.
        items: New images to run on instead: a folder, files, PIL images or arrays.
        views: A number of passes an image, a `Views`, or a list of `SingleView`s. The default is the image and its
            mirror images along the axes that training flips. The tiles of a `Views` take the place of the whole image.
        errors: `'skip'` leaves out images that cannot be read or give NaN, and lists them in `preds.skipped`. With
            `'raise'`, the error names the image, and its `results` hold `(preds, targs)` for those that were finished.
        probs: Whether to keep the probabilities too, in `preds.probs`. They take 4 bytes for each class and pixel.
        save_to: A folder to write each mask to as soon as it is finished, as `preds.save` would. Neither set then
            holds a mask, and both read theirs from the files.
        kwargs: `void`, `codes`, `axis`, `multilabel` and `thresh`, as in `seg_metrics`. By default, those of the
            learner's first metric.
    """
    return MaskRun([self], [views], None, ds_idx, dl, items, kwargs).run(errors, probs, save_to)


def ensemble_masks(
    learners: Sequence[Learner],
    items: Items | None = None,
    views: ViewsOfEach = None,
    weights: Iterable[float] | None = None,
    errors: Errors = "raise",
    dl: Loader = None,
    probs: bool = False,
    save_to: str | os.PathLike[str] | None = None,
    **kwargs: Unpack[CountingOptions],
) -> Masks:
    """`tta_masks` for several learners, each through its own loader, as `(preds, targs)`.

    Classes are matched by name, and a model does not vote against a class that it does not know.

    Args:
        learners: The learners. The result has the first one's codes, followed by the classes that the others add.
        items: The images. By default, the first learner's validation set, which gives `targs` too. That is refused if
            another learner trains on some of it, as another fold does.
        views: The views for all, or a list with those of each learner.
        weights: How much each learner counts, however many views it has. By default they count equally.
        dl: A loader whose images to run on, with their truth if it has any.

    The other arguments are those of `tta_masks`.
    """
    per_learner = views_per_learner(learners, views)
    loader = first_loader(learners, dl, items)
    return MaskRun(learners, per_learner, weights, 1, loader, items, kwargs, dl).run(errors, probs, save_to)
