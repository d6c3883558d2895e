"""Train a torchvision detector on BCCD through `detection_learner`, and score it without and with `tta_wbf`."""

import argparse

import torch
from common import data_folder, pretrained_resnet, print_header, print_row
from fastai.vision.all import Dihedral, FuncSplitter, set_seed
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d

from fastai_ensemble import DetectionDataLoaders, MeanAP, detection_learner, mean_ap


def small_fcos(n_classes):
    """FCOS on a ResNet-18 with a narrow pyramid, which two cores can train."""
    resnet = pretrained_resnet(18, norm_layer=FrozenBatchNorm2d)
    backbone = BackboneWithFPN(resnet, {"layer2": "0", "layer3": "1", "layer4": "2"}, [128, 256, 512], 96)
    anchors = AnchorGenerator(((8,), (16,), (32,), (64,)), ((1.0,),) * 4)
    return FCOS(backbone, n_classes, min_size=480, max_size=640, anchor_generator=anchors)


def flips_only(batch):
    """The four of `Dihedral`'s eight symmetries that do not turn a 4:3 frame on its side."""
    return torch.tensor([0, 1, 2, 4], device=batch.device)[torch.randint(4, (len(batch),))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=14)
    parser.add_argument("--export", help="a file for the trained learner")
    args = parser.parse_args()

    set_seed(0)
    path = data_folder("bccd")
    train = set((path / "ImageSets/Main/train.txt").read_text().split())
    dls = DetectionDataLoaders.from_voc(
        path / "Annotations",
        path / "JPEGImages",
        splitter=FuncSplitter(lambda file: file.stem not in train),
        batch_tfms=Dihedral(p=1, draw=flips_only, pad_mode="zeros"),
        bs=4,
    )
    learn = detection_learner(dls, small_fcos(len(dls.vocab)), wd=0.05)
    learn.fine_tune(args.epochs, 1e-3, lr_mult=3)
    if args.export:
        learn.export(args.export)

    learn.metrics = MeanAP()
    plain, fused = mean_ap(*learn.get_preds()), mean_ap(*learn.tta_wbf())
    print_header(f"{len(dls.valid_ds)} images", "mAP", "AP50", "AP75")
    for name, result in (("get_preds", plain), ("tta_wbf", fused)):
        print_row(name, *(f"{100 * figure:.2f}" for figure in (result.map, result.ap50, result.ap75)))


if __name__ == "__main__":
    main()
