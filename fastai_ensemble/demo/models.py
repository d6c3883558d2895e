"""A detector and a segmenter small enough to train from nothing in a minute."""

from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import Conv2dNormActivation as Conv

from .scenes import SIZE


def tiny_detector(n_classes: int) -> nn.Module:
    backbone = nn.Sequential(
        Conv(3, 16, stride=2), Conv(16, 32, stride=2), Conv(32, 32), Conv(32, 64, stride=2), Conv(64, 64), Conv(64, 64)
    )
    backbone.out_channels = 64  # type: ignore[assignment]
    anchors, head = AnchorGenerator(((8,),), ((1.0,),)), FCOSHead(64, 1, n_classes, num_convs=1)
    return FCOS(backbone, n_classes, min(SIZE), max(SIZE), anchor_generator=anchors, head=head)


def tiny_segmenter(n_classes: int) -> nn.Module:
    return nn.Sequential(
        Conv(3, 16, stride=2),
        Conv(16, 32, stride=2),
        *(Conv(32, 32, dilation=dilation) for dilation in (1, 2, 4)),
        nn.Conv2d(32, 4 * n_classes, 3, padding=1),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
