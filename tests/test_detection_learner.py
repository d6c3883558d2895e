"""Training, validating and predicting with real detectors."""

import json
import re
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest
import torch
import transformers
from detectors import FAMILIES, detr, faster_rcnn, fcos, retinanet, ssd
from fastai.vision.all import (
    Callback,
    DihedralItem,
    FlipItem,
    Normalize,
    Resize,
    SaveModelCallback,
    aug_transforms,
    imagenet_stats,
)
from scenes import SCENES, VOCAB, Reader, assert_finds, block_dls, paint, write_coco
from torchvision.transforms.functional import normalize, to_tensor

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    DetectionSet,
    MeanAP,
    ResizeShorter,
    Views,
    WBFCallback,
    detection_learner,
    mean_ap,
)
from fastai_ensemble.adapters import adapt

WITH_EMPTY = [*SCENES, ((120, 120), {}), ((120, 120), {})]


def coco_dls(folder, scenes=WITH_EMPTY, **kwargs):
    everything = [range(len(scenes))] * 2
    options = {"bs": 2, "num_workers": 0, "path": folder, "item_tfms": Resize(96, "pad", pad_mode="zeros"), **kwargs}
    return DetectionDataLoaders.from_coco(*write_coco(folder, scenes), splitter=lambda _: everything, **options)


def inputs_of(module):
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].detach().clone()))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_validates_and_predicts(tmp_path, family):
    dls = coco_dls(tmp_path, batch_tfms=aug_transforms(pad_mode="zeros"))
    learn = detection_learner(dls, FAMILIES[family](), metrics=MeanAP()).to_bf16()
    before = [one.clone() for one in learn.model.parameters()]
    learn.fit_one_cycle(1, 1e-3)
    train_loss, valid_loss, _ = learn.recorder.values[-1]
    assert 0 < train_loss < 1e6 and 0 < valid_loss < 1e6
    assert any(not torch.equal(old, new) for old, new in zip(before, learn.model.parameters()))

    preds, targs = learn.to_fp32().get_preds()
    assert len(preds[0]) and set(preds.columns.labels) <= {1, 2, 3}
    assert learn.predict(targs.items[0]).scores[:3] == pytest.approx(preds[0].scores[:3], abs=1e-4)
    for found in learn.tta_wbf(views=Views("v", (0.7, 1.3), rot90=True))[0]:
        assert (found.boxes >= 0).all() and (found.boxes <= torch.tensor(found.size * 2)).all()

    learn.freeze()
    frozen = {name for name, one in learn.model.named_parameters() if not one.requires_grad}
    assert frozen and all(re.search("backbone|conv_encoder|^vit|decoder.(up|reg_scale)$", name) for name in frozen)


def taught_by_itself(folder, model, **kwargs):
    """A learner whose truth is some of its own untrained boxes, so that its mAP is far from both 0 and 1."""
    found, _ = detection_learner(coco_dls(folder, SCENES[:3]), model).get_preds()
    truths = [Detections(one.boxes[:6:2], None, one.labels[:6:2], one.size) for one in found]
    options = {"bs": 2, "num_workers": 0, "path": folder, "item_tfms": Resize(96, "pad", pad_mode="zeros")}
    dls = DetectionDataLoaders.from_detections(
        DetectionSet(truths, found.items, VOCAB), splitter=lambda _: [range(3)] * 2, **options
    )
    return detection_learner(dls, model, **kwargs)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_metric_is_the_map_of_get_preds(tmp_path, family):
    model = FAMILIES[family]()
    for weights in model.parameters():  # Untrained queries are all alike.
        weights.data += 0.1 * torch.randn_like(weights)
    learn = taught_by_itself(tmp_path, model, metrics=MeanAP())
    assert 0.2 < learn.validate()[1] == pytest.approx(mean_ap(*learn.get_preds()).map, abs=1e-9)


def test_a_detector_learns_the_rectangles_from_a_data_block(tmp_path):
    dls = block_dls(tmp_path, bs=4, item_tfms=Resize(96, "squish"), batch_tfms=Normalize.from_stats(*imagenet_stats))
    learn = detection_learner(dls, fcos(), metrics=MeanAP("ap50"))
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    learn.fine_tune(40, 1e-2, lr_mult=1, cbs=SaveModelCallback("ap50"))
    assert learn.validate()[1] > 0.9 and (tmp_path / "models" / "model.pth").exists()
    assert learn.validate(cbs=WBFCallback(Views("", (1, 1.1))))[0] == learn.validate()[0]
    learn.show_results(max_n=2)
    assert [bool(ax.images and ax.texts) for ax in plt.gcf().axes] == [True, True]


def test_validation_gives_a_steady_loss_and_teaches_batch_norm_nothing(tmp_path):
    learn = detection_learner(coco_dls(tmp_path), faster_rcnn())
    state = {name: value.clone() for name, value in learn.model.state_dict().items()}
    assert learn.validate()[0] == learn.validate()[0] > 0
    assert all(torch.equal(value, state[name]) for name, value in learn.model.state_dict().items())
    assert not any(module.training for module in learn.model.modules())


@pytest.mark.parametrize("loader_stats", [None, imagenet_stats, ([0.5] * 3, [0.1] * 3)])
@pytest.mark.parametrize("build", [retinanet, detr])
def test_input_is_normalised_exactly_once(tmp_path, build, loader_stats):
    scene, batch_tfms = ((128, 96), {"red": (8, 8, 40, 40)}), loader_stats and Normalize.from_stats(*loader_stats)
    model = build()
    learn = detection_learner(coco_dls(tmp_path, [scene], item_tfms=ResizeShorter(96), batch_tfms=batch_tfms), model)
    seen = inputs_of(model.backbone if build is retinanet else model)
    learn.fit(1)
    learn.get_preds()
    assert len(seen) == 3
    for images in seen:
        assert torch.allclose(images[0], normalize(to_tensor(paint(*scene)), *imagenet_stats), atol=1e-5)


@pytest.mark.parametrize("build", [faster_rcnn, detr])
def test_the_model_gets_its_targets_in_its_own_form(tmp_path, build):
    class Spy(Callback):
        order = 20

        def before_batch(self):
            calls.append(next(part for part in self.xb if isinstance(part, list)))

    scenes, calls = [((192, 96), {"red": (24, 12, 60, 48)}), ((100, 50), {})], []
    model = build(["cat", "Red", "green", "blue"]) if build is detr else build()
    detection_learner(coco_dls(tmp_path, scenes, item_tfms=None), model, cbs=Spy()).validate()
    ((filled, empty),) = calls
    expected = ([0.21875, 0.3125, 0.1875, 0.375], [1]) if build is detr else ([24, 12, 60, 48], [3])
    assert filled["boxes"][0].tolist() == pytest.approx(expected[0], abs=1e-4)
    assert filled.get("class_labels", filled.get("labels")).tolist() == expected[1] and empty["boxes"].shape == (0, 4)


@pytest.mark.parametrize("build", [faster_rcnn, ssd])
def test_plain_inference_is_torchvisions_own(tmp_path, build):
    model = build().eval()
    learn = detection_learner(coco_dls(tmp_path, item_tfms=None), model)
    image = torch.randint(256, (120, 200, 3), dtype=torch.uint8).numpy()
    found, (expected,) = learn.predict(image), model([to_tensor(image)])
    assert torch.allclose(found.boxes[:5], expected["boxes"][:5], atol=1e-2)
    assert found.labels[:5].tolist() == expected["labels"][:5].tolist()


@pytest.mark.parametrize("build", [fcos, ssd])
def test_scales_reach_the_backbone_past_torchvisions_resizing(tmp_path, build):
    model = build()
    learn = detection_learner(coco_dls(tmp_path, [((192, 192), {"red": (64, 64, 128, 128)})], item_tfms=None), model)
    seen, limits = inputs_of(model.backbone), (model.transform.min_size, model.transform.max_size)
    for scale in (0.5, 1, 1.25):
        seen.clear()
        learn.tta_preds(views=Views("", scale))
        assert int((seen[0][0, 0] > 0.5).any(0).sum()) == pytest.approx(32 * scale, abs=1)
    assert (model.transform.min_size, model.transform.max_size) == limits


@pytest.mark.parametrize(("family", "processor"), [("DETR", "Detr"), ("Conditional DETR", "ConditionalDetr")])
def test_transformers_output_is_read_as_its_processor_reads_it(tmp_path, family, processor):
    classes = ["N/A", "red", "cat", "Blue", "green"]
    model, outputs = FAMILIES[family](classes), []
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    model.class_labels_classifier.bias.data[3] += 2
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    found = detection_learner(coco_dls(tmp_path, item_tfms=None), model).predict(paint(*SCENES[0]))
    read = getattr(transformers, f"{processor}ImageProcessor")().post_process_object_detection
    (expected,) = read(outputs[0], 0, [(120, 200)], **({} if family == "DETR" else {"top_k": 8}))
    order = [row for row in expected["scores"].argsort(descending=True) if expected["labels"][row] in (1, 3, 4)]
    assert found.names == [classes[expected["labels"][row]].lower() for row in order] != []
    limits = torch.tensor([200, 120] * 2)
    assert torch.allclose(found.boxes, expected["boxes"][torch.stack(order)].clamp(min=0).minimum(limits), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_does_not_round_the_boxes(family):
    detector, images = adapt(FAMILIES[family]().eval(), VOCAB), torch.rand(1, 3, 96, 96)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        output = detector.forward(images)
    boxes = output.output[0]["boxes"] if isinstance(output, tuple) else output["pred_boxes"]
    assert boxes.dtype == torch.float32 and not any(module._forward_hooks for module in detector.float_layers())


class Wrapper(torch.nn.Module):
    def __init__(self, inner, finish):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, images):
        return self.finish(self.inner(images))


def test_a_wrapper_speaks_in_the_vocabs_labels_unless_it_hands_on_the_raw_output(tmp_path):
    dls, model, image = coco_dls(tmp_path), detr(["red", "green", "blue"]), paint(*SCENES[0])
    record = {"boxes": [[9, 30, 20, 40]] * 2, "scores": [0.9, 0.8], "labels": [1, 3]}
    learn = detection_learner(dls, Wrapper(model, lambda _: [record]))
    assert learn.predict(image).names == ["blue", "red"]
    assert detection_learner(dls, Wrapper(model, dict)).predict(image) == detection_learner(dls, model).predict(image)
    with pytest.raises(ValueError, match="pass `loss_func=`"):
        learn.fit(1)


def test_summary_works_and_tta_points_to_tta_wbf(tmp_path):
    learn = detection_learner(coco_dls(tmp_path), fcos(), metrics=MeanAP())
    learn.freeze()
    assert learn.summary().splitlines()[1].split() == ["backbone", "15,488", "64"]
    with pytest.raises(TypeError, match="call `tta_wbf`"):
        learn.tta()


def test_heads_are_matched_to_the_vocab_or_refused(tmp_path):
    dls = coco_dls(tmp_path)
    with pytest.raises(ValueError, match=r"none of the model's classes \('cat', 'dog'\)"):
        detection_learner(dls, detr(["cat", "dog"]))
    for model in (detr(7), faster_rcnn(3), retinanet(91)):
        with pytest.raises(ValueError, match="does not fit a vocab of 3 classes"):
            detection_learner(dls, model)
    for model in (detr(3), detr(4), retinanet(3)):
        assert detection_learner(dls, model).get_preds()[0].vocab == VOCAB
    with pytest.warns(match="'blue', 'red'"):
        learn = detection_learner(dls, retinanet(5), classes=["__background__", "cat", "green", "N/A", "dog"])
    assert set(learn.get_preds()[0].columns.labels) == {2}
    with pytest.raises(ValueError, match="no output for the classes 'blue', 'red'"):
        learn.fit(1)


@pytest.mark.parametrize(
    ("tfms", "name"),
    [
        ({"item_tfms": [Resize(96), FlipItem()]}, "FlipItem"),
        ({"item_tfms": [Resize(96), DihedralItem(p=0)]}, "DihedralItem"),
    ],
)
def test_transforms_that_spoil_boxes_are_refused_in_training(tmp_path, tfms, name):
    with pytest.raises(ValueError, match=f"{name} misplaces or deletes"):
        detection_learner(block_dls(tmp_path, **tfms), fcos()).fit(1)


def test_another_model_predicts_and_needs_a_loss_to_train(tmp_path):
    learn = detection_learner(coco_dls(tmp_path, item_tfms=None), Reader(), metrics=MeanAP())
    assert_finds(learn.get_preds()[0], WITH_EMPTY, tolerance=0)
    assert learn.validate()[1] == 1
    with pytest.raises(ValueError, match="pass `loss_func=`"):
        learn.fit(1)


@pytest.mark.parametrize("build", [fcos, detr])
def test_an_exported_learner_works_in_a_new_process_and_holds_no_data(tmp_path, build):
    learn = detection_learner(coco_dls(tmp_path), build(), metrics=MeanAP()).to_fp16()
    learn.fit(1, cbs=WBFCallback())
    files = learn.dls.valid_ds.items[:2]
    expected, _ = learn.tta_wbf(items=files)
    learn.export()
    assert b"scene0" not in (tmp_path / "export.pkl").read_bytes()
    assert len(learn.get_preds()[1]) == 6
    script = (
        "import json, sys; from fastai.vision.all import load_learner; learn = load_learner('export.pkl');"
        "learn.tta_wbf(items=json.loads(sys.argv[1]))[0].save('found.json'); learn.tta_wbf()"
    )
    command = [sys.executable, "-c", script, json.dumps([str(file) for file in files])]
    assert "pass the images as `items=`" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    found = DetectionSet.load(tmp_path / "found.json")
    assert len(found[0]) and torch.allclose(found[0].scores, expected[0].scores, atol=1e-4)
