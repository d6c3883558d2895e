"""The segmentation metrics against scikit-learn, without a learner."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import sklearn_scores

from fastai_ensemble import MacroF1, MacroPrecision, PixelAccuracy, WeightedPrecision, seg_metrics, seg_scores
from fastai_ensemble.segmentation import kernels


def batch(seed=0, n_classes=5, shape=(3, 9, 11), void=()):
    generator = torch.Generator().manual_seed(seed)
    values = torch.tensor([*range(n_classes), *void])
    targets = values[torch.randint(len(values), shape, generator=generator)]
    return torch.randn(shape[0], n_classes, *shape[1:], generator=generator), targets


def assert_like_sklearn(scores, predicted, targets, void=(), **options):
    assert list(scores.values()) == pytest.approx(sklearn_scores(predicted, targets, void, **options), abs=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_random_batches_agree_with_sklearn(seed):
    rng = np.random.default_rng(seed)
    n_classes = int(rng.choice([2, 3, 4, 5, 7, 17, 33, 70]))
    shape = tuple(rng.integers(1, [5, 70, 70, 4][: rng.integers(1, 5)]).tolist())
    void = tuple(rng.choice([0, n_classes - 1, n_classes, 255, -100], rng.integers(3), replace=False).tolist())
    void = tuple(index for index in void if n_classes - len(void) > 1 or not 0 <= index < n_classes)
    logits, targets = batch(seed, n_classes, shape, void)
    logits = (logits * 3).round().to([torch.float32, torch.float16, torch.bfloat16, torch.float64][seed % 4])  # Ties.
    if seed % 3 == 0:
        logits = logits.movedim(1, -1).contiguous().movedim(-1, 1)
    for absent, weights in (("skip", "support"), ("zero", "predicted")):
        expected = {"n_classes": n_classes, "absent": absent, "weights": weights}
        for preds in (logits, logits.argmax(1)):
            scores = seg_scores(preds, targets, void, absent, weights, codes=range(n_classes), multilabel=False)
            assert_like_sklearn(scores, logits.argmax(1), targets, void, **expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batches_large_enough_for_threads(layout):
    logits, targets = batch(1, 21, (3, 150, 171), (255,))
    scores = seg_scores(logits.contiguous(memory_format=layout), targets, 255)
    assert_like_sklearn(scores, logits.argmax(1), targets, (255,))


def test_void_pixels_count_for_nothing():
    assert set(seg_scores([0, 1, 1, 1], [0, 1, 255, 255], void=255).values()) == {1.0}


@pytest.mark.parametrize("void", [2, 255, -100])
def test_predicting_void_is_a_miss_and_no_false_positive(void):
    scores = seg_scores([0, void, 1, 1], [0, 0, 1, 1], void=void)
    assert (scores["macro_precision"], scores["macro_recall"], scores["pixel_accuracy"]) == (1, 0.75, 0.75)


def test_the_tutorials_precision():
    """Over all classes but void, and weighted by predicted pixels."""
    preds, targets, codes = [0, 0, 0, 1, 3], [0, 0, 1, 1, 1], ["a", "b", "c", "Void"]
    assert MacroPrecision(absent="zero", codes=codes)(preds, targets) == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert WeightedPrecision(weights="predicted", codes=codes)(preds, targets) == pytest.approx(3 / 4)


def test_nothing_counted_is_none():
    assert set(seg_scores(torch.randn(1, 3, 2), torch.full((1, 2), 255), void=255).values()) == {None}
    assert set(seg_scores(torch.randn(0, 3, 2), torch.zeros(0, 2).long()).values()) == {None}
    assert MacroF1().value is None


def test_updates_sum_whatever_the_batch_size():
    logits, targets = batch(shape=(40, 2, 2))
    for preds in (logits, logits.argmax(1)):
        metric = MacroF1()
        for one, target in zip(preds.split(1), targets.split(1)):
            metric.update(one, target)
        assert metric.value == MacroF1()(logits, targets)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.float32])
def test_masks_of_any_type_with_a_channel_axis(dtype):
    logits, targets = batch(n_classes=100)
    assert_like_sklearn(seg_scores(logits, targets.to(dtype)[:, None]), logits.argmax(1), targets)


def test_one_channel_logits():
    logits, targets = batch(n_classes=2)
    logits = logits[:, :1]
    for preds, targs in [(logits, targets), (logits[:, 0], targets.bool()), (logits.half(), targets[:, None].float())]:
        assert_like_sklearn(seg_scores(preds, targs), logits[:, 0] > 0, targets)


def test_codes_as_a_dict_and_masks_as_floats():
    for codes in ({1: "b", 0: "a", 3: "Void"}, {"Void": 3, "a": 0, "b": 1}, {"0": "a", "1": "b", "3": "void"}):
        assert set(seg_scores([0.0, 1.0, 2.0, 1.0], [0, 1, 2, 3], codes=codes).values()) == {1.0}


def test_wrapped_outputs_give_their_main_head():
    logits, targets = batch()
    for output in ({"aux": -logits, "out": logits}, (logits, -logits), {"logits": logits}, (torch.tensor(1.0), logits)):
        assert seg_scores(output, targets) == seg_scores(logits, targets)
    assert seg_scores(logits.numpy(), targets.numpy()) == seg_scores(logits, targets)
    assert seg_scores(logits.movedim(1, -1), targets, axis=-1) == seg_scores(logits, targets)


@pytest.mark.parametrize("size", [(36, 44), (34, 41)])
def test_smaller_logits_are_upsampled(size):
    logits, targets = batch()[0], batch(shape=(3, *size))[1]
    assert_like_sklearn(seg_scores(logits, targets), F.interpolate(logits, size, mode="bilinear").argmax(1), targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_nan_logits_are_wrong_for_every_metric(dtype, layout):
    targets = torch.tensor([0, 0, 1, 1]).view(1, 2, 2)
    logits = F.one_hot(targets, 6).movedim(-1, 1).to(dtype).contiguous(memory_format=layout)
    logits[0, 5, :, 0] = torch.tensor([torch.nan, -torch.nan])
    logits[0, 4] = -torch.inf
    assert list(seg_scores(logits, targets).values()) == pytest.approx([0.5] * 7 + [1 / 3])
    assert set(seg_scores(logits[:, :1] * torch.nan, targets).values()) == {0}


def test_fifty_thousand_classes():
    logits, targets = batch(n_classes=50_000, shape=(64,))
    logits[range(32), targets[:32]] = 100
    assert_like_sklearn(seg_scores(logits, targets), logits.argmax(1), targets)


def test_counts_are_exact_past_two_to_the_31():
    masks, metric = torch.zeros(2**24, dtype=torch.uint8), PixelAccuracy(codes=["a", "b"])
    for _ in range(129):
        metric.update(masks, masks)
    metric.update([1], [0])
    assert metric.tally.counts().support[0, 0] == 129 * 2**24 + 1
    assert metric.value < 1


def test_the_device_path_never_reads_a_value_back():
    """A meta tensor has no values, so any host sync would raise."""
    logits, targets = (tensor.to("meta") for tensor in batch())
    metric = MacroF1(void=255)
    for _ in range(40):
        metric.update(logits, targets)
    with pytest.raises(NotImplementedError, match="meta"):
        metric.tally.counts()


def large_score(seed=0):
    return MacroF1()(*batch(seed, 20, (2, 200, 200)))


def score_in_child(arrays, results):
    results.put(MacroF1()(*map(torch.from_numpy, arrays)))


def test_the_kernel_survives_threads_and_fork():
    expected = [large_score(seed) for seed in range(6)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(large_score, range(6))) == expected
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=score_in_child, args=([t.numpy() for t in batch(0, 20, (2, 200, 200))], results))
    child.start()
    assert results.get(timeout=60) == expected[0]
    child.join()


def test_the_kernel_respects_torchs_thread_count(monkeypatch):
    threads, real, before = set(), kernels.count_planar, torch.get_num_threads()
    monkeypatch.setattr(kernels, "count_planar", lambda *a: threads.add(threading.get_ident()) or real(*a))
    torch.set_num_threads(1)
    try:
        large_score()
    finally:
        torch.set_num_threads(before)
    assert threads == {threading.get_ident()}


def test_names_are_distinct_and_pickles_hold_no_counts():
    assert [metric.name for metric in seg_metrics()] == [
        *("macro_precision", "macro_recall", "macro_f1", "weighted_precision", "weighted_recall", "weighted_f1"),
        *("pixel_accuracy", "mean_iou"),
    ]
    assert len({MacroF1().name, MacroF1(absent="zero").name, MacroF1(void=(), name="with_void").name}) == 3
    metric = MacroF1(void=255)
    metric.update(*batch())
    assert pickle.loads(pickle.dumps(metric)).value is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MacroF1("Viod", codes=["Sky", "Void"]), ValueError, r"`void` is 'Viod'.*'Void'"),
        (lambda: MacroF1("Void")(*batch()), ValueError, "have no names"),
        (lambda: MacroF1(1.5), TypeError, "`void` holds 1.5"),
        (lambda: MacroF1(absent="drop"), ValueError, "`absent` is 'drop'"),
        (lambda: seg_metrics(weights="true"), ValueError, "`weights` is 'true'"),
        (lambda: MacroF1()(*batch(void=(255,))), ValueError, "targets hold 255.*void=255"),
        (lambda: MacroF1(255)(*batch(void=(-1, 255))), ValueError, "targets hold -1"),
        (lambda: MacroF1(codes=["a", "b"])([0, 7], [0, 1]), ValueError, "predicted masks hold 7"),
        (lambda: MacroF1()(batch()[0], batch()[1] / 2), ValueError, r"hold fractions"),
        (lambda: MacroF1()(batch()[0], batch()[1].mT), ValueError, r"\[3, 5, 9, 11\] do not fit.*\[3, 11, 9\]"),
        (lambda: MacroF1()(batch()[0], F.one_hot(batch()[1]).movedim(-1, 1)), ValueError, "class indices"),
        (lambda: MacroF1()(torch.randn(2, 64, 64, 21), torch.ones(2, 64, 64)), ValueError, "set `axis`"),
        (lambda: MacroF1()({"a": 1, "b": 2}, batch()[1]), ValueError, r"keys \['a', 'b'\]"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
