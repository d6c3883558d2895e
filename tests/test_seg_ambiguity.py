"""Outputs and masks that can be read in several ways get the right number, or advice that leads to it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import BCELossFlat, BCEWithLogitsLossFlat, CrossEntropyLossFlat, DiceLoss, MSELossFlat
from oracles import monai
from segmenters import any_loss, echo_learner, squares, validated
from sklearn.metrics import f1_score, jaccard_score
from torch import nn

from fastai_ensemble import (
    MacroF1,
    MacroRecall,
    MeanDice,
    MeanIoU,
    PixelAccuracy,
    SegmentationReport,
    seg_metrics,
    seg_scores,
)

MASKS = squares()
LOGITS = (MASKS[:, None] * 2 - 1) * 4.5


def updated(metric, preds, targets, bs):
    metric.reset()
    for batch in zip(preds.split(bs), targets.split(bs)):
        metric.update(*batch)
    return metric.value


def dice_loss(probabilities, targets):
    return 1 - 2 * (probabilities[:, 0] * targets).sum() / (probabilities.sum() + targets.sum())


@pytest.mark.parametrize("bs", [1, 4])
@pytest.mark.parametrize("output", [LOGITS, LOGITS.sigmoid(), LOGITS.tanh(), LOGITS.relu(), MASKS[:, None].float()])
def test_a_perfect_model_scores_1_whatever_it_ends_in(output, bs):
    assert validated(output, MASKS, seg_metrics(), dice_loss, bs) == [1] * 8
    assert updated(MeanIoU(), output, MASKS, bs) == 1
    assert SegmentationReport.from_learner(echo_learner(output, MASKS, bs=bs)).most_confused().empty


@pytest.mark.parametrize("bs", [1, 2, 4])
@pytest.mark.parametrize("first", [torch.rand(16, 20), torch.zeros(16, 20), torch.full((16, 20), 7.0)])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0]])
def test_logits_that_look_like_something_else_in_one_batch(bs, first, order):
    logits = LOGITS.clone()
    logits[0, 0] = first
    logits, masks = logits[order], MASKS[order]
    expected = pytest.approx(jaccard_score(masks.flatten(), logits.sigmoid().flatten() > 0.4, average="macro"))
    assert validated(logits, masks, MeanIoU(thresh=0.4), bs=bs) == [expected]
    assert updated(MeanIoU(thresh=0.4), logits, masks, bs) == expected
    report = SegmentationReport.from_learner(echo_learner(logits, masks, bs=bs), thresh=0.4)
    assert report.most_confused().pixels.sum() == (masks != (logits[:, 0].sigmoid() > 0.4)).sum()


@pytest.mark.parametrize("loss", [BCEWithLogitsLossFlat(), monai.losses.DiceLoss(sigmoid=True)])
def test_a_loss_on_logits_settles_small_positive_ones(loss):
    small = torch.full(LOGITS.shape, 0.2)
    assert validated(small, MASKS[:, None].float(), MacroRecall(classes=1), loss) == [1]
    assert validated(small, MASKS[:, None].float(), MacroRecall(classes=1), BCELossFlat()) == [0]


@pytest.mark.parametrize("n_channels", [1, 3])
def test_the_losss_threshold_scores_the_masks_that_fastai_decodes(n_channels):
    logits, targets = torch.randn(4, n_channels, 6, 7) * 2, (torch.rand(4, n_channels, 6, 7) > 0.5).float()
    learn = echo_learner(logits, targets, [MacroF1(), MacroF1(thresh=0.5)], BCEWithLogitsLossFlat(thresh=0.8))
    decoded = learn.get_preds(with_decoded=True)[2]
    sides = [side.movedim(1, -1).reshape(-1, n_channels).long() for side in (targets, decoded, logits > 0)]
    assert list(learn.validate()[1:]) == pytest.approx([f1_score(sides[0], one, average="macro") for one in sides[1:]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
@pytest.mark.parametrize("codes", [None, ["liver", "kidney", "spleen"]])
def test_a_stack_of_masks_is_no_volume(dtype, codes):
    truth = torch.stack([MASKS, MASKS.flip(1), MASKS.flip(2)], 1).to(dtype)
    found = truth * torch.tensor([1, 1, 0], dtype=dtype).view(3, 1, 1)
    with pytest.raises(ValueError, match="multilabel=True"):
        MacroF1(codes=codes)(found, truth)
    assert MacroF1(codes=codes, multilabel=True)(found, truth) == pytest.approx(2 / 3)
    volume = f1_score(truth.flatten(), found.flatten(), average="macro")
    assert (
        MacroF1(multilabel=False)(found, truth)
        == MacroF1(codes=["air", "organ"])(found, truth)
        == pytest.approx(volume)
    )


def test_a_volume_shows_itself_by_a_third_class_in_any_batch():
    volumes = torch.stack([MASKS, MASKS.flip(1), MASKS.flip(2)], 1)
    volumes[-1, 0, 0] = 2
    assert updated(MacroF1(), volumes, volumes, 1) == 1


@pytest.mark.parametrize("shape", [(40,), (4, 30), (4, 11), (4, 6, 7)])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("bs", [1, 40])
def test_one_hot_targets_are_refused(shape, axis, bs):
    guesses, targets = (F.one_hot(torch.randint(11, shape), 11).movedim(-1, axis) for _ in range(2))
    for preds in (guesses, guesses.float(), guesses.bool(), torch.randn(guesses.shape)):
        with pytest.raises(ValueError, match=r"argmax\(1\)"):
            updated(PixelAccuracy(), preds, targets, bs)


@pytest.mark.parametrize("white", [128, 255, 65535])
@pytest.mark.parametrize("preds", [MASKS.bool(), MASKS, MASKS.float(), LOGITS, torch.cat([-LOGITS, LOGITS], 1)])
def test_black_and_white_targets_get_advice_that_leads_to_1(preds, white):
    with pytest.raises(
        ValueError, match=rf"{white} may mean class 1|it may mean class 1|number the classes differently"
    ):
        seg_scores(preds, MASKS * white)
    assert set(seg_scores(preds, MASKS * white == white).values()) == {1}


def test_black_and_white_on_both_sides_are_two_classes():
    assert MeanDice(classes=1, per_image=True, empty=0)(MASKS * 255, MASKS * 255) == 1
    with pytest.raises(ValueError, match="the masks hold 255"):
        MeanDice()(MASKS * 255, MASKS)


@pytest.mark.parametrize("border", [250, 255, 65535])
def test_a_border_is_no_class(border):
    masks = MASKS + 2 * MASKS.flip(1)
    bordered = masks.clone()
    bordered[-1, 0] = border
    for preds in (masks, bordered):
        with pytest.raises(ValueError, match=f"void={border}"):
            updated(MeanIoU(), preds, bordered, 1)
        assert MeanIoU(border)(preds, bordered) == 1


def test_many_or_sparse_classes_need_no_codes():
    for masks in (torch.arange(256), torch.tensor([0, 7, 26, 255, 1000])):
        assert MeanIoU()(masks, masks) == 1


def test_whole_logits_are_not_taken_for_classes():
    with pytest.raises(ValueError, match="preds > 0"):
        MeanIoU()(MASKS * 10.0, MASKS)


@pytest.mark.parametrize("preds", [torch.ones_like(MASKS), LOGITS.abs(), torch.cat([-LOGITS, LOGITS], 1).sort(1)[0]])
@pytest.mark.parametrize("options", [{"void": 0}, {"void": "bg", "codes": ["bg", "a"]}, {"codes": ["Void", "a"]}])
def test_with_one_class_left_only_recall_and_accuracy_are_given(preds, options):
    for metric in seg_metrics(**options):
        if metric.name in ("macro_recall", "weighted_recall", "pixel_accuracy"):
            assert metric(preds, MASKS) == 1
        else:
            with pytest.raises(ValueError, match="exclude="):
                metric(preds, MASKS)
    with pytest.raises(ValueError, match="exclude="):
        SegmentationReport.from_learner(echo_learner(preds, MASKS), **options)


@pytest.mark.parametrize("name", ["Unlabelled", "unlabeled", "ignore", "__ignore__", "Don't care", "not_labeled"])
def test_other_names_for_void(name):
    assert MacroF1(codes=["a", "b", name])([0, 1, 1], [0, 1, 2]) == 1
    assert MacroF1(codes=["a", "b", "avoid"])([0, 1, 1], [0, 1, 2]) < 1


SETTINGS = {"void": 2}
ENTROPY = CrossEntropyLossFlat(axis=1, ignore_index=2)


class Combined:
    def __init__(self):
        self.entropy, self.dice = CrossEntropyLossFlat(axis=1, ignore_index=2), DiceLoss()

    def __call__(self, pred, targ):
        return self.entropy(pred, targ) + self.dice(pred, targ)


class Weighted(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def forward(self, pred, targ):
        return sum(part(pred, targ) for part in self.parts)


class Inline(nn.Module):
    def __init__(self):
        super().__init__()
        self.void, self.weight = 2, None

    def forward(self, pred, targ):
        return F.cross_entropy(pred, targ, ignore_index=self.void, weight=self.weight, reduction="sum") + pred.sum()


def summed(*parts):
    return lambda pred, targ: sum(part(pred, targ) for part in parts)


@pytest.mark.parametrize(
    "loss",
    [
        Combined(),
        Combined().__call__,
        lambda pred, targ: sum(F.cross_entropy(one, targ, None, ignore_index=SETTINGS["void"]) for one in [pred] * 2),
        Inline(),
        Weighted(nn.ModuleList([nn.CrossEntropyLoss(), nn.CrossEntropyLoss(ignore_index=2)])),
        Weighted([any_loss, partial(F.cross_entropy, ignore_index=2)]),
        summed(any_loss, Combined()),
        lambda pred, targ: ENTROPY(pred, targ) + any_loss(pred, targ),
        lambda pred, targ, ignore_index=2: F.cross_entropy(pred, targ, ignore_index=ignore_index),
        lambda pred, targ: F.cross_entropy(pred, targ, ignore_index=2) + any_loss(pred, targ),
    ],
)
def test_ignore_index_is_found_inside_a_sum_of_losses(loss):
    targets = MASKS.clone()
    targets[:, -1] = 2
    assert validated(F.one_hot(MASKS, 3).movedim(-1, 1).float(), targets, MeanIoU(), loss) == [1]


class OwnDice(nn.Module):
    def __init__(self, ignore_index):
        super().__init__()
        self.ignore_index, self.n_calls = ignore_index, 0

    def forward(self, pred, targ):
        self.n_calls += 1
        return pred.softmax(1).sum() * 0


def test_what_a_dice_ignores_is_void_only_where_no_cross_entropy_counts_it():
    masks = MASKS + 2 * MASKS.flip(1)
    painted = F.one_hot(masks.clamp(min=1), 3).movedim(-1, 1).float()
    assert validated(painted, masks, MeanIoU(), summed(dice := OwnDice(0))) == [1]
    assert validated(painted, masks, MeanIoU(), summed(nn.CrossEntropyLoss(), dice)) == [MeanIoU()(painted, masks)]
    assert validated(painted, masks, seg_metrics(), dice := OwnDice(0), bs=4) == [1] * 8 and dice.n_calls == 1


@pytest.mark.parametrize(
    "loss",
    [
        monai.losses.DiceCELoss(softmax=True),
        monai.losses.FocalLoss(use_softmax=True),
        monai.losses.DiceFocalLoss(softmax=True),
        nn.CrossEntropyLoss(),
    ],
)
def test_under_a_softmax_one_hot_targets_score_as_their_indices(loss):
    logits, masks = torch.randn(4, 3, 16, 20) - 3, MASKS + 2 * MASKS.flip(1)
    one_hot = F.one_hot(masks, 3).movedim(-1, 1).float()
    assert validated(logits, one_hot, seg_metrics(), loss) == list(seg_scores(logits, masks).values())


def test_a_regression_overshoots_0_and_1():
    noisy = MASKS[:, None] + 0.05 * torch.randn(LOGITS.shape)
    assert validated(noisy, MASKS[:, None].float(), MeanIoU(), MSELossFlat()) == [1]
    logits = torch.randn(LOGITS.shape) * 3
    assert validated(logits, MASKS[:, None].float(), MeanIoU(), MSELossFlat()) == [MeanIoU()(logits, MASKS)]


def test_more_stacks_of_masks():
    truth, codes = torch.stack([MASKS, MASKS.flip(1), MASKS.flip(2)], 1), ["liver", "kidney", "spleen"]
    for masks, names in ((truth * 255, None), (truth[0], codes), (truth.flatten(2), codes)):
        with pytest.raises(ValueError, match="multilabel=True"):
            MacroF1(codes=names)(masks, masks)


def test_rows_are_no_images_and_grey_levels_no_classes():
    dice = MeanDice(exclude=0, per_image=True, empty=1)
    with pytest.raises(ValueError, match=r"mask\[None\]"):
        dice(MASKS[0] * 0, MASKS[0])
    assert dice(MASKS * 0, MASKS * 0) == 1
    with pytest.raises(ValueError, match="number the classes differently"):
        MeanIoU()(MASKS * 200 + torch.randint(20, MASKS.shape), MASKS)


def test_a_list_is_refused_outside_a_learner_and_is_its_heads_inside():
    with pytest.raises(ValueError, match="a list of 2"):
        seg_scores([LOGITS, -LOGITS], MASKS)
    learn = echo_learner(LOGITS, MASKS, MeanIoU(), lambda *_: torch.zeros(()))
    learn.model.register_forward_hook(lambda _, __, output: [output, -output])
    assert learn.validate()[1] == 1
