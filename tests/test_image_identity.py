"""An image is its file, not its position: in saved results, loaded results and joined sets."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.vision.all import BBoxBlock, BBoxLblBlock, ColReader, DataBlock, DataLoaders, ImageBlock, IndexSplitter
from oracles import pycocotools_stats
from scenes import (
    CLASSES,
    SCENES,
    VOCAB,
    Reader,
    assert_finds,
    coco_document,
    coco_loaders,
    paint,
    plain_learner,
    results_of,
    save_turned,
    write_coco,
    write_scenes,
    write_voc,
)

from fastai_ensemble import DetectionDataLoaders, Detections, DetectionSet, Views, detection_learner, fuse, mean_ap

ALIKE = [((120, 120), {"blue": (10 + 20 * n, 10, 28 + 20 * n, 60)}) for n in range(5)]
"""Scenes of one size, so that nothing but the file tells them apart."""


def saved_records(preds, folder):
    preds.save(folder / "found.json")
    return json.loads((folder / "found.json").read_text())


def saved_ids(preds, folder):
    return list(dict.fromkeys((record["image_id"], record.get("file_name")) for record in saved_records(preds, folder)))


def write_results(folder, ids, scenes=ALIKE, **extras):
    records = [
        {"image_id": own, "category_id": "blue", "bbox": [x1, y1, x2 - x1, y2 - y1], "score": 0.9}
        | {key: values[image] for key, values in extras.items()}
        for image, (own, (_, boxes)) in enumerate(zip(ids, scenes))
        for x1, y1, x2, y2 in boxes.values()
    ]
    (folder / "theirs.json").write_text(json.dumps(records[::-1]))
    return folder / "theirs.json"


@pytest.mark.parametrize("seed", range(12))
def test_a_perfect_detector_scores_1_after_any_spelling_order_orientation_save_and_load(tmp_path, monkeypatch, seed):
    rng, folder, is_coco = np.random.default_rng(seed), tmp_path / "data", seed % 2
    folder.mkdir()
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    scenes = [*ALIKE, *SCENES]
    files = write_scenes(folder, scenes)

    def spelled(file):
        spellings = [
            file,
            Path("data") / file.name,
            f"./data/../link/{file.name}",
            str(file),
            tmp_path / "link" / file.name,
        ]
        return spellings[rng.integers(len(spellings))]

    places = write_coco(Path("data"), scenes) if is_coco else write_voc(Path("data"), scenes)
    for file, scene in zip(files, scenes):
        save_turned(paint(*scene), file, int(rng.integers(1, 9)))
    dls = (DetectionDataLoaders.from_coco if is_coco else DetectionDataLoaders.from_voc)(*places, valid_pct=1)
    learn = detection_learner(dls, Reader())
    _, targs = learn.get_preds()
    preds, other = (
        learn.tta_wbf(items=[spelled(file) for file in rng.permutation(files)], views=Views(scales=1))[0]
        for _ in range(2)
    )
    records = saved_records(preds, tmp_path)
    del records[0]["fastai_ensemble"]
    Path("bare.json").write_text(json.dumps(records))
    loaded = [
        DetectionSet.load("found.json"),
        *(DetectionSet.load(name, like=targs) for name in ("found.json", "bare.json")),
    ]
    for found in (preds, fuse([preds, other]), preds[4:] + preds[:4], *loaded):
        assert mean_ap(found, targs).map == 1
    if is_coco:
        assert pycocotools_stats(places[0], "found.json")[0] == pytest.approx(1)


def test_a_listed_image_has_its_id_and_any_other_its_stem(tmp_path):
    learn, test = detection_learner(coco_loaders(tmp_path), Reader()), tmp_path / "test"
    (test / "more").mkdir(parents=True)
    files = [test / name for name in ("new.png", "scene1.png", "101.png", "0102.png", "twin.png", "more/twin.png")]
    for file in files:
        paint(*SCENES[2]).save(file)
    preds, _ = learn.get_preds(items=[tmp_path / "scene3.png", *files, paint(*SCENES[2])])
    assert saved_ids(preds, tmp_path) == [
        (103, "scene3.png"),
        ("new", "new.png"),
        ("scene1", "scene1.png"),
        ("101.png", "101.png"),
        ("0102.png", "0102.png"),
        (files[4].as_posix(), "twin.png"),
        (files[5].as_posix(), "more/twin.png"),
        ("image 7", None),
    ]
    assert DetectionSet.load(tmp_path / "found.json") == preds


def test_positions_can_be_asked_for(tmp_path):
    preds, _ = results_of(coco_loaders(tmp_path, ALIKE))
    records = saved_records(DetectionSet(preds, image_ids=range(5)), tmp_path)
    assert [(one["image_id"], one["category_id"], one["file_name"]) for one in records] == [
        (n, 10, f"scene{n}.png") for n in range(5)
    ]


def test_two_annotation_files_that_share_ids(tmp_path):
    (tmp_path / "other").mkdir()
    document = coco_document(ALIKE[:2])
    document["images"][0]["id"] = document["annotations"][0]["image_id"] = 7
    train, valid = coco_loaders(tmp_path / "other", ALIKE[:2], document, valid_pct=0), coco_loaders(tmp_path)
    learn = detection_learner(DataLoaders(train.train, valid.valid), Reader())
    assert learn.get_preds(items=train.train_ds.items)[0].catalog.image_ids == [7, 101]
    preds, _ = learn.get_preds(items=[*train.train_ds.items, *valid.valid_ds.items])
    assert preds.catalog.image_ids == [7, "scene1", 100, 101, 102, 103]


def test_a_file_that_stands_twice_comes_back_twice(tmp_path):
    preds = results_of(coco_loaders(tmp_path))[0][[1, 0, 1]]
    assert [own for own, _ in saved_ids(preds, tmp_path)] == [101, 100]
    assert DetectionSet.load(tmp_path / "found.json") == preds


def test_the_rows_of_a_table_go_by_their_files(tmp_path):
    table = pd.DataFrame({"file": write_scenes(tmp_path, ALIKE), "boxes": [[*boxes.values()] for _, boxes in ALIKE]})
    getters = [ColReader("file"), lambda row: row["boxes"], lambda row: ["blue"]]
    block = DataBlock(
        (ImageBlock, BBoxBlock, BBoxLblBlock(CLASSES)), n_inp=1, getters=getters, splitter=IndexSplitter([3, 1])
    )
    preds, targs = plain_learner(block.dataloaders(table, bs=1)).tta_wbf(views=Views("", 1))
    assert saved_ids(preds, tmp_path) == [("scene3", "scene3.png"), ("scene1", "scene1.png")]
    assert DetectionSet.load(tmp_path / "found.json", like=targs[::-1]) == preds[::-1]


def numbered(folder, names):
    files = [file.rename(folder / f"{name}.png") for file, name in zip(write_scenes(folder, ALIKE), names)]
    return results_of(DetectionDataLoaders.from_voc(*write_voc(folder, ALIKE, files=files), valid_pct=1))[1]


@pytest.mark.parametrize("spell", [int, str, lambda name: f"{name}.png", lambda name: f"C:\\data\\{name}.png"])
def test_results_that_go_by_stems_are_matched_by_name(tmp_path, spell):
    names = ["001", "002", "003", "004", "005"]
    targs = numbered(tmp_path, names)
    for n_found in (4, 5):  # With four, they would pass for positions.
        found = DetectionSet.load(write_results(tmp_path, map(spell, names[:n_found])), like=targs)
        assert [one.boxes.tolist() for one in found[:n_found]] == [one.boxes.tolist() for one in targs[:n_found]]


def test_ids_that_could_be_read_two_ways_or_in_none_are_refused(tmp_path):
    targs = numbered(tmp_path, "12345")
    with pytest.raises(ValueError, match=r"image_id 0,.*'position'"):
        DetectionSet.load(write_results(tmp_path, range(5)), like=targs)
    assert mean_ap(DetectionSet.load(tmp_path / "theirs.json", like=targs, by="position"), targs).map == 1
    ids = [2, 3, 4, 5, 1]
    targs = DetectionSet(targs, targs.items, image_ids=ids)
    for by, own in {"id": ids, "file": range(1, 6)}.items():
        with pytest.raises(ValueError, match="all fit both ways"):
            DetectionSet.load(write_results(tmp_path, own), like=targs)
        assert mean_ap(DetectionSet.load(tmp_path / "theirs.json", like=targs, by=by), targs).map == 1
    named = write_results(tmp_path, range(1, 6), file_name=[file.name for file in targs.items])
    assert mean_ap(DetectionSet.load(named, like=targs), targs).map == 1


def test_scored_boxes_in_a_whole_coco_document(tmp_path):
    preds, targs = results_of(coco_loaders(tmp_path))
    with pytest.raises(ValueError, match=r"no scored boxes.*from_coco"):
        DetectionSet.load(tmp_path / "instances.json")
    document = coco_document([*SCENES[:3], (SCENES[3][0], {})])
    for image in document["images"]:  # Numbered as another export would number them.
        image["id"] = 203 - image["id"]
    for category in document["categories"]:
        category["id"] = 40 - category["id"]
    for record in document["annotations"]:
        record |= {"score": 0.9, "image_id": 203 - record["image_id"], "category_id": 40 - record["category_id"]}
    (tmp_path / "scored.json").write_text(json.dumps(document))
    assert_finds(DetectionSet.load(tmp_path / "scored.json", like=targs)[:3], SCENES[:3], 0)
    alone = DetectionSet.load(tmp_path / "scored.json")
    assert (
        alone.vocab == VOCAB and mean_ap(alone, targs).map == mean_ap(preds[:3] + preds[3:].as_truth(1), targs).map < 1
    )


def test_files_of_one_name_are_one_image_only_if_they_are_copies(tmp_path):
    for name, scenes in {"valid": ALIKE, "test": ALIKE[::-1]}.items():
        (tmp_path / name).mkdir()
        write_scenes(tmp_path / name, scenes)
    shutil.copytree(tmp_path / "valid", tmp_path / "copy")
    learn = detection_learner(coco_loaders(tmp_path / "valid", ALIKE), Reader())
    _, targs = learn.get_preds()
    copied, other = (learn.get_preds(items=sorted((tmp_path / name).glob("*.png")))[0] for name in ("copy", "test"))
    with pytest.raises(ValueError, match="share only their name"):
        mean_ap(other, targs)
    assert mean_ap(copied, targs).map == 1
    shutil.rmtree(tmp_path / "copy")
    assert mean_ap(copied[::-1], targs).map == 1


def test_folders_tell_files_of_one_name_apart(tmp_path):
    def made_in(folder, order, scores):
        found = [Detections([ALIKE[n][1]["blue"]], scores, [0]) for n in order]
        return DetectionSet(found, [f"{folder}/camera{n}/0.png" for n in order], ["red"])

    targs = made_in("/here", range(5), None)
    made_in("D:\\there", [3, 1, 0, 4, 2], [1]).save(tmp_path / "found.json")
    assert mean_ap(DetectionSet.load(tmp_path / "found.json"), targs).map == 1
    assert mean_ap(DetectionSet.load(tmp_path / "found.json", like=targs[1:3]), targs[1:3]).map == 1
    with pytest.raises(ValueError, match="different images"):
        mean_ap(made_in("there", [0, 1], [1]), targs[1:3])


def test_joined_sets_keep_their_files_and_their_names(tmp_path):
    box = [[0, 0, 9, 9]]
    cats = DetectionSet([Detections(box, [1], [1])], ["a.png"], ["#na#", "cat"], image_ids=[1], category_ids=[None, 5])
    dogs = DetectionSet(
        [Detections(box, [1], [0])] * 2, ["b.png", "c.png"], ["dog", "Cat"], image_ids=[1, 2], category_ids=[6, 7]
    )
    both = cats + dogs
    assert [one.names for one in both] == [["cat"], ["dog"], ["dog"]] and both.catalog.category_ids == [None, 5, 6]
    assert saved_ids(both, tmp_path) == [(1, "a.png"), ("b", "b.png"), (2, "c.png")]
    with pytest.raises(ValueError, match="only one of the sets has a vocab"):
        cats + DetectionSet([Detections(box, [1], [0])])


def test_version_1_went_by_position(tmp_path):
    (tmp_path / "old.json").write_text(
        '[{"image_id":1,"category_id":1,"bbox":[1,2,3,4],"score":0.5,"fastai_ensemble":{"version":1,'
        '"sizes":[null,null],"items":["1.jpg","0.jpg"],"image_ids":null,"vocab":["#na#","cat"],'
        '"category_ids":null,"known_labels":null,"has_raw_ids":false,"regions":null}}]'
    )
    loaded = DetectionSet.load(tmp_path / "old.json")
    assert [len(one) for one in loaded] == [0, 1] and saved_ids(loaded, tmp_path) == [("0", "0.jpg")]
    assert saved_records(loaded, tmp_path)[0]["fastai_ensemble"]["version"] == 2


@pytest.mark.parametrize("name", ["sub.xlsx", "preds.PKL", "preds.json.gz", "labels.txt", "preds.jsonl"])
def test_save_writes_no_format_that_the_suffix_denies(tmp_path, name):
    preds = DetectionSet([Detections([[0, 0, 9, 9]], [1], [0])])
    with pytest.raises(ValueError, match="`save` writes JSON"):
        preds.save(tmp_path / name)
    assert not os.listdir(tmp_path)
    for other in ("preds.JSON", "preds", "preds_0.5"):
        preds.save(tmp_path / other)
        assert DetectionSet.load(tmp_path / other) == preds
    preds.save(tmp_path / "sub.csv")
    assert (tmp_path / "sub.csv").read_text().startswith("file_name,")
    (tmp_path / "preds.JSON").replace(tmp_path / "sub.csv")  # As 0.1.0 wrote it.
    assert DetectionSet.load(tmp_path / "sub.csv") == preds


def test_a_set_of_ids_alone_meets_one_of_files_by_their_stems(tmp_path):
    targs = numbered(tmp_path, [10, 11, 7, 8, 9])
    write_results(tmp_path, [10, 11, 7, 8, 9], category_id=[1] * 5)
    assert mean_ap(DetectionSet.load(tmp_path / "theirs.json"), targs).map == 1
    with pytest.raises(ValueError, match="different images"):
        mean_ap(DetectionSet.load(write_results(tmp_path, range(5), category_id=[1] * 5)), targs)


def test_results_for_other_files_or_sizes_are_refused(tmp_path):
    _, targs = results_of(coco_loaders(tmp_path, ALIKE))
    (tmp_path / "test").mkdir()
    others = [str(file) for file in write_scenes(tmp_path / "test", ALIKE[::-1])]
    with pytest.raises(ValueError, match="share only their name"):
        DetectionSet.load(write_results(tmp_path, range(5), file_name=others), like=targs)
    document = coco_document(ALIKE)
    document["images"][1]["width"], document["annotations"] = (
        240,
        [one | {"score": 1} for one in document["annotations"]],
    )
    (tmp_path / "scored.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="image 101 is 240×120"):
        DetectionSet.load(tmp_path / "scored.json", like=targs)


def test_categories_have_the_ids_of_the_file_that_lists_the_images(tmp_path):
    (tmp_path / "train").mkdir()
    document = coco_document()
    for record, key in [
        *((one, "id") for one in document["categories"]),
        *((one, "category_id") for one in document["annotations"]),
    ]:
        record[key] = 40 - record[key]
    train, valid = coco_loaders(tmp_path / "train", document=document, valid_pct=0), coco_loaders(tmp_path)
    learn = detection_learner(DataLoaders(train.train, valid.valid), Reader())
    learn.get_preds(items=train.train_ds.items)[0].save(tmp_path / "found.json")
    assert pycocotools_stats(tmp_path / "train/instances.json", tmp_path / "found.json")[0] == pytest.approx(1)
