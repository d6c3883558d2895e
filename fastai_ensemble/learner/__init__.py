"""Where detection meets fastai's `Learner`. Importing this adds `tta_preds` and `tta_wbf` to every learner."""

from . import patches as patches
from .detection import DetectionLearner, detection_learner
from .metric import MeanAP
from .validation import WBFCallback

__all__ = ["DetectionLearner", "MeanAP", "WBFCallback", "detection_learner"]
