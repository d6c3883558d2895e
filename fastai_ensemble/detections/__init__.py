"""The two containers of boxes: `Detections` for one image and `DetectionSet` for many, and their scores."""

from .evaluation import mean_ap
from .sets import DetectionSet
from .single import Detections
from .vocab import BACKGROUND

__all__ = ["BACKGROUND", "DetectionSet", "Detections", "mean_ap"]
