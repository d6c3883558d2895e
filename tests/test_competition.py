"""Folds, a competition's own metric, and thresholds."""

import json

import numpy as np
import pytest
from crowds import random_sets
from fastai.vision.all import Resize
from scenes import SCENES, Reader, assert_finds, coco_loaders

from fastai_ensemble import (
    DetectionReport,
    Detections,
    DetectionSet,
    detection_learner,
    ensemble_preds,
    ensemble_wbf,
    fuse,
    mean_ap,
    oof_preds,
    tune_fusion,
)


def with_faint_clutter(source, seed):
    rng = np.random.default_rng(seed)

    def cluttered(one):
        corners = rng.uniform(0, 90, (10, 2))
        boxes, scores = (
            np.vstack([one.boxes, np.hstack([corners, corners + 9])]),
            [*(0.2 + 0.1 * one.scores.numpy()), *rng.uniform(0, 0.15, 10)],
        )
        return Detections(boxes, scores, [*one.labels.tolist(), *[1] * 10], one.size)

    return DetectionSet(map(cluttered, source), vocab=source.vocab)


def f1(preds, targs):
    return DetectionReport(preds, targs, min_score=0).to_dataframe().loc["micro avg", "f1"]


@pytest.fixture(scope="module")
def faint():
    sources, targs = random_sets(n_images=20)
    return [with_faint_clutter(source, seed) for seed, source in enumerate(sources)], targs


def test_f1_finds_its_threshold(faint):
    sources, targs = faint
    params = json.loads(json.dumps(tune_fusion(sources, targs, "f1").params))
    uncut = fuse(sources, **{**params, "min_score": None})
    best = max(f1(uncut.filter(step / 100), targs) for step in range(30))
    assert f1(fuse(sources, **params), targs) == best > 0.7 and 0 < params["min_score"] < 0.3
    assert "min_score" not in tune_fusion(sources, targs, "f1", score_thr=0.5).params


def test_a_function_is_a_metric_and_gets_a_threshold_if_it_gains_by_one(faint):
    sources, targs = faint

    def count_error(preds, targs):
        return -np.abs(np.diff(preds.offsets) - np.diff(targs.offsets)).mean()

    best = tune_fusion(sources, targs, count_error)
    assert (
        count_error(fuse(sources, **best.params), targs) >= best.default_score > -3 > count_error(fuse(sources), targs)
    )
    assert best.params["min_score"] > 0 and repr(best).startswith("count_error")
    with pytest.raises(TypeError, match="one number"):
        tune_fusion(sources, targs, lambda *_: [1, 2])
    with pytest.raises(ValueError, match="finite"):
        tune_fusion(sources, targs, lambda *_: np.nan)


def test_map_as_a_function_tunes_as_by_its_name():
    sources, targs = random_sets(n_images=12, jitters=(0.3, 1.9))
    by_name, by_function = (tune_fusion(sources, targs, metric, 0, n_folds=3) for metric in ("map", mean_ap))
    assert by_function.params == by_name.params and by_function.gain == pytest.approx(by_name.gain)


class OneSided(Reader):
    """Sure of wrong boxes wherever red lies to the right of green, as in a mirrored image."""

    def forward(self, images):
        found = super().forward(images)
        for one in found:
            if len(one["boxes"]) == 2 and one["boxes"][1, 0] > one["boxes"][0, 0]:
                one["boxes"], one["scores"] = one["boxes"] + 5, one["scores"] * 0 + 1
        return found


def folds_of(folder, n_images=12, **options):
    halves = [*range(0, n_images, 2)], [*range(1, n_images, 2)]
    loaders = (
        coco_loaders(folder, SCENES[:1] * n_images, splitter=lambda _, own=own: own, **options)
        for own in (halves, halves[::-1])
    )
    return [detection_learner(dls, OneSided()) for dls in loaders]


def test_settings_tuned_out_of_fold_apply_to_as_many_folds_as_views(tmp_path):
    folds = folds_of(tmp_path)
    params = json.loads(json.dumps(tune_fusion(*oof_preds(folds, views=2)).params))
    assert params["weights"] == [1, 0]
    preds, _ = ensemble_wbf(folds, items=tmp_path, views=2, **params)
    assert_finds(preds, SCENES[:1] * 12, tolerance=0)
    assert preds == fuse(ensemble_preds(folds, items=tmp_path, views=2)[0], **params)
    assert_finds(folds[0].tta_wbf(views=2, **params)[0], SCENES[:1] * 6, tolerance=0)
    assert preds != ensemble_wbf(folds, items=tmp_path, views=2, weights=[1, 0])[0]  # Those are the learners'.
    assert_finds(ensemble_wbf([*folds, folds[0]], items=tmp_path, views=2, **params)[0], SCENES[:1] * 12, tolerance=0)


def test_an_ensemble_takes_a_loaders_images_through_each_learners_own_transforms(tmp_path):
    (tmp_path / "test").mkdir()
    folds, test = folds_of(tmp_path, 4), coco_loaders(tmp_path / "test", SCENES[1:], item_tfms=Resize(32, "squish"))
    preds, targs = ensemble_wbf(folds, dl=test.valid, views=1)
    assert_finds(targs, SCENES[1:], tolerance=0)
    assert (
        preds[1:] == ensemble_wbf(folds, items=test.valid.items, views=1)[0][1:]
        and mean_ap(preds[1:], targs[1:]).map > 0.99
    )
    assert ensemble_wbf(folds, dl=folds[0].dls.test_dl(folds[0].dls.valid.items), views=1)[1] is None
    with pytest.raises(ValueError, match="learner 1 trains on images of `dl`"):
        ensemble_wbf(folds, dl=folds[0].dls.valid)


def test_tta_find_gives_f1_a_threshold(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path, SCENES * 3), Reader())
    plan = learn.tta_find(2, metric="f1", show_plot=False)
    assert 0 < plan.params["min_score"] < 0.9 and f1(*learn.tta_wbf(**plan.params)) == 1
