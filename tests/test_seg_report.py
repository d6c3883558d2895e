"""The report's worst images, thresholds and options."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import ColReader, DataBlock, FlipItem, ImageBlock, IndexSplitter, Learner, Resize, aug_transforms
from segmenters import echo_learner, random_case, squares
from test_mask_block import CODES, MASK, ByColor, loaders
from torch import nn

from fastai_ensemble import ClassMaskBlock, MeanDice, MeanIoU, SegmentationReport


def as_logits(masks):
    return masks[:, None] * 8.0 - 4


@pytest.mark.parametrize("n_worst", [1, 4])
@pytest.mark.parametrize("beside_a_found_one", [False, True])
def test_a_wholly_missed_small_object_comes_first(n_worst, beside_a_found_one):
    truth = torch.zeros(4, 32, 32, dtype=torch.long)
    truth[:, 2:20, 2:20] = 1
    truth[2] *= beside_a_found_one
    found = truth.clone()
    truth[2, 28:30, 28:30] = 1
    found[0, 2:4], found[1, 3:20] = 0, 0
    report = SegmentationReport.from_learner(echo_learner(as_logits(found), truth), n_worst=n_worst)
    assert [(one.position, one.missed) for one in report.worst] == [(2, (1,)), (1, ()), (0, ()), (3, ())][:n_worst]


@pytest.mark.parametrize("given", [{"ds_idx": 0}, {"dl": "train"}])
def test_the_training_set_is_reported_without_augmentation(tmp_path, given):
    tfms = {"item_tfms": [FlipItem(p=1), Resize(24)], "batch_tfms": aug_transforms(mult=2)}
    learn = Learner(dls := loaders(tmp_path, ClassMaskBlock(CODES), MASK, n=7, **tfms), ByColor())
    report = SegmentationReport.from_learner(learn, **{"dl": dls.train} if "dl" in given else given)
    assert [one.name for one in report.worst] == [f"scene{index}.png" for index in range(2, 7)]
    assert all(np.array_equal(one.truth, MASK[:, 8:32]) for one in report.worst)
    assert not np.array_equal(dls.train.one_batch()[1][0], MASK[:, 8:32])


def test_images_from_a_table_are_named_by_their_files(tmp_path):
    loaders(tmp_path, ClassMaskBlock(CODES), MASK)
    table = pd.DataFrame({"id": [f"scene{index}" for index in (3, 2, 1, 0)]})
    getters = [ColReader("id", tmp_path, suffix) for suffix in (".png", "_mask.png")]
    block = DataBlock((ImageBlock, ClassMaskBlock(CODES)), getters=getters, splitter=IndexSplitter([1, 3]))
    report = SegmentationReport.from_learner(Learner(block.dataloaders(table, bs=2, num_workers=0), ByColor()))
    assert [one.name for one in report.worst] == ["scene2.png", "scene0.png"]
    report.plot_worst()
    assert [ax.get_title() for ax in plt.gcf().axes[:3]] == ["scene2.png", "truth", "prediction"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["one channel", "two channels", "labels"])
def test_the_curve_is_the_metric_at_each_threshold(kind, seed):
    logits, targets, void, options, *_ = random_case(np.random.default_rng(seed), kind)
    del options["thresh"]
    for preds in (logits, logits.softmax(1) if kind == "two channels" else logits.sigmoid()):
        report = SegmentationReport.from_learner(echo_learner(preds, targets), void=void, **options)
        curve = report.threshold_curve()["macro avg"]
        expected = [MeanDice(void, thresh=thresh, **options)(preds, targets) for thresh in curve.index[::7]]
        assert curve.iloc[::7].tolist() == pytest.approx(
            [np.nan if one is None else one for one in expected], nan_ok=True
        )
        assert MeanDice(void, thresh=report.best_threshold, **options)(preds, targets) == pytest.approx(curve.max())


def test_each_label_has_a_threshold_of_its_own():
    truth = torch.stack([squares(), squares().flip(1)], 1).float()
    probabilities = truth * 0.2 + torch.tensor([0.105, 0.605]).view(2, 1, 1)
    learn = echo_learner(probabilities, truth, MeanDice(codes=["a $^{ $", "<b>"]), nn.BCELoss())
    report = SegmentationReport.from_learner(learn)
    assert report.best_thresholds.to_dict() == {"a $^{ $": 0.21, "<b>": 0.71}
    assert MeanDice(multilabel=True, thresh=report.best_thresholds)(probabilities, truth) == 1
    report.plot_thresholds().figure.canvas.draw()
    report.plot_worst()
    plt.gcf().canvas.draw()
    assert plt.gcf().axes[1].get_title() == "truth: a $^{ $"
    with pytest.raises(ValueError, match="mistakes none for another"):
        report.most_confused()


def test_a_label_that_is_in_no_image_gets_a_threshold_that_keeps_it_out():
    truth = torch.stack([squares(), squares() * 0], 1).float()
    probabilities = truth * 0.5 + 0.3 * torch.rand(truth.shape)
    best = SegmentationReport.from_learner(echo_learner(probabilities, truth, loss=nn.BCELoss())).best_thresholds
    assert MeanDice(multilabel=True, thresh=best)(probabilities, truth) == 1


def test_the_report_takes_the_options_that_the_learners_metrics_agree_on():
    masks, codes = squares(), ["<i>", "lesion"]
    metrics = [MeanDice(codes=codes, exclude="<i>", per_image=True), MeanIoU(codes=codes, exclude="<i>", classes=1)]
    learn = echo_learner(as_logits(masks.roll(1, 1)), masks, metrics)
    report = SegmentationReport.from_learner(learn)
    assert report.to_dataframe().loc["macro avg", "iou"] == learn.validate()[2]
    assert list(report.to_dataframe(averages=False).index) == codes and "<i>" not in report._repr_html_()
    assert [text.get_text() for text in report.plot_classes().get_legend().get_texts()][-1] == "IoU"
    per_image = SegmentationReport.from_learner(learn, per_image=True)
    assert per_image.to_dataframe().loc["macro avg", "f1"] == learn.validate()[1]


def test_many_classes_have_no_threshold():
    report = SegmentationReport.from_learner(echo_learner(torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))))
    with pytest.raises(ValueError, match="binary or multi-label"):
        _ = report.best_threshold
