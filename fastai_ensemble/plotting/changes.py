"""Two sets of boxes side by side, on the images where they differ most."""

import numpy as np

from ..detections import Detections, DetectionSet
from ..detections.evaluation import ALL_DETS, Truth, count_objects, has_objects
from .axes import Figsize
from .boxes import MIN_SCORE, Panel, best_overlaps, confident, of_same_images, show_panels, title_of

_SAME = 0.8
"""The IoU from which a box looks as it did."""


def _overlaps(before: Detections, after: Detections) -> list[np.ndarray]:
    """For each side, how well each of its boxes is matched on the other."""
    return [best_overlaps(before, after), best_overlaps(after, before)]


def _change(before: Detections, after: Detections) -> tuple[float, float]:
    """How far the boxes are from their counterparts: those that visibly differ, and to break ties all of them."""
    overlaps = np.concatenate(_overlaps(before, after))
    return (1 - overlaps[overlaps < _SAME]).sum(), (1 - overlaps).sum()


def _tally(found: Detections, truth: Detections) -> str:
    preds, targs = DetectionSet([found]), DetectionSet([truth])
    if found.scores is None or not has_objects(targs):
        return ""
    is_hit = Truth(targs, ALL_DETS, found.columns.labels).outcomes(preds, 0.5).is_hit
    return f": {is_hit.sum()} of {count_objects(targs).sum()} found, {(~is_hit).sum()} false"


def show_before_after(
    before: DetectionSet,
    after: DetectionSet,
    targs: DetectionSet | None = None,
    max_n: int = 3,
    min_score: float = MIN_SCORE,
    figsize: Figsize = None,
    labels: bool = True,
    by_change: bool = True,
) -> None:
    """Draw two sets side by side on the images where they differ most, for better or for worse.

    Boxes that came, went, moved or changed their class are bold, and the others are thin.

    Args:
        before: Such as the predictions of `get_preds`.
        after: Such as those of `tta_wbf`, for the same images.
        targs: The truth. It is drawn dashed, and the titles count the objects found at an IoU of 0.5.
        max_n: The number of images.
        min_score: Fainter boxes are left out. Fusion lowers the scores that few views support, so keep it low for a
            model that is unsure of its boxes.
        figsize: The figure's width and height in inches.
        labels: Whether to write the names and scores on the boxes.
        by_change: `False` takes the first images instead.
    """
    before, after, *truths = of_same_images({"before": before, "after": after, "`targs`": targs})

    def shown(image: int) -> tuple[Detections, Detections]:
        return confident(before[image], min_score), confident(after[image], min_score)

    images = range(len(before))
    ranked = sorted(images, key=lambda image: _change(*shown(image)), reverse=True) if by_change else images
    panels = []
    for image in ranked[: max(0, max_n)]:
        pair, truth = shown(image), truths[0][image] if truths else None
        flags = [overlaps < _SAME for overlaps in _overlaps(*pair)]
        for name, found, is_changed in zip(("before", "after"), pair, flags):
            title = f"{title_of(before, image)} {name}{'' if truth is None else _tally(found, truth)}"
            if any(own.any() for own in flags):
                panels.append(Panel(found[is_changed], None, truth, title, unchanged=found[~is_changed]))
            else:
                panels.append(Panel(found, None, truth, title))
    show_panels(panels, 2, figsize, min_score, labels)
