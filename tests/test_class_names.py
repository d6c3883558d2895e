"""A class is its name: no label is shifted or dropped unseen."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from detectors import detr, efficientdet, faster_rcnn, fcos, retinanet, ssd
from fastai.vision.all import L, PILImage, TensorBBox, Transform, load_learner
from PIL import Image, ImageOps
from scenes import (
    CLASSES,
    SCENES,
    VOCAB,
    Reader,
    assert_finds,
    block_dls,
    coco_document,
    coco_loaders,
    paint,
    plain_learner,
    results_of,
    write_voc,
)
from transformers import DetrImageProcessor

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    DetectionSet,
    MeanAP,
    ResizeShorter,
    detection_learner,
    mean_ap,
)


class Rows(Reader):
    """A perfect detector with YOLO's `[B, N, 6]` output, whose classes are `order` and count from 0."""

    def __init__(self, order=CLASSES):
        super().__init__()
        self.order = list(order)

    def forward(self, images):
        rows = torch.zeros(len(images), 5, 6)
        for own, found in zip(rows, super().forward(images)):
            classes = torch.tensor([self.order.index(VOCAB[label]) for label in found["labels"]])
            own[: len(classes)] = torch.column_stack([found["boxes"], found["scores"], classes])
        return rows


@pytest.mark.parametrize("seed", range(6))
def test_a_perfect_detector_scores_1_however_the_classes_are_ordered_and_spelled(tmp_path, seed):
    rng, document = np.random.default_rng(seed), coco_document()
    rng.shuffle(document["categories"])
    model = Rows(rng.permutation([*CLASSES, "cat", "dog"]).tolist())
    names = [{"red": "RED", "green": "verde"}.get(name, name) for name in model.order]
    model.names = dict(enumerate(names)) if seed % 2 else names
    learn = detection_learner(
        coco_loaders(tmp_path, document=document), model, classes={"verde": "green"}, metrics=MeanAP()
    )
    assert learn.validate()[1] == mean_ap(*learn.tta_wbf()).ap75 == 1


@pytest.mark.parametrize("make", [detection_learner, plain_learner])
def test_classes_from_0_need_names(tmp_path, make):
    dls, model = coco_loaders(tmp_path), Rows()
    with pytest.raises(ValueError, match=r"label 0.*classes="):
        make(dls, model).tta_wbf()
    for classes in (dls.vocab[1:], dict(enumerate(CLASSES))):
        assert_finds(detection_learner(dls, model, classes=classes).get_preds()[0])
    model.names = CLASSES
    assert_finds(make(dls, model).tta_wbf()[0])


def test_a_decode_that_forgets_the_background_is_refused(tmp_path):
    def decode(output, images):
        return [Detections(one["boxes"], one["scores"], one["labels"] - 1) for one in output]

    with pytest.raises(ValueError, match="`decode` has a scored box of label 0"):
        plain_learner(coco_loaders(tmp_path)).tta_wbf(decode=decode)
    assert_finds(detection_learner(coco_loaders(tmp_path), Reader(), CLASSES, decode).get_preds()[0])


class Wrapper(torch.nn.Module):
    def __init__(self, inner, shift):
        super().__init__()
        self.inner, self.shift = inner, shift

    def forward(self, images):
        records = self.inner(images)
        for record in records:
            record["labels"] += self.shift
        return [{key: values[:50] for key, values in record.items()} for record in records]


@pytest.mark.parametrize(("n_classes", "shift"), [(3, 0), (3, 1), (4, 0)])
@pytest.mark.parametrize("favoured", [0, 1])
@pytest.mark.parametrize("build", [retinanet, fcos])
def test_a_wrapper_gives_the_bare_models_classes(tmp_path, build, favoured, n_classes, shift):
    dls, model, image = coco_loaders(tmp_path), build(n_classes), paint(*SCENES[0])
    model.head.classification_head.cls_logits.bias.data[[favoured, 2]] += 1
    bare, wrapped = (detection_learner(dls, one).predict(image) for one in (model, Wrapper(model, shift)))
    assert len(wrapped) and wrapped == bare[: len(wrapped)]


class Trainable(Wrapper):
    def forward(self, images, targets=None):
        if targets is None:
            return super().forward(images)
        return self.inner(images, targets=[one | {"labels": one["labels"] - self.shift} for one in targets])


@pytest.mark.parametrize(("n_classes", "shift"), [(3, 0), (3, 1), (4, 0)])
def test_a_wrapper_trains_the_bare_models_classes(tmp_path, n_classes, shift):
    dls, model = coco_loaders(tmp_path), retinanet(n_classes)
    assert detection_learner(dls, Trainable(model, shift)).validate() == detection_learner(dls, model).validate()


class Renumbering(Wrapper):
    def forward(self, images):
        records = [one | {"labels": torch.tensor(self.shift)[one["labels"]]} for one in self.inner(images)]
        return [{key: values[one["labels"] > 0] for key, values in one.items()} for one in records]


@pytest.mark.parametrize("labels", [[3, 1, 2], [1, 1, 1], [0, 1, 2, 3, 0, 0, 0]])
def test_a_wrappers_own_labels_stay_even_where_they_equal_the_detectors(tmp_path, labels):
    model = retinanet(len(labels))
    model.score_thresh, model.head.classification_head.cls_logits.bias.data[1] = 0.3, 3
    assert set(
        detection_learner(coco_loaders(tmp_path), Renumbering(model, labels)).predict(paint(*SCENES[0])).names
    ) == {"blue"}


def test_a_wrapper_that_hands_on_another_heads_labels_is_refused(tmp_path):
    model = retinanet(9)
    model.head.classification_head.cls_logits.bias.data[1] += 9
    with pytest.raises(ValueError, match="9 classes without names"):
        detection_learner(coco_loaders(tmp_path), Wrapper(model, 0)).get_preds()


def test_unmatched_classes_are_named_and_can_be_mapped(tmp_path):
    document, model = coco_document(), detr(["N/A", "cat", "blue", "green", "tv"])
    document["categories"][2]["name"] = "tvmonitor"
    model.class_labels_classifier.bias.data[4] += 9
    dls = coco_loaders(tmp_path, document=document, item_tfms=ResizeShorter(64))
    with pytest.warns(match=r"no output for the classes 'tvmonitor'.*classes=\{'tv': 'tvmonitor'\}"):
        detection_learner(dls, model)
    with pytest.warns(match="'tvmonitor'"):
        plain_learner(dls, model).tta_wbf()
    assert set(detection_learner(dls, model, classes={"tv": "tvmonitor"}).get_preds()[0][0].names) == {"tvmonitor"}
    with pytest.raises(ValueError, match="renames 'tvmonitor', but the model's classes are"):
        detection_learner(dls, model, classes={"tvmonitor": "tv"})


def test_another_loaders_unknown_classes_are_named(tmp_path):
    learn, document = detection_learner(coco_loaders(tmp_path), Reader()), coco_document()
    document["categories"][0]["name"] = "navy"
    with pytest.warns(match="vocab lacks the classes 'navy'"):
        learn.get_preds(dl=coco_loaders(tmp_path, document=document).valid)


@pytest.mark.parametrize("build", [lambda: faster_rcnn(4), lambda: detr(5), lambda: efficientdet(7)])
def test_names_that_would_be_shifted_are_refused(tmp_path, build):
    with pytest.raises(ValueError, match="`classes` has 3 names, but the model's head has"):
        detection_learner(coco_loaders(tmp_path), build(), classes=CLASSES)


def test_effdets_classes_are_named_with_or_without_the_background(tmp_path):
    dls, model, image = coco_loaders(tmp_path), efficientdet(), paint(*SCENES[0])
    first, *others = (detection_learner(dls, model, classes=names).predict(image) for names in (None, CLASSES, VOCAB))
    assert len(first) and others == [first] * 2


def test_a_set_is_renamed():
    found = DetectionSet([Detections([[0, 0, 1, 1]], [1], [0])], vocab=["tv"])
    with pytest.raises(ValueError, match=r"lacks 'tv'.*rename="):
        found.with_vocab(["cat", "tvmonitor"])
    assert found.with_vocab(["cat", "tvmonitor"], rename={"tv": "tvmonitor"})[0].names == ["tvmonitor"]


def test_another_frameworks_categories(tmp_path):
    preds, targs = results_of(DetectionDataLoaders.from_voc(*write_voc(tmp_path), valid_pct=1))

    def load(category_of, **kwargs):
        rows = [(file, name, box) for file, (_, boxes) in zip(targs.items, SCENES) for name, box in boxes.items()]
        records = [
            {"image_id": file.stem, "category_id": category_of(name), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": 0.9}
            for file, name, (x1, y1, x2, y2) in rows
        ]
        (tmp_path / "theirs.json").write_text(json.dumps(records))
        return DetectionSet.load(tmp_path / "theirs.json", like=targs, **kwargs)

    with pytest.raises(ValueError, match=r"category_id 0, which is no class.*classes="):
        load(CLASSES.index)
    for found in (load(CLASSES[::-1].index, classes=CLASSES[::-1]), load(VOCAB.index), load(str.upper)):
        assert mean_ap(found, targs).map == 1 and found.vocab == preds.vocab


class CropAndSwap(Transform):
    order = 0

    def __init__(self, channels):
        self.channels = channels

    def encodes(self, image: Image.Image):
        return PILImage.create(np.array(image)[8:-8, 8:-8, self.channels])

    def encodes(self, boxes: TensorBBox):  # noqa: F811
        return boxes - 8


def test_a_transform_that_crops_and_recolours_is_refused(tmp_path):
    with pytest.raises(ValueError, match="CropAndSwap both crops and changes"):
        plain_learner(block_dls(tmp_path, bs=1, item_tfms=CropAndSwap([2, 1, 0]))).tta_wbf()
    assert_finds(plain_learner(block_dls(tmp_path, bs=1, item_tfms=CropAndSwap([0, 1, 2]))).tta_wbf()[0])


def test_a_transform_that_crops_and_stretches_the_contrast_is_refused(tmp_path):
    class CropAndStretch(CropAndSwap):
        def encodes(self, image: Image.Image):
            return PILImage(ImageOps.autocontrast(image.crop((8, 8, image.width - 8, image.height - 8))))

    with pytest.raises(ValueError, match="both crops and changes"):
        plain_learner(block_dls(tmp_path, bs=1, item_tfms=CropAndStretch(None))).tta_wbf()


ORDER = ["person", "red", "green", "blue"]


class Fainter(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images) * torch.tensor([1, 1, 1, 1, 0.5, 1])


@pytest.mark.parametrize("wrap", [torch.nn.Sequential, Fainter, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("kind", [list, L, np.array, lambda names: pd.Series(names)[::-1]])
def test_names_are_found_in_any_container_and_through_a_wrapper(tmp_path, kind, wrap):
    model = Rows(ORDER)
    model.names = kind(ORDER)
    with torch.compiler.set_stance("force_eager"):
        assert_finds(detection_learner(coco_loaders(tmp_path), wrap(model)).get_preds()[0])


def test_detections_with_a_vocab_are_matched_by_name(tmp_path):
    def decode(output, images):
        kept = [rows[rows[:, 4] > 0] for rows in output]
        return [Detections(rows[:, :4], rows[:, 4], rows[:, 5], vocab=ORDER) for rows in kept]

    assert_finds(plain_learner(coco_loaders(tmp_path), Rows(ORDER)).tta_wbf(decode=decode)[0])


def test_a_processors_own_post_processing_keeps_the_names(tmp_path):
    def decode(output, images):
        return DetrImageProcessor().post_process_object_detection(output, 0, [images.shape[2:]] * len(images))

    dls, model, image = (
        coco_loaders(tmp_path, item_tfms=ResizeShorter(64)),
        detr(["blue", "red", "green"]),
        paint(*SCENES[0]),
    )
    model.class_labels_classifier.bias.data[1] += 9
    assert set(detection_learner(dls, model, decode=decode).predict(image).names) == {"red"}


@pytest.mark.parametrize("build", [faster_rcnn, ssd])
def test_no_class_takes_the_backgrounds_place(tmp_path, build):
    with pytest.raises(ValueError, match="starts with 'blue', but class 0"):
        detection_learner(coco_loaders(tmp_path), build(3), classes=CLASSES)


def test_other_loaders_do_not_renumber_a_head(tmp_path):
    learn, document = detection_learner(coco_loaders(tmp_path), Reader(), metrics=MeanAP()), coco_document()
    document["categories"].reverse()
    learn.dls = coco_loaders(tmp_path, document=document)
    assert learn.validate()[1] == mean_ap(*learn.get_preds()).map == 1


def test_classes_by_index_rename_some_and_a_set_has_no_order(tmp_path):
    model = Rows(ORDER)
    model.names = ["2", "red", "0", "blue"]
    assert_finds(detection_learner(coco_loaders(tmp_path), model, classes={2: "green"}).get_preds()[0])
    with pytest.raises(TypeError, match="`classes` is"):
        detection_learner(coco_loaders(tmp_path), model, classes=set(CLASSES))


def test_labels_without_a_vocab_are_not_taken_for_the_background(tmp_path):
    preds, targs = results_of(coco_loaders(tmp_path))
    from_0 = DetectionSet(Detections(one.boxes, one.scores, one.labels - 1) for one in preds)
    with pytest.raises(ValueError, match="boxes of label 0"):
        mean_ap(from_0, targs)
    from_0.save(tmp_path / "found.json")
    assert (
        mean_ap(DetectionSet.load(tmp_path / "found.json", like=targs, by="position", classes=CLASSES), targs).map == 1
    )
    some = DetectionSet.load(tmp_path / "found.json", like=targs, by="position", classes=[None, "green", "red"])
    assert mean_ap(some, targs).per_class == {"blue": 0, "green": 1, "red": 1}


def test_a_learner_of_0_1_0_keeps_its_labels(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path), Reader(accepts=max))
    learn.model.names, learn.detector_settings = CLASSES, type(learn.detector_settings)()
    learn.export(tmp_path / "export.pkl")
    assert_finds([load_learner(tmp_path / "export.pkl").predict(paint(*SCENES[0]))], SCENES[:1])
