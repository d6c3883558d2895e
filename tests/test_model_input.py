"""A model gets the input that it was built for, the same in training, validation and TTA."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from detectors import FAMILIES, LAYOUT, RELATIVES, detr, efficientdet, faster_rcnn, fcos, rt_detr, ssd
from effdet.data import resolve_input_config
from effdet.data.transforms import ResizePad, resolve_fill_color
from fastai.vision.all import (
    Callback,
    DataLoaders,
    Flip,
    Learner,
    Normalize,
    Resize,
    Transform,
    aug_transforms,
    load_learner,
)
from PIL import Image
from scenes import CLASSES, Reader, block_dls, no_loss, read_rectangles, write_coco
from torchvision.transforms.functional import normalize, to_tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from fastai_ensemble import DetectionDataLoaders, MeanAP, ResizeShorter, Views, WBFCallback, detection_learner, mean_ap
from fastai_ensemble.adapters.processors import read_processor
from fastai_ensemble.adapters.sizing import Sizing

ODD = [
    ((320, 214), {"red": (20, 30, 120, 110)}),
    ((141, 333), {"green": (30, 200, 100, 270)}),
    ((67, 59), {"blue": (10, 10, 40, 40)}),
    ((1501, 403), {"red": (900, 100, 1200, 300)}),
]
TRAINABLE = {name: build for name, build in (FAMILIES | RELATIVES).items() if "DETR" in name or name[0] in "DTY"}
SQUARE = {"size": {"height": 192, "width": 192}}
# Each family's own processor, with what its checkpoints tell it where its defaults are no size that the model takes.
PROCESSORS = {
    "DETR": ("Detr", {}),
    "Conditional DETR": ("ConditionalDetr", {}),
    "DAB-DETR": ("ConditionalDetr", {}),
    "Deformable DETR": ("DeformableDetr", {}),
    "Table Transformer": ("Detr", {}),
    "YOLOS": ("Yolos", {}),
    **dict.fromkeys(["RT-DETR", "RT-DETRv2", "D-FINE", "DEIMv2"], ("RTDetr", {})),
    "LW-DETR": ("DeformableDetr", SQUARE),
    "RF-DETR": ("RfDetr", {"size": {"height": 168, "width": 168}}),
    "PP-DocLayoutV2": ("PPDocLayoutV2", {}),
    "PP-DocLayoutV3": ("PPDocLayoutV3", {}),
}
UNSERVED = [name for kind, name in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.items() if "ocr" in kind or "v4" in kind]


def loaders(folder, scenes=ODD, **kwargs):
    options = {"bs": 2, "num_workers": 0, "path": folder, "shuffle": False, **kwargs}
    return DetectionDataLoaders.from_coco(
        *write_coco(folder, scenes), splitter=lambda _: [range(len(scenes))] * 2, **options
    )


def inputs_of(module):
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].detach().clone()))
    return seen


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def shaken(model):
    for weights in model.parameters():  # Untrained queries are all alike.
        weights.data += 0.1 * torch.randn_like(weights) * weights.requires_grad
    return model


def test_every_detector_of_transformers_is_tested_or_refused():
    tested = {type(build()).__name__ for build in (TRAINABLE | LAYOUT).values()}
    assert tested | set(UNSERVED) == set(MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.values())


@pytest.mark.parametrize("name", [*UNSERVED, "Owlv2ForObjectDetection", "GroundingDinoForObjectDetection"])
def test_a_model_that_cannot_be_served_is_refused_by_name(tmp_path, name):
    kind = getattr(transformers, name)
    model = kind.__new__(kind)  # Some cannot be built from their default config.
    torch.nn.Module.__init__(model)
    model.config = type("Config", (), {"model_type": kind.config_class.model_type, "id2label": {0: "red"}})
    with pytest.raises(ValueError, match=f"{name} cannot be served"):
        detection_learner(loaders(tmp_path), model)


@pytest.mark.parametrize("family", PROCESSORS)
def test_input_and_output_are_those_of_the_models_own_processor(tmp_path, family):
    model, (name, options) = shaken((TRAINABLE | LAYOUT)[family]()).eval(), PROCESSORS[family]
    processor, learn = (
        getattr(transformers, f"{name}ImageProcessor")(**options),
        detection_learner(loaders(tmp_path), model),
    )
    seen, outputs = inputs_of(model), []
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    for size in (320, 214), (403, 1501):
        found = learn.predict(noise(size))
        assert torch.allclose(seen[-1], processor(noise(size), return_tensors="pt")["pixel_values"], atol=0.02)
    if "Layout" in family:  # Their processors need OpenCV for polygons, and else read as RT-DETR's does.
        processor = transformers.RTDetrImageProcessor()
    (expected,) = processor.post_process_object_detection(outputs[-1], 0, [size[::-1]])
    boxes = expected["boxes"].clamp(min=0).minimum(torch.tensor(size * 2))
    assert len(found)
    for box, score, label in zip(found.boxes, found.scores, found.labels):
        is_twin = ((expected["scores"] - score).abs() < 1e-5) & (expected["labels"] + 1 == label)
        assert ((boxes[is_twin] - box).abs().amax(1) < 0.01).any()


@pytest.mark.parametrize("item_tfms", [None, ResizeShorter(101, 203)], ids=["default", "chosen"])
@pytest.mark.parametrize("family", TRAINABLE)
def test_every_family_runs_on_odd_and_mixed_sizes(tmp_path, family, item_tfms):
    # DETR's own size is tested above, and would take long here.
    is_large = "DETR" in family and PROCESSORS[family] in (
        ("Detr", {}),
        ("ConditionalDetr", {}),
        ("DeformableDetr", {}),
    )
    small = transformers.DetrImageProcessor(size={"shortest_edge": 160, "longest_edge": 250})
    processor = small if is_large or family in ("YOLOS", "Table Transformer") else None
    dls = loaders(tmp_path, ODD[:2], item_tfms=item_tfms)
    learn = detection_learner(dls, TRAINABLE[family](), processor=processor, metrics=MeanAP())
    learn.fit(1, 1e-4)
    assert all(0 < loss < 1e6 for loss in learn.recorder.values[-1][:2])
    preds, _ = learn.tta_wbf(views=Views("", (0.45, 0.8), rot90=True))
    assert [found.size for found in preds] == [size for size, _ in ODD[:2]] and len(preds[0])


def extents(images):
    """The width and height of each painted rectangle."""
    raised = [image - image.amin((1, 2), keepdim=True) for image in images]
    found = [read_rectangles(image / image.max()) for image in raised]
    return [(one["boxes"][0, 2:] - one["boxes"][0, :2]).tolist() for one in found]


def backbone_inputs(model):
    """What torchvision's backbone sees, without its normalisation or its padding."""
    model.transform.image_mean, model.transform.image_std = [0.0] * 3, [1.0] * 3
    return inputs_of(model.backbone)


@pytest.mark.parametrize(
    ("tfms", "seed"),
    [
        *(pytest.param({}, seed, id=f"default{seed}") for seed in range(3)),
        pytest.param({"item_tfms": ResizeShorter(150, 400)}, 0, id="shorter"),
        pytest.param({"item_tfms": Resize(128, "squish")}, 1, id="squish"),
        pytest.param({"batch_tfms": Flip(p=0, size=128)}, 2, id="batch"),
    ],
)
@pytest.mark.parametrize("build", [fcos, faster_rcnn, ssd, detr, rt_detr])
def test_an_object_has_one_size_in_training_validation_and_prediction(tmp_path, build, tfms, seed):
    sizes = np.random.default_rng(seed).integers(90, 400, (4, 2)).tolist()
    scenes = [((w, h), {"red": (w // 8, h // 4, w // 2, 3 * h // 4)}) for w, h in sizes]
    model, is_hf = build(), build in (detr, rt_detr)
    size = {"shortest_edge": 120, "longest_edge": 200} if build is detr else {"height": 96, "width": 160}
    processor = transformers.DetrImageProcessor(size=size) if is_hf else None
    learn = detection_learner(loaders(tmp_path, scenes, bs=4, **tfms), model, processor=processor)
    seen = inputs_of(model) if is_hf else backbone_inputs(model)
    learn.fit(1)
    for file in learn.dls.valid_ds.items:
        learn.predict(file)
    predicted = extents(one[0] for one in seen[2:])
    for batch in seen[:2]:
        np.testing.assert_allclose(extents(batch), predicted, atol=2)


def test_the_targets_follow_the_resizing_and_the_padding(tmp_path):
    class Spy(Callback):
        order = 20

        def before_batch(self):
            calls.append((self.xb[0], next(part for part in self.xb if isinstance(part, list))))

    for item_tfms in (None, ResizeShorter(101, 203)):
        calls = []
        detection_learner(loaders(tmp_path, item_tfms=item_tfms), rt_detr(), cbs=Spy()).validate()
        for images, targets in calls:
            for image, target in zip(images, targets):
                x1, y1, x2, y2 = read_rectangles(image)["boxes"][0].tolist()
                scaled = target["boxes"][0] * torch.tensor(image.shape[:0:-1] * 2)
                assert scaled.tolist() == pytest.approx([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], abs=2)
        assert len(calls) == 2


def test_torchvisions_training_sizes_keep_their_ratios_and_survive_an_error(tmp_path):
    model = fcos()
    model.transform.min_size = (48, 96)
    seen, learn = backbone_inputs(model), detection_learner(loaders(tmp_path, ODD[:2]), model)
    learn.fit(4)
    assert {round(extents(batch)[0][0] / 22.4) for batch in seen[::2]} == {1, 2}
    model.backbone.register_forward_hook(Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert (model.transform.min_size, model.transform.max_size) == ((48, 96), 200)


def test_a_torchvision_model_that_takes_more_than_800_gets_the_files_detail(tmp_path):
    model, image = fcos(), noise((1000, 1000))
    model.transform.min_size, model.transform.max_size = (1000,), 1000
    seen = backbone_inputs(model)
    detection_learner(loaders(tmp_path), model).predict(image)
    assert torch.allclose(seen[0][0, :, :1000, :1000], to_tensor(image), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"size": {"shortest_edge": 97, "longest_edge": 150}, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5},
        {"size": {"height": 64, "width": 96}, "do_normalize": False, "resample": 3},
        {"size": {"max_height": 80, "max_width": 120}, "pad_size": {"height": 80, "width": 120}, "do_normalize": False},
        {"do_resize": False},
        {"do_resize": False, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
        {"do_resize": False, "rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1},
    ],
)
def test_a_checkpoints_own_processor_is_followed_also_after_export(tmp_path, options):
    processor, image = transformers.DetrImageProcessor(**options), noise((211, 97))
    for part in (processor, detr()):
        part.save_pretrained(tmp_path / "checkpoint")
    detection_learner(
        loaders(tmp_path), transformers.AutoModelForObjectDetection.from_pretrained(tmp_path / "checkpoint")
    ).export()
    (tmp_path / "checkpoint").rename(tmp_path / "gone")
    learn = load_learner(tmp_path / "export.pkl")
    seen = inputs_of(learn.model)
    learn.predict(image)
    assert torch.allclose(seen[0], processor(image, return_tensors="pt")["pixel_values"], atol=0.02)


def test_a_processor_of_the_old_layout_is_read_and_a_broken_one_is_reported(tmp_path):
    detr().save_pretrained(tmp_path / "checkpoint")
    file, load = tmp_path / "checkpoint/preprocessor_config.json", transformers.DetrForObjectDetection.from_pretrained
    file.write_text(json.dumps({"feature_extractor_type": "DetrFeatureExtractor", "size": 64, "max_size": 100}))
    seen = inputs_of(model := load(tmp_path / "checkpoint"))
    detection_learner(loaders(tmp_path), model).predict(noise((50, 40)))
    assert seen[0].shape[2:] == (64, 80)
    file.write_text("{")
    with pytest.warns(match="pass `processor=`"):
        detection_learner(loaders(tmp_path), load(tmp_path / "checkpoint"))


@pytest.mark.parametrize("name", ["Detr", "Yolos"])
def test_sizes_are_rounded_as_the_processors_round_them(name):
    processor = getattr(transformers, f"{name}ImageProcessor")(size={"shortest_edge": 80, "longest_edge": 133})
    sizing = read_processor(processor, Sizing("shorter", (1, 1), multiple=16 if name == "Yolos" else 1)).sizing
    for size in np.random.default_rng(0).integers(100, 500, (150, 2)).tolist():
        expected = processor(Image.new("RGB", size), return_tensors="pt")["pixel_values"].shape[:1:-1]
        np.testing.assert_allclose(sizing.size_for(size), expected, atol=1)


class Halve(Transform):
    def encodes(self, image: Image.Image):
        return image.reduce(2)


class AtMost400(Transform):
    def encodes(self, image: Image.Image):
        return image.reduce(1 + max(image.size) // 400)


class Invert(Transform):
    def encodes(self, image: Image.Image):
        return image.point(lambda value: 255 - value)


@pytest.mark.parametrize(
    ("tfms", "shape"),
    [
        ({"item_tfms": Resize(64, "squish")}, (64, 64)),
        ({"item_tfms": ResizeShorter(enlarge=False)}, (214, 320)),
        ({"item_tfms": Halve()}, (107, 160)),
        ({"item_tfms": AtMost400()}, (214, 320)),
        ({"batch_tfms": aug_transforms(size=(48, 72))}, (48, 72)),
        ({"item_tfms": Invert(), "batch_tfms": aug_transforms()}, (800, 1196)),
        ({}, (800, 1196)),
    ],
)
@pytest.mark.parametrize("make", [loaders, block_dls])
def test_a_size_that_the_user_chose_wins(tmp_path, make, tfms, shape):
    learn = detection_learner(make(tmp_path, ODD[:1], bs=1, **tfms), detr())
    seen = inputs_of(learn.model)
    learn.fit(1)
    learn.get_preds()
    assert [one.shape[2:] for one in seen] == [shape] * 3


def test_one_loader_serves_models_of_different_sizes_and_stays_as_it_is(tmp_path):
    dls = loaders(tmp_path, ODD[:1], bs=1)
    joined = DataLoaders(dls.train, loaders(tmp_path, ODD[:1]).valid)
    for model, shape in (rt_detr(), (640, 640)), (detr(), (800, 1196)), (rt_detr(anchor_image_size=[64, 96]), (64, 96)):
        seen = inputs_of(model)
        detection_learner(joined, model).fit(1)
        assert [one.shape[2:] for one in seen] == [shape] * 2
    assert dls.one_batch()[0].shape[2:] == (214, 320)


def test_every_epoch_has_its_own_order_with_and_without_workers(tmp_path):
    scenes = [((40, 40), {"red": (0, 0, 4 * n, 30)}) for n in range(2, 10)]
    for num_workers in (0, 2):
        seen = backbone_inputs(model := fcos())
        detection_learner(loaders(tmp_path, scenes, bs=4, shuffle=True, num_workers=num_workers), model).fit(2)
        first, second, valid = (extents(torch.cat(seen[start : start + 2])) for start in (0, 4, 2))
        assert first != second and sorted(first) == sorted(second) == valid


def test_a_learner_that_only_predicts_gets_the_models_input_and_one_that_trains_its_loaders(tmp_path):
    dls, image = loaders(tmp_path), noise((320, 214))
    seen = inputs_of(model := detr())
    for learn in (detection_learner(dls, model), Learner(dls, model), Learner(dls, model, no_loss)):
        learn.tta_wbf(items=[image], views=Views("", 1))
    assert torch.equal(seen[0], seen[1]) and torch.allclose(seen[2][0], to_tensor(image))
    Learner(dls, detr()).export(tmp_path / "export.pkl")
    learn = load_learner(tmp_path / "export.pkl")
    again = inputs_of(learn.model)
    learn.tta_wbf(items=[image], views=Views("", 1))
    assert torch.equal(again[0], seen[0])
    learn = Learner(loaders(tmp_path, ODD[:2]), rt_detr(), metrics=MeanAP())
    assert learn.validate(cbs=WBFCallback(Views("", 1)))[1] == mean_ap(*learn.tta_wbf(views=Views("", 1))).map


def test_a_learner_of_0_1_0_keeps_its_size_and_its_statistics(tmp_path):
    learn = detection_learner(loaders(tmp_path, item_tfms=ResizeShorter(enlarge=False)), RELATIVES["DEIMv2"]())
    learn.detector_settings = type(learn.detector_settings)(None, None, None)  # All that it stored.
    learn.export()
    learn, image = load_learner(tmp_path / "export.pkl"), noise((96, 64))
    seen = inputs_of(learn.model)
    learn.predict(image)
    assert torch.allclose(
        seen[0][0], normalize(to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), atol=1e-5
    )


def test_rf_detr_gets_only_squares(tmp_path):
    learn = detection_learner(loaders(tmp_path, ODD[:2], item_tfms=ResizeShorter(100)), RELATIVES["RF-DETR"]())
    seen = inputs_of(learn.model)
    learn.fit(1)
    learn.tta_wbf()
    assert seen and all(one.shape[2] == one.shape[3] and one.shape[2] % 56 == 0 for one in seen)


@pytest.mark.parametrize("family", ["D-FINE", "DEIMv2"])
def test_freeze_holds_the_backbone_and_constants_never_train(tmp_path, family):
    RELATIVES[family]().save_pretrained(tmp_path / "checkpoint")
    model = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path / "checkpoint")
    learn = detection_learner(loaders(tmp_path, ODD[:2], item_tfms=ResizeShorter(96)), model)
    stem = next(one for name, one in model.named_parameters() if "embedder" in name)
    before = stem.clone()
    learn.freeze()
    learn.fit(1)
    assert torch.equal(stem, before)
    learn.unfreeze()
    learn.fit(1)
    assert not torch.equal(stem, before)
    assert (model.model.decoder.up.item(), model.model.decoder.reg_scale.item()) == (0.5, 4)


def test_a_model_of_ones_own_trains_at_its_stride_with_its_boxes_in_place(tmp_path):
    def loss(output, boxes, labels):
        for found, box, image in zip(output, torch.Tensor(boxes), model.seen[-len(output) :]):
            assert torch.allclose((box[0] + 1) / 2 * torch.tensor(image.shape[:0:-1] * 2), found["boxes"][0], atol=0.01)
        sizes.append(model.seen[-1].shape[1:])
        return model.weight.sum()

    model, sizes = Reader(accepts=lambda height, width: height % 32 == width % 32 == 0), []
    dls = loaders(tmp_path, ODD[:2], batch_tfms=Normalize.from_stats([0.1] * 3, [1.0] * 3))
    detection_learner(dls, model, loss_func=loss).fit(1)
    assert sizes == [(352, 320)] * 2 and model.seen[-1][0, -1, -1] == pytest.approx(-0.1)


@pytest.mark.parametrize("has_own_stats", [False, True])
def test_effdet_gets_what_its_own_loader_gives(tmp_path, has_own_stats):
    model = efficientdet()
    if not has_own_stats:
        del model.config.__dict__["_content"]["mean"], model.config.__dict__["_content"]["std"]
    wanted, image = resolve_input_config({}, model.config), noise((310, 256))
    fill = resolve_fill_color(wanted["fill_color"], wanted["mean"])
    resized, notes = ResizePad(wanted["input_size"][1:], "bilinear", fill)(image, {})
    seen, learn = inputs_of(model), detection_learner(loaders(tmp_path), model, metrics=MeanAP())
    found = learn.predict(image)
    assert torch.allclose(seen[0][0], normalize(to_tensor(resized), wanted["mean"], wanted["std"]), atol=0.03)
    (rows,) = model.eval()(seen[0])
    best = rows[rows[:, 4] == found.scores[0]]
    boxes = (best[:, :4] * notes["img_scale"]).clamp(min=0).minimum(torch.tensor([310, 256] * 2))
    assert (
        found.names[0] in [CLASSES[int(own) - 1] for own in best[:, 5]]
        and (boxes - found.boxes[0]).abs().amax(1).min() < 1
    )
    preds, targs = learn.tta_wbf()
    assert {one.shape[2:] for one in seen} == {(128, 256)} and len(preds) == len(targs) == 4
    assert learn.validate()[1] == mean_ap(*learn.get_preds()).map


@pytest.mark.parametrize(
    "tfms",
    [
        {"item_tfms": Resize(128, "pad")},
        {"batch_tfms": aug_transforms(min_zoom=0.5, max_zoom=0.6, p_affine=1, max_lighting=0)},
    ],
)
@pytest.mark.parametrize("make", [loaders, block_dls])
def test_padding_paints_no_object_without_a_box(tmp_path, make, tfms):
    def loss(output, boxes, labels):
        x1, y1, x2, y2 = ((torch.Tensor(boxes)[0, 0] + 1) / 2 * torch.tensor(model.seen[-1].shape[:0:-1] * 2)).tolist()
        left, top, right, bottom = output[0]["boxes"][0].tolist()
        fits.append(min(left - x1, top - y1, x2 - right, y2 - bottom) > -3)
        return model.weight.sum()

    model, fits = Reader(), []
    dls = make(tmp_path, [((200, 80), {"red": (150, 10, 190, 70)})], bs=1, **tfms)
    detection_learner(dls, model, loss_func=loss).fit(3)
    assert fits == [True] * 6


def test_a_loader_without_a_size_takes_that_of_training(tmp_path):
    train, valid = loaders(tmp_path, ODD[:2], item_tfms=Resize(128, "squish")), loaders(tmp_path, ODD[:2])
    seen = inputs_of(model := rt_detr())
    learn = detection_learner(DataLoaders(train.train, valid.valid), model, metrics=MeanAP())
    learn.fit(1)
    learn.get_preds(dl=valid.valid)
    assert [one.shape[2:] for one in seen] == [(128, 128)] * 4


@pytest.mark.parametrize("family", ["LW-DETR", "RF-DETR"])
def test_a_model_with_transformers_hooks_is_exported(tmp_path, family):
    learn, image = detection_learner(loaders(tmp_path), RELATIVES[family]()), noise((90, 70))
    expected = learn.predict(image)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict(image) == expected == learn.predict(image)


def test_a_compiled_model_trains(tmp_path):
    dls, model = loaders(tmp_path, item_tfms=ResizeShorter(64)), detr()
    with torch.compiler.set_stance("force_eager"):
        assert detection_learner(dls, torch.compile(model)).validate() == detection_learner(dls, model).validate()


def test_a_model_that_takes_only_squares_gets_the_loaders_size(tmp_path):
    model = Reader(accepts=lambda height, width: height == width)
    preds, _ = Learner(loaders(tmp_path, ODD[:2], item_tfms=Resize(128)), model).tta_wbf()
    assert {image.shape[1:] for image in model.seen} == {(128, 128)} and [one.names[0] for one in preds] == [
        "red",
        "green",
    ]


def test_unfreeze_leaves_a_heads_fixed_part_but_thaws_a_model_that_was_frozen_whole(tmp_path):
    for frozen, thaws in ((lambda model: model.head.regression_head, False), (lambda model: model, True)):
        frozen(model := fcos()).requires_grad_(False)
        detection_learner(loaders(tmp_path), model).unfreeze()
        assert {one.requires_grad for one in model.head.regression_head.parameters()} == {thaws}
