"""Segmentation metrics that leave the void class out, the block and loss that go with them, a report, and TTA."""

from .block import ClassMaskBlock
from .loss import SegmentationLoss
from .mask_set import MaskSet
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
from .tta import ensemble_masks

__all__ = [
    "ClassMaskBlock",
    "MacroF1",
    "MacroPrecision",
    "MacroRecall",
    "MaskSet",
    "MeanDice",
    "MeanIoU",
    "PixelAccuracy",
    "SegmentationLoss",
    "SegmentationReport",
    "WeightedF1",
    "WeightedPrecision",
    "WeightedRecall",
    "ensemble_masks",
    "seg_metrics",
    "seg_scores",
]
