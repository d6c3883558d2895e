"""The containers, their files, and their scoring."""

import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from crowds import random_sets, rows_of
from fastai.vision.all import TensorBBox, TensorMultiCategory
from oracles import pycocotools_stats

from fastai_ensemble import Detections, DetectionSet, SingleView, fuse, mean_ap

BOX = [1, 2, 30, 40]


@pytest.mark.parametrize(
    "convert",
    [list, np.array, TensorBBox, lambda rows: torch.tensor(rows).bfloat16(), lambda rows: list(torch.tensor(rows))],
)
def test_any_container_becomes_plain_tensors(convert):
    found = Detections(convert([BOX]), torch.ones(1, requires_grad=True), TensorMultiCategory([2.0]))
    assert rows_of(found).tolist() == [[*BOX, 1, 2]]
    assert [(type(one), one.dtype) for one in (found.boxes, found.labels)] == [
        (torch.Tensor, t) for t in (torch.float, torch.long)
    ]


def test_input_is_copied():
    boxes = torch.tensor([BOX], dtype=torch.float32)
    found = Detections(boxes, None, [0])
    boxes += 1
    assert found.boxes.tolist() == [BOX] and found.scores is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": [[0, 0, np.nan, 1]]}, ValueError, r"`boxes\[0\]` is \[0.0, 0.0, nan, 1.0\]; remove"),
        ({"boxes": [[5, 0, 1, 1]]}, ValueError, r"`boxes\[0\]` is inverted.*box_convert"),
        ({"boxes": BOX}, ValueError, r"`boxes` has shape \(4,\)"),
        ({"boxes": [BOX, [1]]}, ValueError, "rows of different lengths"),
        ({"scores": [0.1, 0.2]}, ValueError, r"`scores` has shape \(2,\), but there are 1 boxes"),
        ({"scores": [1.5]}, ValueError, r"`scores\[0\]` is 1.5"),
        ({"labels": [0.5]}, ValueError, r"`labels\[0\]` is 0.5"),
        ({"labels": ["cat"]}, TypeError, "`labels` must hold numbers.*cat"),
        ({"size": (0, 5)}, ValueError, r"`size` is \(0, 5\)"),
        ({"region": [9, 9, 1, 1]}, ValueError, r"`region\[0\]` is inverted"),
    ],
)
def test_bad_input_names_the_argument_and_the_value(change, error, message):
    with pytest.raises(error, match=message):
        Detections(**{"boxes": [BOX], "scores": [0.5], "labels": [1], **change})


def test_a_set_is_a_sequence():
    (preds, *_), targs = random_sets(n_images=5)
    assert list(preds[::-2]) == [preds[4], preds[-3], preds[0]] == list(preds[[4, 2, 0]])
    assert preds[torch.arange(5) > 3] == preds[4:] and len(preds[[]]) == 0
    assert pickle.loads(pickle.dumps(preds)) == preds != targs
    assert [rows_of(one).tolist() for one in DetectionSet(preds.to_torchvision())] == [
        rows_of(one).tolist() for one in preds
    ]
    table = preds.to_dataframe()
    assert table[table.image == 3].name.tolist() == preds[3].names and "score" not in targs.to_dataframe()
    with pytest.raises(ValueError, match="image 1: `scores"):
        DetectionSet([preds[0], {"boxes": [BOX], "scores": [2], "labels": [1]}])


@pytest.fixture
def coco(tmp_path):
    """`(preds, targs, annotation file)` with crowds, ids of the data set's own, and images without detections."""
    (preds, *_), targs = random_sets()
    metadata = {"vocab": preds.vocab, "image_ids": range(500, 100, -10), "category_ids": [None, 7, 3]}
    metadata["items"] = [tmp_path / f"ü{image}.jpg" for image in range(40)]
    preds = DetectionSet([one[:0] if image % 9 == 0 else one for image, one in enumerate(preds)], **metadata)
    extras = {"crowd": np.arange(6) == 0, "area": [50, 500, 5e3, 5e4, 50, 500]}
    targs = DetectionSet([Detections(one.boxes, None, one.labels, one.size, **extras) for one in targs], **metadata)
    columns = zip(
        targs.image_of_each_box(),
        targs.columns.xywh().tolist(),
        *(one.tolist() for one in (targs.columns.labels, *targs.columns.fields.values())),
    )
    annotations = [
        {
            "id": 1 + n,
            "image_id": 500 - 10 * int(image),
            "bbox": box,
            "category_id": 11 - 4 * label,
            "iscrowd": int(crowd),
            "area": area,
        }
        for n, (image, box, label, crowd, area) in enumerate(columns)
    ]
    document = {
        "images": [{"id": one} for one in metadata["image_ids"]],
        "categories": [{"id": 7}, {"id": 3}],
        "info": {},
    }
    (tmp_path / "truth.json").write_text(json.dumps(document | {"annotations": annotations}))
    return preds, targs, tmp_path / "truth.json"


def test_pycocotools_reads_our_file_and_gives_our_figures(coco, tmp_path):
    preds, targs, truth_file = coco
    preds.save(tmp_path / "found.json")
    expected, result = pycocotools_stats(truth_file, tmp_path / "found.json"), mean_ap(preds, targs)
    figures = [
        float(result),
        result.ap50,
        result.ap75,
        result.ap_small,
        result.ap_medium,
        result.ap_large,
        result.recall,
    ]
    assert figures == pytest.approx([*expected[:6], expected[8]], abs=1e-9)
    assert (
        np.mean(list(result.per_class.values())) == pytest.approx(result.map)
        and f"{result:.2f}" == f"{expected[0]:.2f}"
    )


def test_scoring_edges(coco):
    preds, targs, _ = coco
    nothing = DetectionSet([one[:0] for one in preds])
    assert mean_ap(nothing, targs).map == 0
    for arguments, message in [
        ((targs, preds), "come first"),
        ((preds, nothing), "no true box"),
        ((preds[1:], targs[:-1]), "image 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            mean_ap(*arguments)
    boxes = np.arange(300)[:, None] * 50 + np.array(BOX)
    many = DetectionSet([Detections(boxes, np.ones(300), np.ones(300))])
    assert mean_ap(many, many, max_dets=100).map < 0.35 and mean_ap(many, many).map == 1


def test_a_saved_set_comes_back_whole(coco, tmp_path):
    preds, targs, _ = coco
    tiles = DetectionSet([Detections([BOX], [0.1], [0], (50, 50), [0, 0, 40, 45]), Detections([], [], [])], vocab=["a"])
    for saved in (preds, tiles.with_vocab(["b", "a"]), preds[:1], preds[:0], random_sets(n_images=200)[0][0]):
        saved.save(tmp_path / "found.json")
        loaded = DetectionSet.load(tmp_path / "found.json")
        assert loaded == saved and loaded.catalog == saved.catalog
    preds.save(tmp_path / "found.json")
    assert DetectionSet.load(tmp_path / "found.json", like=targs[::-2]) == preds[::-2]


def test_a_file_of_format_version_1_opens(tmp_path):
    (tmp_path / "found.json").write_text(
        '[{"image_id":9,"category_id":4,"bbox":[1.0,2.0,29.0,38.0],"score":0.5,"fastai_ensemble":{"version":1,'
        '"sizes":[null,[64,48]],"items":["a.jpg","b.jpg"],"image_ids":["x",9],"vocab":["#na#","cat"],'
        '"category_ids":[null,4],"known_labels":null,"has_raw_ids":false,"regions":null}}]'
    )
    loaded = DetectionSet.load(tmp_path / "found.json")
    assert list(loaded) == [Detections([], [], []), Detections([BOX], [0.5], [1], (64, 48))]
    assert loaded[1].names == ["cat"] and loaded.items[1].name == "b.jpg"


def test_another_frameworks_file_is_fused_and_scored(coco, tmp_path):
    preds, targs, _ = coco
    preds.save(tmp_path / "found.json")
    records = json.loads((tmp_path / "found.json").read_text())
    del records[0]["fastai_ensemble"]
    records = [record | {"image_id": str(record["image_id"])} for record in records[::-1]]
    (tmp_path / "other.json").write_text(json.dumps(records), encoding="utf-8-sig")
    other = DetectionSet.load(tmp_path / "other.json", like=targs)
    assert fuse([other, preds]) == fuse([preds, preds])
    bare = DetectionSet.load(tmp_path / "other.json")
    assert len(bare) == 35 and set(bare.columns.labels) == {3, 7}
    for labels in ([3], [1]):  # Ids beyond the vocab, and ids that would pass for labels.
        unnamed = DetectionSet([Detections([BOX], [1], labels)] * 40)
        unnamed = unnamed.with_catalog(replace(unnamed.catalog, has_raw_ids=True))
        with pytest.raises(ValueError, match="like=targs"):
            mean_ap(unnamed, targs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": 87}, "record 1: 'score' is 87"),
        ({"bbox": [1, 2, 3]}, "record 1: 'bbox' is"),
        ({"score": None}, "record 1"),
        ({"image_id": 1}, "record 1 has the image_id 1,"),
        ({"category_id": 1}, "record 1 has the category_id 1,"),
    ],
)
def test_a_malformed_file_names_the_record(coco, tmp_path, change, message):
    record = {"image_id": 500, "category_id": 7, "bbox": BOX, "score": 0.5}
    (tmp_path / "bad.json").write_text(json.dumps([record, record | change]))
    with pytest.raises(ValueError, match=rf"bad\.json: {message}"):
        DetectionSet.load(tmp_path / "bad.json", like=coco[1])


def test_a_failed_write_leaves_the_old_file_whole(coco, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    preds = coco[0]
    preds[:3].save(tmp_path / "found.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space left.*found\.json"):
        preds.save(tmp_path / "found.json")
    assert DetectionSet.load(tmp_path / "found.json") == preds[:3] and len(list(tmp_path.iterdir())) == 2


def tracked(ids, **kwargs):
    fields = {"track": ids, "offset": np.float16([[one, -one] for one in ids]).reshape(-1, 2)}
    return Detections([np.add(BOX, 50 * one) for one in ids], [0.5] * len(ids), [1] * len(ids), fields=fields, **kwargs)


def test_fields_follow_their_boxes(tmp_path):
    preds = DetectionSet([tracked([3, 1, 2]), Detections([], [], []), tracked([7])], vocab=["a", "b"])
    assert preds[0][[2, 0]] == tracked([2, 3]) and preds[::-1].with_vocab(["c", "b"])[0].fields["track"].tolist() == [7]
    assert preds.to_dataframe().track.tolist() == [3, 1, 2, 7] and DetectionSet(preds.to_torchvision()) == preds
    assert preds[0].columns.mapped(np.diag([2, 2, 1])).fields["track"].tolist() == [3, 1, 2]
    for saved in (preds, preds[1:2]):
        saved.save(tmp_path / "found.json")
        loaded = DetectionSet.load(tmp_path / "found.json")
        assert loaded == saved and loaded[0].fields["offset"].dtype == torch.float16
    with pytest.raises(ValueError, match="image 1 lacks the field 'track'"):
        DetectionSet([preds[0], Detections([BOX], [1], [1])])
    with pytest.raises(ValueError, match=r"the field 'track' has shape \(2,\)"):
        Detections([BOX], [1], [1], fields={"track": [1, 2]})


def test_a_sources_view_is_saved(tmp_path):
    preds = DetectionSet([tracked([1])])
    preds.with_catalog(replace(preds.catalog, view=(view := SingleView("h", 1.2, tile=64)))).save(tmp_path / "a.json")
    assert DetectionSet.load(tmp_path / "a.json", like=preds).view == view


def test_boxes_scores_and_labels_can_be_changed():
    preds = DetectionSet([tracked([0]), tracked([0])], vocab=["a", "b"])
    found = preds[1]
    found.boxes *= 2
    found.scores /= 2
    found.labels = [0]
    found.fields["track"] += 4
    preds.with_vocab(["b", "a"])[0].boxes *= 3
    assert preds.to_dataframe().track.tolist() == [0, 4]
    assert [rows_of(one).tolist() for one in preds] == [[[*BOX, 0.5, 1]], [[2, 4, 60, 80, 0.25, 0]]]
    for name, value in {"boxes": [BOX, BOX], "scores": [2], "labels": [2]}.items():
        with pytest.raises(ValueError, match=f"`{name}"):
            setattr(found, name, value)
    assert rows_of(found).tolist() == [[2, 4, 60, 80, 0.25, 0]]


@pytest.mark.parametrize(
    ("column", "value"), [("labels", -(2**40)), ("labels", -1), ("labels", 2**40), ("scores", 1.5), ("boxes", np.nan)]
)
def test_what_was_spoiled_in_place_is_refused_wherever_it_is_used(tmp_path, column, value):
    (preds, other, _), targs = random_sets(n_images=3)
    preds, other, targs = (one.with_vocab([*targs.vocab, "more"]) for one in (preds, other, targs))
    getattr(preds[1], column).view(-1)[0] = value
    calls = [
        lambda: fuse([preds, other]),
        lambda: fuse([preds[1], other[1]], "nms"),
        lambda: preds.save(tmp_path / "found.json"),
        lambda: mean_ap(preds, targs),
    ]
    named = [lambda: preds.with_vocab(preds.vocab), preds.to_dataframe, lambda: preds[1].names]
    for call in calls + named * (column == "labels"):
        with pytest.raises(ValueError, match=f"`{column}"):
            call()
    assert not list(tmp_path.iterdir())


def test_equality_takes_in_all_that_both_know():
    def truth(**kwargs):
        return Detections([BOX], None, [0], **kwargs)

    assert truth(vocab=["cat"]) == truth(vocab=["cat", "dog"], crowd=[False], area=[29 * 38]) == truth()
    for other in (truth(vocab=["dog"]), truth(crowd=[True]), truth(area=[5]), truth(fields={"track": [1]})):
        assert truth(vocab=["cat"]) != other and DetectionSet([other]) != DetectionSet([truth(vocab=["cat"])])
