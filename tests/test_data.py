"""Reading annotation files into loaders."""

import json
import shutil

import numpy as np
import pytest
import torch
from fastai.vision.all import RandomResizedCrop, Resize, aug_transforms, load_learner
from matplotlib.transforms import Affine2D
from oracles import pycocotools_stats
from PIL import Image
from scenes import (
    SCENES,
    VOCAB,
    Reader,
    assert_finds,
    coco_document,
    coco_loaders,
    paint,
    plain_learner,
    read_rectangles,
    results_of,
    write_coco,
    write_scenes,
    write_voc,
)

from fastai_ensemble import DetectionDataLoaders, MeanAP, ResizeShorter, detection_learner, mean_ap
from fastai_ensemble.learner.batches import batch_targets, label_table


def read(folder, document=None):
    return DetectionDataLoaders.from_coco(*write_coco(folder, document=document), valid_pct=1)


@pytest.mark.parametrize(
    "tfms",
    [
        {},
        {"item_tfms": ResizeShorter(64)},
        {"item_tfms": Resize(128, "squish")},
        {"item_tfms": [ResizeShorter(64), type("Crop", (Resize,), {"order": 3})(64, "squish")]},
        {"item_tfms": RandomResizedCrop(128, min_scale=0.5)},
        {"batch_tfms": aug_transforms(size=128, min_scale=0.5, max_rotate=0, max_warp=0, max_lighting=0)},
        {"batch_tfms": aug_transforms(max_rotate=0, max_warp=0, max_lighting=0, pad_mode="zeros"), "num_workers": 2},
    ],
)
def test_training_boxes_lie_on_their_objects(tmp_path, tfms):
    scenes = [*SCENES, ((90, 90), {}), ((90, 90), {})]
    options = {"valid_pct": 0, "bs": 2, "num_workers": 0, **tfms}
    dls = DetectionDataLoaders.from_coco(*write_coco(tmp_path, scenes), **options)
    assert list(dls.vocab) == VOCAB and len(dls.train_ds) == 6
    for images, boxes, labels in [*dls.train, *dls.train]:
        assert labels.dtype == torch.int64
        for image, target in zip(torch.Tensor(images), batch_targets(images, boxes, labels, label_table(VOCAB))):
            painted = read_rectangles(image)
            for box, label in zip(painted["boxes"], painted["labels"]):
                assert torch.allclose(target["boxes"][target["labels"] == label][0], box, atol=2)
    dls.show_batch()


def test_the_loaders_give_the_truth_that_a_run_does(tmp_path):
    dls = DetectionDataLoaders.from_coco(*write_coco(tmp_path), valid_pct=0.5, seed=3)
    for ds_idx in (0, 1):
        truth, (preds, targs) = dls.truth(ds_idx), plain_learner(dls).tta_wbf(ds_idx, views=1)
        assert truth == targs and truth.items == targs.items and mean_ap(preds, truth).ap50 > 0.999
    dls.truth()[0].boxes += 5
    assert dls.truth() == targs
    with pytest.raises(ValueError, match="there are 2 loaders"):
        dls.truth(2)
    with pytest.raises(ValueError, match="no labelled images"):
        dls.new_empty().truth()
    with pytest.raises(TypeError, match="no labels to score against"):
        mean_ap(preds, None)


def test_a_warning_points_at_the_users_line(tmp_path):
    dls = read(tmp_path)
    with pytest.warns(match="skipped 1 of 2 images") as caught:
        plain_learner(dls).tta_wbf(items=[dls.valid_ds.items[0], "gone.png"], errors="skip")
    assert caught[0].filename == __file__


def test_the_split_is_seeded_and_new_images_load(tmp_path):
    first, second = (DetectionDataLoaders.from_coco(*write_coco(tmp_path), valid_pct=0.5, seed=3) for _ in range(2))
    assert list(first.valid_ds.items) == list(second.valid_ds.items) and len(first.train) == 1
    assert first.test_dl(write_scenes(tmp_path)).one_batch()[0].shape == (4, 3, 190, 240)


def test_crowds_and_boxes_without_width_score_as_in_pycocotools(tmp_path):
    document = coco_document()
    document["annotations"][0] |= {"iscrowd": 1, "bbox": [0, 0, 100, 100]}
    document["annotations"][3] |= {"bbox": [13.5, 141.25, 27.0, 41.5], "area": 500.0}
    document["annotations"].append(document["annotations"][1] | {"id": 99, "bbox": [5, 5, 0, 10], "area": 0})
    dls = read(tmp_path, document)
    assert len(dls.valid_ds[0][1]) == 2  # The crowd is no object to train on.
    preds, targs = results_of(dls)
    preds.save(tmp_path / "found.json")
    expected, result = pycocotools_stats(tmp_path / "instances.json", tmp_path / "found.json"), mean_ap(preds, targs)
    assert [result.map, result.ap50, result.ap75, result.ap_small, result.ap_medium] == pytest.approx(expected[:5])
    assert detection_learner(dls, Reader(), metrics=MeanAP()).validate()[1] == pytest.approx(expected[0])


def test_a_second_annotation_file_is_matched_by_name(tmp_path):
    train, document = read(tmp_path), coco_document()
    document["categories"] = [{"id": 30, "name": "red"}, {"id": 10, "name": "dog"}, {"id": 20, "name": "green"}]
    valid = read(tmp_path, document).valid  # Its blue rectangles are dogs, which the model has never heard of.
    learn = detection_learner(train, Reader(), metrics=MeanAP())
    preds, targs = learn.tta_wbf(dl=valid)
    assert mean_ap(preds, targs).per_class == {"green": 1, "red": 1, "dog": 0}
    assert preds.vocab == [*VOCAB, "dog"] and preds.catalog.category_ids == [None, None, 20, 30, 10]
    assert learn.validate(dl=valid)[1] == pytest.approx(2 / 3)
    (target, *_) = batch_targets(*valid.one_batch(), label_table(VOCAB, list(valid.vocab)))
    assert [VOCAB[label] for label in target["labels"]] == ["red", "green"]


def test_new_images_keep_the_annotation_files_ids_also_after_export(tmp_path):
    learn, file = detection_learner(read(tmp_path), Reader(accepts=max)), tmp_path / "scene2.png"
    learn.export(tmp_path / "export.pkl")
    for own, image_id in ((learn, 102), (load_learner(tmp_path / "export.pkl"), "scene2")):
        own.tta_wbf(items=[file])[0].save(tmp_path / "found.json")
        (record,) = json.loads((tmp_path / "found.json").read_text())
        assert (record["image_id"], record["category_id"]) == (image_id, 20)
    assert_finds([learn.predict(Image.open(file))], SCENES[2:3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_files_as_people_save_them(tmp_path, encoding):
    write_scenes(tmp_path)
    (tmp_path / "größe").mkdir()
    (tmp_path / "scene0.png").rename(tmp_path / "größe" / "写真.png")
    document = coco_document()
    document["images"][0] = {"id": "first", "file_name": "größe\\写真.png"}
    document["categories"].append({"id": 0, "name": "red"})
    for record in document["annotations"]:
        record["image_id"] = "first" if record["image_id"] == 100 else str(record["image_id"])
        del record["area"], record["iscrowd"]
    text = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    _, targs = results_of(DetectionDataLoaders.from_coco(str(tmp_path / "a.json"), str(tmp_path), valid_pct=1))
    assert_finds(targs, tolerance=0)
    assert targs.catalog.image_ids[0] == "first" and targs.catalog.category_ids == [None, 10, 20, 30]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("P", "png"), ("CMYK", "jpg"), ("L", "png"), ("I;16", "png")]
)
def test_images_of_any_mode(tmp_path, mode, suffix):
    dls, image = read(tmp_path), paint(*SCENES[0])
    expected = image.convert("L").convert("RGB") if mode in ("L", "I;16") else image
    saved = Image.fromarray(np.array(image.convert("L"), np.uint16) * 257) if mode == "I;16" else image.convert(mode)
    saved.save(tmp_path / f"other.{suffix}", quality=100)
    (batch,) = dls.test_dl([tmp_path / f"other.{suffix}"]).one_batch()
    assert np.abs(batch[0].permute(1, 2, 0).numpy() * 255 - np.asarray(expected)).max() < 8


@pytest.mark.parametrize(
    ("section", "change", "error", "message"),
    [
        ("annotations", {"bbox": [1, 2, -3, 4]}, ValueError, r"annotations\[1\]: 'bbox' is \[1, 2, -3, 4\]"),
        ("annotations", {"bbox": [1, 2, 3]}, ValueError, r"annotations\[1\]: 'bbox'"),
        ("annotations", {"bbox": [float("nan"), 2, 3, 4]}, ValueError, "must be finite"),
        ("annotations", {"image_id": 7}, ValueError, "'image_id' is 7"),
        ("annotations", {"category_id": 7}, ValueError, "'category_id' is 7"),
        ("categories", {"name": None}, ValueError, "the category 20 has no name"),
        ("images", {"id": 100}, ValueError, r"images\[1\]: the id 100 stands twice"),
        ("images", {"file_name": "gone.png"}, FileNotFoundError, r"gone\.png"),
        ("images", {"file_name": "instances.json"}, OSError, r"cannot read the image .*instances\.json"),
        ("images", {"width": 220, "height": 380}, ValueError, r"scene1\.png is 220×380, but it is 110×190"),
    ],
)
def test_a_faulty_coco_file_names_the_record(tmp_path, section, change, error, message):
    document = coco_document()
    document[section][1] |= change
    with pytest.raises(error, match=message):
        read(tmp_path, document)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_files_as_people_save_them(tmp_path, encoding):
    scenes = [*SCENES, ((30, 40), {})]
    folders = write_voc(tmp_path, scenes, lambda text: text.replace("\n", "\r\n"), encoding)
    for found in results_of(DetectionDataLoaders.from_voc(*folders, valid_pct=1)):
        assert_finds(found, scenes, tolerance=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "not valid XML"),
        ("<xmin>4<", "<xmin>400<", "inverted"),
        ("ymin>", "top>", "no <bndbox/ymin>"),
    ],
)
def test_a_faulty_voc_file_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=rf"scene0\.xml: .*{message}"):
        DetectionDataLoaders.from_voc(*write_voc(tmp_path, SCENES, lambda text: text.replace(old, new)))


def test_vias_export_repeats_its_categories(tmp_path):
    document = coco_document()
    document["categories"] *= 3
    assert_finds(results_of(read(tmp_path, document))[1], tolerance=0)
    document["categories"].append({"id": 10, "name": "dog"})
    with pytest.raises(ValueError, match="the id 10 stands twice"):
        read(tmp_path, document)


@pytest.mark.parametrize(
    "folder", ["/data/upload/4/", "images\\1/", "C:\\Users\\me\\", "../", "./", "/data/local-files/?d="]
)
def test_stale_folders_in_file_names(tmp_path, folder):
    document = coco_document()
    for image in document["images"]:
        image["file_name"] = folder + image["file_name"].replace(".png", ".PNG")
    file, _ = write_coco(tmp_path, document=document)
    (tmp_path / "inner").mkdir()
    (tmp_path / "scene1.png").rename(tmp_path / "inner/scene1.png")
    for found in results_of(DetectionDataLoaders.from_coco(file, tmp_path, valid_pct=1)):
        assert_finds(found, tolerance=0)
    paint((110, 190), {}).save(tmp_path / "scene1.png")
    with pytest.raises(ValueError, match=r"may be inner.scene1\.png or scene1\.png"):
        DetectionDataLoaders.from_coco(file, tmp_path)


def test_stale_folders_tell_files_of_one_name_apart(tmp_path):
    document = coco_document()
    for image, file, camera in zip(document["images"], write_scenes(tmp_path), "abcd"):
        (tmp_path / camera).mkdir()
        file.rename(tmp_path / camera / "0.png")
        image["file_name"] = f"/upload/{camera}/0.png"
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert mean_ap(*results_of(DetectionDataLoaders.from_coco(tmp_path / "a.json", tmp_path, valid_pct=1))).map == 1


@pytest.mark.parametrize("degrees", [0, 30.5, 90, 200, -45])
def test_cvats_turned_boxes(tmp_path, degrees):
    x1, y1, x2, y2 = box = (80, 50, 140, 70)
    turned = Affine2D().rotate_deg_around(110, 60, degrees).transform([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    scenes, document = [((200, 120), {"blue": box})], coco_document([((200, 120), {"blue": box})])
    document["annotations"][0]["attributes"] = {"occluded": False, "rotation": degrees}
    attribute = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    folders = write_voc(tmp_path, scenes, lambda text: text.replace("</object>", attribute + "</object>"))
    for dls in (coco_loaders(tmp_path, scenes, document), DetectionDataLoaders.from_voc(*folders, valid_pct=1)):
        assert results_of(dls)[1][0].boxes[0].tolist() == pytest.approx([*turned.min(0), *turned.max(0)])


def test_voc_files_in_subfolders(tmp_path):
    write_voc(tmp_path)
    for index, folder in enumerate(["a", "b", "b/c", "d"]):
        for kind, suffix in (("xml", "xml"), ("images", "png")):
            (tmp_path / kind / folder).mkdir(parents=True)
            (tmp_path / f"scene{index}.{suffix}").rename(tmp_path / kind / folder / f"0.{suffix}")
    shutil.copytree(tmp_path / "xml/a", tmp_path / "xml/.ipynb_checkpoints")
    for found in results_of(DetectionDataLoaders.from_voc(tmp_path / "xml", tmp_path / "images", valid_pct=1)):
        assert_finds(found, tolerance=0)


@pytest.mark.parametrize(("encoding", "name"), [("GB2312", "红色"), ("Shift_JIS", "赤"), ("ISO-8859-1", "röd")])
def test_voc_files_in_their_declared_encoding(tmp_path, encoding, name):
    def edit(text):
        return f'<?xml version="1.0" encoding="{encoding}"?>' + text.replace("red", name).replace("ä", "a")

    assert name in DetectionDataLoaders.from_voc(*write_voc(tmp_path, SCENES, edit, encoding)).vocab
