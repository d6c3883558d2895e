"""The methods that every `Learner` gains."""

from typing import Unpack

from fastai.learner import Learner
from fastcore.basics import patch
from fastcore.meta import delegates

from ..adapters import Decode
from ..data.internals import Loader
from ..data.items import Items
from ..fusion import FuseOptions, check_options, fuse
from ..views import ViewsLike, as_views
from .inference import Inference, Predictions, Sources, fuse_or_keep
from .runs import Errors


@patch
def tta_preds(
    self: Learner,
    ds_idx: int = 1,
    dl: Loader = None,
    items: Items | None = None,
    views: ViewsLike = None,
    decode: Decode | None = None,
    errors: Errors = "raise",
) -> Sources:
    """Detect on each view of each image, and return `(sources, targs)` with one unfused `DetectionSet` per view.

    The arguments are those of `tta_wbf`. Pass the sources to `fuse`, `tune_fusion` or `compare_fusion`.
    """
    outcome, found = Inference(self, ds_idx, dl, items, views, decode).run_all(errors)
    return outcome.deliver(found)


@patch
@delegates(fuse, but=["sources"])
def tta_wbf(
    self: Learner,
    ds_idx: int = 1,
    dl: Loader = None,
    items: Items | None = None,
    views: ViewsLike = None,
    decode: Decode | None = None,
    errors: Errors = "raise",
    **kwargs: Unpack[FuseOptions],
) -> Predictions:
    """Detect with test-time augmentation, merge the views by weighted boxes fusion, and return `(preds, targs)`.

    Both are `DetectionSet`s in the items' order and the original images' pixels. `targs` is `None` without labels.

    Args:
        ds_idx: The learner's loader to run on: 1 for validation, 0 for training (without its augmentation).
        dl: A loader to run on instead.
        items: New images to run on instead: a folder, files, PIL images or arrays.
        views: A number of passes an image, a `Views`, or a list of `SingleView`s. The default is six: three scales,
            each plain and mirrored. `views=3` gives most of the gain in half the time.
        decode: For a model whose output is not understood: `decode(output, images)` gives a list of `Detections`.
        errors: `'skip'` leaves out images that cannot be read or give NaN, and lists them in `preds.skipped`. With
            `'raise'`, the error names the image, and its `results` hold `(preds, targs)` for those that were finished.
        kwargs: The options of `fuse`. `weights` has one entry per view, and `min_score` drops faint boxes.
    """
    views = as_views(views)
    check_options(len(views), **kwargs)
    outcome, found = Inference(self, ds_idx, dl, items, views, decode).run_all(errors)
    return outcome.deliver(fuse_or_keep(*found, kwargs))
