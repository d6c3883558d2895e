"""Test-time augmentation with weighted boxes fusion, and void-aware segmentation metrics, for fastai."""

from .data import DetectionDataLoaders, ResizeShorter
from .detections import Detections, DetectionSet, mean_ap
from .fusion import fuse
from .learner import DetectionReport, MeanAP, WBFCallback, detection_learner, ensemble_preds, ensemble_wbf, oof_preds
from .plotting import plot_pr_curves, show_before_after, show_fusion, show_members
from .segmentation import (
    ClassMaskBlock,
    MacroF1,
    MacroPrecision,
    MacroRecall,
    MaskSet,
    MeanDice,
    MeanIoU,
    PixelAccuracy,
    SegmentationLoss,
    SegmentationReport,
    WeightedF1,
    WeightedPrecision,
    WeightedRecall,
    ensemble_masks,
    seg_metrics,
    seg_scores,
)
from .tuning import compare_fusion, tune_fusion, view_budget
from .views import SingleView, Views

__all__ = [
    "ClassMaskBlock",
    "DetectionDataLoaders",
    "DetectionReport",
    "DetectionSet",
    "Detections",
    "MacroF1",
    "MacroPrecision",
    "MacroRecall",
    "MaskSet",
    "MeanAP",
    "MeanDice",
    "MeanIoU",
    "PixelAccuracy",
    "ResizeShorter",
    "SegmentationLoss",
    "SegmentationReport",
    "SingleView",
    "Views",
    "WBFCallback",
    "WeightedF1",
    "WeightedPrecision",
    "WeightedRecall",
    "compare_fusion",
    "detection_learner",
    "ensemble_masks",
    "ensemble_preds",
    "ensemble_wbf",
    "fuse",
    "mean_ap",
    "oof_preds",
    "plot_pr_curves",
    "seg_metrics",
    "seg_scores",
    "show_before_after",
    "show_fusion",
    "show_members",
    "tune_fusion",
    "view_budget",
]
