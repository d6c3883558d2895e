"""The options of the segmentation metrics against scikit-learn, MONAI and torchmetrics."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import monai, sklearn_with_options
from segmenters import KINDS, echo_learner, random_case, squares, validated
from torch import nn
from torchmetrics.functional import classification
from torchmetrics.functional.segmentation import dice_score

from fastai_ensemble import MacroF1, MeanDice, MeanIoU, SegmentationReport, WeightedF1, seg_metrics, seg_scores
from fastai_ensemble.segmentation import counting, tally


def close(values):
    return pytest.approx(values, abs=1e-9)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_agrees_with_sklearn_through_every_interface(kind, seed, monkeypatch):
    logits, targets, void, options, predicted, classes = random_case(np.random.default_rng([seed, len(kind)]), kind)
    plain = {name: options[name] for name in ("per_image", "empty", "multilabel") if name in options}
    expected = sklearn_with_options(predicted, targets, classes, void, **plain)
    probabilities = logits.sigmoid() if kind in ("one channel", "labels") else logits.softmax(1)
    for preds in (logits, probabilities, logits.movedim(1, -1).contiguous().movedim(-1, 1)):
        assert list(seg_scores(preds, targets, void, **options).values()) == close(expected)
        for bs in (1, 3):
            assert validated(preds, targets.float(), seg_metrics(void, **options), bs=bs) == close(expected)
    known = {"multilabel": False, "codes": range(max(2, logits.shape[1]))}
    for masks in (predicted, predicted.long()):
        assert list(seg_scores(masks, targets, void, **known | options).values()) == close(expected)

    table = SegmentationReport.from_learner(echo_learner(logits, targets), void=void, **options).to_dataframe()
    means = [*table.loc["macro avg"].iloc[:3], *table.loc["weighted avg"].iloc[:3], table.loc["macro avg", "iou"]]
    assert [None if np.isnan(one) else one for one in means] == close([*expected[:6], expected[7]])

    monkeypatch.setattr(counting, "_suits_kernels", lambda _: False)  # As on a GPU.
    for preds in (logits, probabilities):
        assert list(seg_scores(preds, targets, void, **options).values()) == close(expected)


def stacked_case(seed, multilabel):
    rng = np.random.default_rng(seed)
    logits = torch.tensor(rng.normal(size=(6, 4, 9, 13)), dtype=torch.float32)
    logits[:3, 2] = logits[2:4, 3] = -30
    if multilabel:
        targets = torch.tensor(rng.random(logits.shape) < 0.3)
        targets[1:4, 2] = targets[3:5, 3] = False
        return logits, targets, logits > 0, targets
    targets = torch.tensor(rng.integers(4, size=(6, 9, 13)))
    targets[1:4][targets[1:4] >= 2] = 0
    return logits, targets, *(F.one_hot(side, 4).movedim(-1, 1).bool() for side in (logits.argmax(1), targets))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_per_image_scores_agree_with_monai_and_torchmetrics(seed, multilabel, background):
    logits, targets, *stacks = stacked_case(seed, multilabel)
    options = {"per_image": True, "multilabel": multilabel, "exclude": () if background else 0}
    for ours, theirs in ((MeanDice, monai.metrics.DiceMetric), (MeanIoU, monai.metrics.MeanIoU)):
        peer = theirs(include_background=background, ignore_empty=False)
        peer(*(side.float() for side in stacks))
        assert ours(empty=1.0, **options)(logits, targets) == pytest.approx(float(peer.aggregate()), abs=1e-6)
    expected = dice_score(*stacks, 4, background, "macro", aggregation_level="samplewise").nanmean()
    assert MeanDice(**options)(logits, targets) == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.parametrize("thresh", [0.2, 0.5, 0.9])
def test_multilabel_scores_agree_with_torchmetrics(thresh):
    logits, targets, *_ = stacked_case(0, True)
    targets = targets.long().masked_fill(torch.rand(targets.shape) < 0.1, 255)
    ours, shared = seg_scores(logits, targets, 255, multilabel=True, thresh=thresh), (logits, targets, 4, thresh)
    for name, peer, average in [
        ("macro_f1", classification.multilabel_f1_score, "macro"),
        ("weighted_precision", classification.multilabel_precision, "weighted"),
        ("mean_iou", classification.multilabel_jaccard_index, "macro"),
        ("pixel_accuracy", classification.multilabel_accuracy, "micro"),
    ]:
        assert ours[name] == pytest.approx(float(peer(*shared, average, ignore_index=255)), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_batches_of_any_type_and_layout(dtype, layout):
    """Threads split these in mid-image, and 16 bits put many scores right at a rounded threshold."""
    logits = torch.randn(3, 3, 301, 403).to(dtype).contiguous(memory_format=layout)
    targets, thresh = logits + torch.randn(logits.shape) > 0.5, torch.tensor([0.3, 0.5, 0.7], dtype=torch.float64)
    for preds, cuts in ((logits, thresh.logit()), (logits.sigmoid(), thresh)):
        predicted = preds > cuts.view(3, 1, 1).to(torch.promote_types(dtype, torch.float32))
        hits, both = (predicted & targets).sum((2, 3)).double(), predicted.sum((2, 3)) + targets.sum((2, 3))
        dice = MeanDice(multilabel=True, per_image=True, thresh=thresh)
        assert dice(preds, targets) == close(float((2 * hits / both).mean()))
    classes = targets.sum(1).clamp(max=2)
    alone = [MeanDice()(*image) for image in zip(logits.argmax(1), classes)]
    assert MeanDice(per_image=True)(logits, classes) == close(np.mean(alone))


def test_smaller_multilabel_logits_are_upsampled():
    logits, targets = torch.randn(3, 2, 5, 6), torch.rand(3, 2, 20, 24) > 0.5
    metric = MeanDice(multilabel=True, per_image=True)
    assert metric(logits, targets) == metric(F.interpolate(logits, (20, 24), mode="bilinear"), targets)


def test_a_void_channel_voids_the_others():
    targets = torch.tensor([[[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]]])
    preds = torch.tensor([[[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]]]).bool()
    assert set(seg_scores(preds, targets, codes=["a", "b", "Void"], multilabel=True).values()) == {1}


def test_a_diverged_multilabel_model_scores_0_on_empty_images_too():
    nans = torch.full((2, 2, 3, 3), torch.nan)
    assert MeanDice(multilabel=True, per_image=True, empty=1)(nans, torch.zeros(nans.shape)) == 0


def test_an_excluded_background_still_costs_a_false_lesion():
    masks = squares()
    everywhere = MeanDice(exclude="background", codes=["background", "lesion"])(torch.ones_like(masks), masks)
    assert everywhere == close(2 * int(masks.sum()) / (int(masks.sum()) + masks.numel()))
    assert MeanDice(classes="lesion", codes=["lesion"])(torch.full((4, 1, 16, 20), 2.5), masks) == everywhere


@pytest.mark.parametrize(
    "loss",
    [nn.BCEWithLogitsLoss(), lambda p, t: nn.BCEWithLogitsLoss()(p, t) + 1, lambda p, t: (p.sigmoid() * t).mean()],
)
def test_a_multilabel_learner_needs_no_argument(loss):
    logits, targets, *_ = stacked_case(0, True)
    assert validated(logits, targets.float(), MeanDice(), loss) == [MeanDice(multilabel=True)(logits, targets)]


def test_all_options_share_one_pass(monkeypatch):
    logits, targets, *_ = stacked_case(0, False)
    metrics = [*seg_metrics(), MeanDice(exclude=0), MeanIoU(classes=2), MeanDice(per_image=True, empty=1)]
    alone = [metric(logits, targets) for metric in metrics]
    calls, real = [], tally.count_batch
    monkeypatch.setattr(tally, "count_batch", lambda *args: calls.append(1) or real(*args))
    assert validated(logits, targets, metrics) == alone and len(calls) == 3
    metrics[2].update(-logits, targets)
    assert [metric.value == value for metric, value in zip(metrics, alone)] == [True] * 2 + [False] + [True] * 8


def test_options_name_their_columns():
    metrics = [MeanDice(), MeanIoU(classes="<b>Car"), MeanDice(exclude=0, per_image=True, empty=1), MacroF1(thresh=0.4)]
    names = ["mean_dice", "mean_iou__b_Car", "mean_dice_no_0_per_image_empty_1", "macro_f1_at_0.4"]
    assert [metric.name for metric in metrics] == names
    assert [metric.name for metric in seg_metrics(exclude=iter([0]))] == [metric.name for metric in seg_metrics()]


LOGITS, MASKS = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MeanDice(exclude="bg", codes=list("abc"))(LOGITS, MASKS), ValueError, "`exclude` is 'bg'"),
        (lambda: MeanDice(classes=3)(LOGITS, MASKS), ValueError, "`classes` holds 3.*0 to 2"),
        (lambda: MeanDice(2, classes=2)(LOGITS, MASKS), ValueError, "void class 2"),
        (lambda: MeanDice(exclude=[0, 1, 2])(LOGITS, MASKS), ValueError, "no class to score"),
        (lambda: MeanDice(classes=1.5), TypeError, "`classes` holds 1.5"),
        (lambda: MeanDice(thresh=0.3)(LOGITS, MASKS), ValueError, "likeliest of 3 classes"),
        (lambda: MeanDice(thresh=0), ValueError, "above 0 and below 1"),
        (lambda: MeanDice(thresh="high"), TypeError, "`thresh` is 'high'"),
        (lambda: MeanDice(multilabel=True, thresh=[0.3, 0.4])(LOGITS, LOGITS > 0), ValueError, "has 2 values"),
        (lambda: MeanDice(multilabel=True)(LOGITS, MASKS), ValueError, "with `multilabel`, both are"),
        (lambda: MeanDice(multilabel=True)(LOGITS, (LOGITS > 0) * 255), ValueError, "255 may mean class 1"),
        (lambda: MeanDice(multilabel=True)(LOGITS, LOGITS.sigmoid()), ValueError, "hold fractions"),
        (lambda: MeanDice(multilabel=True, codes=["a", "b"])(LOGITS, LOGITS > 0), ValueError, "2 codes for 3"),
        (lambda: MeanDice(absent="zero", empty=1), ValueError, "pass one of them"),
        (lambda: WeightedF1(empty=2), ValueError, "`empty` is 2"),
        (lambda: WeightedF1(per_image="yes"), ValueError, "`per_image` is 'yes'"),
    ],
)
def test_bad_options_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
