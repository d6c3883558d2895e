"""The methods that every `Learner` gains."""

from collections.abc import Iterable
from typing import Any

from fastai.learner import Learner
from fastcore.basics import patch
from fastcore.meta import delegates

from ..adapters import Decode
from ..detections import DetectionSet
from ..fusion import check_options, fuse
from ..views import SingleView, as_views
from .inference import run_views


@patch
def tta_preds(
    self: Learner,
    ds_idx: int = 1,
    dl: Any = None,
    items: Any = None,
    views: Iterable[SingleView] | None = None,
    decode: Decode | None = None,
) -> tuple[list[DetectionSet], DetectionSet | None]:
    """Detect on each view of each image, and return `(sources, targs)` with one unfused `DetectionSet` per view.

    The arguments are those of `tta_wbf`. Pass the sources to `fuse`, `tune_fusion` or `compare_fusion`.
    """
    return run_views(self, ds_idx, dl, items, views, decode)


@patch
@delegates(fuse, but=["sources"])
def tta_wbf(
    self: Learner,
    ds_idx: int = 1,
    dl: Any = None,
    items: Any = None,
    views: Iterable[SingleView] | None = None,
    decode: Decode | None = None,
    **kwargs: Any,
) -> tuple[DetectionSet, DetectionSet | None]:
    """Detect with test-time augmentation, merge the views by weighted boxes fusion, and return `(preds, targs)`.

    Both are `DetectionSet`s in the items' order and the original images' pixels. `targs` is `None` without labels.

    Args:
        ds_idx: The learner's loader to run on: 1 for validation, 0 for training (without its augmentation).
        dl: A loader to run on instead.
        items: New images to run on instead: files, PIL images or arrays.
        views: A `Views` or a list of `SingleView`s. The default is three scales, each plain and mirrored.
        decode: For a model whose output is not understood: `decode(output, images)` gives a list of `Detections`.
        kwargs: The options of `fuse`. `weights` has one entry per view.
    """
    views = as_views(views)
    check_options(len(views), **kwargs)
    sources, targs = run_views(self, ds_idx, dl, items, views, decode)
    return fuse(sources, **kwargs), targs
