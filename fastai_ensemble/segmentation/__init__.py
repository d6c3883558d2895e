"""Segmentation metrics that leave the void class out, the block and loss that go with them, and a report."""

from .block import ClassMaskBlock
from .loss import SegmentationLoss
from .metrics import (
    MacroF1,
    MacroPrecision,
    MacroRecall,
    MeanDice,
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
    "ClassMaskBlock",
    "MacroF1",
    "MacroPrecision",
    "MacroRecall",
    "MeanDice",
    "MeanIoU",
    "PixelAccuracy",
    "SegmentationLoss",
    "SegmentationReport",
    "WeightedF1",
    "WeightedPrecision",
    "WeightedRecall",
    "seg_metrics",
    "seg_scores",
]
