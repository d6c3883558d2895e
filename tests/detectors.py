"""Tiny detectors of every supported family, with random weights."""

from unittest import mock

import transformers
from scenes import CLASSES
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign

# effdet scripts some of its functions on import, and torch has withdrawn `torch.jit.script`. They run as well without.
with mock.patch("torch.jit.script", lambda function: function, create=True):
    import effdet


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1))
    layers.out_channels = 32
    return layers


def faster_rcnn(n_classes=4):
    anchors, pool = AnchorGenerator(((24, 48),), ((1.0,),)), MultiScaleRoIAlign(["0"], 2, 1)
    options = {"rpn_anchor_generator": anchors, "box_roi_pool": pool, "box_batch_size_per_image": 16}
    return FasterRCNN(backbone(), n_classes, 96, 200, **options)


def retinanet(n_classes=4):
    anchors = AnchorGenerator(((24, 48),), ((1.0,),))
    return RetinaNet(backbone(), n_classes, 96, 200, anchor_generator=anchors, score_thresh=0)


def fcos(n_classes=4):
    return FCOS(backbone(), n_classes, 96, 200, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), score_thresh=0)


def ssd(n_classes=4):
    layers = backbone()
    layers.out_channels = [32]
    return SSD(layers, DefaultBoxGenerator([[2]], scales=[0.2, 0.4]), (96, 96), n_classes)


def _names(classes):
    return {"num_labels": classes} if isinstance(classes, int) else {"id2label": dict(enumerate(classes))}


_SMALL = {
    "d_model": 32,
    "num_queries": 8,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 32], "depths": [1] * 4, "layer_type": "basic"}


# Older releases of transformers must be told not to fetch a backbone of their own.
_OWN_BACKBONE = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}


def _detr_like(family, stages=(4,), **options):
    def build(classes=CLASSES):
        resnet = transformers.ResNetConfig(out_indices=list(stages), **_RESNET)
        config = getattr(transformers, f"{family}Config")(
            backbone_config=resnet, **_OWN_BACKBONE, **_SMALL, **_names(classes), **options
        )
        return getattr(transformers, f"{family}ForObjectDetection")(config)

    return build


_WIDTHS = {"encoder_hidden_dim": 32, "encoder_in_channels": [16, 32, 32], "decoder_in_channels": [32] * 3}


def _real_time(family, stages=(2, 3, 4), **own):
    def build(classes=CLASSES, **options):
        resnet = transformers.RTDetrResNetConfig(out_indices=list(stages), **_RESNET)
        options = {**_SMALL, "num_denoising": 4, **_WIDTHS, **_names(classes), **own, **options}
        config = getattr(transformers, f"{family}Config")(backbone_config=resnet, **options)
        return getattr(transformers, f"{family}ForObjectDetection")(config)

    return build


def _windowed(family, backbone, vit, **own):
    def build(classes=CLASSES):
        layers = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [2]}
        options = {"d_model": 32, "num_queries": 8, "decoder_layers": 2, "decoder_ffn_dim": 32, "group_detr": 2}
        backbone_config = getattr(transformers, f"{backbone}Config")(**layers, **vit)
        config = getattr(transformers, f"{family}Config")(
            backbone_config=backbone_config, **options, **own, **_names(classes)
        )
        return getattr(transformers, f"{family}ForObjectDetection")(config)

    return build


def efficientdet(n_classes=3, **options):
    config = effdet.get_efficientdet_config("tf_efficientdet_lite0")
    config.update(backbone_name="test_efficientnet", image_size=(128, 256), num_classes=n_classes, **options)
    config.update(fpn_channels=8, fpn_cell_repeats=1, box_class_repeats=1, max_detection_points=200)
    return effdet.DetBenchPredict(effdet.EfficientDet(config, pretrained_backbone=False))


def yolos(classes=CLASSES):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.YolosConfig(image_size=[96, 96], num_detection_tokens=8, **sizes, **_names(classes))
    return transformers.YolosForObjectDetection(config)


detr, rt_detr = _detr_like("Detr"), _real_time("RTDetr")
FAMILIES = {
    "Faster R-CNN": faster_rcnn,
    "RetinaNet": retinanet,
    "FCOS": fcos,
    "SSD": ssd,
    "DETR": detr,
    "Conditional DETR": _detr_like("ConditionalDetr"),
    "Deformable DETR": _detr_like("DeformableDetr", (2, 3, 4)),
    "RT-DETR": rt_detr,
    "YOLOS": yolos,
}
"""One of each way to take input, give output or compute a loss."""
RELATIVES = {
    "DAB-DETR": _detr_like("DabDetr", hidden_size=32),
    "Table Transformer": _detr_like("TableTransformer"),
    "RT-DETRv2": _real_time("RTDetrV2"),
    "D-FINE": _real_time("DFine"),
    "DEIMv2": _real_time("Deimv2"),
    "LW-DETR": _windowed("LwDetr", "LwDetrViT", {"image_size": 192}, projector_scale_factors=[1.0]),
    "RF-DETR": _windowed("RfDetr", "RfDetrDinov2", {"image_size": 154}),
}
LAYOUT = {
    "PP-DocLayoutV2": _real_time(
        "PPDocLayoutV2",
        class_thresholds=[0.5] * 3,
        class_order=[0, 1, 2],
        reading_order_config={"num_hidden_layers": 1, "intermediate_size": 32},
    ),
    "PP-DocLayoutV3": _real_time("PPDocLayoutV3", (1, 2, 3, 4), x4_feat_dim=8),
}
