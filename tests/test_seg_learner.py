"""The segmentation metrics and the report in real learners."""

import gc
import weakref

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    CrossEntropyLossFlat,
    CSVLogger,
    DataBlock,
    DataLoaders,
    EarlyStoppingCallback,
    ImageBlock,
    IndexSplitter,
    Learner,
    MaskBlock,
    Normalize,
    SaveModelCallback,
    imagenet_stats,
    load_learner,
)
from oracles import sklearn_scores
from sklearn.metrics import classification_report, confusion_matrix
from torch import nn

from fastai_ensemble import MacroF1, SegmentationReport, WeightedRecall, seg_metrics
from fastai_ensemble.segmentation import tally

CODES = ["sky", "<b>road</b>", "cost $5^{ or $6", "never", "Void"]


def make_learner(path, codes=CODES, bs=3, void_value=4, n_out=5, ignore_index=-100, **kwargs):
    rng = np.random.default_rng(0)
    masks = rng.choice([0, 1, 2, void_value], (19, 12, 10), p=[0.5, 0.25, 0.15, 0.1]).astype(np.uint8)
    masks[-3:] = void_value
    images = (rng.random((19, 12, 10, 3)) * 160 + 90 * (masks[..., None] == np.arange(3))).astype(np.uint8)
    block = DataBlock(
        (ImageBlock, MaskBlock(codes)),
        getters=[lambda index: images[index], lambda index: masks[index]],
        splitter=IndexSplitter(range(9, 19)),
        batch_tfms=Normalize.from_stats(*imagenet_stats),
    )
    dls = block.dataloaders(list(range(19)), bs=bs, path=path, num_workers=0)
    torch.manual_seed(0)
    loss = CrossEntropyLossFlat(axis=1, ignore_index=ignore_index, reduction="sum")
    return Learner(dls, nn.Conv2d(3, n_out, 1), loss_func=loss, **{"metrics": seg_metrics(), **kwargs})


def expected_scores(learn, void):
    logits, targets = learn.get_preds()
    return pytest.approx(sklearn_scores(logits.argmax(1), targets, void), abs=1e-12)


@pytest.mark.parametrize("bs", [1, 3, 8])
def test_training_reports_sklearns_values_at_any_batch_size(tmp_path, bs):
    learn = make_learner(tmp_path, bs=bs)
    learn.fit(2, 0.05)
    assert list(learn.recorder.values[-1][2:]) == expected_scores(learn, [4])


@pytest.mark.parametrize(
    ("setup", "void", "expected"),
    [
        ({"codes": None, "void_value": 255, "ignore_index": 255}, None, [255]),
        ({"void_value": 255, "ignore_index": 255}, None, [4, 255]),
        ({"n_out": 4, "ignore_index": 4}, "Void", [4]),
        ({"codes": np.array(["\ufeffVOID", "a", "b", "c", "d"])}, None, [0]),
        ({}, ["sky", 4], [0, 4]),
        ({}, (), []),
    ],
)
def test_void_is_found_or_named(tmp_path, setup, void, expected):
    learn = make_learner(tmp_path, metrics=seg_metrics(void), **setup)
    assert list(learn.validate()[1:]) == expected_scores(learn, expected)


@pytest.mark.parametrize(("ending", "loss"), [(nn.Identity, nn.BCEWithLogitsLoss), (nn.Sigmoid, nn.BCELoss)])
def test_a_binary_model_with_or_without_its_sigmoid(ending, loss):
    samples = [(image, (image > 0).float()) for image in torch.randn(4, 1, 5, 5)]
    dls = DataLoaders.from_dsets(samples, samples, bs=2, num_workers=0)
    model = nn.Sequential(nn.PReLU(), ending())
    assert Learner(dls, model, loss(), metrics=MacroF1()).validate()[1] == 1


def test_an_unknown_void_name_lists_the_codes(tmp_path):
    with pytest.raises(ValueError, match=r"`void` is 'Unlabelled'.*'Void'"):
        make_learner(tmp_path, metrics=MacroF1("Unlabelled")).validate()


def test_metrics_share_one_pass_only_where_their_void_agrees(tmp_path, monkeypatch):
    calls, real = [], tally.count_batch
    monkeypatch.setattr(tally, "count_batch", lambda *args: calls.append(args[1].void) or real(*args))
    learn = make_learner(tmp_path, metrics=[*seg_metrics(), WeightedRecall(name="again"), MacroF1((), name="all")])
    values = learn.validate()
    assert calls == [(-100, 4), ()] * len(learn.dls.valid)
    assert values[-2] == values[5] and values[-1] != values[3]


def test_refilled_buffers_are_counted_afresh_and_logits_are_not_held(tmp_path):
    learn, metrics = make_learner(tmp_path), seg_metrics()
    learn.pred, learn.yb = torch.eye(5)[:2], (torch.tensor([0, 1]),)
    for _ in range(2):
        for metric in metrics:
            metric.accumulate(learn)
        learn.yb[0].fill_(2)
    assert metrics[6].value == 0.5
    logits, learn.pred = weakref.ref(learn.pred), None
    gc.collect()
    assert logits() is None


def test_with_fastais_callbacks_and_export(tmp_path):
    learn = make_learner(tmp_path)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    learn.recorder.train_metrics = True
    watch = {"monitor": "valid_macro_f1"}
    learn.fit(3, 0.05, cbs=[SaveModelCallback(**watch), EarlyStoppingCallback(**watch, patience=5), CSVLogger()])
    log = pd.read_csv(tmp_path / "history.csv")
    assert len(log) == 3 and (log.train_macro_f1 != log.valid_macro_f1).all()
    assert log.valid_macro_f1.max() == pytest.approx(learn.validate()[3])

    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    assert loaded.validate(dl=learn.dls.valid)[1:] == learn.validate()[1:]
    assert set(loaded.validate(dl=loaded.dls.test_dl([np.zeros((12, 10, 3), np.uint8)]))[1:]) == {None}


@pytest.fixture
def trained(tmp_path):
    learn = make_learner(tmp_path, cbs=[CSVLogger(), SaveModelCallback("macro_f1")])
    learn.fit(2, 0.03)
    return learn


def test_the_report_agrees_with_sklearn_and_the_metrics(trained):
    report = SegmentationReport.from_learner(trained, n_worst=4)
    logits, targets = (tensor.numpy() for tensor in trained.get_preds())
    predicted, counted = logits.argmax(1), targets != 4
    table = report.to_dataframe()
    expected = classification_report(targets[counted], predicted[counted], output_dict=True, zero_division=0)
    for index, name in enumerate(CODES[:3]):
        assert table.loc[name, ["precision", "recall", "f1", "support"]].tolist() == pytest.approx(
            list(expected[str(index)].values())
        )
    assert table.loc["macro avg", "f1"] == trained.validate()[3]
    assert report.void_share == pytest.approx(1 - counted.mean())

    matrix = confusion_matrix(targets[counted], predicted[counted], labels=range(5))
    assert report.confusion_matrix().iloc[:, :3].to_numpy() == pytest.approx(
        matrix[:3, :3] / matrix[:3].sum(1)[:, None]
    )
    np.fill_diagonal(matrix, 0)
    worst_pair = np.unravel_index(matrix.argmax(), matrix.shape)
    assert report.most_confused().iloc[0, :3].tolist() == [*(CODES[index] for index in worst_pair), matrix.max()]
    wrong = (predicted != targets) & counted
    for image in report.worst:
        assert np.array_equal(image.wrong, wrong[image.position])
        assert image.iou == pytest.approx(sklearn_scores(predicted[image.position], targets[image.position], [4])[-1])


def test_the_report_leaves_the_learner_alone(trained):
    def state():
        log = (trained.path / "history.csv").read_text()
        return log, list(trained.recorder.values), trained.save_model.best, trained.model.weight.tolist()

    trained.model.train().weight.data += 1
    before = state()
    SegmentationReport.from_learner(trained)
    assert state() == before and trained.model.training


def test_names_stay_text_in_tables_and_plots(trained):
    report = SegmentationReport.from_learner(trained)
    assert "&lt;b&gt;road" in report._repr_html_() and "<b>road</b>" in repr(report)
    for figure in (report.plot_classes().figure, report.plot_confusion_matrix().figure):
        figure.canvas.draw()  # The name with `$` would fail to parse as mathematics.
        assert any(CODES[2] in label.get_text() for label in figure.axes[0].get_yticklabels())
    report.plot_worst(max_n=5)
    plt.gcf().canvas.draw()
    assert sum(bool(ax.images) for ax in plt.gcf().axes) == 20


@pytest.mark.parametrize(
    ("model", "x", "y"), [(nn.Conv3d(1, 3, 1), (1, 4, 5, 6), (4, 5, 6)), (nn.Linear(4, 3), (4,), ())]
)
def test_the_report_on_volumes_and_on_plain_classification(model, x, y):
    samples = [(torch.randn(x), torch.randint(3, y)) for _ in range(6)]
    learn = Learner(DataLoaders.from_dsets(samples, samples, bs=4, num_workers=0), model, nn.CrossEntropyLoss())
    report = SegmentationReport.from_learner(learn)
    assert report.to_dataframe().loc["macro avg", "support"] == 6 * np.prod(y)
    assert [tuple(image.wrong.shape) for image in report.worst] == ([(5, 6)] * 6 if y else [])
