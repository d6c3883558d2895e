"""Our calls against the ensemble-boxes package, and each of its faults that they do not share."""

import copy
import inspect

import ensemble_boxes as theirs
import numpy as np
import pytest
import torch
from crowds import noisy, random_boxes

from fastai_ensemble import ensemble_boxes as ours

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOX = [0.1, 0.1, 0.5, 0.5]
WBF = {1: "weighted_boxes_fusion_1d", 2: "weighted_boxes_fusion", 3: "weighted_boxes_fusion_3d"}
every_call = pytest.mark.parametrize("name", ["weighted_boxes_fusion", "nms", "soft_nms", "non_maximum_weighted"])


def random_lists(seed, n_dims=2, n_objects=12):
    """With an inverted box and one without area, which the package mends and drops."""
    rng = np.random.default_rng(seed)
    boxes, labels = random_boxes(rng, n_objects, n_dims=n_dims), rng.integers(1 + 2 * (n_objects < 99), size=n_objects)
    boxes, scores, labels = map(list, zip(*(noisy(rng, boxes, labels) for _ in range(3))))
    boxes[0][0], boxes[1][0, n_dims] = np.roll(boxes[0][0], n_dims), boxes[1][0, 0]
    return [own / 100 for own in boxes], scores, labels


def assert_same(name, lists, **options):
    expected = getattr(theirs, name)(*copy.deepcopy(lists), **options)
    for found, wanted in zip(getattr(ours, name)(*lists, **options), expected):
        np.testing.assert_allclose(found, wanted, atol=2e-6)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_same_arguments(name):
    def arguments(module):
        return [(one.name, one.default) for one in inspect.signature(getattr(module, name)).parameters.values()]

    assert arguments(ours) == arguments(theirs)


@pytest.mark.parametrize("conf_type", ["avg", "max", "box_and_model_avg", "absent_model_aware_avg"])
@pytest.mark.parametrize("n_dims", [1, 2])
@pytest.mark.parametrize("seed", range(8))
def test_weighted_boxes_fusion(seed, n_dims, conf_type):
    weights = [None, [1, 2.5, 0.7]][seed % 2]
    options = {"iou_thr": 0.3 + seed / 20, "skip_box_thr": seed / 40, "allows_overflow": seed % 4 != 0}
    assert_same(WBF[n_dims], random_lists(seed, n_dims), weights=weights, conf_type=conf_type, **options)


@pytest.mark.parametrize("conf_type", ["avg", "max"])
@pytest.mark.parametrize("seed", range(6))
def test_three_dimensions(seed, conf_type):
    assert_same(WBF[3], random_lists(seed, 3), iou_thr=0.4, conf_type=conf_type, allows_overflow=seed > 2)


@pytest.mark.parametrize("seed", range(8))
def test_suppression(seed):
    lists, options = random_lists(seed), {"iou_thr": 0.3 + seed / 20, "weights": [None, [1, 2.5, 0.7]][seed % 2]}
    assert_same("nms", lists, **options)
    assert_same("non_maximum_weighted", lists, skip_box_thr=seed / 40, **options)
    options |= {"method": 1 + seed % 3, "sigma": 0.2 + seed / 10, "thresh": 0.05}
    found, expected = ours.soft_nms(*lists, **options), theirs.soft_nms(*copy.deepcopy(lists), **options)
    np.testing.assert_allclose(found[0], expected[0])
    assert np.array_equal(found[2], expected[2]) and (found[1] <= expected[1] + 1e-12).all()


@pytest.mark.parametrize("name", ["weighted_boxes_fusion", "nms", "non_maximum_weighted"])
def test_a_dense_crowd(name):
    assert_same(name, random_lists(0, n_objects=400))


@every_call
def test_any_unit_and_any_container(name):
    boxes, scores, labels = random_lists(0)
    expected = getattr(ours, name)(boxes, scores, labels)
    found = getattr(ours, name)([torch.tensor(own * 900 - 300) for own in boxes], [list(own) for own in scores], labels)
    np.testing.assert_allclose(found[0], expected[0] * 900 - 300)


def test_scores_pass_one_only_with_overflow():
    lists = [[BOX, BOX], []], [[0.9, 0.9], []], [[0, 0], []]
    assert theirs.weighted_boxes_fusion(*lists, [3, 1])[1] == pytest.approx(1.35)
    assert ours.weighted_boxes_fusion(*lists, [3, 1])[1] == 1
    assert ours.weighted_boxes_fusion(*lists, [3, 1], allows_overflow=True)[1] == pytest.approx(1.35)


@every_call
@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        (([[BOX]], [[0.9, 0.8]], [[0]]), {}, r"model 0 has boxes of shape \(1, 4\), scores of shape \(2,\)"),
        (([[BOX]], [[0.9], []], [[0]]), {}, "scores for 2"),
        (([[BOX]], [[0.9]], [[0]]), {"weights": [1, 1]}, "there are 1 sources"),
        (([[], [[0, 0, np.nan, 1]]], [[], [0.9]], [[], [0]]), {}, r"boxes_list\[1\]\[0\]` is \[0.0, 0.0, nan"),
        (([[BOX]], [[np.nan]], [[0]]), {}, r"scores_list\[0\]\[0\]` is nan"),
    ],
)
def test_bad_input_is_an_error(name, lists, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ours, name)(*lists, **options)


@every_call
@pytest.mark.parametrize(("score", "weights"), [(0, None), (0.5, [0, 1]), (0.5, [0, 0])])
def test_zero_scores_and_weights_give_finite_boxes(name, score, weights):
    boxes, scores, _ = getattr(ours, name)([[BOX, BOX], []], [[score] * 2, []], [[0, 0], []], weights=weights)
    assert np.isfinite(scores).all() and boxes == pytest.approx(np.tile(BOX, (len(boxes), 1)))


@every_call
def test_empty_models_work_and_input_is_untouched(name):
    lists = [[], np.array([BOX])], [[], np.array([0.8])], [[], np.array([1])]
    assert getattr(ours, name)(*lists, weights=[1, 3])[0].tolist() == [BOX] and lists[1][1] == 0.8
    assert getattr(ours, name)([[]], [[]], [[]])[0].shape == (0, 4)


def test_soft_nms_returns_decayed_scores():
    lists = [[[0, 0, 1, 1], [0, 0, 1, 0.6]]], [[0.9, 0.8]], [[0, 0]]
    assert ours.soft_nms(*lists)[1] == pytest.approx([0.9, 0.8 * np.exp(-0.36 / 0.5)])
    assert ours.soft_nms(*lists, method=1)[1] == pytest.approx([0.9, 0.8 * 0.4])


@every_call
def test_ties_do_not_depend_on_order(name):
    boxes, scores, labels = [[BOX], [[0.2, 0.1, 0.6, 0.5]], [[0.3, 0.1, 0.7, 0.5]]], [[0.5]] * 3, [[0]] * 3
    results = {str(getattr(ours, name)(boxes[turn:] + boxes[:turn], scores, labels)) for turn in range(3)}
    assert len(results) == 1


def test_weights_act_in_three_dimensions_as_in_two():
    boxes, scores, labels = random_lists(0)
    deep = [np.insert(own, [2, 4], [0, 1], axis=1) for own in boxes]
    flat = ours.weighted_boxes_fusion(boxes, scores, labels, [3, 1, 2])
    assert ours.weighted_boxes_fusion_3d(deep, scores, labels, [3, 1, 2])[1] == pytest.approx(flat[1])
