"""Test-time augmentation through fastai's loaders, with a detector whose right answer is known."""

import gc

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    CropPad,
    CSVLogger,
    DataLoaders,
    ItemTransform,
    Learner,
    Normalize,
    PILImage,
    RandomCrop,
    RandomResizedCrop,
    RatioResize,
    Resize,
    SaveModelCallback,
    TensorBBox,
    TensorImage,
    Transform,
    aug_transforms,
    imagenet_stats,
)
from PIL import Image, ImageFile, ImageOps
from scenes import (
    SCENES,
    Reader,
    assert_finds,
    block_dls,
    paint,
    plain_learner,
    read_rectangles,
    write_coco,
    write_scenes,
)
from torch import nn

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    MeanAP,
    ResizeShorter,
    SingleView,
    Views,
    WBFCallback,
    fuse,
    mean_ap,
)

EVERY_VIEW = Views("hv", (0.8, 1, 1.3), rot90=True)
PLAIN = Views("", (1,))


class Letterbox(ItemTransform):
    """A user's own geometry, on boxes still in pixels: halve the image, and place it off-centre."""

    def encodes(self, sample):
        image, boxes, labels = sample
        canvas = Image.new("RGB", (160, 128))
        canvas.paste(image.resize((image.width // 2, image.height // 2), Image.Resampling.BILINEAR), (20, 8))
        return PILImage(canvas), boxes / 2 + TensorBBox([20, 8, 20, 8]), labels


class TopLeftCrop(Transform):
    def encodes(self, image: PILImage):
        return image.crop((0, 0, 96, 96))


class SquishForgettingBoxes(Transform):
    def encodes(self, image: PILImage):
        return image.resize((150, 140), Image.Resampling.BILINEAR)


class Mirror(Transform):
    order = 3

    def encodes(self, image: PILImage):
        return ImageOps.mirror(image)

    def encodes(self, boxes: TensorBBox):  # noqa: F811
        return boxes[:, [2, 1, 0, 3]] * TensorBBox([-1, 1, -1, 1])


LOADERS = {
    "crop": lambda: {"item_tfms": Resize(128)},
    "crop to a wide frame": lambda: {"item_tfms": Resize((96, 160))},
    "pad by reflection": lambda: {"item_tfms": Resize(192, "pad")},
    "a subclass of Resize": lambda: {"item_tfms": type("Own", (Resize,), {})(192, "pad")},
    "squish": lambda: {"item_tfms": Resize((128, 160), "squish")},
    "random resized crop": lambda: {"item_tfms": RandomResizedCrop(128)},
    "random crop": lambda: {"item_tfms": RandomCrop(96)},
    "ratio": lambda: {"item_tfms": RatioResize(200), "bs": 1},
    "no resize": lambda: {"bs": 1},
    "shorter side": lambda: {"item_tfms": ResizeShorter(150), "bs": 1},
    "augment": lambda: {"item_tfms": Resize(200), "batch_tfms": aug_transforms(size=(128, 160))},
    "augment with a crop": lambda: {
        "item_tfms": Resize((160, 200)),
        "batch_tfms": aug_transforms(size=128, min_scale=0.7),
    },
    "threads": lambda: {"item_tfms": RandomResizedCrop(128), "num_workers": 2},
    "user's letterbox": lambda: {"item_tfms": Letterbox()},
    "user's crop": lambda: {"item_tfms": TopLeftCrop()},
    "user's resize": lambda: {"item_tfms": SquishForgettingBoxes()},
    "user's mirror": lambda: {"item_tfms": [Resize(128), Mirror()]},
}


@pytest.fixture
def learn(tmp_path):
    return plain_learner(block_dls(tmp_path, item_tfms=Resize(128)))


@pytest.mark.parametrize("loader", LOADERS)
def test_every_view_finds_the_rectangles_in_original_pixels(tmp_path, loader):
    learn = plain_learner(block_dls(tmp_path, **LOADERS[loader]()))
    sources, targs = learn.tta_preds(views=EVERY_VIEW)
    assert len(sources) == 24
    for source in sources:
        assert_finds(source)
    assert_finds(targs, tolerance=0)
    assert_finds(learn.tta_wbf(ds_idx=0)[0])
    assert_finds(learn.tta_wbf(items=targs.items[::-1])[0], SCENES[::-1])


def test_crop_pad_which_fastai_cannot_run_on_boxes(learn):
    learn.dls.valid.after_item.add(CropPad(150))
    assert_finds(learn.tta_wbf()[0])


@pytest.mark.parametrize("view", list(EVERY_VIEW), ids=str)
def test_the_model_really_sees_each_flip_scale_and_turn(tmp_path, view):
    learn = plain_learner(block_dls(tmp_path, SCENES[:1], bs=1))
    learn.tta_preds(views=[view])
    expected = paint(*SCENES[0]).resize((round(200 * view.scale), round(120 * view.scale)), Image.Resampling.BILINEAR)
    expected = ImageOps.mirror(expected) if "h" in view.flip else expected
    expected = ImageOps.flip(expected) if "v" in view.flip else expected
    expected = np.asarray(expected.rotate(90, expand=True) if view.rot90 else expected)
    (seen,) = learn.model.seen
    assert np.abs(seen.permute(1, 2, 0).numpy() - expected / 255).max() < 0.25


@pytest.mark.parametrize(
    ("tfm", "shape"),
    [(Resize(60), (60, 100)), (Resize(100, "pad"), (100, 100)), (Resize((50, 70), "squish"), (50, 70))],
)
def test_scale_one_keeps_the_loaders_magnification(tmp_path, tfm, shape):
    learn = plain_learner(block_dls(tmp_path, SCENES[:1], bs=1, item_tfms=tfm))
    learn.tta_preds(views=PLAIN)
    assert learn.model.seen[0].shape[1:] == shape


class Dim(Transform):
    order = 20

    def encodes(self, images: TensorImage):
        return images * 0.8


def test_the_plain_view_is_the_loaders_own_batch(tmp_path):
    batch_tfms = [Dim(), *aug_transforms(), Normalize.from_stats(*imagenet_stats)]
    learn = plain_learner(block_dls(tmp_path, bs=4, item_tfms=Resize(96, "squish"), batch_tfms=batch_tfms))
    learn.dls.train.one_batch()  # Leaves the random transforms in their training state.
    learn.tta_preds(ds_idx=0, views=PLAIN)
    assert torch.allclose(torch.stack(learn.model.seen), torch.Tensor(learn.dls.valid.one_batch()[0]), atol=1e-3)


@pytest.mark.parametrize(
    "accepts",
    [lambda height, width: height % 32 == width % 32 == 0, lambda *size: size == (160, 192)],
    ids=["32", "fixed"],
)
def test_models_that_refuse_sizes(tmp_path, accepts):
    tfms = {"item_tfms": Resize((160, 192)), "batch_tfms": Normalize.from_stats(*imagenet_stats)}
    learn = plain_learner(block_dls(tmp_path, **tfms), Reader(0.25, accepts))
    for source in learn.tta_preds(views=EVERY_VIEW)[0]:
        assert_finds(source)
    widths = []
    for scale in (0.8, 1, 1.2):
        learn.model.seen.clear()
        learn.tta_preds(items=[paint((200, 120), {"red": (60, 30, 140, 80)})], views=Views("", scale))
        widths.append(
            max(float(np.ptp(read_rectangles(one, 0.25)["boxes"][0, ::2].numpy())) for one in learn.model.seen)
        )
        assert learn.model.seen[0][0, -1, -1] == pytest.approx(-0.485 / 0.229, abs=1e-5)  # Padding is black.
    assert np.array(widths) / widths[1] == pytest.approx([0.8, 1, 1.2], abs=0.03)


def test_tiles_come_from_original_pixels_and_a_large_object_is_found_once(tmp_path):
    scenes = [((1000, 700), {"red": (640, 420, 643, 424), "green": (100, 80, 600, 400), "blue": (190, 600, 230, 640)})]
    learn = plain_learner(block_dls(tmp_path, scenes, bs=1, item_tfms=Resize(128)))
    views = Views("h", (1,), tile=200, overlap=0.3)
    sources, _ = learn.tta_preds(views=views)
    assert [sorted(source[0].names) for source in sources] == [["blue", "green"]] * 2 + [["blue", "green", "red"]] * 2
    assert sources[0][0].region is None and len(sources[2][0].region) == 7 * 5
    preds, _ = learn.tta_wbf(views=views)
    assert_finds(preds, scenes, tolerance=6)
    assert preds[0].scores[preds[0].names.index("green")] == pytest.approx(0.9, abs=0.01)


def test_tiling_holds_few_tiles_at_a_time(tmp_path):
    class Census(nn.Linear):
        most = 0

        def forward(self, images):
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls % 40 == 0:
                self.most = max(self.most, sum(type(one) is TensorImage for one in gc.get_objects()))
            return torch.zeros(len(images), 0, 6)

    learn = plain_learner(block_dls(tmp_path, item_tfms=Resize(32)), Census(1, 1))
    gc.collect()
    before = sum(type(one) is TensorImage for one in gc.get_objects())
    preds, _ = learn.tta_wbf(items=Image.new("RGB", (1500, 1500)), views=[SingleView(tile=100, overlap=0)])
    assert learn.model.calls == 1 + 113 and learn.model.most - before < 12 and len(preds[0]) == 0


def test_absurd_settings_are_refused_at_once(learn):
    with pytest.raises(ValueError, match=r"`tile=2` with `overlap=0.2` makes .* views"):
        learn.tta_wbf(views=Views(tile=2))
    with pytest.raises(ValueError, match="`scales` makes over 10,000"):
        Views(scales=np.linspace(0.5, 1, 10**6))
    assert not learn.model.seen


def test_each_file_is_decoded_once(learn, monkeypatch):
    opened, real = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda self: opened.append(self.filename) or real(self))
    _, targs = learn.tta_wbf(views=Views(tile=80))
    assert sorted(opened) == sorted(map(str, targs.items))


def test_items_of_every_kind(learn, tmp_path):
    file, image = tmp_path / "scene0.png", paint(*SCENES[0])
    channels_first = torch.tensor(np.array(image)).permute(2, 0, 1)
    for items in (
        Image.open(file),
        pd.Series([file]),
        channels_first,
        file,
        str(file),
        [image],
        [image.convert("RGBA")],
        np.asarray(image),
        (one for one in [file]),
    ):
        preds, targs = learn.tta_wbf(items=items)
        assert_finds(preds, SCENES[:1])
        assert targs is None
    assert_finds(learn.tta_wbf(dl=learn.dls.test_dl([file]))[0], SCENES[:1])
    assert len(learn.tta_wbf(items=[])[0]) == 0
    assert len(learn.tta_wbf(items=[Image.new("L", (40, 30))])[0][0]) == 0


def test_a_plain_torch_data_set():
    samples = [(torch.tensor(np.array(paint(*scene))).permute(2, 0, 1) / 255,) for scene in SCENES]
    samples = [(image, read_rectangles(image) | {"scores": None}) for (image,) in samples]
    loader = torch.utils.data.DataLoader(samples, batch_size=2)
    preds, targs = plain_learner(DataLoaders(loader, loader)).tta_wbf()
    assert mean_ap(preds, targs).ap75 == 1


def test_an_unreadable_file_is_named(learn, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "scene0.png").read_bytes()[:120])
    with pytest.raises(OSError, match=r"cut\.png"):
        learn.tta_wbf(items=[tmp_path / "scene1.png", tmp_path / "cut.png"])
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        learn.tta_wbf(items=[tmp_path / "gone.png"])


class Reshaped(Reader):
    def __init__(self, reshape):
        super().__init__()
        self.reshape = reshape

    def forward(self, images):
        return self.reshape(super().forward(images))


def as_rows(records):
    rows = [torch.cat([one["boxes"], one["scores"][:, None], one["labels"][:, None]], 1) for one in records]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def test_padded_rows_and_a_users_decode(learn):
    learn.model = Reshaped(as_rows)
    assert_finds(learn.tta_wbf()[0])
    learn.model = Reshaped(lambda records: ("raw", records))
    assert_finds(learn.tta_wbf(decode=lambda output, _: [Detections(**one) for one in output[1]])[0])


def changed(key, change):
    return lambda records: [one | {key: change(one[key])} for one in records]


@pytest.mark.parametrize(
    ("reshape", "message"),
    [
        (lambda records: torch.zeros(len(records), 84, 10), r"not understood.*84, 10\].*`decode=`"),
        (lambda records: {"heatmap": records}, r"keys \['heatmap'\].*`decode=`"),
        (lambda records: records + records, "entries for"),
        (changed("boxes", lambda boxes: boxes * torch.nan), "NaN"),
        (changed("boxes", lambda boxes: boxes.flip(1)), "inverted"),
        (changed("scores", lambda scores: scores * 10), r"is 9.0; scores lie in \[0, 1\]"),
        (changed("scores", lambda scores: scores[1:]), "lengths"),
        (changed("labels", lambda labels: labels + 3), "`vocab` has 4 names"),
    ],
)
def test_bad_model_output_names_its_cause(learn, reshape, message):
    learn.model = Reshaped(reshape)
    with pytest.raises(ValueError, match=message):
        learn.tta_wbf()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda learn: learn.tta_wbf(method="vote"), ValueError, "`method` is 'vote'"),
        (lambda learn: learn.tta_wbf(weights=[1, 2]), ValueError, "there are 6 sources"),
        (lambda learn: learn.tta_wbf(iou=0.5), TypeError, "`iou` is no setting"),
        (lambda learn: learn.tta_wbf(views="h"), TypeError, "`views` holds 'h'"),
        (lambda learn: learn.tta_wbf(views=[]), ValueError, "no views"),
        (lambda learn: learn.tta_wbf(["a.png"]), TypeError, "pass new images as `items=`"),
        (lambda learn: learn.tta_wbf(items=np.zeros((9, 9, 3))), TypeError, "`items` holds float64"),
        (lambda learn: Views("x"), ValueError, "`flips` is 'x'"),
        (lambda learn: Views(scales=(640,)), ValueError, "`scales` holds 640"),
        (lambda learn: Views(tile=0), ValueError, "`tile` is 0"),
        (lambda learn: Views(tile=64, overlap=1), ValueError, "`overlap` is 1"),
    ],
)
def test_bad_settings_are_refused_before_the_model_runs(learn, call, error, message):
    with pytest.raises(error, match=message):
        call(learn)
    assert not learn.model.seen


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RuntimeError])
def test_the_learner_is_left_as_it_was(learn, error):
    def state():
        weights = {name: value.tolist() for name, value in learn.model.state_dict().items()}
        files = {file: file.read_bytes() for file in learn.path.rglob("*.csv")}
        modes = [module.training for module in learn.model.modules()]
        return weights, files, modes, list(learn.recorder.values), list(learn.cbs), torch.is_grad_enabled()

    def fail_once(*_):
        if error and len(learn.model.seen) > 5:
            hook.remove()
            raise error

    learn.loss_func = lambda *_: learn.model.weight.sum()
    learn.add_cbs([CSVLogger(), SaveModelCallback()]).fit(2)
    learn.model.train().norm.eval().running_mean += 1
    learn.model.seen.clear()
    before, hook = state(), learn.model.register_forward_hook(fail_once)
    if error:
        with pytest.raises(error):
            learn.tta_wbf()
    else:
        learn.tta_wbf()
    assert state() == before


def test_tta_wbf_is_the_fusion_of_tta_preds(learn):
    options = {"method": "wbf_paper", "weights": [1, 2, 3, 4, 5, 6], "iou_thr": 0.6}
    assert learn.tta_wbf(**options)[0] == fuse(learn.tta_preds()[0], **options)


@pytest.mark.parametrize("has_loss", [True, False])
def test_the_callback_shows_metrics_the_fused_boxes_and_uncropped_targets(learn, has_loss):
    def boxes_an_image(preds, targs):
        return torch.tensor([float(len(truth)) for truth in targs]).mean()

    learn = Learner(learn.dls, Reader(), learn.loss_func if has_loss else None, metrics=[MeanAP(), boxes_an_image])
    _, score, n_boxes = learn.validate(cbs=WBFCallback(Views("v", (0.5, 0.6)), method="nmw"))
    assert 0.5 < score == mean_ap(*learn.tta_wbf(views=Views("v", (0.5, 0.6)), method="nmw")).map < 1
    assert n_boxes == 1.5


def test_mean_ap_in_a_learner_of_the_users_own(tmp_path):
    dls = block_dls(tmp_path, item_tfms=Resize(256, "pad", pad_mode="zeros"))
    assert plain_learner(dls, metrics=[MeanAP("ap75")]).validate()[1] == 1


def test_our_loaders_with_their_defaults(tmp_path):
    scenes = [*SCENES, ((50, 60), {})]
    learn = plain_learner(DetectionDataLoaders.from_coco(*write_coco(tmp_path, scenes), valid_pct=1))
    assert_finds(learn.tta_wbf()[0], scenes, tolerance=1)
    assert_finds(learn.tta_wbf(items=write_scenes(tmp_path))[0], tolerance=1)
