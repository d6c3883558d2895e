"""Tuning, comparing, budgeting views, and several learners at once."""

import json

import numpy as np
import pandas as pd
import pytest
from crowds import random_sets
from fastai.vision.all import BBoxBlock, BBoxLblBlock, DataBlock, ImageBlock, IndexSplitter, Resize
from scenes import SCENES, Reader, assert_finds, block_dls, coco_document, plain_learner, write_coco

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    DetectionSet,
    SingleView,
    Views,
    compare_fusion,
    detection_learner,
    ensemble_preds,
    ensemble_wbf,
    fuse,
    mean_ap,
    tune_fusion,
    view_budget,
)
from fastai_ensemble.tuning import search
from fastai_ensemble.tuning.scoring import Scorer


def spoiled(source):
    return DetectionSet(Detections(one.boxes + 2.5, np.ones(len(one)), one.labels) for one in source)


@pytest.mark.parametrize("metric", ["map", "ap50", "f1"])
def test_tuning_silences_a_harmful_source(metric):
    sources, targs = random_sets(n_images=120)
    sources.insert(1, spoiled(sources[0]))
    best = tune_fusion([source[:60] for source in sources], targs[:60], metric)
    params, score = json.loads(json.dumps(best.params)), Scorer(targs[60:], metric)
    assert params == best.params and params["weights"][1] == 0 and best.gain > 0
    unseen = [source[60:] for source in sources]
    assert score(fuse(unseen, **params)) > score(fuse(unseen, weights=[1, 0, 1, 1])) - 0.01
    assert best == tune_fusion([source[:60] for source in sources], targs[:60], metric)


def test_the_default_is_kept_where_nothing_can_beat_it():
    _, targs = random_sets()
    perfect = DetectionSet(Detections(one.boxes, np.full(6, 0.9), one.labels) for one in targs)
    best = tune_fusion([perfect, perfect], targs)
    assert (best.params, best.gain) == ({"method": "wbf", "weights": [1, 1]}, 0) and "no sure gain" in repr(best)


def test_the_gain_is_measured_on_images_that_the_search_did_not_see(monkeypatch):
    sources, targs = random_sets(n_images=50)
    sources.append(spoiled(sources[0]))
    searches, real = [], search.search_settings

    def spy(judge, default, sources):
        searches.append((judge.score(default), real(judge, default, sources)))
        return searches[-1][1]

    monkeypatch.setattr(search, "search_settings", spy)
    best, gains = tune_fusion(sources, targs), []
    for fold, (seen, params) in enumerate(searches[:5]):
        held_out = np.random.default_rng(0).permutation(50) % 5 == fold
        assert seen == pytest.approx(mean_ap(fuse(sources)[~held_out], targs[~held_out]).map)
        tuned, default = (mean_ap(fuse(sources, **own)[held_out], targs[held_out]).map for own in (params, {}))
        gains.append(tuned - default)
    assert best.gain == pytest.approx(np.mean(gains))


@pytest.mark.parametrize("factor", [0.3, 0.02])
def test_tuning_rescues_a_source_whose_scores_are_on_another_scale(factor):
    sources, targs = random_sets(n_images=120, jitters=(0.5, 2))
    faint = DetectionSet(Detections(one.boxes, one.scores * factor, one.labels) for one in sources[0])
    params = json.loads(json.dumps(tune_fusion([faint[:60], sources[1][:60]], targs[:60]).params))
    assert params["score_scales"] == pytest.approx([1 / factor, 1], rel=0.05)
    rescued, default = (mean_ap(fuse([faint, sources[1]], **own)[60:], targs[60:]).map for own in (params, {}))
    assert rescued > mean_ap(fuse(sources)[60:], targs[60:]).map - 0.01 > default


def test_score_scales_multiply_up_to_1_and_leave_the_input():
    source = Detections([[0, 0, 9, 9], [20, 0, 29, 9]], [0.4, 0.2], [1, 1])
    assert fuse([source], score_scales=[3]).scores.tolist() == pytest.approx([1, 0.6])
    assert source.scores.tolist() == pytest.approx([0.4, 0.2])
    with pytest.raises(ValueError, match="`score_scales` has -1"):
        fuse([source], score_scales=[-1])


def test_scores_on_subsets_are_those_of_the_subsets():
    (preds, *_), targs = random_sets()
    rows = np.arange(3, 40, 3)
    result = mean_ap(preds[rows], targs[rows])
    assert [Scorer(targs, metric).on_subsets(preds, [rows])[0, 0] for metric in ("map", "ap50")] == pytest.approx(
        [result.map, result.ap50]
    )
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
    truth = DetectionSet([Detections(boxes, None, [1, 1, 1])])
    found = DetectionSet([Detections([*boxes, boxes[0]], [0.5, 0.49, 0.9, 0.9], [1, 1, 2, 1])])
    assert Scorer(truth, "f1", 0.5)(found) == pytest.approx(2 * 1 / (3 + 3))


def test_the_comparison_agrees_with_a_plain_bootstrap():
    sources, targs = random_sets(n_images=60)
    table = compare_fusion(sources, targs, names="abc", baseline=1)
    assert list(table.index) == [*"abc", "wbf", "wbf_paper", "nms", "soft_nms", "nmw"]
    fused, row = fuse(sources), table.loc["wbf"]
    assert row[["mAP", "AP50"]].tolist() == [mean_ap(fused, targs).map, mean_ap(fused, targs).ap50] and row.ms > 0
    draws = np.random.default_rng(1).integers(60, size=(200, 60))
    gains = [mean_ap(fused[rows], targs[rows]).map - mean_ap(sources[1][rows], targs[rows]).map for rows in draws]
    low, high = np.quantile(gains, [0.025, 0.975])
    assert [row.gain_low, row.gain_high] == pytest.approx([low, high], abs=0.2 * (high - low))
    assert row.gain_low > 0 and table.loc["b", ["gain", "gain_low", "gain_high"]].tolist() == [0, 0, 0]


def test_the_budget_prefers_good_and_cheap_views():
    sources, targs = random_sets(jitters=(1.9, 0.5, 0.4, 0.5))
    views = [SingleView(scale=0.5), SingleView(), SingleView(tile=50, overlap=0), SingleView("h")]
    budget = view_budget(sources, targs, views)
    assert set(budget.best(2)) == {SingleView(), SingleView("h")} and views[2] not in budget.best(3)
    for _, score, chosen in budget.table.itertuples(index=False):
        assert score == pytest.approx(mean_ap(fuse([sources[views.index(view)] for view in chosen]), targs).map)
    assert budget.table["mAP"].is_monotonic_increasing and budget.tried["passes"].max() == 7
    assert budget.plot().lines[1].get_ydata().tolist() == budget.table["mAP"].tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda sources, targs: tune_fusion(sources, targs, "iou"), ValueError, "`metric` is 'iou'"),
        (lambda sources, targs: tune_fusion(sources[0], targs), TypeError, "a list with a `DetectionSet`"),
        (lambda sources, targs: tune_fusion(sources, None), TypeError, "`targs` is None"),
        (lambda sources, targs: tune_fusion([one[:5] for one in sources], targs[:5]), ValueError, "5 images, too few"),
        (lambda sources, targs: compare_fusion(sources, targs[:9]), ValueError, "9 images and source 0 has 40"),
        (lambda sources, targs: view_budget(sources, targs, Views()), ValueError, "6 views for 3 sources"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(*random_sets())


def test_several_learners_with_their_own_loaders_vocabs_and_views(tmp_path):
    document = coco_document()
    document["categories"] = [{"id": 30, "name": "Red"}, {"id": 5, "name": "dog"}]
    document["annotations"] = [one for one in document["annotations"] if one["category_id"] == 30]
    dls = DetectionDataLoaders.from_coco(*write_coco(tmp_path, document=document), valid_pct=0.5)
    red_only = detection_learner(dls, Reader(), classes=["-", "blue", "green", "red"])
    learners = [plain_learner(block_dls(tmp_path, item_tfms=Resize(200))), red_only]
    views = [Views(scales=(1,)), [SingleView("v")]]

    sources, targs = ensemble_preds(learners, views=views)
    assert len(sources) == 3 and sources[2].vocab == targs.vocab == ["#na#", "blue", "green", "red", "dog"]
    preds, _ = ensemble_wbf(learners, views=views)
    assert_finds(preds)
    assert preds.columns.scores == pytest.approx(0.9, abs=0.01) and mean_ap(preds, targs).ap75 == 1
    assert preds == fuse(sources, weights=[1, 1, 2]) == ensemble_wbf(learners, views=views, weights=[1, 1, 2])[0]
    preds, targs = ensemble_wbf(learners[::-1], iter(targs.items[:2]))
    assert targs is None and [len(found) for found in preds] == [len(boxes) for _, boxes in SCENES[:2]]


def test_a_learner_on_a_table_beside_one_on_files(tmp_path):
    on_files = plain_learner(block_dls(tmp_path, item_tfms=Resize(200)))
    rows = [(f"scene{index}.png", list(boxes.values()), list(boxes)) for index, (_, boxes) in enumerate(SCENES)]
    block = DataBlock(
        (ImageBlock, BBoxBlock, BBoxLblBlock),
        n_inp=1,
        getters=[lambda row: tmp_path / row.file, lambda row: row.boxes, lambda row: row.names],
        splitter=IndexSplitter(range(4, 8)),
    )
    table = pd.DataFrame(rows * 2, columns=["file", "boxes", "names"])
    on_table = plain_learner(block.dataloaders(table, bs=1))
    for learners in ([on_table, on_files], [on_files, on_table]):
        assert mean_ap(*ensemble_wbf(learners)).ap75 == 1
    assert_finds(on_table.tta_wbf(items=table[:4])[0])
