"""A score means what it says, and an export holds nothing of the data."""

import json
import shutil

import numpy as np
import pytest
from detectors import fcos
from fastai.vision.all import DataLoaders, IndexSplitter, load_learner
from oracles import pycocotools_stats
from scenes import SCENES, VOCAB, Reader, assert_finds, coco_document, coco_loaders, results_of, write_scenes

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    DetectionSet,
    MeanAP,
    Views,
    compare_fusion,
    detection_learner,
    ensemble_preds,
    ensemble_wbf,
    fuse,
    mean_ap,
    oof_preds,
)
from fastai_ensemble.tuning.scoring import Scorer


def grid(n):
    return np.array([(x, y, x + 4, y + 4) for x in range(0, 200, 10) for y in range(0, 200, 10)])[:n]


def random_case(rng, n_objects):
    """Predictions with many ties and over 100 boxes an image, of images whose ids do not ascend."""
    ids, preds, targs = rng.permutation(50)[:6].tolist(), [], []
    for _ in ids:
        boxes, n = grid(150)[rng.permutation(150)], int(rng.integers(1, n_objects + 1))
        targs.append(Detections(boxes[:n], None, [1] * n))
        preds.append(Detections(boxes, (rng.integers(1, 4, 150) + (np.arange(150) < n)) / 4, [1] * 150))
    return [DetectionSet(one, vocab=["#na#", "cat"], image_ids=ids) for one in (preds, targs)]


@pytest.mark.parametrize("seed", range(5))
def test_equal_to_pycocotools_whatever_the_ties_and_the_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    preds, targs = random_case(rng, 100)
    rows = zip(np.take(targs.catalog.image_ids, targs.image_of_each_box()).tolist(), targs.columns.xywh().tolist())
    annotations = [
        {"id": n, "image_id": image, "category_id": 1, "bbox": box, "area": 16, "iscrowd": 0}
        for n, (image, box) in enumerate(rows, 1)
    ]
    images = [{"id": one} for one in targs.catalog.image_ids]
    (tmp_path / "truth.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1}], "info": {}})
    )
    preds.save(tmp_path / "found.json")
    expected = pytest.approx(pycocotools_stats(tmp_path / "truth.json", tmp_path / "found.json")[0], abs=1e-9)
    assert mean_ap(preds, targs).map == expected == mean_ap(preds[rng.permutation(6)], targs[rng.permutation(6)]).map
    assert Scorer(targs)(preds) == expected
    for metric in ("map", "f1"):
        part = Scorer(targs[[4, 1]], metric, 0.5)(preds[[4, 1]])
        assert Scorer(targs, metric, 0.5).on_subsets(preds, [np.array([4, 1])])[0, 0] == pytest.approx(part)


def test_the_metric_orders_ties_by_id_too(tmp_path):
    document = coco_document(scenes := [SCENES[2]] * 3)
    document["annotations"][0]["bbox"] = [150, 10, 40, 40]
    for image, record in zip(document["images"], document["annotations"]):
        image["id"] = record["image_id"] = 200 - image["id"]
    learn = detection_learner(coco_loaders(tmp_path, scenes, document), Reader(), metrics=MeanAP())
    learn.get_preds()[0].save(tmp_path / "found.json")
    expected = pycocotools_stats(tmp_path / "instances.json", tmp_path / "found.json")[0]
    assert learn.validate()[1] == pytest.approx(expected) == 67 / 101


@pytest.mark.parametrize("n", [100, 101, 300])
def test_no_cap_hides_objects_that_were_found(n):
    targs, preds = (
        DetectionSet([Detections(grid(n), scores, [0] * n)] * 4) for scores in (None, np.linspace(0.6, 1, n))
    )
    assert mean_ap(preds, targs).map == mean_ap(preds, targs).recall == Scorer(targs, "f1")(preds) == 1
    assert compare_fusion([preds, preds], targs, methods=["wbf"], n_resamples=20)["mAP"].tolist() == [1] * 3


def crowded_loaders(folder, n):
    truth = DetectionSet([Detections(grid(n), None, [1] * n)], write_scenes(folder, [((200, 200), {})]), VOCAB)
    return DetectionDataLoaders.from_detections(truth, valid_pct=1)


def test_the_metric_has_no_cap_and_a_models_own_is_named(tmp_path):
    found = Detections(grid(300), np.ones(300), [1] * 300)
    learn = detection_learner(crowded_loaders(tmp_path, 300), Reader(), decode=lambda *_: [found], metrics=MeanAP())
    assert learn.validate()[1] == 1
    with pytest.warns(match=r"more objects than the 100 boxes.*detections_per_img"):
        detection_learner(learn.dls, fcos()).get_preds()


def test_an_area_below_0_hides_no_object(tmp_path):
    document = coco_document()
    document["annotations"][0] |= {"bbox": [100, 10, 20, 20], "area": -400}
    assert mean_ap(*results_of(coco_loaders(tmp_path, document=document))).recall < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: Detections(one.boxes, [0.05] * len(one), one.labels), r"raw predictions.*as_truth\(min_score"),
        (lambda one: Detections(one.boxes.numpy() / (one.size * 2), None, one.labels), "shares of the image"),
        (lambda one: Detections(one.boxes * 3, None, one.labels, one.size), "mostly outside"),
        (lambda one: Detections(one.boxes + 300, None, one.labels), "mostly outside"),
        (lambda one: Detections(one.boxes, None, one.labels - 1), "label of the background"),
        (lambda one: Detections(one.boxes / 2, None, one.labels, (64, 64)), "is 64×64, but it is 200×120"),
    ],
)
def test_what_is_evidently_no_truth_is_refused(tmp_path, change, message):
    _, targs = results_of(coco_loaders(tmp_path))
    with pytest.raises(ValueError, match=message):
        DetectionDataLoaders.from_detections(DetectionSet(map(change, targs), targs.items, VOCAB))


def test_confident_predictions_are_pseudo_labels(tmp_path):
    preds, _ = results_of(coco_loaders(tmp_path))
    assert_finds(results_of(DetectionDataLoaders.from_detections(preds, valid_pct=1))[1])
    preds[0].scores = [0.9, 0.1]
    truth = preds.as_truth(min_score=0.9)
    assert [len(one) for one in truth] == [1, 2, 1, 1] and truth[0].scores is None and truth.items == preds.items
    with pytest.raises(ValueError, match="with different boxes"):
        DetectionDataLoaders.from_detections(truth[:1] + preds[:1].as_truth(0))


def folds(folder, splits=([0, 1], [2, 3]), are_copies=False):
    learners = []
    for fold, valid in enumerate(splits):
        own = folder / f"fold{fold}" if are_copies else folder
        own.mkdir(exist_ok=True)
        learners.append(detection_learner(coco_loaders(own, splitter=IndexSplitter(valid)), Reader()))
    return learners


@pytest.mark.parametrize("are_copies", [False, True])
@pytest.mark.parametrize("call", [ensemble_wbf, ensemble_preds])
def test_folds_are_not_scored_on_what_one_of_them_trained_on(tmp_path, call, are_copies):
    learners = folds(tmp_path, are_copies=are_copies)
    with pytest.raises(ValueError, match=r"learner 1 trains on.*`items=`.*out-of-fold"):
        call(learners)
    assert not learners[0].model.seen
    assert call(learners, items=learners[0].dls.valid_ds.items)[1] is None
    assert len(call(folds(tmp_path, ([0, 1], [0, 1, 2]), are_copies))[1]) == 2


def test_out_of_fold_predictions(tmp_path):
    learners = folds(tmp_path, ([2], [3, 0], [1]))
    sources, targs = oof_preds(learners, Views(scales=1))
    assert [source.view for source in sources] == list(Views(scales=1)) and targs.catalog.image_ids == [
        102,
        103,
        100,
        101,
    ]
    assert [len(learn.model.seen) for learn in learners] == [2, 4, 2] and mean_ap(fuse(sources), targs).map == 1
    sources[0].show(targs)
    with pytest.raises(ValueError, match="no folds"):
        oof_preds(folds(tmp_path, ([0, 1], [1, 2])))


JOINS = {
    "one": lambda train, valid: train,
    "two": lambda train, valid: DataLoaders(train.train, valid.valid),
    "test_dl": lambda train, valid: DataLoaders(train.train, valid.test_dl(valid.valid_ds.items, with_labels=True)),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_an_export_holds_nothing_of_the_data(tmp_path, join):
    (tmp_path / "secret").mkdir()
    document = coco_document()
    document["images"][0]["id"] = document["annotations"][0]["image_id"] = document["annotations"][1]["image_id"] = (
        "private"
    )
    train, valid = (coco_loaders(tmp_path / "secret", document=document, valid_pct=share, bs=2) for share in (0.25, 1))
    learn = detection_learner(join(train, valid), fcos(), metrics=MeanAP())
    learn.fit(1)
    learn.show_results()
    learn.dls.show_batch()
    learn.export(tmp_path / "export.pkl")
    content = (tmp_path / "export.pkl").read_bytes()
    assert not [word for word in (b"secret", b"scene0", b"scene3", b"private") if word in content]
    assert learn.get_preds(0)[1] is not None
    assert not [
        one
        for dl in load_learner(tmp_path / "export.pkl").dls
        for one in dl.after_item.fs
        if getattr(one, "lbls", None)
    ]
    files = shutil.move(tmp_path / "secret", tmp_path / "new").glob("*.png")
    assert load_learner(tmp_path / "export.pkl").get_preds(items=files)[0].catalog.category_ids == [None, 10, 20, 30]


@pytest.mark.parametrize("second", [0.9, 0.8999])
def test_of_two_overlapping_boxes_of_one_source_one_falls(second):
    source = Detections([[0, 0, 100, 100], [2, 0, 102, 100]], [0.9, second], [1, 1])
    for twin in (source, source[::-1]):
        assert fuse([source, twin]).scores.tolist() == pytest.approx([0.9, 0.247], abs=1e-3)


def test_a_file_that_stands_twice_is_on_one_side_of_the_split(tmp_path):
    _, targs = results_of(coco_loaders(tmp_path))
    for seed in range(5):
        dls = DetectionDataLoaders.from_detections(targs + targs[::-1] + targs, valid_pct=0.5, seed=seed)
        assert (len(dls.train_ds), len(dls.valid_ds)) == (6, 2) and not {*dls.train_ds.items} & {*dls.valid_ds.items}


def test_other_ways_for_folds_to_leak(tmp_path):
    first, second = folds(tmp_path)
    with pytest.raises(ValueError, match="in its own validation set"):
        oof_preds([detection_learner(DataLoaders(second.dls.train, first.dls.valid), Reader())])
    second.model.accepts = max
    second.export(tmp_path / "export.pkl")
    with pytest.warns(match="learner 1 was exported"):
        ensemble_wbf([first, load_learner(tmp_path / "export.pkl")])


@pytest.mark.parametrize(
    ("change", "message"), [({"score": 0.01}, "raw predictions"), ({"iscrowd": 1}, "every box is marked")]
)
def test_an_annotation_file_that_holds_no_truth_is_refused(tmp_path, change, message):
    document = coco_document()
    document["annotations"] = [record | change for record in document["annotations"]]
    with pytest.raises(ValueError, match=message):
        coco_loaders(tmp_path, document=document)
