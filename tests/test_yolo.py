"""Ultralytics' YOLO, built from its YAML, against its own pre- and post-processing."""

import copy

import numpy as np
import pytest
import torch
from fastai.vision.all import Learner, load_learner
from PIL import Image
from scenes import CLASSES, SCENES, coco_loaders, paint, write_scenes
from torch import nn
from ultralytics import YOLO, settings
from ultralytics.data.augment import LetterBox
from ultralytics.utils.nms import non_max_suppression

from fastai_ensemble import MeanAP, detection_learner

settings.update(sync=False)
NAMES = dict(enumerate(["red", "blue", "green"]))
SIDE = 128


def yolo(config="yolo11n.yaml", names=NAMES, end2end=False):
    """Small, and with scores and boxes that differ from cell to cell."""
    model = YOLO(config)
    network = type(model.model)({**model.model.yaml, "scales": {"n": [0.3, 0.125, 1024]}}, nc=len(names), verbose=False)
    network.names, network.args, network.task = dict(names), {"imgsz": SIDE}, model.task
    for norm in (one for one in network.modules() if isinstance(one, nn.BatchNorm2d)):
        norm.momentum = 1
    with torch.no_grad():
        network.train()(torch.rand(4, 3, SIDE, SIDE))
    network.end2end = end2end
    model.model = network.eval()
    return model


def noise(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))


def by_ultralytics(network, image):
    """Rows as its validation makes them, for an image that needs no resizing."""
    shape = [side + -side % 32 for side in image.size[::-1]]
    pixels = LetterBox(shape, scaleup=False, center=False)(image=np.array(image))
    with torch.no_grad():
        output = network(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)
    options = {"multi_label": True, "end2end": network.end2end, "nc": len(network.names)}
    rows = non_max_suppression(output[0], 0.001, 0.7, **options)[0][:, :6]
    rows[:, :4] = rows[:, :4].clamp(min=0).minimum(torch.tensor(image.size * 2))
    return rows[(rows[:, 2:4] > rows[:, :2]).all(1)]


def assert_same(found, rows, n=20):
    assert len(rows) >= n and found.names[:n] == [NAMES[int(one)] for one in rows[:n, 5]]
    np.testing.assert_allclose(found.scores[:n], rows[:n, 4], rtol=1e-3)
    np.testing.assert_allclose(found.boxes[:n], rows[:n, :4], atol=0.05)


@pytest.mark.parametrize("size", [(SIDE, 77), (90, SIDE)])
@pytest.mark.parametrize(
    ("config", "end2end"),
    [("yolov8n.yaml", False), ("yolo11n.yaml", False), ("yolo26n.yaml", False), ("yolo26n.yaml", True)],
)
def test_its_boxes_are_ultralytics_own(config, end2end, size):
    model, image = yolo(config, end2end=end2end), noise(size)
    learn = detection_learner(None, model)
    assert list(learn.dls.vocab) == ["#na#", *NAMES.values()]
    assert_same(learn.predict(image), by_ultralytics(model.model, image))


def test_it_is_given_the_size_that_it_was_trained_at_and_grey_padding(tmp_path):
    model, seen = yolo(), []
    model.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    detection_learner(None, model.model).predict(paint(*SCENES[0]))
    assert seen[-1].shape == (1, 3, 96, SIDE) and (seen[-1][..., 77:, :] == 114 / 255).all()
    assert seen[-1].max() == 1 and seen[-1][..., :77, :].min() == 0


def test_cheaper_passes_give_the_same_boxes():
    model, image = yolo(), noise((SIDE, 96))
    preds, _ = detection_learner(None, model).get_preds(items=[image] * 24)
    assert_same(preds[-1], by_ultralytics(model.model, image))


@pytest.mark.parametrize("end2end", [False, True])
def test_it_trains_validates_and_exports(tmp_path, end2end):
    dls = coco_loaders(tmp_path, SCENES * 2, valid_pct=0.25, bs=3, seed=0, path=tmp_path)
    model = yolo("yolo26n.yaml" if end2end else "yolo11n.yaml", end2end=end2end).requires_grad_(False)
    learn = detection_learner(dls, model, metrics=MeanAP())
    before = copy.deepcopy(learn.model)
    learn.freeze()
    learn.fit(1, 1e-3)
    assert torch.equal(learn.model.model[0].conv.weight, before.model[0].conv.weight)
    learn.unfreeze()
    learn.fit(1, 1e-3)
    assert np.isfinite(learn.recorder.values[-1]).all()
    assert not torch.equal(learn.model.model[0].conv.weight, before.model[0].conv.weight)
    assert isinstance(learn.model.args, dict)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict(noise((200, 90))) == learn.predict(noise((200, 90)))


def test_its_loss_is_its_own_on_classes_matched_by_name(tmp_path):
    scenes = [((SIDE, 96), {"blue": (8, 16, 72, 48), "red": (80, 40, 120, 90)})]
    model = yolo()
    loss, *_ = detection_learner(coco_loaders(tmp_path, scenes), model).validate()
    image = torch.tensor(np.array(paint(*scenes[0]))).permute(2, 0, 1)[None] / 255
    boxes = torch.tensor([[40, 32, 64, 32], [100, 65, 40, 50]]) / torch.tensor([SIDE, 96] * 2)
    batch = {"img": image, "batch_idx": torch.zeros(2), "cls": torch.tensor([1.0, 0.0]), "bboxes": boxes}
    assert loss == pytest.approx(model.model.eval()(batch)[0].sum().item(), rel=1e-4)


def test_a_new_head_keeps_the_classes_that_it_had(tmp_path):
    dls, model = coco_loaders(tmp_path), yolo(names=dict(enumerate(["cat", "dog", "cow", "hen"])))
    with pytest.raises(ValueError, match="new_head=True"):
        detection_learner(dls, model)
    before = model.model.model[-1].cv3[0][-1].weight.half().float()
    model.model.names[2] = "rot"
    learn = detection_learner(dls, model.half(), classes={"rot": "red"}, new_head=True)
    assert list(model.names.values()) == CLASSES and torch.equal(learn.model.model[-1].cv3[0][-1].weight[2], before[2])
    assert np.isfinite(learn.validate()[0]) and set(learn.predict(noise((SIDE, 96))).names) <= set(CLASSES)


def test_a_model_fresh_from_its_yaml_takes_the_vocabs_classes(tmp_path):
    dls = coco_loaders(tmp_path)
    with pytest.warns(UserWarning, match="new head"):
        assert detection_learner(dls, YOLO("yolo11n.yaml")).model.model[-1].nc == 3
    model, image = yolo(names={index: str(index) for index in range(3)}), noise((SIDE, 96))
    rows = by_ultralytics(model.model, image)
    assert detection_learner(dls, model).predict(image).names[:20] == [CLASSES[int(one)] for one in rows[:20, 5]]


def test_a_segmenter_and_a_wrapper_give_its_boxes(tmp_path):
    image = noise((SIDE, 96))
    segmenter, plain = yolo("yolo11n-seg.yaml"), yolo()
    with torch.no_grad():
        output = segmenter.model(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255)[0][0]
    assert detection_learner(None, segmenter).predict(image).scores[0].item() == pytest.approx(
        output[0, 4:7].max().item(), 1e-3
    )
    wrapped = detection_learner(coco_loaders(tmp_path), nn.Sequential(plain.model))
    assert_same(wrapped.predict(image), by_ultralytics(plain.model, image))


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    dls = coco_loaders(tmp_path)
    with pytest.raises(ValueError, match="OBB"):
        detection_learner(None, YOLO("yolo11n-obb.yaml"))
    with pytest.raises(TypeError, match="own trainer"):
        Learner(dls, yolo()).tta_wbf()
    model = yolo()
    model.model.model[0].conv.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"scene0.*NaN"):
        detection_learner(dls, model).get_preds()


class FirstOutput(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)[0]


@pytest.mark.parametrize("kind", ["TorchScript", "ONNX"])
def test_an_export_of_one_size_and_one_image_predicts(tmp_path, kind):
    network, example, image = yolo().model, torch.rand(1, 3, 96, SIDE), noise((SIDE, 96))
    if kind == "ONNX":
        onnxruntime = pytest.importorskip("onnxruntime")
        torch.onnx.export(FirstOutput(network).eval(), example, tmp_path / "model.onnx", dynamo=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

        def model(images):
            return session.run(None, {session.get_inputs()[0].name: images.numpy()})
    else:
        model = torch.jit._trace.trace(FirstOutput(network).eval(), example, check_trace=False)
    learn = detection_learner(None, model, classes=NAMES, fixed_size=(SIDE, 96))
    assert_same(learn.get_preds(items=[image] * 3)[0][2], by_ultralytics(network, image))
    write_scenes(tmp_path)
    assert [one.size for one in learn.tta_wbf(items=tmp_path, views=3)[0]] == [size for size, _ in SCENES]
