"""Warnings for a score that the model could not reach, whatever it has learned."""

import numpy as np

from ..adapters import Detector
from ..detections import DetectionSet
from ..detections.vocab import preview
from ..messages import warn


def warn_of_unknown_classes(detector: Detector, preds: DetectionSet, targs: DetectionSet) -> None:
    """The truth has objects of classes that the model lacks, perhaps only by their names."""
    known, vocab = preds.catalog.known_labels, targs.vocab
    if known is None or vocab is None:
        return
    if not len(np.setdiff1d(targs.columns.labels, known)):
        return
    if added := vocab[len(detector.vocab or ()) :]:
        warn(f"the learner's vocab lacks the classes {preview(added, 30)} of this data, so none of them will be found")
    if unmatched := detector.describe_unmatched():
        warn(unmatched)


def warn_of_cap(detector: Detector, targs: DetectionSet) -> None:
    """The truth has more objects in an image than the model gives boxes."""
    cap, most = detector.max_boxes(), int(np.diff(targs.offsets).max(initial=0))
    if cap is not None and most > cap[0]:
        warn(
            f"an image has more objects than the {cap[0]:,} boxes that the model gives, which caps its score; raise "
            f"its `{cap[1]}`, or pass `views=Views(tile=...)` to `tta_wbf`"
        )
