"""`ClassMaskBlock` on masks as people save them, and the loss that goes with it."""

import struct
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    BCEWithLogitsLossFlat,
    CropPad,
    DataBlock,
    Flip,
    ImageBlock,
    IndexSplitter,
    ItemTransform,
    Learner,
    MaskBlock,
    PILImage,
    PILMask,
    RandomCrop,
    RandomResizedCrop,
    RatioResize,
    Resize,
    Rotate,
    SegmentationInterpretation,
    aug_transforms,
    load_learner,
    resnet18,
    set_seed,
    unet_learner,
)
from PIL import Image
from segmenters import validated
from torch import nn

from fastai_ensemble import ClassMaskBlock, MeanDice, MeanIoU, SegmentationLoss, SegmentationReport, seg_metrics

CODES, TWO = ["ground", "disc", "block"], ["background", "lesion"]
COLORS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)
MASK = np.zeros((24, 40), np.uint8)
MASK[2:10, 3:14], MASK[12:22, 20:37] = 1, 2
BINARY = (MASK > 0).astype(np.uint8)


def paletted(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colors, np.uint8).ravel().tolist())
    return image


def loaders(folder, block, mask, suffix="png", n=4, **tfms):
    """Scenes whose colour tells the class, with `mask` saved for each."""
    files = [folder / f"scene{index}.png" for index in range(n)]
    for file in files:
        Image.fromarray((np.eye(3, dtype=np.uint8) * 255)[MASK]).save(file)
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(folder / f"{file.stem}_mask.{suffix}")
    masks = {file: folder / f"{file.stem}_mask.{suffix}" for file in files}
    data = DataBlock((ImageBlock, block), get_y=masks.get, splitter=IndexSplitter([0, 1]), **tfms)
    return data.dataloaders(files, bs=2, num_workers=0, path=folder, device="cpu")


@pytest.mark.parametrize(
    ("codes", "options", "stored", "suffix", "expected"),
    [
        (CODES, {}, MASK, "png", MASK),
        (CODES, {}, MASK.astype(np.uint16), "png", MASK),
        (CODES, {}, MASK.astype(np.float32), "tiff", MASK),
        (CODES, {}, np.stack([MASK] * 3, -1), "png", MASK),
        (CODES, {}, paletted(MASK, COLORS), "png", MASK),
        (CODES, {}, paletted(MASK, COLORS), "gif", MASK),
        (CODES, {}, paletted(MASK, [[0] * 3, [128] * 3, [255] * 3]), "png", MASK),
        (CODES, {}, paletted(2 - MASK, [[2] * 3, [1] * 3, [0] * 3]), "png", MASK),
        (
            CODES,
            {},
            paletted(MASK | (MASK == 2) * np.uint8(255), np.resize(COLORS, (256, 3))),
            "png",
            np.where(MASK == 2, 255, MASK),
        ),
        (CODES, {"colors": COLORS}, COLORS[MASK], "png", MASK),
        (CODES, {"colors": COLORS}, Image.fromarray(COLORS[MASK]).convert("RGBA"), "png", MASK),
        (CODES, {"colors": COLORS}, Image.fromarray(COLORS[MASK]).quantize(), "png", MASK),
        (CODES, {"colors": {"ground": "black", "disc": "#800000", 2: (0, 128, 0)}}, COLORS[MASK], "bmp", MASK),
        ([*TWO, "Void"], {"colors": {(0, 0, 0): 0, "#800000": "lesion", "green": None}}, COLORS[MASK], "png", MASK),
        (
            CODES,
            {"ids": {7: "ground", 26: 1, 33: None}},
            np.uint8([7, 26, 33])[MASK],
            "png",
            np.uint8([0, 1, 255])[MASK],
        ),
        (CODES, {"ids": {7: 0, 2600: 1, 3300: 2}}, np.uint16([7, 2600, 3300])[MASK], "png", MASK),
        ([*CODES, "Void"], {"void": 255}, np.uint8([0, 1, 255])[MASK], "png", np.uint8([0, 1, 3])[MASK]),
        (TWO, {"void": 255}, BINARY * 255, "png", BINARY * 255),
        (TWO, {}, BINARY, "png", BINARY),
        (TWO, {}, BINARY * 255, "png", BINARY),
        (TWO, {}, BINARY * 255, "jpg", BINARY),
        (TWO, {}, BINARY > 0, "png", BINARY),
        (TWO, {}, BINARY.astype(np.uint16) * 65535, "png", BINARY),
        (TWO, {}, np.stack([BINARY * 255] * 3, -1), "png", BINARY),
        (TWO, {}, np.stack([BINARY * 0] * 3 + [BINARY * 255], -1), "png", BINARY),
        (TWO, {}, Image.fromarray(BINARY * 255).convert("RGB").quantize(), "png", BINARY),
        (TWO, {}, Image.fromarray(BINARY * 255).convert("P"), "png", BINARY),
        (TWO, {}, BINARY * 255, "gif", BINARY),
        (TWO, {}, Image.fromarray(BINARY * 255).convert("RGB").convert("P"), "png", BINARY),
        (TWO, {}, paletted(BINARY, COLORS), "png", BINARY),
        (TWO, {}, np.uint8([[255, 255, 255, 0], [0, 0, 0, 255]])[BINARY], "png", BINARY),
        (TWO, {}, np.uint8([[0, 0, 0, 0], [255, 0, 0, 128]])[BINARY], "png", BINARY),
        (TWO, {}, np.uint8([[255, 0, 0, 0]])[BINARY * 0], "png", BINARY * 0),
        (TWO, {"colors": ["black", "red"]}, np.uint8([[255, 0, 0, 0], [255, 0, 0, 255]])[BINARY], "png", BINARY),
        (TWO, {"ids": {0: 0, 255: 1}}, BINARY * 255, "jpg", BINARY),
        (TWO, {"ids": {0: 0, 1: 1}}, paletted(BINARY, COLORS[1::-1]), "png", BINARY),
        ([*TWO, "Void"], {}, BINARY * 255, "png", BINARY),
        (range(300), {}, np.uint16([0, 255, 299])[MASK], "png", np.uint16([0, 255, 299])[MASK]),
    ],
)
def test_masks_as_people_save_them(tmp_path, codes, options, stored, suffix, expected):
    _, masks = loaders(tmp_path, ClassMaskBlock(codes, **options), stored, suffix).valid.one_batch()
    assert masks.dtype == torch.long and np.array_equal(masks[0], expected)


def test_masks_in_memory():
    (read,) = ClassMaskBlock(TWO).type_tfms
    for mask in (BINARY * 255, BINARY > 0, torch.tensor(BINARY).long(), Image.fromarray(BINARY), BINARY[..., None]):
        assert np.array_equal(read(mask), BINARY)


def with_black_last(mask):
    """As a program that reduces colours may number them."""
    image = Image.fromarray((mask.max() - mask).astype(np.uint8))
    image.putpalette(COLORS[mask.max() :: -1].tobytes())
    return image


@pytest.mark.parametrize(
    ("codes", "options", "stored", "message"),
    [
        (CODES, {}, MASK * 2, "holds 4, which no class has"),
        (CODES, {}, BINARY * 255, "holds 255, which no class has.*void="),
        (TWO, {}, np.uint8([0, 1, 255])[MASK], "both 1 and 255.*void=255"),
        (TWO, {}, np.uint8([0, 128, 255])[MASK], "holds 128"),
        (CODES, {}, COLORS[MASK], r"colours, such as \(128, 0, 0\).*colors="),
        (CODES, {"colors": COLORS // 2}, COLORS[MASK], r"colour \(128, 0, 0\) at x=3, y=2"),
        (CODES, {"ids": {0: 0, 1: 1}}, MASK, "holds 2"),
        (TWO, {}, with_black_last(BINARY), "black is entry 1.*colors="),
        (CODES, {}, with_black_last(MASK), "black is entry 2"),
    ],
)
def test_an_unknown_value_names_its_file(tmp_path, codes, options, stored, message):
    with pytest.raises(ValueError, match=rf"scene\d_mask.png: .*{message}"):
        loaders(tmp_path, ClassMaskBlock(codes, **options), stored)


def test_files_that_cannot_keep_their_classes_are_refused(tmp_path):
    for codes, mask in ((CODES, MASK), (TWO, BINARY)):
        with pytest.raises(ValueError, match="it is a JPEG"):
            loaders(tmp_path, ClassMaskBlock(codes), mask, "jpg")

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + b"\0\1" * 3
    deep = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    with pytest.raises(ValueError, match="channels of 16 bits"):
        ClassMaskBlock(CODES).type_tfms[0](deep)


def test_a_broken_file_is_named(tmp_path):
    dls = loaders(tmp_path, ClassMaskBlock(CODES), MASK)
    file = tmp_path / "scene1_mask.png"
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"scene1_mask.png"):
        dls.valid.one_batch()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codes": ["lesion"]}, "name every class"),
        ({"colors": COLORS[:2]}, "2 entries for 3 codes"),
        ({"colors": COLORS / 255}, "from 0 to 255"),
        ({"colors": COLORS * 0}, "two classes"),
        ({"ids": {1: "disk"}}, "`ids` is 'disk'.*'disc'"),
        ({"ids": {1: 3}}, "maps to 3"),
        ({"ids": {1: 1}, "colors": COLORS}, "pass one of them"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        ClassMaskBlock(**{"codes": CODES, **options})


class ByColor(nn.Conv2d):
    def __init__(self, n_classes=3):
        super().__init__(3, n_classes, 1, bias=False)
        self.weight.data = torch.eye(n_classes, 3)[..., None, None]


@pytest.mark.parametrize(("codes", "void"), [(CODES, 255), ([*CODES, "Void"], 3), (range(256), 65535)])
@pytest.mark.parametrize(
    "tfm", [Resize(40, "pad", pad_mode="zeros"), Resize(40, "pad"), CropPad(44), RandomCrop(48)], ids=repr
)
def test_padding_is_void_for_the_loss_and_the_metrics(tmp_path, codes, void, tfm):
    dls = loaders(tmp_path, ClassMaskBlock(codes), MASK, item_tfms=tfm)
    mask = np.asarray(dls.valid.one_batch()[1][0])
    assert np.array_equal(mask[mask != void], MASK.ravel())
    learn = Learner(dls, ByColor(len(codes)), metrics=seg_metrics())
    image, unpadded = loaders(tmp_path, ClassMaskBlock(codes), MASK).valid.one_batch()
    expected = F.cross_entropy(learn.model(image.as_subclass(torch.Tensor)), unpadded.as_subclass(torch.Tensor))
    assert list(learn.validate()) == pytest.approx([expected.item()] + [1] * 8)


class ThroughArrays(ItemTransform):
    """As the transforms of other libraries are wrapped."""

    def encodes(self, sample):
        return PILImage.create(np.array(sample[0])), PILMask.create(np.array(sample[1]))


def test_padding_is_void_after_a_users_own_transform(tmp_path):
    dls = loaders(tmp_path, ClassMaskBlock(CODES), MASK, item_tfms=[ThroughArrays(), Resize(40, "pad")])
    assert (dls.valid.one_batch()[1][0] == 255).sum() == 16 * 40


def test_a_loss_that_would_learn_the_padding_is_refused(tmp_path):
    dls = loaders(tmp_path, ClassMaskBlock(TWO), BINARY, item_tfms=Resize(40, "pad"))
    with pytest.raises(ValueError, match=r"SegmentationLoss\(dls\)"):
        Learner(dls, ByColor(1), BCEWithLogitsLossFlat(), metrics=MeanDice()).validate()


def test_batch_transforms_pad_with_void(tmp_path):
    turn = Rotate(p=1, draw=30.0, pad_mode="zeros", mode="nearest")
    images, masks = loaders(tmp_path, ClassMaskBlock(CODES), MASK, batch_tfms=turn).train.one_batch()
    is_black = images.as_subclass(torch.Tensor).sum(1) == 0
    assert is_black.any() and np.array_equal(masks == 255, is_black)


@pytest.mark.parametrize(
    "tfms",
    [
        {"item_tfms": Resize(17)},
        {"item_tfms": Resize(50, "squish")},
        {"item_tfms": RatioResize(33)},
        {"item_tfms": RandomResizedCrop(20)},
        {"batch_tfms": Flip(p=1)},
        {"batch_tfms": aug_transforms(min_scale=0.7, size=16)},
    ],
)
def test_without_padding_masks_move_as_in_fastais_block(tmp_path, tfms):
    batches = []
    for block in (ClassMaskBlock(CODES), MaskBlock(CODES)):
        dls = loaders(tmp_path, block, MASK, **tfms)
        set_seed(1)
        batches.append([np.asarray(loader.one_batch()[1]) for loader in dls])
    assert all(map(np.array_equal, *batches))


@pytest.mark.parametrize("n_out", [1, 2])
def test_a_unet_from_black_and_white_files_to_an_export(tmp_path, n_out):
    dls = loaders(tmp_path, ClassMaskBlock(TWO), BINARY * 255, item_tfms=Resize(32, "pad", pad_mode="zeros"))
    learn = unet_learner(dls, resnet18, pretrained=False, n_out=n_out, metrics=MeanDice(exclude="background"))
    learn.fit(1)
    dls.show_batch()
    learn.show_results()
    assert len(SegmentationInterpretation.from_learner(learn).losses) == 2
    assert SegmentationReport.from_learner(learn).worst[0].name == "scene0.png"
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    assert loaded.validate(dl=dls.valid) == learn.validate()
    assert np.array_equal(loaded.predict(tmp_path / "scene0.png")[1], learn.get_preds(with_decoded=True)[2][0])


@pytest.mark.parametrize("options", [{}, {"weight": torch.tensor([1.0, 2, 3, 4, 5])}, {"label_smoothing": 0.1}])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_is_torchs_with_several_values_ignored(options, reduction):
    logits, targets = torch.randn(2, 5, 6, 7), torch.tensor([0, 1, 2, 3, 4, 255])[torch.randint(6, (2, 6, 7))]
    loss = SegmentationLoss(["a", "b", "c", "Void", "d"], ["Void", 255], reduction=reduction, **options)
    expected = F.cross_entropy(
        logits, targets.masked_fill(targets == 3, 255), ignore_index=255, reduction=reduction, **options
    )
    torch.testing.assert_close(loss(logits, targets), expected)
    torch.testing.assert_close(loss({"out": logits}, targets[:, None].to(torch.uint8)), expected)
    assert validated(logits, targets, MeanIoU(), SegmentationLoss(void=[3, 255])) == [
        MeanIoU([3, 255])(logits, targets)
    ]


@pytest.mark.parametrize("multilabel", [False, True])
def test_the_loss_under_a_sigmoid(multilabel):
    logits = torch.randn(2, 3 if multilabel else 1, 6, 7)
    targets = torch.tensor([0, 1, 255])[torch.randint(3, logits.shape)]
    loss, counted = SegmentationLoss(void=255, multilabel=multilabel, thresh=0.7), targets != 255
    expected = F.binary_cross_entropy_with_logits(logits[counted], targets[counted].float())
    torch.testing.assert_close(loss(logits, targets), expected)
    decoded = loss.decodes(loss.activation(logits))
    assert validated(logits, targets, MeanIoU(), loss) == [MeanIoU(255, multilabel=multilabel)(decoded, targets)]


@pytest.mark.parametrize(("thresh", "multilabel"), [(0.8, False), ([0.2, 0.8], True)])
def test_the_losss_thresholds_hold_for_decoding_and_for_the_metrics(thresh, multilabel):
    logits, loss = torch.randn(2, 2, 6, 7), SegmentationLoss(void=(), multilabel=multilabel, thresh=thresh)
    expected = logits.sigmoid() > torch.tensor(thresh).view(2, 1, 1) if multilabel else logits.softmax(1)[:, 1] > thresh
    assert torch.equal(loss.decodes(loss.activation(logits)), expected.long())
    assert validated(logits, expected.long(), MeanIoU(), loss) == [1]


def test_a_batch_that_is_all_void_teaches_nothing():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = SegmentationLoss(CODES, 255)(logits, torch.full((2, 4, 4), 255))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_the_loss_refuses_what_it_cannot_read():
    with pytest.raises(ValueError, match="no codes to find void in"):
        SegmentationLoss()
    with pytest.raises(ValueError, match="one class is left"):
        SegmentationLoss(["unlabeled", "road"])(torch.randn(1, 2, 24, 40), torch.tensor(BINARY)[None])
    with pytest.raises(TypeError, match="void=255"):
        SegmentationLoss(255)
    with pytest.raises(ValueError, match="255 may mean class 1"):
        SegmentationLoss(TWO)(torch.randn(1, 1, 24, 40), torch.tensor(BINARY * 255)[None])
