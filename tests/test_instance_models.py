"""Objects' masks through views, models and training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from detectors import RELATIVES, detr, faster_rcnn
from fastai.vision.all import (
    CropPad,
    Dihedral,
    PILImage,
    RandomResizedCrop,
    Resize,
    TensorBBox,
    Transform,
    aug_transforms,
    load_learner,
)
from PIL import ImageOps
from scenes import CLASSES, VOCAB, plain_learner
from shapes import ELLS, MaskReader, assert_finds_ells, ell, ell_document, ell_loaders, iou, paint_ells
from test_yolo import noise, yolo
from torchvision.models.detection import KeypointRCNN, MaskRCNN
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms.functional import to_tensor
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import process_mask

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    MeanAP,
    ResizeShorter,
    SingleView,
    Views,
    WBFCallback,
    detection_learner,
    ensemble_wbf,
)

LOADERS = {
    "default": {},
    "crop": {"item_tfms": Resize(224)},
    "pad": {"item_tfms": Resize(320, "pad")},
    "squish": {"item_tfms": Resize((200, 260), "squish")},
    "shorter": {"item_tfms": ResizeShorter(300)},
    "crop and pad": {"item_tfms": CropPad(260)},
    "resized crop": {"item_tfms": RandomResizedCrop(200, 0.5)},
    "presized": {"item_tfms": RandomResizedCrop(300), "batch_tfms": aug_transforms(size=240)},
}
TILES = [SingleView(tile=128), SingleView("h", tile=(100, 160), overlap=0.1), SingleView("v", 0.8, True, 170)]


@pytest.mark.parametrize("loader", LOADERS)
def test_an_ell_comes_back_from_every_view_tile_and_loader(tmp_path, loader):
    learn = detection_learner(ell_loaders(tmp_path, **LOADERS[loader]), MaskReader())
    sources, _ = learn.tta_preds(views=[*Views("hv", 1, rot90=True), *Views(scales=(0.8, 1.3)), *TILES])
    for preds in [*sources, *(learn.tta_wbf(views=views)[0] for views in (None, Views("h", 1, tile=128)))]:
        assert_finds_ells(preds)


def test_an_ell_whose_pieces_stop_short_of_their_tiles_has_no_gap(tmp_path):
    class Shy(MaskReader):
        def forward(self, images):
            return super().forward(F.pad(images[..., 4:-4, 4:-4], (4, 4, 4, 4)))

    learn = detection_learner(ell_loaders(tmp_path), Shy())
    assert_finds_ells(learn.tta_wbf(views=SingleView(tile=128))[0], least=0.99)


def test_a_model_of_one_size_joins_the_masks_of_its_windows(tmp_path):
    learn = detection_learner(ell_loaders(tmp_path), MaskReader(), fixed_size=256)
    assert_finds_ells(learn.tta_wbf(views=SingleView("h", 2))[0])


FORMS = {
    "flags": lambda masks: masks > 0.5,
    "0 and 255": lambda masks: (masks > 0.5).byte() * 255,
    "logits": lambda masks: (masks - 0.5) * 20,
    "strided": lambda masks: F.avg_pool2d(masks[:, None], 2) if len(masks) else masks,
    "arrays": lambda masks: list(masks.numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_models_masks_are_read(tmp_path, form):
    assert_finds_ells(plain_learner(ell_loaders(tmp_path), MaskReader(FORMS[form])).tta_wbf(views=2)[0])


def test_masks_from_a_decode_and_from_supervision(tmp_path):
    learn = plain_learner(ell_loaders(tmp_path), MaskReader())
    for convert in (lambda found: found, Detections.to_supervision):

        def decode(output, _, convert=convert):
            return [convert(Detections.from_torchvision(record)) for record in output]

        assert_finds_ells(learn.tta_wbf(views=2, decode=decode)[0])


@pytest.mark.parametrize(
    ("finish", "message"),
    [(lambda masks: masks[:, :28, :28], "does not cover"), (lambda masks: masks * torch.nan, "NaN")],
)
def test_masks_that_cannot_be_read_are_refused(tmp_path, finish, message):
    with pytest.raises(ValueError, match=message):
        plain_learner(ell_loaders(tmp_path), MaskReader(finish)).tta_wbf()


def test_an_ensemble_with_a_model_that_has_no_masks(tmp_path):
    dls = ell_loaders(tmp_path)
    assert_finds_ells(ensemble_wbf([plain_learner(dls), plain_learner(dls, MaskReader())], views=2)[0])


def test_the_metric_scores_masks_in_a_learner_of_either_kind(tmp_path):
    for finish, expected in ((lambda masks: masks, 1), (lambda masks: masks.flip(-1), 0)):
        for make in (detection_learner, plain_learner):
            learn = make(ell_loaders(tmp_path), MaskReader(finish), metrics=[MeanAP(), MeanAP(iou_type="segm")])
            assert list(learn.validate()[1:]) == pytest.approx([1, expected], abs=0.05)
    assert learn.metrics[1].name == "mask_mean_ap"


def rcnn(kind=MaskRCNN, **options):
    parts = faster_rcnn()
    heads = {"box_head": parts.roi_heads.box_head, "box_predictor": parts.roi_heads.box_predictor}
    shared = {"rpn_anchor_generator": parts.rpn.anchor_generator, "box_roi_pool": parts.roi_heads.box_roi_pool}
    pool, width = MultiScaleRoIAlign(parts.roi_heads.box_roi_pool.featmap_names, 14, 2), parts.backbone.out_channels
    if kind is MaskRCNN:
        own = {
            "mask_roi_pool": pool,
            "mask_head": MaskRCNNHeads(width, (8,), 1),
            "mask_predictor": MaskRCNNPredictor(8, 8, 4),
        }
    else:
        own = {"keypoint_roi_pool": pool, "keypoint_head": torch.nn.Conv2d(width, 512, 1)}
    sizes = {"min_size": 125, "max_size": 400, "box_detections_per_img": 5, "box_batch_size_per_image": 16}
    return kind(parts.backbone, **heads, **shared, **own | sizes | options)


def test_a_mask_rcnn_gives_its_own_masks_without_pasting_them(monkeypatch):
    model, image = rcnn().eval(), noise((190, 125))
    blob = 8 - (torch.cartesian_prod(*[torch.arange(28.0)] * 2) - torch.tensor([9, 16])).norm(dim=1).view(28, 28)
    model.roi_heads.mask_predictor.register_forward_hook(lambda _, __, output: output * 0 + blob)
    with torch.no_grad():
        (expected,) = model([to_tensor(image)])
    monkeypatch.setattr("torchvision.models.detection.transform.paste_masks_in_image", None)
    learn = detection_learner(None, model, classes=VOCAB)
    found = learn.predict(image)
    assert len(found) == 5 and min(map(iou, found.masks, expected["masks"][:, 0] > 0.5)) > 0.99
    placed = learn.tta_preds(items=[image], views=2)[0][0][0]
    assert np.median([*map(iou, found.masks, placed.masks)]) > 0.8


def targets_in_training(dls, model):
    seen = []
    model.register_forward_pre_hook(lambda own, inputs: seen.extend(zip(*inputs)) if len(inputs) > 1 else None)
    learn = detection_learner(dls, model)
    learn.fit(2, 1e-5)
    assert np.isfinite(learn.recorder.values).all()
    return seen


AUGMENTED = {
    **LOADERS,
    "warped": {"item_tfms": Resize(200), "batch_tfms": aug_transforms(max_rotate=40, max_warp=0.3, max_lighting=0)},
    "dihedral": {"batch_tfms": Dihedral(p=1)},
    "presized": {"item_tfms": RandomResizedCrop(300, 0.3), "batch_tfms": aug_transforms(size=240, max_lighting=0)},
}


@pytest.mark.parametrize("loader", AUGMENTED)
def test_a_mask_rcnn_trains_on_masks_that_moved_with_their_images(tmp_path, loader):
    dls = ell_loaders(tmp_path, ELLS * 2, valid_pct=0.34, seed=0, **AUGMENTED[loader])
    n_large = 0
    for image, target in targets_in_training(dls, rcnn()):
        assert len(target["boxes"]) == len(target["masks"]) and target["masks"].shape[1:] == image.shape[1:]
        for box, label, mask in zip(target["boxes"], target["labels"], target["masks"]):
            ys, xs = mask.nonzero().T
            assert box.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            if mask.sum() > 2000:
                assert iou(mask, image[3 - label] > 0.5) > 0.93
                n_large += 1
    assert n_large > 3


@pytest.mark.parametrize("tfm", [RandomResizedCrop(100), RandomResizedCrop((224, 160)), CropPad(300)])
def test_a_validation_batchs_boxes_hold_its_masks(tmp_path, tfm):
    images, boxes, labels, layers = ell_loaders(tmp_path, item_tfms=tfm).valid.one_batch()
    extent = torch.tensor([images.shape[-1], images.shape[-2]] * 2)
    for image, row in labels.nonzero().tolist():
        ys, xs = torch.Tensor(layers[image] == row + 1).any(0).nonzero().T
        own = ((torch.Tensor(boxes[image, row]) + 1) / 2 * extent).tolist()
        assert own == pytest.approx([int(edge) for edge in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)], abs=1.5)
    assert labels.count_nonzero() == 3


def test_a_mask_head_with_too_few_classes_is_refused(tmp_path):
    with pytest.raises(ValueError, match="MaskRCNNPredictor"):
        detection_learner(ell_loaders(tmp_path), rcnn(mask_predictor=MaskRCNNPredictor(8, 8, 2)))


def test_masks_that_overlap_both_keep_their_pixels_and_a_crowd_has_none(tmp_path):
    size, boxes = (200, 125), {"red": (10, 10, 100, 100), "green": (20, 30, 150, 110), "blue": (5, 5, 60, 120)}
    document = ell_document([(size, boxes)])
    document["annotations"][0]["iscrowd"] = 1
    dls = ell_loaders(tmp_path, [(size, boxes)], document, splitter=lambda _: ([0], [0]))
    _, target = targets_in_training(dls, rcnn())[0]
    assert np.array_equal(target["masks"], [ell(size, boxes[name]) for name in ("green", "blue")])


def test_a_transform_that_leaves_the_masks_behind_is_refused(tmp_path):
    class Mirror(Transform):
        split_idx, order = 0, 3

        def encodes(self, image: PILImage):
            return ImageOps.mirror(image)

        def encodes(self, boxes: TensorBBox):  # noqa: F811
            return boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])

    dls = ell_loaders(tmp_path, ELLS[:1], splitter=lambda _: ([0], [0]), item_tfms=Mirror())
    with pytest.raises(ValueError, match="PILMask"):
        detection_learner(dls, rcnn()).fit(1)


def test_a_mask_rcnn_is_scored_exported_and_trained_on_its_pseudo_labels(tmp_path):
    dls = ell_loaders(tmp_path, valid_pct=0.34, seed=0, path=tmp_path)
    learn = detection_learner(dls, rcnn(), metrics=MeanAP(iou_type="segm"))
    learn.fit(1, cbs=WBFCallback(views=2))
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict(paint_ells(*ELLS[0])).masks.shape[1:] == (250, 400)
    pseudo = plain_learner(dls, MaskReader()).tta_wbf(items=sorted(tmp_path.glob("*.png")))[0].as_truth(0.5)
    dls = DetectionDataLoaders.from_detections(pseudo, splitter=lambda _: ([0, 1], [2]), bs=2, num_workers=0)
    image, target = targets_in_training(dls, rcnn())[0]
    assert iou(target["masks"][0], image[3 - target["labels"][0]] > 0.5) > 0.9


def test_without_masks_a_mask_rcnn_is_scored_on_its_boxes_and_not_trained(tmp_path):
    learn = detection_learner(
        ell_loaders(tmp_path, masks=False, splitter=lambda _: ([0], [1])), rcnn(), metrics=MeanAP()
    )
    assert 0 <= learn.validate()[1] <= 1
    with pytest.raises(ValueError, match="masks=True"):
        learn.fit(1)
    detection_learner(ell_loaders(tmp_path, splitter=lambda _: ([0], [1])), faster_rcnn()).fit(1)


@pytest.mark.parametrize(("config", "end2end"), [("yolo11n-seg.yaml", False), ("yolo26n-seg.yaml", True)])
def test_a_yolos_masks_are_ultralytics_own(config, end2end):
    model, image = yolo(config, end2end=end2end), noise((128, 96))
    head = model.model.model[-1]
    for branch in getattr(head, "one2one_cv4", head.cv4) if end2end else head.cv4:
        branch[-1].weight.data *= 5
    with torch.no_grad():
        (output, prototypes), _ = model.model(to_tensor(image)[None])
        rows = non_max_suppression(output, 0.001, 0.7, nc=3, multi_label=True, end2end=end2end)[0][:10]
        expected = process_mask(prototypes[0], rows[:, 6:], rows[:, :4], (96, 128), upsample=True)
    learn = detection_learner(None, model)
    found = learn.predict(image)[:10]
    torch.testing.assert_close(found.scores, rows[:, 4])
    assert expected.sum() > 300 and iou(found.masks, expected) > 0.95
    assert learn.tta_wbf(items=[image])[0][0].masks.any()


def detr_with_masks():
    config = detr(CLASSES).config
    config.backbone_config.out_indices, config.d_model = [1, 2, 3, 4], 128
    config.encoder_attention_heads = config.decoder_attention_heads = 8
    return transformers.DetrForSegmentation(config)


def rf_detr_with_masks():
    return transformers.RfDetrForInstanceSegmentation(RELATIVES["RF-DETR"]().config)


@pytest.mark.parametrize("build", [detr_with_masks, rf_detr_with_masks])
def test_a_detr_with_a_mask_head_keeps_its_masks(build):
    model = build().eval()
    model.register_forward_hook(lambda _, __, output: output.pred_masks.fill_(5) is None or None)
    found = detection_learner(None, model).tta_wbf(items=[noise((160, 120))], views=2)[0][0]
    areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
    torch.testing.assert_close(found.masks.sum((1, 2)).float(), areas, rtol=0.2, atol=30)


def test_keypoints_and_rotated_boxes_are_not_dropped_in_silence(tmp_path):
    class Turned(MaskReader):
        def forward(self, images):
            return [record | {"angles": record["scores"]} for record in super().forward(images)]

    dls = ell_loaders(tmp_path, splitter=lambda _: ([0], [1]))
    for model, what in (
        (rcnn(KeypointRCNN), "keypoints"),
        (yolo("yolo11n-pose.yaml"), "keypoints"),
        (Turned(), "rotated"),
    ):
        learn = detection_learner(dls, model)
        with pytest.warns(UserWarning, match=what):
            learn.tta_wbf(views=2)
        with pytest.raises(ValueError, match="keypoints" if what == "keypoints" else "no loss"):
            learn.fit(1)
