"""Filtering results, and writing them for other tools and reading them back."""

import csv
import pickle

import numpy as np
import pandas as pd
import pytest
import supervision
from crowds import random_sets
from scenes import CLASSES, SCENES, Reader, boxes_in, coco_loaders, paint, results_of, save_turned

from fastai_ensemble import DetectionDataLoaders, Detections, DetectionSet, detection_learner, fuse, mean_ap


def named_sets(seed=0, vocab=("#na#", "cat", "traffic light"), stems=None):
    """`(preds, targs)` with files and ids. One image has no predictions, and one box touches the corner."""
    (preds, *_), targs = random_sets(seed, n_images=6)
    images = [*preds[:4], preds[4][:0], Detections([[0, 0, 100, 1e-3]], [1], [1], (100, 100))]
    files = [f"/data/{stem}.jpg" for stem in stems or ("007", "b", "a", "1e5", "x.y", "z")]
    return [DetectionSet(own, files, vocab, image_ids=range(10, 16)) for own in (images, list(targs))]


@pytest.mark.parametrize("seed", range(3))
def test_filter_keeps_what_a_loop_would(seed):
    preds, _ = named_sets(seed)
    kept = preds.filter({"cat": 0.3, 2: 0.6}, max_boxes=3)
    for found, own in zip(preds, kept):
        rows = [
            row
            for row, (name, score) in enumerate(zip(found.names, found.scores))
            if score >= (0.3 if name == "cat" else 0.6)
        ]
        assert own == found[sorted(sorted(rows, key=lambda row: -found.scores[row])[:3])]
        assert own == found.filter({"cat": 0.3, 2: 0.6}, max_boxes=3)
    assert (kept.items, kept.vocab, kept.catalog.image_ids) == (preds.items, preds.vocab, preds.catalog.image_ids)
    assert (
        preds.filter(classes="Cat") == preds.filter(classes=[1]) == DetectionSet(one[one.labels == 1] for one in preds)
    )
    assert preds.filter(preds[0].scores[0], preds[0].labels[0])[0][0] == preds[0][0]
    assert fuse([preds], min_score={"cat": 0.5}) == fuse([preds]).filter({"cat": 0.5})
    assert preds.filter(pd.Series({"cat": 1.0})) == DetectionSet(
        one[(one.labels == 2) | (one.scores == 1)] for one in preds
    )


def test_filter_refuses_what_it_cannot_mean():
    preds, targs = named_sets()
    for options, message in [
        ({"classes": ["dog"]}, "'dog'"),
        ({"min_score": {"dog": 0.5}}, "'dog'"),
        ({"min_score": 40}, "0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            preds.filter(**options)
    with pytest.raises(ValueError, match="no scores"):
        targs.filter(0.5)
    assert set(targs.filter(classes="cat").to_dataframe()["name"]) == {"cat"}


@pytest.mark.parametrize("method", ["wbf", "soft_nms", "nms"])
def test_min_score_cuts_a_fusion_and_keeps_its_members(method):
    sources, _ = random_sets(n_images=5)
    whole, cut = fuse(sources, method), fuse(sources, method, min_score=0.4)
    assert cut == whole.filter(0.4) != whole and cut[3].members(-1) == whole[3].members(len(cut[3]) - 1)
    assert fuse([source[3] for source in sources], method, min_score=0.4) == cut[3]


def test_min_score_on_tta_wbf_is_checked_before_the_run(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path), Reader())
    with pytest.raises(ValueError, match="`min_score` is 50"):
        learn.tta_wbf(min_score=50)
    assert not learn.model.seen
    assert [len(learn.tta_wbf(min_score=least)[0][0]) for least in (0.5, 0.95)] == [2, 0]


@pytest.mark.parametrize("seed", range(3))
def test_what_we_write_we_read_back_equal(tmp_path, seed):
    preds, targs = named_sets(seed)
    preds.save(tmp_path / "found.csv")
    preds.save_yolo(tmp_path / "labels")
    assert DetectionSet.load(tmp_path / "found.csv", targs) == preds == DetectionSet.load(tmp_path / "labels", targs)
    alone = DetectionSet.load(tmp_path / "found.csv")
    assert len(alone) == 6 and mean_ap(alone, targs) == mean_ap(preds, targs)
    for layout in ("id score x y w h", "x1 y1 x2 y2 score id", "id cx cy w h score"):
        preds.save_submission(tmp_path / "submission.csv", layout)
        again = DetectionSet.load(tmp_path / "submission.csv", targs, layout=layout)
        assert again == preds and again.items == preds.items


def test_a_submission_is_as_kaggle_wants_it(tmp_path):
    found = [Detections([[1.4, 2, 11.6, 22], [5, 5, 6, 6]], [0.9, 0.25], [1, 1]), Detections([], [], [])]
    preds, file = DetectionSet(found, ["test/-a1.jpg", "test/007.jpg"], ["#na#", "wheat"]), tmp_path / "out.csv"
    preds.save_submission(file, decimals=0)
    assert file.read_text().splitlines() == ["image_id,PredictionString", "-a1,0.9 1 2 11 20 0.25 5 5 1 1", "007,"]
    assert DetectionSet.load(file, preds, layout="score x y w h")[0].names == ["wheat"] * 2
    preds.save_submission(file, "id score x1 y1 x2 y2", id_col="ID", empty="14 1 0 0 1 1", decimals=1)
    assert (
        file.read_text().split()[:3] == ["ID,PredictionString", "-a1,0", "0.9"]
        and "007,14 1 0 0 1 1" in file.read_text()
    )
    with pytest.raises(ValueError, match="`layout="):
        DetectionSet.load(file, preds)
    for layout, message in [
        ("score x y w", "`layout` is"),
        ("score x y w h", "has no class"),
        ("name x y w h", "one word"),
    ]:
        with pytest.raises(ValueError, match=message):
            named_sets()[0].save_submission(file, layout)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    stems = ("=1+1", "@a", "+b", "-c+cmd|x", "'=d", 'é,"q"')
    preds, targs = named_sets(vocab=("#na#", '=HYPERLINK("x")', "-2+3"), stems=stems)
    preds.save(tmp_path / "found.csv")
    preds.save_submission(tmp_path / "submission.csv", "name score x y w h")
    for name, layout in (("found.csv", None), ("submission.csv", "name score x y w h")):
        with (tmp_path / name).open(encoding="utf-8", newline="") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))]
        assert DetectionSet.load(tmp_path / name, targs, layout=layout) == preds


def test_pseudo_labels_go_through_either_format_to_loaders(tmp_path):
    preds, targs = results_of(coco_loaders(tmp_path, [*SCENES, ((50, 60), {})]))
    truth = preds.as_truth(0.5)
    truth.save(tmp_path / "truth.csv")
    truth.save_yolo(tmp_path / "out")
    assert (tmp_path / "out/scene2.txt").read_text() == "1 0.229166666666667 0.65 0.208333333333333 0.3\n"
    from_yolo = DetectionDataLoaders.from_yolo(tmp_path / "out", tmp_path, valid_pct=1)
    for dls in (DetectionDataLoaders.from_csv(tmp_path / "truth.csv", valid_pct=1), from_yolo):
        assert results_of(dls)[1] == truth
    with pytest.raises(FileExistsError, match="new folder"):
        preds.save_yolo(tmp_path / "out")
    for path in ("out", "truth.csv"):
        with pytest.raises(ValueError, match="from_"):
            DetectionSet.load(tmp_path / path, targs)


def test_ultralytics_text_files_name_no_classes_and_skip_empty_images(tmp_path):
    preds, targs = results_of(coco_loaders(tmp_path))
    preds.save_yolo(tmp_path / "labels")
    for name in ("classes.txt", "scene1.txt"):
        (tmp_path / "labels" / name).unlink()
    again = DetectionSet.load(tmp_path / "labels", targs)
    assert again[2] == preds[2] and not len(again[1])
    assert DetectionSet.load(tmp_path / "labels", targs, classes=CLASSES[::-1])[3].names == ["red"]
    with pytest.raises(ValueError, match="`like=`"):
        DetectionSet.load(tmp_path / "labels")


def test_images_of_one_name_keep_their_folders_or_are_refused(tmp_path):
    preds, targs = named_sets(stems=("a/1", "1", "c", "d", "e", "f"))
    preds.save_yolo(tmp_path / "labels")
    assert DetectionSet.load(tmp_path / "labels", targs) == preds
    with pytest.raises(ValueError, match="both be written as 'c'"):
        DetectionSet(preds, [*preds.items[:5], "/data/c.png"]).save_submission(tmp_path / "out.csv", "id x y w h")


def test_to_and_from_supervision():
    vocab = ["#na#", "cat", "dog"]
    found = Detections(
        [[1, 2, 3, 4], [5, 6, 9, 9]], [0.5, 0.25], [2, 1], (10, 10), vocab=vocab, fields={"tracker_id": [7, 8]}
    )
    theirs = found.to_supervision()
    assert isinstance(theirs, supervision.Detections) and theirs.tracker_id.tolist() == [7, 8]
    assert theirs.data["class_name"].tolist() == ["dog", "cat"] and not np.shares_memory(
        theirs.xyxy, found.columns.boxes
    )
    assert Detections.from_supervision(theirs, (10, 10)) == found
    theirs.class_id -= 1  # Names go before ids.
    assert Detections.from_supervision(theirs, (10, 10), vocab) == found
    assert not len(Detections.from_supervision(supervision.Detections.empty())) and not len(found[:0].to_supervision())
    with pytest.raises(ValueError, match="'dog' is not in `vocab`"):
        Detections.from_supervision(theirs, vocab=vocab[:2])


def test_one_image_is_pickled_without_the_others(tmp_path):
    stored = pickle.dumps(results_of(coco_loaders(tmp_path))[0][1])
    assert b"scene1" in stored and b"scene0" not in stored


@pytest.mark.parametrize("orientation", [3, 6])
def test_boxes_that_were_drawn_on_stored_pixels_come_back_from_every_format(tmp_path, orientation):
    stored = save_turned(paint(*SCENES[0]), file := tmp_path / "turned.jpg", orientation)
    drawn = [
        {"file": file, "class": name, **dict(zip(("x1", "y1", "x2", "y2"), box))}
        for name, box in boxes_in(stored).items()
    ]
    dls = DetectionDataLoaders.from_df(pd.DataFrame(drawn), valid_pct=1, frame="stored")
    preds, targs = detection_learner(dls, Reader(), ["#na#", *CLASSES]).get_preds()
    preds.save(tmp_path / "found.csv"), targs.save(tmp_path / "truth.csv"), preds.save_yolo(tmp_path / "labels")
    preds.save_submission(tmp_path / "out.csv", layout := "name score x y w h")
    for name in ("found.csv", "labels", "out.csv"):
        assert DetectionSet.load(tmp_path / name, targs, layout=layout) == preds
    again = DetectionDataLoaders.from_csv(tmp_path / "truth.csv", valid_pct=1)
    assert again.valid_ds[0][1].tolist() == preds[0].boxes.tolist()
