"""`tta_masks`: its geometry, its oracles, and the outputs that it reads."""

import random
import tracemalloc
import warnings
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchvision
import ttach
from detectors import detr, fcos
from fastai.vision.all import (
    BCEWithLogitsLossFlat,
    CropPad,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    Dihedral,
    FlipItem,
    ImageBlock,
    IntToFloatTensor,
    ItemTransform,
    Learner,
    MaskBlock,
    Normalize,
    PILImage,
    PILImageBW,
    PILMask,
    RandomCrop,
    RandomResizedCrop,
    RatioResize,
    Resize,
    TensorImageBW,
    Transform,
    aug_transforms,
    imagenet_stats,
    load_learner,
    unet_learner,
)
from oracles import monai
from painted import (
    CODES,
    COLOURS,
    SIZES,
    NearestColour,
    assert_same_but_for_edges,
    mask_file,
    mask_of,
    painted_learner,
    write_pairs,
)
from PIL import Image, ImageOps
from torch import nn

from fastai_ensemble import ClassMaskBlock, MeanIoU, SingleView, Views, detection_learner, seg_scores

TRUTHS = [mask_of(size, index) for index, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("painted"))


class CropCorner(Transform):
    def encodes(self, image: Image.Image):
        return image.crop((7, 3, 57, 60))


class PadLeft(Transform):
    def encodes(self, image: Image.Image):
        return ImageOps.expand(image, (13, 0, 0, 5))


class Turn(Transform):
    def encodes(self, image: Image.Image):
        return image.transpose(Image.Transpose.ROTATE_90)


class BothAtOnce(ItemTransform):
    """As albumentations is wrapped: it resizes, and pads by reflection."""

    def encodes(self, pair):
        image, mask = pair
        image, mask = np.array(image.resize((120, 90))), np.array(mask.resize((120, 90), Image.Resampling.NEAREST))
        return PILImage.create(np.pad(image, ((9, 9), (20, 4), (0, 0)), "reflect")), PILMask.create(
            np.pad(mask, ((9, 9), (20, 4)), "reflect")
        )


LOADERS = {
    "none": {},
    "crop": {"item_tfms": Resize(96)},
    "squish": {"item_tfms": Resize((80, 112), "squish")},
    "pad": {"item_tfms": Resize(160, "pad")},
    "random crop": {"item_tfms": RandomCrop(48)},
    "crop and pad": {"item_tfms": CropPad(110)},
    "resized crop": {"item_tfms": RandomResizedCrop(90)},
    "ratio": {"item_tfms": RatioResize(170)},
    "presized": {"item_tfms": Resize(200), "batch_tfms": aug_transforms(size=(100, 130), min_scale=0.7)},
    "own crop": {"item_tfms": CropCorner()},
    "own pad": {"item_tfms": PadLeft()},
    "own turn": {"item_tfms": Turn()},
    "own pair": {"item_tfms": BothAtOnce()},
}
EVERY_VIEW = [
    *Views("hv", (0.8, 1, 1.3), rot90=True)[::5],
    SingleView("h", tile=(56, 40)),
    SingleView("v", 1.2, True, 60),
]


@pytest.mark.parametrize("loader", LOADERS)
def test_a_perfect_model_gets_its_masks_back_from_every_view_and_loader(files, loader):
    learn = painted_learner(files, NearestColour(stride=16 * (len(loader) % 2) or 1), **LOADERS[loader])
    for views in [*EVERY_VIEW, EVERY_VIEW]:
        preds, targs = learn.tta_masks(views=views)
        for found, given, truth in zip(preds, targs, TRUTHS, strict=True):
            assert found.dtype == torch.uint8 and np.array_equal(given, truth)
            assert_same_but_for_edges(found, truth, 3 if loader == "own pair" else 2)


@pytest.mark.parametrize("loader", ["none", "random crop", "crop and pad", "own crop", "own pad", "own turn"])
@pytest.mark.parametrize(
    "views", [Views("hv", 1, rot90=True), Views("h", 1, tile=50), Views("", 1, tile=33, overlap=0)]
)
def test_without_resampling_every_pixel_is_right(files, loader, views):
    preds, _ = painted_learner(files, NearestColour(stride=8), **LOADERS[loader]).tta_masks(views=views)
    assert all(np.array_equal(found, truth) for found, truth in zip(preds, TRUTHS, strict=True))


class Wrapped(ItemTransform):
    """As albumentations is wrapped, and then the mask's values or type changed."""

    def __init__(self, move, recode=lambda mask: mask):
        self.move, self.recode = move, recode

    def encodes(self, pair):
        state = random.random()
        image, mask = (np.ascontiguousarray(self.move(np.array(part), state)) for part in pair)
        return PILImage.create(image), PILMask.create(self.recode(mask))


def resized(pixels, size):
    return cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST_EXACT)


def letterbox(pixels, mode, share=0.5):
    zoom = 256 / max(pixels.shape[:2])
    pixels = resized(pixels, (round(pixels.shape[1] * zoom), round(pixels.shape[0] * zoom)))
    margins = [(int((256 - side) * share), 256 - side - int((256 - side) * share)) for side in pixels.shape[:2]]
    return np.pad(pixels, margins + [(0, 0)] * (pixels.ndim - 2), mode)


MOVES = {
    "none": lambda pixels, _: pixels,
    "resize": lambda pixels, _: resized(pixels, (300, 170)),
    "random flip": lambda pixels, state: pixels[:, ::-1] if state < 0.5 else pixels,
    "transpose": lambda pixels, _: resized(pixels, (260, 200)).swapaxes(0, 1),
    "mirrored letterbox": lambda pixels, _: letterbox(pixels, "reflect"),
    "corner letterbox": lambda pixels, _: letterbox(pixels, "constant", 0),
    "centre crop": lambda pixels, _: pixels[(len(pixels) - 60) // 2 :, (pixels.shape[1] - 60) // 2 :][:60, :60],
}
RECODES = {
    "as it is": lambda mask: mask,
    "cast": lambda mask: mask.astype(np.uint8),
    "merged": lambda mask: np.where(mask == 2, 0, mask).astype(mask.dtype),
    "shifted": lambda mask: mask + 1,
    "binary": lambda mask: (mask > 0).astype(np.uint8),
    "table": lambda mask: np.array([3, 2, 1, 0], np.uint8)[mask],
}


@pytest.mark.parametrize("recode", RECODES)
@pytest.mark.parametrize("move", MOVES)
def test_one_transform_that_moves_both_and_changes_the_masks_values(tmp_path, move, recode):
    sizes = [*SIZES[:3], (400, 64)]
    learn = painted_learner(write_pairs(tmp_path, sizes), bs=1, item_tfms=Wrapped(MOVES[move], RECODES[recode]))
    for found, given, (index, size) in zip(*learn.tta_masks(views=2), enumerate(sizes), strict=True):
        assert np.array_equal(given, RECODES[recode](mask_of(size, index)))
        assert_same_but_for_edges(found, mask_of(size, index))


def test_a_transform_that_slants_is_refused(files):
    slant = Wrapped(lambda pixels, _: np.array(Image.fromarray(pixels).rotate(20)))
    with pytest.raises(ValueError, match="split_idx = 0"):
        painted_learner(files, bs=1, item_tfms=slant).tta_masks()


def test_masks_that_are_read_as_images_or_resized_as_tensors(tmp_path):
    class ResizeMask(Transform):
        order = 10

        def encodes(self, mask: TensorImageBW):
            return F.interpolate(mask[None], (20, 30))[0]

    files = write_pairs(tmp_path, store=lambda mask: Image.fromarray((mask == 1) * np.uint8(255)))
    for tfms in ([], [Resize((20, 30), "squish"), ResizeMask()]):
        model, block = NearestColour(finish=redness), ImageBlock(PILImageBW)
        _, targs = painted_learner(files, model, block, loss=BCEWithLogitsLossFlat(), item_tfms=tfms).tta_masks()
        assert all(np.array_equal(given, truth == 1) for given, truth in zip(targs, TRUTHS))


class OneSize(NearestColour):
    def forward(self, images):
        return super().forward(images.reshape(len(images), 3, 96, 96))


@pytest.mark.parametrize("method", ["crop", "pad", "squish"])
def test_a_model_of_one_size_sees_large_scales_through_windows(files, method):
    learn = painted_learner(files[:4], OneSize(), item_tfms=Resize(96, method))
    preds, _ = learn.tta_masks(views=Views("h", (1, 1.4, 2.5), rot90=True), probs=True)
    for found, truth in zip(preds, TRUTHS):
        assert_same_but_for_edges(found, truth)


def test_padding_casts_no_vote(files):
    """Black is the surest red to this model, and the image is enlarged, so that its edge lies between two pixels."""

    class RedIfBlack(NearestColour):
        def forward(self, images):
            logits = super().forward(images)
            logits[:, 1] += 1e3 * (images.sum(1) == 0)
            return logits

    learn = painted_learner(files, RedIfBlack(stride=32), item_tfms=Resize(70, "pad"))
    for found, truth in zip(learn.tta_masks(views=Views("hv", 1))[0], TRUTHS):
        assert not (found[[0, -1]] == 1).any() and not (found[:, [0, -1]] == 1).any()
        assert_same_but_for_edges(found, truth, 3)


def noisy_learner(size, n_classes=5, n_images=3, kernel=5):
    model = nn.Sequential(nn.Conv2d(3, 8, kernel, padding="same"), nn.ReLU(), nn.Conv2d(8, n_classes, 1, bias=False))
    model[2].weight.data *= 20
    images = torch.randn(n_images, 3, *size)
    samples = [(image, torch.zeros(size, dtype=torch.long)) for image in images]
    dls = DataLoaders.from_dsets(samples, samples, bs=2, num_workers=0, device="cpu")
    learn = Learner(dls, model, nn.CrossEntropyLoss())
    return learn.remove_cb(learn.progress), images, nn.Sequential(model, nn.Softmax(1))


@pytest.mark.parametrize("size", [(45, 70), (11, 9), (40, 600)])
@pytest.mark.parametrize(
    ("views", "theirs"),
    [
        (Views("h", 1), ttach.aliases.hflip_transform()),
        (Views("hv", 1), ttach.aliases.flip_transform()),
        (Views("hv", 1, rot90=True), ttach.aliases.d4_transform()),
    ],
)
def test_flips_equal_ttach(size, views, theirs):
    learn, images, with_softmax = noisy_learner(size)
    expected = ttach.SegmentationTTAWrapper(with_softmax, theirs)(images).detach()
    preds, _ = learn.tta_masks(views=views, probs=True)
    torch.testing.assert_close(torch.stack(preds.probs), expected, atol=2e-5, rtol=0)
    assert (torch.stack(list(preds)) == expected.argmax(1)).float().mean() > 0.9999


@pytest.mark.parametrize(("size", "least"), [((112, 160), 0.995), ((131, 177), 0.99)])
def test_tiles_agree_with_monai_and_with_the_whole_image(size, least):
    """At the first size, MONAI's windows are ours."""
    learn, images, with_softmax = noisy_learner(size)
    with torch.no_grad():
        expected = monai.inferers.sliding_window_inference(images, 64, 4, with_softmax, 0.25, "gaussian")
        whole = with_softmax(images)
    preds, _ = learn.tta_masks(views=Views("", 1, tile=64, overlap=0.25), probs=True)
    assert (torch.stack(list(preds)) == expected.argmax(1)).float().mean() > least
    assert (torch.stack(preds.probs) - whole).abs().max() < min(0.05, (expected - whole).abs().max())


def test_tiles_that_disagree_blend_without_a_step():
    class ByMean(nn.Conv2d):
        def forward(self, images):
            return (40 * images.mean((1, 2, 3), keepdim=True)).expand_as(images[:, :1]) + 0 * super().forward(images)

    ramp = torch.linspace(-0.1, 0.1, 400).expand(3, 50, 400)
    dls = DataLoaders.from_dsets([(ramp,)], [(ramp,)], bs=1, device="cpu")
    preds, targs = Learner(dls, ByMean(3, 1, 1), nn.BCEWithLogitsLoss()).tta_masks(
        views=Views("", 1, tile=160), probs=True
    )
    steps = preds.probs[0][1, 0].diff()
    assert targs is None and steps.sum() > 0.8 and steps.min() > -1e-6 and steps.max() < 0.035


def test_a_rescaled_view_is_torchs_own_resampling():
    learn, images, _ = noisy_learner((40, 60))
    for scale in (0.5, 1.5):
        logits = learn.model(F.interpolate(images, scale_factor=scale, mode="bilinear"))
        expected = F.interpolate(logits, (40, 60), mode="bilinear").softmax(1).detach()
        found = learn.tta_masks(views=SingleView(scale=scale), probs=True)[0].probs
        torch.testing.assert_close(torch.stack(found), expected, atol=1e-4, rtol=0)


def test_many_views_are_summed_and_let_go():
    learn, images, with_softmax = noisy_learner((30, 40), kernel=1)
    preds, _ = learn.tta_masks(views=list(Views("hv", 1, rot90=True)) * 3, probs=True)
    torch.testing.assert_close(torch.stack(preds.probs), with_softmax(images).detach(), atol=1e-5, rtol=0)


OUTPUTS = {
    "dict": lambda logits: {"out": logits, "aux": -logits},
    "tuple": lambda logits: (logits, logits.mean()),
    "object": lambda logits: SimpleNamespace(logits=logits),
    "strided": lambda logits: F.avg_pool2d(logits, 2),
    "rounded up": lambda logits: F.pad(logits, (0, -logits.shape[-1] % 8, 0, -logits.shape[-2] % 8)),
    "probabilities": lambda logits: logits.softmax(1),
    "log of 0": lambda logits: (logits == logits.amax(1, keepdim=True)).float().log(),
    "classes": lambda logits: logits.argmax(1),
    "bf16": lambda logits: logits.bfloat16(),
    "channels last": lambda logits: logits.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_shape_of_output(files, kind):
    learn = painted_learner(files, NearestColour(finish=OUTPUTS[kind]), MaskBlock(CODES))
    preds, _ = learn.tta_masks(views=2, probs=True)
    for found, probs, truth in zip(preds, preds.probs, TRUTHS):
        assert_same_but_for_edges(found, truth)
        assert probs.amax(0).median() > 0.99


def test_the_class_axis_is_the_metrics(files):
    learn = painted_learner(files, NearestColour(finish=lambda x: x.movedim(1, -1)), metrics=MeanIoU(axis=-1))
    assert np.array_equal(learn.tta_masks()[0][0], TRUTHS[0])


def redness(logits):
    return logits[:, 1:2] - logits[:, [0, 2, 3]].amax(1, keepdim=True)


def dice(output, targs):
    return 1 - (output.flatten() * targs.flatten()).sum()


@pytest.mark.parametrize(
    ("finish", "loss"),
    [
        (redness, BCEWithLogitsLossFlat()),
        (redness, dice),
        (lambda x: redness(x).squeeze(), dice),
        (lambda x: redness(x).sigmoid(), dice),
        (lambda x: redness(x).sigmoid(), nn.BCELoss()),
        (lambda x: redness(x) > 0, dice),
        (lambda x: torch.cat([-redness(x), redness(x)], 1), CrossEntropyLossFlat(axis=1)),
    ],
)
def test_binary_models_and_masks_that_a_transform_divides(tmp_path, finish, loss):
    files = write_pairs(tmp_path, store=lambda mask: Image.fromarray((mask == 1) * np.uint8(255)))
    model = NearestColour(finish=finish)
    learn = painted_learner(files, model, MaskBlock(), loss=loss, batch_tfms=IntToFloatTensor(div_mask=255))
    preds, targs = learn.tta_masks(views=Views("hv", 1))
    assert all(np.array_equal(side, truth == 1) for own in (preds, targs) for side, truth in zip(own, TRUTHS))
    assert seg_scores(preds, targs)["mean_iou"] == 1


def test_the_truth_has_the_values_that_a_users_transform_gives_it(tmp_path):
    class ById(Transform):
        def encodes(self, mask: PILMask):
            return PILMask.create(np.array([0, 0, 1, 2, 3], np.uint8)[np.array(mask) // 50])

    files = write_pairs(tmp_path, store=lambda mask: Image.fromarray(mask * 50 + 50))
    _, targs = painted_learner(files, block=MaskBlock(CODES), item_tfms=[ById(), Resize(64)]).tta_masks()
    assert all(map(np.array_equal, targs, TRUTHS))


def test_the_threshold_is_that_of_the_call_or_the_metric_or_the_loss(files):
    def share(**options):
        model = NearestColour(finish=lambda x: torch.full_like(x[:, :1], 0.7).logit())
        call = options.pop("call", {})
        learn = painted_learner(
            files[:1], model, MaskBlock(["background", "red", "Void"]), **{"loss": BCEWithLogitsLossFlat(), **options}
        )
        return learn.tta_masks(**call)[0][0].float().mean()

    assert share() == 1 and share(call={"thresh": 0.71}) == 0 and share(metrics=MeanIoU(thresh=0.8)) == 0
    assert share(loss=BCEWithLogitsLossFlat(thresh=0.8)) == 0
    assert share(loss=BCEWithLogitsLossFlat(thresh=0.8), call={"thresh": 0.69}) == 1


def test_logits_that_at_first_look_like_probabilities_are_read_again():
    images = [torch.full((1, 40, 50), 0.3)] * 5 + [torch.full((1, 40, 50), -2.0)]
    dls = DataLoaders.from_dsets(*[[(image,) for image in images]] * 2, bs=2, device="cpu")
    preds, _ = Learner(dls, nn.Dropout(), dice).tta_masks()
    assert [int(mask.max()) for mask in preds] == [1] * 5 + [0]


def labels_learner(loss, finish=lambda logits: logits):
    images = [torch.tensor(COLOURS[truth] / 255).float().movedim(-1, 0) for truth in TRUTHS]
    planes = [torch.tensor(np.stack([truth == 1, (truth == 1) | (truth == 2), truth == 3])).float() for truth in TRUTHS]

    def to_labels(logits):
        return finish(
            torch.einsum("lc,bchw->blhw", torch.tensor([[0.0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]), logits.softmax(1))
            * 20
            - 10
        )

    samples = list(zip(images, planes))
    dls = DataLoaders.from_dsets(samples, samples, bs=1, num_workers=0, device="cpu")
    return Learner(dls, NearestColour(finish=to_labels), loss), images, planes


@pytest.mark.parametrize("loss", [BCEWithLogitsLossFlat(), nn.BCEWithLogitsLoss(), monai.losses.DiceLoss(sigmoid=True)])
def test_several_labels_with_and_without_targets(loss):
    learn, images, planes = labels_learner(loss)
    preds, targs = learn.tta_masks(views=Views("hv", 1, tile=64))
    assert all(torch.equal(found, own.bool()) for found, own in zip(preds, planes, strict=True))
    assert seg_scores(preds, targs)["macro_f1"] == 1
    assert torch.equal(learn.tta_masks(items=images[:1])[0][0], planes[0].bool())
    assert learn.tta_masks(thresh=[0.5, 0.99999, 0.5])[0][0].flatten(1).any(1).tolist() == [True, False, True]


def test_labels_that_the_loss_does_not_tell_of_are_asked_for():
    learn, _, planes = labels_learner(dice, torch.sigmoid)
    with pytest.raises(ValueError, match="multilabel=True"):
        learn.tta_masks()
    assert torch.equal(learn.tta_masks(multilabel=True)[0][1], planes[1].bool())


def test_void_is_never_predicted(files):
    def with_sure_void(logits):
        return torch.cat([logits, torch.full_like(logits[:, :1], 500)], 1)

    learn = painted_learner(files, NearestColour(finish=with_sure_void), MaskBlock([*CODES, "Void"]))
    for views in (1, 2):
        assert np.array_equal(learn.tta_masks(views=views)[0][0], TRUTHS[0])
    assert learn.tta_masks(void=())[0][0].unique().tolist() == [4]
    assert learn.tta_masks(void=["Void", "red"])[0][0].unique().tolist() == [0, 2, 3]


def test_a_background_that_only_the_metrics_leave_out_is_predicted(files):
    preds, targs = painted_learner(files, metrics=MeanIoU(void="background")).tta_masks()
    assert np.array_equal(preds[0], TRUTHS[0]) and 0 in targs.classes.void
    assert np.array_equal(
        painted_learner(files, block=MaskBlock(), metrics=MeanIoU(void=0)).tta_masks()[0][0], TRUTHS[0]
    )


@pytest.mark.parametrize(
    ("transforms", "n_views"),
    [
        ({}, 1),
        ({"batch_tfms": aug_transforms()}, 2),
        ({"batch_tfms": aug_transforms(do_flip=False)}, 1),
        ({"batch_tfms": aug_transforms(flip_vert=True)}, 4),
        ({"batch_tfms": Dihedral()}, 4),
        ({"item_tfms": FlipItem()}, 2),
    ],
)
def test_the_default_views_are_the_flips_of_training(files, transforms, n_views):
    learn = painted_learner(files[:1], **transforms)
    learn.tta_masks()
    assert sum(size[0] for size in learn.model.sizes if size[2:] == (97, 150)) == n_views


def test_a_unet_equals_its_own_predictions_and_runs_after_an_export(tmp_path):
    files = write_pairs(tmp_path, [(96, 64)] * 3)
    dls = painted_learner(files, batch_tfms=Normalize.from_stats(*imagenet_stats)).dls
    learn = unet_learner(dls, torchvision.models.resnet18, pretrained=False, n_out=4, path=tmp_path)
    expected = learn.get_preds()[0]
    learn.model.train()
    torch.testing.assert_close(torch.stack(learn.tta_masks(views=1, probs=True)[0].probs), expected, atol=1e-4, rtol=0)
    assert learn.model.training
    learn.export()
    preds, targs = load_learner(tmp_path / "export.pkl").tta_masks(items=tmp_path / "images")
    assert targs is None and preds.codes == CODES and (preds[0] == expected[0].argmax(0)).float().mean() > 0.999


def test_an_image_that_fails_is_named_or_skipped_and_the_others_are_kept(files, tmp_path):
    (broken := tmp_path / "broken.png").write_text("no image")
    model = NearestColour(finish=lambda x: x * torch.nan if x.shape[-2:] == (120, 201) else x)
    learn, items = painted_learner(files, model), [*files[:2], broken, *files[2:]]
    with pytest.raises(OSError, match=r"broken\.png") as caught:
        learn.tta_masks(items=items)
    assert caught.value.results[0].items == files[:2]
    with pytest.warns(UserWarning, match="skipped 2"):
        preds, _ = learn.tta_masks(items=items, errors="skip")
    assert preds.skipped == [broken, files[3]] and "NaN" in preds.skip_reasons[1]
    assert np.array_equal(preds[3], TRUTHS[4])


def test_each_task_names_the_other(files):
    import transformers

    config = transformers.SegformerConfig(num_labels=4, depths=[1] * 4)
    for model in (NearestColour(), transformers.SegformerForSemanticSegmentation(config)):
        learn = painted_learner(files[:1], model)
        assert learn.tta_masks()[0][0].shape == (97, 150)
        with pytest.raises(ValueError, match="tta_masks"):
            learn.tta_wbf()
    for learn in (
        detection_learner(None, detr(["cat", "dog"])),
        *(painted_learner(files, one) for one in (fcos(), detr(3))),
    ):
        with pytest.raises(ValueError, match="tta_wbf"):
            learn.tta_masks(items=files[:1])


def test_tiles_hold_no_sum_for_the_whole_image():
    samples = [(torch.rand(3, 1500, 1500),)]
    learn = Learner(
        DataLoaders.from_dsets(samples, samples, bs=2, device="cpu"), nn.Conv2d(3, 16, 1), nn.CrossEntropyLoss()
    )
    learn.tta_masks(items=[torch.rand(3, 50, 50)])  # Compiles.
    tracemalloc.start()
    learn.tta_masks(views=[SingleView(scale=0.1), SingleView(tile=128), SingleView("h", tile=200)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 1500 * 16 * 4 / 4


def test_an_image_too_large_for_one_pass_is_refused_naming_tiles(monkeypatch, files):
    monkeypatch.setattr("fastai_ensemble.segmentation.segmenter.MAX_INPUT_PIXELS", 10_000)
    with pytest.raises(ValueError, match="tile="):
        painted_learner(files, block=ClassMaskBlock(CODES)).tta_masks()


def test_a_new_image_that_is_shrunk_far_more_than_the_training_files_draws_a_warning(tmp_path):
    files, large = write_pairs(tmp_path, [(120, 90)] * 2), Image.new("RGB", (1000, 800))
    learn = painted_learner(files, item_tfms=Resize(48))
    with pytest.warns(match=r"1000×800 is shrunk.*tile=\(120, 90\)"):
        learn.tta_masks(items=large)
    with warnings.catch_warnings(action="error", category=UserWarning):
        learn.tta_masks(items=large, views=Views("", 1, tile=(500, 400)))
        painted_learner(files).tta_masks(items=large)
        painted_learner(write_pairs(tmp_path, [(900, 700)] * 2), item_tfms=Resize(48)).tta_masks(items=large)


@pytest.mark.parametrize("as_items", [list, pd.DataFrame])
def test_the_shrinking_warning_looks_at_a_few_training_items_however_many_there_are(tmp_path, as_items):
    (file,), asked = write_pairs(tmp_path, [(120, 90)]), []
    block = DataBlock(
        (ImageBlock, ClassMaskBlock(CODES)),
        get_x=lambda row: asked.append(row["id"]) or row["file"],
        get_y=lambda row: mask_file(file),
        item_tfms=Resize(48),
    )
    dls = block.dataloaders(as_items([{"id": i, "file": file} for i in range(500)]), bs=2, num_workers=0, device="cpu")
    Image.new("RGB", (1000, 800)).save(large := tmp_path / "large.png")
    asked.clear()
    with pytest.warns(match="shrunk"):
        Learner(dls, NearestColour()).tta_masks(items=as_items([{"id": -1, "file": large}]))
    assert len(set(asked)) < 20
