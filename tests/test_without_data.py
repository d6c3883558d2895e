"""From a trained model and a folder of photos to boxes, with no labels and for any callable."""

import numpy as np
import pytest
import supervision
import torch
from detectors import FAMILIES, detr, efficientdet
from fastai.vision.all import load_learner
from scenes import CLASSES, VOCAB, Reader, assert_finds, coco_loaders, paint, read_rectangles, write_scenes
from torch import nn

from fastai_ensemble import detection_learner


def test_a_folder_gives_its_images_in_order_with_those_of_its_subfolders(tmp_path):
    files = write_scenes(tmp_path)
    (tmp_path / "z").mkdir()
    files[3] = files[3].rename(tmp_path / "z" / "LAST.PNG")
    for stray in ("notes.txt", "._scene0.png", "Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    learn = detection_learner(None, Reader(), classes=VOCAB)
    preds, targs = learn.tta_wbf(items=str(tmp_path), views=3)
    assert_finds(preds)
    assert preds.items == files and targs is None and preds.vocab == VOCAB
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="holds no image"):
        learn.tta_wbf(items=tmp_path / "empty")
    with pytest.raises(ValueError, match="is the folder"):
        learn.predict(tmp_path)


def test_a_learner_without_data_says_what_it_lacks():
    learn = detection_learner(None, detr())
    with pytest.raises(ValueError, match="`items=`"):
        learn.tta_wbf()
    with pytest.raises(ValueError, match="no training images"):
        learn.fit(1)
    with pytest.raises(ValueError, match="`classes=`"):
        detection_learner(None, FAMILIES["FCOS"]())
    with pytest.raises(TypeError, match="pass a module"):
        detection_learner(None, "yolo.pt")
    with pytest.raises(ValueError, match="`new_head` is for"):
        detection_learner(None, detr(), new_head=True)


@pytest.mark.parametrize("family", [*FAMILIES, "effdet"])
def test_it_predicts_as_a_learner_with_data_does_also_after_export(tmp_path, family):
    model, dls = {**FAMILIES, "effdet": efficientdet}[family](), coco_loaders(tmp_path)
    classes = None if hasattr(getattr(model, "config", None), "id2label") else ["__background__", *CLASSES]
    learn, file = detection_learner(None, model, classes, path=tmp_path), tmp_path / "scene1.png"
    assert len(found := learn.predict(file)) and found == detection_learner(dls, model).predict(file)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict(file) == found


def test_gaps_and_repeats_among_a_models_classes_are_no_classes():
    learn = detection_learner(None, detr(["N/A", "cat", "N/A", "dog", "cat"]))
    assert list(learn.dls.vocab) == ["#na#", "cat", "dog"]


def as_arrays(images):
    return [{key: values.numpy() for key, values in read_rectangles(image).items()} for image in images]


def as_supervision(images):
    found = as_arrays(images)
    return [supervision.Detections(one["boxes"], None, one["scores"], one["labels"]) for one in found]


def one_at_a_time(images):
    (image,) = images
    found = read_rectangles(image)
    return [np.column_stack([found["boxes"], found["scores"], found["labels"]])[None]]


@pytest.mark.parametrize("function", [as_arrays, as_supervision, one_at_a_time])
def test_any_function_predicts(tmp_path, function):
    assert_finds(detection_learner(coco_loaders(tmp_path), function).tta_wbf()[0])
    assert_finds(detection_learner(None, function, classes=VOCAB).tta_wbf(items=tmp_path)[0])


def test_a_function_of_one_size_gets_every_image_at_that_size(tmp_path):
    def function(images):
        assert images.shape[-2:] == (224, 256)
        return as_arrays(images)

    learn = detection_learner(coco_loaders(tmp_path), function, fixed_size=(256, 224))
    assert_finds(learn.tta_wbf(views=2)[0])
    with pytest.raises(ValueError, match="`fixed_size`"):
        detection_learner(learn.dls, function, fixed_size=(0, 4))


@pytest.mark.parametrize("family", ["Faster R-CNN", "RetinaNet", "FCOS", "SSD"])
def test_a_scripted_torchvision_detector_gives_the_boxes_of_the_plain_one(tmp_path, family):
    model, dls = FAMILIES[family]().eval(), coco_loaders(tmp_path)
    torch.jit._script.script(model).save(tmp_path / "model.pt")
    scripted, plain = (
        detection_learner(dls, one).tta_preds(views=3)[0]
        for one in (torch.jit._serialization.load(tmp_path / "model.pt"), model)
    )
    for mine, theirs in zip(scripted, plain):
        assert len(mine[1]) and mine[1].names[0] == theirs[1].names[0]
        np.testing.assert_allclose(mine[1].boxes[0], theirs[1].boxes[0], atol=0.01)


class Corner(nn.Module):
    def forward(self, images):
        return images.mean((1, 2, 3))[:, None, None] * 0 + torch.tensor([[4, 6, 20, 30, 0.5, 0]])


def test_a_program_from_torch_export_predicts():
    model = torch.export.export(Corner(), (torch.rand(1, 3, 64, 64),)).module()
    learn = detection_learner(None, model, classes=["spot"], fixed_size=64)
    preds, _ = learn.get_preds(items=[paint((128, 128), {})] * 2)
    assert preds[1].boxes.tolist() == [[8, 12, 40, 60]] and preds[1].names == ["spot"]


def test_a_trace_that_sees_only_its_first_image_gets_no_other(tmp_path):
    def traced(images):
        return as_arrays(torch.cat([images[:1], images[1:] * 0]))

    assert_finds(detection_learner(coco_loaders(tmp_path), traced).tta_wbf()[0])


class Named(nn.Module):
    """Gives supervision's boxes with names, and ids that count from 0."""

    def forward(self, images):
        found = as_supervision(images)
        for one in found:
            one.class_id, one.data["class_name"] = one.class_id - 1, np.array(VOCAB)[one.class_id]
        return found


@pytest.mark.parametrize("classes", [None, CLASSES])
def test_supervisions_boxes_may_be_of_other_classes_in_each_image(tmp_path, classes):
    dls = coco_loaders(tmp_path)
    assert_finds(detection_learner(dls, Named(), classes).get_preds()[0])
