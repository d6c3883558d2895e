"""Where detection meets fastai's `Learner`. Importing this adds `tta_preds` and `tta_wbf` to every learner."""

from . import patches as patches
from .detection import DetectionLearner, detection_learner
from .ensemble import ensemble_preds, ensemble_wbf, oof_preds
from .metric import MeanAP
from .validation import WBFCallback

__all__ = [
    "DetectionLearner",
    "MeanAP",
    "WBFCallback",
    "detection_learner",
    "ensemble_preds",
    "ensemble_wbf",
    "oof_preds",
]
