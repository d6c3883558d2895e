"""The detectors that TTA is measured on. All but DETR are trained here, once, and kept in a cache folder."""

from functools import partial

import torch
from common import CACHE, NoValidation, data_folder, in_bf16_if_fast, pretrained_resnet
from fastai.vision.all import Dihedral, FuncSplitter, set_seed
from torchvision.models.detection import FCOS, FasterRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from fastai_ensemble import DetectionDataLoaders, detection_learner

_WIDTHS = {"layer1": 64, "layer2": 128, "layer3": 256, "layer4": 512}


def _pyramid(layers, width):
    resnet = pretrained_resnet(18, norm_layer=FrozenBatchNorm2d)
    names = {layer: str(level) for level, layer in enumerate(layers)}
    return BackboneWithFPN(resnet, names, [_WIDTHS[layer] for layer in layers], width)


def small_fcos(n_classes, min_size=480):
    """FCOS on a ResNet-18 with a narrow pyramid, which two cores can train."""
    anchors = AnchorGenerator(((8,), (16,), (32,), (64,)), ((1.0,),) * 4)
    backbone = _pyramid(["layer2", "layer3", "layer4"], 96)
    return FCOS(backbone, n_classes, min_size=min_size, max_size=640, anchor_generator=anchors)


def _cell_anchors():
    return AnchorGenerator(((40,), (80,), (128,), (200,)), ((0.7, 1.0, 1.4),) * 4)


def small_faster_rcnn(n_classes):
    return FasterRCNN(
        _pyramid(["layer2", "layer3", "layer4"], 96),
        min_size=480,
        max_size=640,
        rpn_anchor_generator=_cell_anchors(),
        rpn_post_nms_top_n_train=500,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2),
        box_head=TwoMLPHead(96 * 7 * 7, 512),
        box_predictor=FastRCNNPredictor(512, n_classes),
        box_batch_size_per_image=128,
    )


def small_retinanet(n_classes):
    backbone = _pyramid(["layer2", "layer3", "layer4"], 96)
    return RetinaNet(backbone, n_classes, min_size=480, max_size=640, anchor_generator=_cell_anchors())


def nuclei_fcos(n_classes):
    """FCOS with a finer pyramid, for objects of some ten pixels."""
    anchors = AnchorGenerator(((4,), (8,), (16,), (32,)), ((1.0,),) * 4)
    backbone = _pyramid(["layer1", "layer2", "layer3"], 64)
    return FCOS(backbone, n_classes, min_size=256, max_size=400, anchor_generator=anchors, detections_per_img=400)


def small_mask_rcnn(n_classes):
    return MaskRCNN(
        _pyramid(["layer1", "layer2", "layer3"], 64),
        min_size=256,
        max_size=400,
        rpn_anchor_generator=AnchorGenerator(((12,), (24,), (48,), (80,)), ((0.6, 1.0, 1.6),) * 4),
        rpn_post_nms_top_n_train=500,
        rpn_post_nms_top_n_test=600,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2),
        box_head=TwoMLPHead(64 * 7 * 7, 256),
        box_predictor=FastRCNNPredictor(256, n_classes),
        box_batch_size_per_image=128,
        box_detections_per_img=400,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 14, 2),
        mask_head=MaskRCNNHeads(64, (64, 64, 64), 1),
        mask_predictor=MaskRCNNPredictor(64, 64, n_classes),
    )


def _flips_only(batch):
    """The four of `Dihedral`'s eight symmetries that do not turn a 4:3 frame on its side."""
    return torch.tensor([0, 1, 2, 4], device=batch.device)[torch.randint(4, (len(batch),))]


def _flips():
    return Dihedral(p=1, draw=_flips_only, pad_mode="zeros")


def bccd_loaders():
    """BCCD's train split, with its val and test images to validate on."""
    path = data_folder("bccd")
    train = set((path / "ImageSets/Main/train.txt").read_text().split())
    splitter = FuncSplitter(lambda file: file.stem not in train)
    return DetectionDataLoaders.from_voc(
        path / "Annotations", path / "JPEGImages", splitter=splitter, batch_tfms=_flips(), bs=4, num_workers=0
    )


def nuclei_loaders(split="train", **kwargs):
    path = data_folder("nuclei")
    return DetectionDataLoaders.from_coco(path / f"instances_{split}.json", path / "images", bs=4, **kwargs)


def _trained(name, dls, build, epochs, min_sizes):
    """`min_sizes` are the shorter sides that it trains at, the last being that of prediction."""
    model, file = build(len(dls.vocab)), CACHE / f"{name}.pth"
    if not file.exists():
        limits, model.transform.min_size = model.transform.min_size, min_sizes
        learn = in_bf16_if_fast(detection_learner(dls, model.to(memory_format=torch.channels_last), wd=0.05))
        learn.fit_one_cycle(epochs, slice(4e-4, 1.5e-3), pct_start=0.15, cbs=NoValidation())
        model.to(memory_format=torch.contiguous_format).transform.min_size = limits
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file, "cpu"))
    return model.eval()


def quiet_learner(dls, model):
    learn = detection_learner(dls, model.to(dls.device).eval())
    return learn.remove_cb(learn.progress)


def detr():
    from transformers import AutoModelForObjectDetection

    path = data_folder("coco_val")
    dls = DetectionDataLoaders.from_coco(path / "instances.json", path / "images", valid_pct=1)
    return quiet_learner(dls, AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"))


def _on_bccd(name, build):
    set_seed(0)
    dls = bccd_loaders()
    return quiet_learner(dls, _trained(name, dls, build, 8, (400, 440, 528, 480)))


faster_rcnn = partial(_on_bccd, "faster_rcnn_bccd", small_faster_rcnn)
fcos = partial(_on_bccd, "fcos_bccd", small_fcos)
retinanet = partial(_on_bccd, "retinanet_bccd", small_retinanet)


def nuclei():
    """It validates on the twelve crowded images."""
    set_seed(0)
    dls = nuclei_loaders(valid_pct=0.02, seed=0, batch_tfms=_flips(), num_workers=0)
    model = _trained("fcos_nuclei", dls, nuclei_fcos, 16, (208, 232, 288, 320, 256))
    return quiet_learner(nuclei_loaders("crowded", valid_pct=1), model)


def mask_rcnn(split="valid"):
    """Trained on the nuclei and their masks."""
    set_seed(0)
    dls = nuclei_loaders(masks=True, valid_pct=0.02, seed=0, batch_tfms=_flips(), num_workers=0)
    model = _trained("mask_rcnn_nuclei", dls, small_mask_rcnn, 20, (208, 232, 288, 320, 256))
    return quiet_learner(nuclei_loaders(split, masks=True, valid_pct=1), model)


DETECTORS = {"DETR": detr, "Faster R-CNN": faster_rcnn, "FCOS": fcos}
