"""A detector and a segmenter small enough to train from nothing in a minute."""

from torch import nn
from torchvision.models.detection import FCOS, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation as Conv
from torchvision.ops import MultiScaleRoIAlign

from .scenes import SIZE


def _backbone() -> nn.Module:
    backbone = nn.Sequential(
        Conv(3, 16, stride=2), Conv(16, 32, stride=2), Conv(32, 32), Conv(32, 64, stride=2), Conv(64, 64), Conv(64, 64)
    )
    backbone.out_channels = 64  # type: ignore[assignment]
    return backbone


def _mask_rcnn(n_classes: int) -> nn.Module:
    return MaskRCNN(
        _backbone(),
        min_size=min(SIZE),
        max_size=max(SIZE),
        rpn_anchor_generator=AnchorGenerator(((24,),), ((1.0,),)),
        rpn_post_nms_top_n_train=16,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
        box_head=TwoMLPHead(64 * 4 * 4, 64),
        box_predictor=FastRCNNPredictor(64, n_classes),
        box_positive_fraction=0.5,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 1),
        mask_head=Conv(64, 16),
        mask_predictor=MaskRCNNPredictor(16, 16, n_classes),
    )


def tiny_detector(n_classes: int, masks: bool = False) -> nn.Module:
    """An untrained torchvision detector for the drawn scenes: an FCOS, or with `masks=True` a Mask R-CNN.

    `n_classes` includes the background, so it is `len(dls.vocab)`.
    """
    if masks:
        return _mask_rcnn(n_classes)
    backbone, anchors = _backbone(), AnchorGenerator(((8,),), ((1.0,),))
    head = FCOSHead(64, 1, n_classes, num_convs=1)
    return FCOS(backbone, n_classes, min(SIZE), max(SIZE), anchor_generator=anchors, head=head)


def tiny_segmenter(n_classes: int) -> nn.Module:
    """An untrained segmentation model for the drawn scenes, with an output channel for each of `n_classes`."""
    return nn.Sequential(
        Conv(3, 16, stride=2),
        Conv(16, 32, stride=2),
        *(Conv(32, 32, dilation=dilation) for dilation in (1, 2, 4)),
        nn.Conv2d(32, 4 * n_classes, 3, padding=1),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
