"""Everything on other devices than the CPU: pretend ones everywhere, and real ones where there are any."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from crowds import rows_of
from detectors import FAMILIES, detr, faster_rcnn, fcos
from fastai.vision.all import (
    Callback,
    DiceLoss,
    Flip,
    Learner,
    Normalize,
    Resize,
    TensorImage,
    TensorMask,
    Transform,
    aug_transforms,
    imagenet_stats,
    load_learner,
)
from painted import painted_learner, write_pairs
from pretend import PretendDevices
from scenes import SCENES, Reader, assert_finds, block_dls, plain_learner
from segmenters import KINDS, echo_learner, random_case
from shapes import MaskReader, assert_finds_ells, ell_loaders
from test_detection_learner import coco_dls
from test_instance_models import rcnn
from test_mask_block import CODES, MASK, loaders
from test_yolo import noise, yolo

from fastai_ensemble import (
    ClassMaskBlock,
    MeanAP,
    MeanDice,
    SegmentationLoss,
    SegmentationReport,
    SingleView,
    Views,
    WBFCallback,
    detection_learner,
    mean_ap,
    seg_metrics,
    seg_scores,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no MPS device")


@pytest.fixture(
    params=[
        "pretend cuda:1",  # Not the default GPU, so that a bare "cuda" is caught too.
        "pretend mps:0",
        pytest.param("real cuda:0", marks=needs_cuda),
        pytest.param("real mps:0", marks=needs_mps),
    ]
)
def device(request):
    kind, name = request.param.split()
    with PretendDevices() if kind == "pretend" else nullcontext(), torch.backends.cudnn.flags(allow_tf32=False):
        yield torch.device(name)


@pytest.fixture
def pretend():
    with PretendDevices() as mode:
        yield mode


class PadBatch(Transform):
    def encodes(self, batch: TensorImage | TensorMask):
        return torch.nn.functional.pad(batch, (5, 0, 0, 3))


def on(device, *values):
    return torch.tensor(values, device=device)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: on("cuda", 1.0) + torch.ones(1), RuntimeError),
        (lambda: on("cuda:0", 1.0) * on("cuda:1", 1.0), RuntimeError),
        (lambda: torch.cat([on("mps", 1.0).sqrt()[None], torch.ones(1, 1)]), RuntimeError),
        (lambda: torch.ones(3)[on("cuda", 1)], RuntimeError),
        (lambda: torch.nn.Linear(1, 1).to("cuda")(torch.ones(1)), RuntimeError),
        (lambda: np.asarray(on("cuda", 1.0)), TypeError),
        (lambda: on("mps", 1.0).double(), TypeError),
        (lambda: torch.ones(1, dtype=torch.float64).to("mps"), TypeError),
    ],
)
def test_the_pretend_devices_catch_planted_faults(pretend, fault, error):
    with pytest.raises(error, match=r"same device|numpy|float64"):
        fault()


def test_the_pretend_devices_allow_what_real_ones_do_and_count_syncs(pretend):
    on_host = torch.arange(3.0)
    values = on_host.to("cuda:1")[torch.tensor([2, 0])] * torch.tensor(2.0)
    assert (values.device, on_host.device, pretend.syncs) == (torch.device("cuda:1"), torch.device("cpu"), {})
    assert values[values > 0].cpu().numpy().tolist() == [4] and values.sum().item() == 4
    assert pretend.syncs_of(__name__) == 3


def with_normalize(device):
    return Normalize.from_stats(*(on(device, *values).view(1, 3, 1, 1) for values in imagenet_stats), cuda=False)


@pytest.mark.parametrize("family", ["Faster R-CNN", "FCOS", "SSD", "DETR", "RT-DETR"])
def test_a_detector_trains_validates_and_exports(tmp_path, device, family):
    dls = coco_dls(tmp_path, SCENES, device=device, batch_tfms=with_normalize(device))
    learn = detection_learner(dls, FAMILIES[family](), metrics=MeanAP())
    learn.fit(1, 1e-4)
    assert {weights.device for weights in learn.model.parameters()} == {device}
    assert np.isfinite(list(learn.recorder.values[-1])).all()
    files, views = dls.valid_ds.items[:2], Views("h", (1, 1.2), tile=110)
    on_device, _ = learn.tta_preds(items=files, views=views)
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl", cpu=True)
    on_host, _ = loaded.tta_preds(items=files, views=views)
    assert next(loaded.model.parameters()).is_cpu
    for found, expected in zip(on_device[0], on_host[0]):
        assert found.scores[:3].tolist() == pytest.approx(expected.scores[:3].tolist(), abs=1e-3) and len(found)


class DeviceReader(Reader):
    def forward(self, images):
        self.norm(images)
        records = Reader().forward(images.cpu())
        return [{key: value.to(images.device) for key, value in record.items()} for record in records]


def test_every_view_finds_the_rectangles(tmp_path, device):
    dls = block_dls(tmp_path, item_tfms=Resize(160), batch_tfms=aug_transforms(size=128)).to(device)
    learn = plain_learner(dls, DeviceReader(), metrics=MeanAP("ap50"))
    sources, targs = learn.tta_preds(views=Views("hv", (0.8, 1.3), rot90=True))
    for source in sources:
        assert_finds(source)
    assert mean_ap(learn.tta_wbf(views=Views(tile=110))[0], targs).ap50 == learn.validate(cbs=WBFCallback())[1] == 1
    assert learn.validate()[1] == 1


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_missing_loss_is_on_the_models_device(tmp_path, device, has_callback):
    class Note(Callback):
        order = 60

        def after_batch(self):
            devices.add(self.loss.device)

    devices, dls = set(), coco_dls(tmp_path, device=device)
    learn = Learner(dls, DeviceReader()) if has_callback else detection_learner(dls, DeviceReader())
    learn.validate(cbs=[Note(), *[WBFCallback()] * has_callback])
    assert devices == {device}


def test_a_model_stays_on_its_own_gpu_where_the_loaders_name_another(tmp_path, pretend):
    class MoveAsDistribCtxDoes(Callback):
        order = 11

        def before_fit(self):
            self.model.to("cuda:1")

    dls = coco_dls(tmp_path, device=torch.device("cuda:0"), batch_tfms=with_normalize("cuda:0"))
    learn = detection_learner(dls, fcos(), metrics=MeanAP(), cbs=MoveAsDistribCtxDoes())
    learn.fit(2)
    learn.tta_wbf()
    assert {weights.device for weights in learn.model.parameters()} == {torch.device("cuda:1")}


@pytest.mark.parametrize("build", [faster_rcnn, detr])
def test_training_waits_for_the_device_once_a_batch(tmp_path, pretend, build):
    dls = coco_dls(tmp_path, SCENES * 4, bs=8, device=torch.device("cuda"), batch_tfms=with_normalize("cuda"))
    learn = detection_learner(dls, build())
    pretend.syncs.clear()
    learn.fit(1)
    n_batches, n_passes = len(dls.train) + len(dls.valid), 2
    assert pretend.syncs_of("fastai_ensemble") == n_batches + 2 * n_passes  # A pass reads the loader's mean and std.


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_the_metrics_and_the_report_are_those_of_the_cpu(device, kind, seed):
    logits, targets, void, options, predicted, _ = random_case(np.random.default_rng(seed), kind)
    for preds in (logits, logits.sigmoid() if kind in ("one channel", "labels") else logits.softmax(1)):
        expected = seg_scores(preds, targets, void, **options)
        assert seg_scores(preds.to(device), targets.double(), void, **options) == expected
        learners = [echo_learner(preds, targets, seg_metrics(void, **options)) for _ in range(2)]
        learners[1].dls.to(device)
        assert list(learners[1].validate()[1:]) == list(expected.values())
        on_host, on_device = map(SegmentationReport.from_learner, learners)
        assert repr(on_host) == repr(on_device)
        assert [one.position for one in on_host.worst] == [one.position for one in on_device.worst]
    options = {"multilabel": False, **options}
    assert seg_scores(predicted.to(device), targets, void, **options) == seg_scores(predicted, targets, void, **options)


def test_a_stray_target_is_reported_when_the_value_is_read(device):
    metric, logits = MeanDice(), torch.randn(2, 3, 4, 4).to(device)
    for value in (0, 77, 1):
        metric.update(logits, torch.full((2, 4, 4), value))
    with pytest.raises(ValueError, match="void=77"):
        _ = metric.value


@pytest.mark.parametrize("n_out", [1, 3])
def test_a_segmenter_trains_on_padded_masks_and_exports(tmp_path, device, n_out):
    codes, mask = (CODES, MASK) if n_out == 3 else (CODES[:2], MASK % 2)
    tfms = {"item_tfms": Resize(40, "pad"), "batch_tfms": aug_transforms(pad_mode="zeros", max_warp=0)}
    dls = loaders(tmp_path, ClassMaskBlock(codes), mask, **tfms).to(device)
    loss = SegmentationLoss(dls, weight=[1.0] * n_out)
    learn = Learner(dls, torch.nn.Conv2d(3, n_out, 1), loss, metrics=MeanDice())
    learn.fit(20, 0.2)
    assert learn.validate()[1] > 0.99
    learn.export()
    assert np.array_equal(load_learner(tmp_path / "export.pkl").predict(tmp_path / "scene0.png")[1][8:32], mask)


@pytest.mark.parametrize("options", [{}, {"per_image": True}, {"multilabel": True, "thresh": 0.3}])
def test_the_metrics_wait_for_the_device_only_at_the_end(pretend, options):
    counts = []
    for n_images in (4, 80):
        logits = torch.randn(n_images, 3, 4, 5)
        learn = echo_learner(logits, logits > 0 if "thresh" in options else logits.argmax(1), seg_metrics(**options))
        learn.dls.to(torch.device("cuda"))
        pretend.syncs.clear()
        learn.validate()
        counts.append(pretend.syncs_of("fastai_ensemble"))
    assert 0 < counts[0] == counts[1] <= 4


def test_masks_are_those_of_the_cpu(tmp_path, device):
    learn = painted_learner(write_pairs(tmp_path), item_tfms=Resize(80, "pad"), batch_tfms=PadBatch(), loss=DiceLoss())
    views = [*Views("hv", (1, 1.2), rot90=True)[::3], SingleView(tile=64)]
    expected, _ = learn.tta_masks(views=views, probs=True)
    learn.dls.to(device)
    preds, targs = learn.tta_masks(views=views, probs=True)
    assert learn.model.colours.device == device and seg_scores(preds, targs)["mean_iou"] > 0.9
    torch.testing.assert_close(preds.probs, expected.probs, atol=1e-3, rtol=0)


def test_objects_masks_are_read_and_trained_on(tmp_path, device):
    dls = ell_loaders(tmp_path, device=device, splitter=lambda _: ([0, 1, 2], [0, 1, 2]), batch_tfms=Flip())
    learn = detection_learner(dls, rcnn(), metrics=MeanAP(iou_type="segm"))
    learn.fit(1)
    assert np.isfinite(learn.recorder.values).all() and learn.tta_wbf(views=2)[0][0].masks.shape[1:] == (250, 400)
    assert_finds_ells(detection_learner(dls, MaskReader()).tta_wbf(views=2)[0])


@pytest.mark.parametrize(("config", "end2end"), [("yolo11n-seg.yaml", False), ("yolo26n-seg.yaml", True)])
def test_a_yolos_boxes_and_masks_are_those_of_the_cpu(device, config, end2end):
    learn, image = detection_learner(None, yolo(config, end2end=end2end)), noise((128, 96))
    learn.dls.to(torch.device("cpu"))
    expected = learn.predict(image)
    learn.dls.to(device)
    found = learn.predict(image)
    assert int(found.masks.sum()) == pytest.approx(int(expected.masks.sum()), rel=0.05) and found.masks.any()


@needs_cuda
def test_on_a_real_gpu_counting_and_the_loss_never_wait():
    logits, metric = torch.randn(4, 3, 32, 32, device="cuda"), MeanDice(per_image=True)
    labels, targets = MeanDice(multilabel=True), logits.argmax(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            metric.update(logits, targets)
            labels.update(logits, logits > 0)
            SegmentationLoss(void=255)(logits, targets)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metric.value == labels.value == 1


@needs_cuda
@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
@pytest.mark.parametrize("build", [fcos, faster_rcnn, detr])
def test_on_a_real_gpu_mixed_precision_keeps_the_boxes(tmp_path, build, precision):
    learn = detection_learner(coco_dls(tmp_path, SCENES, device="cuda"), build(), metrics=MeanAP())
    exact, _ = learn.get_preds()
    mixed, _ = getattr(learn, precision)().get_preds()
    distances = torch.cdist(mixed[0].boxes[:5], exact[0].boxes, p=torch.inf).min(1).values
    assert distances.median() < 2 and rows_of(mixed[0]).tolist() != rows_of(exact[0]).tolist()
    with warnings.catch_warnings(action="ignore"):
        learn.fit(1, 1e-4, cbs=WBFCallback())
    assert np.isfinite(list(learn.recorder.values[-1])).all()
