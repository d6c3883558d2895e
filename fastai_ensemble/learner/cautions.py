"""Warnings for a score that the model could not reach, whatever it has learned."""

import warnings

import numpy as np

from ..adapters import Detector
from ..adapters.classes import explain_unmatched
from ..detections import DetectionSet


def warn_of_unknown_classes(detector: Detector, preds: DetectionSet, targs: DetectionSet) -> None:
    """The truth has objects of classes that the model lacks, perhaps only by their names."""
    known, vocab = preds.catalog.known_labels, targs.vocab
    if known is None or vocab is None:
        return
    present = np.unique(targs.columns.labels)
    missing = [vocab[label] for label in np.setdiff1d(present, known)]
    if missing:
        text = detector.describe_unmatched() if vocab == detector.vocab else None
        warnings.warn(text or explain_unmatched(missing, []), stacklevel=4)


def warn_of_cap(detector: Detector, targs: DetectionSet) -> None:
    """The truth has more objects in an image than the model gives boxes."""
    cap, most = detector.max_boxes(), int(np.diff(targs.offsets).max(initial=0))
    if cap is not None and most > cap[0]:
        warnings.warn(
            f"an image has {most:,} objects, but the model gives at most {cap[0]:,} boxes, which caps its score; raise "
            f"its `{cap[1]}`, or pass `views=Views(tile=...)` to `tta_wbf`",
            stacklevel=4,
        )
