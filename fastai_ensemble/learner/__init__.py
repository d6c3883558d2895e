"""Where detection meets fastai's `Learner`. Importing this gives every learner its `tta_` methods."""

from . import finder as finder
from . import patches as patches
from .detection import DetectionLearner, detection_learner
from .ensemble import ensemble_preds, ensemble_wbf, oof_preds
from .metric import MeanAP
from .report import DetectionReport
from .validation import WBFCallback

__all__ = [
    "DetectionLearner",
    "DetectionReport",
    "MeanAP",
    "WBFCallback",
    "detection_learner",
    "ensemble_preds",
    "ensemble_wbf",
    "oof_preds",
]
