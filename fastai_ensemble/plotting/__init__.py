"""Pictures. Importing this gives `Detections` and `DetectionSet` their `show`, so that they need not know of it."""

from ..detections import Detections, DetectionSet
from .boxes import show_detections, show_set
from .changes import show_before_after
from .curves import plot_pr_curves
from .fusion import show_fusion, show_members

__all__ = ["plot_pr_curves", "show_before_after", "show_fusion", "show_members"]

Detections.show = show_detections
DetectionSet.show = show_set
