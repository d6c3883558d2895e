"""Segmentation metrics that leave the void class out, and a report on them."""

from .metrics import (
    MacroF1,
    MacroPrecision,
    MacroRecall,
    MeanIoU,
    PixelAccuracy,
    WeightedF1,
    WeightedPrecision,
    WeightedRecall,
    seg_metrics,
    seg_scores,
)
from .report import SegmentationReport

__all__ = [
    "MacroF1",
    "MacroPrecision",
    "MacroRecall",
    "MeanIoU",
    "PixelAccuracy",
    "SegmentationReport",
    "WeightedF1",
    "WeightedPrecision",
    "WeightedRecall",
    "seg_metrics",
    "seg_scores",
]
