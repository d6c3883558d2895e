"""Test-time augmentation with weighted boxes fusion, and void-aware segmentation metrics, for fastai."""

from .data import DetectionDataLoaders, ResizeShorter
from .detections import Detections, DetectionSet
from .evaluation import mean_ap
from .fusion import fuse
from .learner import MeanAP, WBFCallback, detection_learner
from .plots import plot_pr_curves, show_before_after, show_fusion, show_members
from .segmentation import (
    MacroF1,
    MacroPrecision,
    MacroRecall,
    MeanIoU,
    PixelAccuracy,
    SegmentationReport,
    WeightedF1,
    WeightedPrecision,
    WeightedRecall,
    seg_metrics,
    seg_scores,
)
from .views import View, Views

__all__ = [
    "DetectionDataLoaders",
    "DetectionSet",
    "Detections",
    "MacroF1",
    "MacroPrecision",
    "MacroRecall",
    "MeanAP",
    "MeanIoU",
    "PixelAccuracy",
    "ResizeShorter",
    "SegmentationReport",
    "View",
    "Views",
    "WBFCallback",
    "WeightedF1",
    "WeightedPrecision",
    "WeightedRecall",
    "detection_learner",
    "fuse",
    "mean_ap",
    "plot_pr_curves",
    "seg_metrics",
    "seg_scores",
    "show_before_after",
    "show_fusion",
    "show_members",
]
