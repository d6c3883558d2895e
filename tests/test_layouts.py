"""YOLO data sets, tables and folders of COCO files as people have them load to the boxes of their clean twin."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scenes import CLASSES, SCENES, Reader, assert_finds, coco_document, paint, save_turned, write_coco, write_scenes

from fastai_ensemble import DetectionDataLoaders, detection_learner, mean_ap
from fastai_ensemble.formats.jpeg import plain_jpeg_size

ALL = [*SCENES, ((90, 70), {})]
TRAIN, VALID = [0, 2, 4], [1, 3]


def truth_of(dls, ds_idx):
    return detection_learner(dls, Reader(), classes=["#na#", *CLASSES]).get_preds(ds_idx)[1]


def assert_holds(dls, train=TRAIN, valid=VALID):
    for ds_idx, scenes in enumerate((train, valid)):
        assert [file.stem for file in dls[ds_idx].items] == [f"scene{scene}" for scene in scenes]
        if scenes:
            assert_finds(truth_of(dls, ds_idx), [ALL[scene] for scene in scenes], tolerance=1e-3)


def yolo_lines(size, boxes, as_polygons=False):
    for name, box in boxes.items():
        x1, y1, x2, y2 = np.divide(box, size * 2)
        values = (
            [x1, y2, (x1 + x2) / 2, y1, x2, y2] if as_polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        )
        yield " ".join(map(str, [CLASSES.index(name), *values]))


def write_yolo(
    root, images="{split}/images", labels="{split}/labels", valid="valid", edit=lambda text: text, **options
):
    for split, scenes in (("train", TRAIN), (valid, VALID)):
        folders = [root / pattern.format(split=split) for pattern in (images, labels)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for scene in scenes:
            paint(*ALL[scene]).save(folders[0] / f"scene{scene}.png")
            text = edit("\n".join(yolo_lines(*ALL[scene], **options)))
            (folders[1] / f"scene{scene}.txt").write_bytes(text.encode())


LISTED = "names: [blue, green, red]\n"
BY_KIND = {"images": "images/{split}", "labels": "labels/{split}", "valid": "val"}
YAMLS = {
    "plain": ({}, f"train: train/images\nval: valid/images\nnc: 3\n{LISTED}"),
    "names by number": ({}, "train: train/images\nval: valid/images\nnames:\n  2: red\n  0: blue\n  1: green\n"),
    "Roboflow": ({}, f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{LISTED}"),
    "another machine's path": (BY_KIND, f"path: /home/a/data\ntrain: images/train\nval: images/val\ntest:\n{LISTED}"),
    "another machine's splits": ({}, f"train: C:\\d\\train\\images\nval: /content/d/valid/images/\n{LISTED}"),
    "a path to its own folder": (BY_KIND, f"path: ../datasets/set\ntrain: images/train\nval: images/val\n{LISTED}"),
    "valid for val": ({}, f"train: train\nvalid: valid\n{LISTED}"),
    "a folder spelled the other way": ({}, f"train: train/images\nval: val/images\n{LISTED}"),
    "lists of folders": ({}, f"train: [train/images]\nval:\n  - valid/images\n{LISTED}"),
    "labels beside images": ({"images": "{split}", "labels": "{split}"}, f"train: train\nval: valid\n{LISTED}"),
    "polygons": ({"as_polygons": True}, f"train: train/images\nval: valid/images\n{LISTED}"),
    "from Windows": (
        {"edit": lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" ", "\t")},
        f"\ufefftrain: train\\images\r\nval: valid\\images\r\n{LISTED}",
    ),
    "keypoints": (
        {"edit": lambda text: "\n".join(f"{line} 0.1 0.1 2 0.9 0.9 1" for line in text.splitlines())},
        f"train: train/images\nval: valid/images\nkpt_shape: [2, 3]\n{LISTED}",
    ),
    "a download script": ({}, f"train: train\nval: valid\n{LISTED}download: |\n  raise SystemExit\n"),
}


@pytest.mark.parametrize("name", YAMLS)
def test_a_yolo_data_set_keeps_its_split(tmp_path, name):
    write_yolo(tmp_path, **YAMLS[name][0])
    (tmp_path / "data.yaml").write_bytes(YAMLS[name][1].encode())
    for path in (tmp_path / "data.yaml", tmp_path):
        dls = DetectionDataLoaders.from_yolo(path, bs=2)
        assert list(dls.vocab) == ["#na#", *CLASSES] and len(dls.loaders) == 2
        assert_holds(dls)


def test_a_wrong_dot_dot_does_not_lead_to_a_neighbours_data(tmp_path):
    write_yolo(tmp_path, edit=lambda _: "0 0.5 0.5 0.1 0.1")
    write_yolo(tmp_path / "own")
    (tmp_path / "own/data.yaml").write_text(YAMLS["Roboflow"][1])
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path / "own"))
    (tmp_path / "configs").mkdir()  # Where it is right.
    (tmp_path / "configs/data.yaml").write_text(f"train: ../own/train/images\nval: ../own/valid/images\n{LISTED}")
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path / "configs/data.yaml"))


@pytest.mark.parametrize("names_file", ["classes.txt", "obj.names", "labels/train/classes.txt"])
def test_without_a_yaml_the_folders_tell_the_split(tmp_path, names_file):
    write_yolo(tmp_path, **BY_KIND)
    (tmp_path / "labels/train/scene4.txt").unlink()
    with pytest.raises(ValueError, match="names no classes"):
        DetectionDataLoaders.from_yolo(tmp_path)
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path, classes=CLASSES))
    (tmp_path / names_file).write_text("blue\r\ngreen\r\nred\r\n\r\n")
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path))


@pytest.mark.parametrize("config", ["data.yaml", "obj.data", None])
def test_splits_may_be_text_files(tmp_path, config):
    write_yolo(tmp_path, "obj", "obj")
    (tmp_path / "train.txt").write_text("".join(f"data/obj/scene{scene}.png\n" for scene in TRAIN))
    (tmp_path / "val.txt").write_text("".join(f"./obj/scene{scene}.png\n" for scene in VALID))
    (tmp_path / "obj.names").write_text("\n".join(CLASSES))
    texts = {
        "data.yaml": "train: train.txt\nval: val.txt\n",
        "obj.data": "classes = 3\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names\n",
    }
    if config:
        (tmp_path / config).write_text(texts[config])
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path / (config or "")))


def test_class_names_in_a_yaml_stay_text(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "data.yaml").write_text("train: train\nval: valid\nnames: [no, 007, 1.50]")
    assert list(DetectionDataLoaders.from_yolo(tmp_path).vocab) == ["#na#", "no", "007", "1.50"]


def test_a_test_split_is_a_third_loader_and_is_never_drawn_from(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "test/images").mkdir(parents=True)
    paint(*ALL[1]).save(tmp_path / "test/images/other.png")
    (tmp_path / "data.yaml").write_text(YAMLS["Roboflow"][1])
    assert len(DetectionDataLoaders.from_yolo(tmp_path).loaders) == 2  # It has no labels yet.
    (tmp_path / "test/labels").mkdir()
    shutil.copy(tmp_path / "valid/labels/scene1.txt", tmp_path / "test/labels/other.txt")
    dls = DetectionDataLoaders.from_yolo(tmp_path, valid_pct=0.6, seed=0)
    assert [len(one.dataset) for one in dls.loaders] == [2, 3, 1]
    assert mean_ap(*detection_learner(dls, Reader()).tta_wbf(ds_idx=2, views=2)).map == pytest.approx(1)
    assert dls[2].one_batch()[2].tolist() == [[1, 3]]


def test_a_split_that_validates_on_its_training_images_is_named(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "data.yaml").write_text(f"train: train\nval: train\n{LISTED}")
    with pytest.warns(UserWarning, match="validates on 3 images that it trains on"):
        DetectionDataLoaders.from_yolo(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "line 2 has the class 3, but there are 3 names"),
        ("0 50 50 10 10", "line 2.*no shares"),
        ("0 0.5 0.5 0.1", "line 2 has 4 numbers"),
        ("red 0.5 0.5 0.1 0.1", "line 2 must be numbers"),
        ("0 0,5 0,5 0,1 0,1", "line 2 must be numbers"),
        ("0.5 0.5 0.1 0.1 1", "line 2 must start with a class"),
        ("0 0.5 0.5 -0.1 0.1", "line 2.*inverted"),
        ("0 nan 0.5 0.1 0.1", "line 2.*NaN"),
        ("0 0.5 0.5 0.1 0.1 17", "line 2: 'score' is 17"),
        ("0 0.5 0.5 0.1 0.1 0.02", "raw predictions"),
    ],
)
def test_a_bad_label_is_refused_by_its_line(tmp_path, line, message):
    write_yolo(tmp_path)
    (tmp_path / "valid/labels/scene3.txt").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=message) as error:
        DetectionDataLoaders.from_yolo(tmp_path, classes=CLASSES)
    assert "scene3" in str(error.value)


def test_missing_splits_and_labels_are_refused(tmp_path):
    write_yolo(tmp_path, **BY_KIND)
    (tmp_path / "data.yaml").write_text(f"train: images/train\nval: gone/images\n{LISTED}download: https://x.invalid")
    with pytest.raises(FileNotFoundError, match=r"`val` is 'gone/images'.*never run"):
        DetectionDataLoaders.from_yolo(tmp_path)
    (tmp_path / "data.yaml").write_text(f"train: images/train\nval: images/val\nnc: 4\n{LISTED}")
    with pytest.raises(ValueError, match="`nc` is 4"):
        DetectionDataLoaders.from_yolo(tmp_path)
    shutil.rmtree(tmp_path / "labels/val")
    with pytest.raises(FileNotFoundError, match="no image of the valid split"):
        DetectionDataLoaders.from_yolo(tmp_path, classes=CLASSES)


def test_shares_are_of_the_upright_photo(tmp_path):
    save_turned(paint(*ALL[0]), tmp_path / "scene0.jpg", 6)
    (tmp_path / "scene0.txt").write_text("\n".join(yolo_lines(*ALL[0])))
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path, classes=CLASSES, valid_pct=1), [], [0])


def table_text(header, row, empty, delimiter=","):
    lines = [header] if header else []
    for scene, ((width, height), boxes) in enumerate(ALL):
        known = {"stem": f"scene{scene}", "W": width, "H": height, "split": "val" if scene in VALID else "train"}
        for name, (x1, y1, x2, y2) in boxes.items():
            values = {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "w": x2 - x1, "h": y2 - y1}
            values |= {"cx": (x1 + x2) / 2, "cy": (y1 + y2) / 2, "name": name, "id": CLASSES.index(name)}
            shares = {f"s{key}": value / (width if key[0] == "x" else height) for key, value in [*values.items()][:4]}
            lines.append(row.format(**known, **values, **shares))
        lines += [] if boxes else [empty.format(**known)]
    return "\n".join(lines).replace(",", delimiter) + "\n"


TENSORFLOW = (
    "filename,width,height,class,xmin,ymin,xmax,ymax",
    "{stem}.png,{W},{H},{name},{x1},{y1},{x2},{y2}",
    "{stem}.png,{W},{H},,,,,",
)
TABLES = {
    "TensorFlow": (table_text(*TENSORFLOW), {}),
    "from Excel": ("\ufeff" + table_text(*TENSORFLOW, ";").replace("\n", "\r\n") + ";;;;;;;\r\n", {}),
    "decimal commas": (
        table_text("file,x1,y1,x2,y2,label", "{stem},{x1}.0,{y1}.00,{x2},{y2},{name}", "{stem},,,,,", ";").replace(
            ".", ","
        ),
        {},
    ),
    "tabs": (table_text(*TENSORFLOW, "\t"), {}),
    "spaces after commas": (table_text(*TENSORFLOW, ", "), {}),
    "no header": (
        table_text("", "/old/{stem}.png,{x1},{y1},{x2},{y2},{name}", "{stem}.png,,,,,"),
        {"box_format": "xyxy"},
    ),
    "a list in one cell": (
        table_text("image_id,bbox,kind", '{stem},"[{x1}, {y1}, {w}, {h}]",{name}', "{stem},[],"),
        {"box_format": "xywh", "label_col": "kind"},
    ),
    "no finding": (
        table_text(
            "image_id,class_name,class_id,x_min,y_min,x_max,y_max",
            "{stem},{name},{id},{x1},{y1},{x2},{y2}",
            "{stem},No finding,14,,,,",
        ),
        {},
    ),
    "Open Images": (
        table_text("ImageID,LabelName,XMin,XMax,YMin,YMax", "{stem},{name},{sx1},{sx2},{sy1},{sy2}", "{stem},,,,,"),
        {},
    ),
    "shares": (
        table_text("image,class,x1,x2,y1,y2", "{stem},{name},{sx1},{sx2},{sy1},{sy2}", "{stem},,NaN,NaN,NaN,NaN"),
        {"normalized": True},
    ),
    "a corner and a size": (
        table_text("id,x,y,width,height,label", "{stem},{x1},{y1},{w},{h},{name}", "{stem},0,0,0,0,"),
        {},
    ),
    "a centre, and the image's size": (
        table_text(
            "path,x_center,y_center,bbox_width,bbox_height,width,height,category",
            "{stem},{cx},{cy},{w},{h},{W},{H},{name}",
            "{stem},,,,,{W},{H},",
        ),
        {},
    ),
    "names of its own": (
        table_text("a,b,c,d,e,f", "{y1},{x1},{y2},{x2},{stem},{name}", ",,,,{stem},"),
        {"fn_col": "e", "box_cols": ["a", "b", "c", "d"], "label_col": 5, "box_format": "yxyx"},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_loads_to_its_boxes(tmp_path, name):
    text, options = TABLES[name]
    write_scenes(tmp_path, ALL)
    (tmp_path / "boxes.csv").write_bytes(text.encode())
    dls = DetectionDataLoaders.from_csv(tmp_path / "boxes.csv", valid_pct=1, **options)
    assert list(dls.vocab) == ["#na#", *CLASSES]
    assert_holds(dls, [], range(5))
    if name not in ("from Excel", "decimal commas", "tabs", "spaces after commas"):
        table = pd.read_csv(io.StringIO(text), header=None if name == "no header" else 0)
        assert_holds(DetectionDataLoaders.from_df(table, tmp_path, valid_pct=1, **options), [], range(5))


def from_text(folder, text, **options):
    write_scenes(folder, ALL)
    (folder / "boxes.csv").write_text(text, "utf-8")
    return DetectionDataLoaders.from_csv(folder / "boxes.csv", **options)


def test_a_table_keeps_its_split(tmp_path):
    text = table_text(*(f"{line},{more}" for line, more in zip(TENSORFLOW, ["split", "{split}", "{split}"])))
    assert_holds(from_text(tmp_path, text))
    table = pd.read_csv(io.StringIO(text))
    table["held_out"] = table.pop("split") == "val"
    assert_holds(DetectionDataLoaders.from_df(table, tmp_path, valid_col="held_out"))
    table.loc[0, "held_out"] = True
    with pytest.raises(ValueError, match="another split"):
        DetectionDataLoaders.from_df(table, tmp_path, valid_col="held_out")


def test_a_table_without_classes_has_one_unless_a_column_may_be_them(tmp_path):
    header, row = "image_id,width,height,bbox,source", '{stem},{W},{H},"[{x1}, {y1}, {w}, {h}]",'
    dls = from_text(tmp_path, table_text(header, row + "farm", ""), box_format="xywh", valid_pct=1)
    assert list(dls.vocab) == ["#na#", "object"] and dls.valid_ds[2][1].tolist() == [[30, 50, 80, 80]]
    with pytest.raises(ValueError, match="label_col='source'"):
        from_text(tmp_path, table_text(header, row + "{name}", ""), box_format="xywh")
    with pytest.warns(UserWarning, match="label_col='source'"):
        from_text(tmp_path, table_text(header, row + "{split}", ""), box_format="xywh")


def test_names_that_look_like_numbers_or_gaps_stay_names(tmp_path):
    paint(*ALL[0]).save(tmp_path / "0012.png")
    paint(*ALL[0]).save(tmp_path / "1e3.png")
    text = "image_id,x1,y1,x2,y2,class\n0012,1,1,9,9,NA\n1e3,1,1,9,9,10\n1e3,1,1,9,9,9\n"
    dls = from_text(tmp_path, text, valid_pct=1)
    assert [file.name for file in dls.valid.items] == ["0012.png", "1e3.png"] and dls.vocab[1:] == ["9", "10", "NA"]
    table = pd.DataFrame({"image_id": [12, 12], "bbox": [np.array([1, 1, 8, 8]), None], "class": [3, None]})
    dls = DetectionDataLoaders.from_df(table, tmp_path, box_format="xywh", valid_pct=1)
    assert dls.valid.items == [tmp_path / "0012.png"] and dls.vocab[1:] == ["3"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLES["no header"][0], {}, "pass `box_format=`"),
        (TABLES["a list in one cell"][0], {}, "pass `box_format=`"),
        (TABLES["shares"][0], {}, "normalized=True"),
        (TABLES["TensorFlow"][0], {"box_format": "xywh"}, "are 'xyxy'"),
        (TABLES["TensorFlow"][0], {"label_col": "kind"}, "`label_col` is 'kind'"),
        (TABLES["TensorFlow"][0].replace("200,120", "100,60"), {}, "but it is 200×120"),
        (TABLES["names of its own"][0], {}, "pass `box_cols=`"),
        ("file,x,y,w,h\nscene0,0.5,0.5,0.1,0.1\n", {"normalized": True}, "pass `box_format=`"),
        ("ImageID,XMin,XMax,YMin,YMax\nscene0,1,20,1,20\n", {}, "normalized=False"),
        ("file,x1,y1,x2,y2,class\nscene0,1,1,9,9,a\nscene0,1,1,,9,a\n", {}, "row 3 has only a part"),
        ("file,x1,y1,x2,y2,class\nscene0,20,1,9,9,a\n", {}, "row 2.*inverted"),
        ("file,x1,y1,x2,y2,class\nscene0,1,1,9,9,\n", {}, "row 2 has no class"),
        ("file;x1;y1;x2;y2\nscene0;1;1;9;9\nscene0;1;1;1.024;9\n", {}, "row 3.*may group thousands"),
        ("file,x1,y1,x2,y2,class\n,1,1,9,9,a\n", {}, "row 2 has no image"),
        ('file,x1,y1,x2,y2,class\nscene0,1,1,"1,024",9,a\n', {}, "row 2: 'x2' is '1,024'"),
        ('file,bbox\nscene0,"[[1, 1, 9, 9], [2, 2, 9, 9]]"\n', {"box_format": "xyxy"}, "row 2.*four numbers"),
    ],
)
def test_an_unclear_table_is_refused_by_its_cause(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text, **options)


def test_roboflows_coco_folders_keep_their_splits_and_ids(tmp_path):
    for split, scenes in (("train", ALL), ("valid", ALL[1:3]), ("test", ALL[3:4])):
        (tmp_path / split).mkdir()
        document = coco_document(scenes)
        classes = [{**one, "supercategory": "shapes"} for one in document["categories"]]
        document["categories"] = [
            {"id": 0, "name": "shapes", "supercategory": "none"},
            *classes[:: 1 - 2 * (split == "test")],
        ]
        write_coco(tmp_path / split, scenes, document)[0].rename(tmp_path / split / "_annotations.coco.json")
    dls = DetectionDataLoaders.from_coco(tmp_path)
    assert list(dls.vocab) == ["#na#", *CLASSES]
    for ds_idx, scenes in enumerate((ALL, ALL[1:3], ALL[3:4])):
        assert_finds(truth_of(dls, ds_idx), scenes, tolerance=0)
    detection_learner(dls, Reader()).get_preds()[0].save(tmp_path / "found.json")
    found = {(one["image_id"], one["category_id"]) for one in json.loads((tmp_path / "found.json").read_text())}
    assert found == {(100, 10), (100, 30), (101, 20)}


def test_cocos_own_layout(tmp_path):
    (tmp_path / "annotations").mkdir()
    for split, scenes in (("train2017", ALL), ("val2017", ALL[1:3])):
        (tmp_path / split).mkdir()
        write_coco(tmp_path / split, scenes)[0].rename(tmp_path / f"annotations/instances_{split}.json")
        (tmp_path / f"annotations/captions_{split}.json").write_text("{}")
    assert_finds(truth_of(DetectionDataLoaders.from_coco(tmp_path), 1), ALL[1:3], tolerance=0)
    (tmp_path / "annotations/stuff_val2017.json").write_text("{}")
    with pytest.raises(ValueError, match=r"both .* for the valid split"):
        DetectionDataLoaders.from_coco(tmp_path)


@pytest.mark.parametrize("size", ["Infinity", '"wide"'])
def test_a_size_that_is_no_number_names_its_image(tmp_path, size):
    file, _ = write_coco(tmp_path)
    file.write_text(file.read_text().replace('"width": 110', f'"width": {size}'))
    with pytest.raises(ValueError, match="image 101"):
        DetectionDataLoaders.from_coco(file)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"comment": b"\xff\xc0" * 99, "icc_profile": b"x" * 3000}]
)
def test_the_quick_size_of_a_jpeg_is_pillows(tmp_path, mode, options):
    Image.new(mode, (1031, 257)).save(tmp_path / "plain.jpg", **options)
    assert plain_jpeg_size(tmp_path / "plain.jpg") == (1031, 257)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "plain.jpg").read_bytes()[:100])
    save_turned(Image.new(mode, (40, 20)), tmp_path / "turned.jpg", 6, in_xmp=bool(options))
    assert plain_jpeg_size(tmp_path / "cut.jpg") is None and plain_jpeg_size(tmp_path / "turned.jpg") is None


def test_spellings_of_a_class_are_one_if_they_look_alike_and_else_are_named(tmp_path):
    text = "file,x1,y1,x2,y2,class\n" + "".join(
        f"scene0,1,1,9,9,{name}\n" for name in ("é b", "e\u0301\xa0b", "a", "A")
    )
    assert from_text(tmp_path, text).vocab[1:] == ["A", "a", "é b"]
    with pytest.warns(UserWarning, match="'É b' and 'é b' are taken for two"):
        from_text(tmp_path, text + "scene0,1,1,9,9,É b")


def test_no_labelled_folder_is_left_out_unseen(tmp_path):
    write_yolo(tmp_path, "Images/{split}", "Labels/{split}", "dev")
    (tmp_path / "data.yaml").write_text(LISTED)
    (tmp_path / "Labels/dev/scene1.txt").rename(tmp_path / "Labels/dev/SCENE1.txt")
    (tmp_path / "Labels/dev/scene3.txt").rename(tmp_path / "Labels/dev/scene3.png.txt")
    assert_holds(DetectionDataLoaders.from_yolo(tmp_path))
    for kind in ("Images", "Labels"):
        shutil.copytree(tmp_path / kind / "dev", tmp_path / kind / "train_station")
    with pytest.raises(ValueError, match=r"train_station.*named for no split"):
        DetectionDataLoaders.from_yolo(tmp_path)
    shutil.rmtree(tmp_path / "Images/dev")  # The folders that are left may be classes.
    assert len(DetectionDataLoaders.from_yolo(tmp_path, valid_pct=1).valid.items) == 5


def test_what_is_missing_has_no_stand_in(tmp_path):
    write_yolo(tmp_path)
    shutil.copytree(tmp_path / "train", tmp_path / "own/train")
    (tmp_path / "own/data.yaml").write_text(YAMLS["Roboflow"][1])
    dls = DetectionDataLoaders.from_yolo(tmp_path / "own")
    assert len(dls.train.items) + len(dls.valid.items) == 3
    (tmp_path / "own/data.yaml").write_text(f"train: [train/images, extra/train/images]\n{LISTED}")
    with pytest.raises(FileNotFoundError, match="extra/train/images"):
        DetectionDataLoaders.from_yolo(tmp_path / "own")
    write_yolo(root := tmp_path / "other", **BY_KIND)
    shutil.copy(root / "images/train/scene0.png", root / "images/val")
    dls = DetectionDataLoaders.from_yolo(root / "labels", root / "images", CLASSES)
    assert [len(one) for one in truth_of(dls, 1)] == [0, 2, 1]


@pytest.mark.parametrize(("column", "words"), [("is_train", ("yes", "no")), ("dataset", ("trainval", "dev"))])
def test_a_split_column_is_read_or_refused(tmp_path, column, words):
    text = table_text(*(f"{line},{more}" for line, more in zip(TENSORFLOW, [column, "={split}", "={split}"])))
    assert_holds(from_text(tmp_path, text.replace("=train", words[0]).replace("=val", words[1])))
    with pytest.raises(ValueError, match="valid_col=False"):
        from_text(tmp_path, text.replace("=train", words[0]).replace("=val", "other"))


def test_names_go_before_ids_and_an_images_size_is_no_boxs(tmp_path):
    dls = from_text(tmp_path, "sep=,\nimage_id,image,x1,y1,x2,y2,class,name,,,,\n1,scene2.png,1,1,9,9,7,cat,,,,\n")
    assert dls.train.items == [tmp_path / "scene2.png"] and dls.vocab[1:] == ["cat"]
    with pytest.raises(ValueError, match="their image's width and height"):
        from_text(tmp_path, "file,width,height,xmin,ymin,bw,bh\nscene0,200,120,10,20,30,30\n")
    table = pd.DataFrame({"image": ["scene0"], "bbox": [{"x": 1, "y": 2, "w": 3, "h": 4}]}).set_index("image")
    with pytest.raises(ValueError, match="four numbers"):
        DetectionDataLoaders.from_df(table, tmp_path, box_format="xywh")


def test_a_coco_files_numbers_may_be_text_or_empty(tmp_path):
    document = coco_document()
    document["annotations"][0] |= {"area": "", "iscrowd": "0", "bbox": ["4", "10.0", 40, 30]}
    document["annotations"][1] |= {"area": "7", "iscrowd": ""}
    first = truth_of(DetectionDataLoaders.from_coco(*write_coco(tmp_path, document=document), valid_pct=1), 1)[0]
    assert first.fields["area"].tolist() == [1200, 7] and not first.crowd.any()
