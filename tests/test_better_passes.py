"""`views=n`, runner-up classes, views that a model cannot handle, and `tta_find`."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from detectors import detr
from PIL import Image, ImageDraw
from scenes import SCENES, Reader, assert_finds, coco_loaders
from test_tiles import Blobs

from fastai_ensemble import (
    DetectionDataLoaders,
    Detections,
    DetectionSet,
    MeanAP,
    ResizeShorter,
    SingleView,
    Views,
    WBFCallback,
    detection_learner,
    ensemble_preds,
    fuse,
    mean_ap,
)
from fastai_ensemble.views import as_views


@pytest.mark.parametrize("n", [*range(1, 12), 50])
def test_a_number_of_views_is_that_many_different_ones_from_the_plain_one(n):
    views = as_views(n)
    assert len(set(views)) == n and views[0] == SingleView() and all(0.8 <= view.scale <= 1.2 for view in views)
    assert as_views(json.loads(json.dumps([view.as_json() for view in views]))) == views


def test_a_number_of_views_goes_wherever_views_do(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path), Reader(), metrics=MeanAP("ap75"))
    assert [str(source.view) for source in learn.tta_preds(views=3)[0]] == ["×1", "×0.8 h-flip", "×1.2 h-flip"]
    assert_finds(learn.tta_wbf(views=np.int64(3))[0])
    assert learn.validate(cbs=WBFCallback(2))[1] == 1 and set(as_views(6)) == set(Views())
    assert [len(ensemble_preds([learn, learn], learn.dls.valid.items, own)[0]) for own in (2, [1, 4])] == [4, 5]
    for views, error in ((0, ValueError), (10**9, ValueError), (True, TypeError), (2.5, TypeError)):
        with pytest.raises(error, match="`views`"):
            learn.tta_wbf(views=views)


def test_a_softmaxs_runners_up_are_votes_but_no_part_of_plain_inference(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path, SCENES[:1], item_tfms=ResizeShorter(96)), detr())
    outputs = []
    learn.model.register_forward_hook(lambda _, __, output: outputs.append(output.logits[0].softmax(-1)[:, :-1]))
    (plain,), _ = learn.get_preds()
    source = learn.tta_preds(views=3)[0][0][0]
    assert plain.scores == pytest.approx(outputs[0].amax(1).sort(descending=True).values, abs=1e-6)
    assert source.scores == pytest.approx(outputs[0].flatten().sort(descending=True).values, abs=1e-6)


def squares(seed, n_images=12, sides=(24, 30), size=(200, 150)):
    """Scenes with a red square in some of their quarters."""
    rng, scenes = np.random.default_rng(seed), []
    for _ in range(n_images):
        corners = rng.permutation([(10, 10), (110, 10), (10, 85), (110, 85)])[: rng.integers(1, 5)] + rng.integers(
            20, size=2
        )
        scenes.append(
            (size, [(x, y, x + side, y + side) for (x, y), side in zip(corners.tolist(), rng.choice(sides, 4))])
        )
    return scenes


def learner_of(folder, scenes, model, label=lambda box: 1, **kwargs):
    files = [folder / f"{index}.png" for index in range(len(scenes))]
    for file, (size, boxes) in zip(files, scenes):
        image = Image.new("RGB", size)
        for x1, y1, x2, y2 in boxes:
            ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), "red")
        image.save(file)
    truths = [Detections(boxes, None, list(map(label, boxes)), size) for size, boxes in scenes]
    targs = DetectionSet(truths, files, ["#na#", "small", "large"])
    return detection_learner(DetectionDataLoaders.from_detections(targs, valid_pct=1, num_workers=0, **kwargs), model)


def by_size(box):
    return 1 + int(box[2] - box[0] > 27)


class NamesBySize(Blobs):
    def find(self, image):
        found = super().find(image)
        labels = torch.tensor([by_size(box) for box in found["boxes"]]).long()
        return found | {"labels": labels, "scores": 0.6 + 0.4 * torch.rand(len(labels))}


@pytest.mark.parametrize("views", [None, 3, 4, 5])
def test_classes_that_differ_by_size_alone_are_not_lost(tmp_path, views):
    torch.manual_seed(0)
    sources, targs = learner_of(tmp_path, squares(0, 30), NamesBySize(), by_size).tta_preds(views=views)
    preds = fuse(sources)
    assert mean_ap(preds, targs).ap75 == 1 and len(preds.columns.boxes) == len(targs.columns.boxes)
    assert preds[4] == fuse([source[4] for source in sources[::-1]])
    assert len(fuse([DetectionSet(one.to_torchvision()) for one in sources]).columns.boxes) > len(targs.columns.boxes)


def one_object(views, labels, scores):
    sources = [Detections([[30, 30, 70, 70]], [score], [label], (99, 99)) for label, score in zip(labels, scores)]
    for source, view in zip(sources, as_views(views)):
        source.view = view
    return fuse(sources)


def test_a_middle_size_is_kept_but_a_plain_view_that_is_wrong_is_corrected():
    assert one_object(3, [2, 1, 3], [0.9] * 3).labels.tolist() == [2]
    assert one_object(3, [2, 1, 1], [0.9] * 3).labels[0] == 1
    assert one_object(3, [2, 2, 1], [0.3, 0.1, 0.95]).labels[0] == 1


def test_boxes_that_a_rescaled_view_draws_too_large_are_mended():
    def source(side, view):
        centres = np.array([(x, y) for x in range(50, 1000, 100) for y in range(50, 1000, 100)])
        found = Detections(np.hstack([centres - side / 2, centres + side / 2]), [0.9] * 100, [1] * 100, (1000, 1000))
        found.view = view
        return found

    def side(sources):
        return np.ptp(fuse(sources).boxes[0, ::2].numpy())

    plain, smaller = source(40, SingleView()), [source(46, SingleView(flip, 0.8)) for flip in ("", "h")]
    assert side([plain, *smaller]) == pytest.approx(41, abs=0.4) and smaller[0].boxes[0, 0] == 27
    assert side([plain, source(46, SingleView("h")), source(46, SingleView("v"))]) > 44


class Shaky(Blobs):
    """Its boxes are off by chance, and far off in a rescaled image unless it `bears_scales`."""

    def __init__(self, noise=1.5, bears_scales=True):
        super().__init__()
        self.noise, self.bears_scales = noise, bears_scales

    def find(self, image):
        found = super().find(image)
        noise = self.noise if self.bears_scales or image.shape[1] == 150 else 5
        return found | {"boxes": found["boxes"] + noise * torch.randn(found["boxes"].shape).clamp(-1.8, 1.8)}


def test_find_spends_its_passes_and_gives_params_that_fit_in_json(tmp_path):
    torch.manual_seed(0)
    learn = learner_of(tmp_path, squares(0, 60), Shaky())
    plan = learn.tta_find(max_passes=4)
    params = json.loads(json.dumps(plan.params))
    assert params == plan.params and len(params["views"]) == 4 and plan.tried["passes"].max() == 4
    gain = mean_ap(*learn.tta_wbf(**params)).map - mean_ap(*learn.get_preds()).map
    assert gain > 0.05 and plan.gain == pytest.approx(gain, abs=0.06) and "out of fold" in repr(plan)
    ax = plt.gca()
    assert "seconds" in ax.get_xlabel() and ax.lines[1].get_ydata().tolist() == plan.table["gain"].tolist()
    assert plan.table["seconds"].is_monotonic_increasing and 0 < plan.seconds < 1


def test_find_leaves_out_views_that_harm_or_add_nothing(tmp_path):
    torch.manual_seed(0)
    learn = learner_of(tmp_path, squares(0, 60), Shaky(bears_scales=False))
    assert {view.scale for view in learn.tta_find(4, show_plot=False).views} == {1}
    learn.model = Blobs()
    plan = learn.tta_find(show_plot=False)
    assert (plan.views, plan.gain, plan.plain_score) == ([SingleView()], 0, 1) and not plt.get_fignums()


def test_find_tries_tiles_where_the_model_shrinks_the_images(tmp_path):
    learn = learner_of(tmp_path, squares(0, sides=[12]), Blobs(least_side=8), item_tfms=ResizeShorter(75))
    plan = learn.tta_find(5, show_plot=False)
    assert plan.plain_score == 0 and mean_ap(*learn.tta_wbf(**plan.params)).ap50 == 1
    assert sum(view.passes((200, 150)) for view in plan.views) <= 5


def test_find_refuses_what_it_cannot_score(tmp_path):
    learn = learner_of(tmp_path, squares(0), Blobs())
    for arguments, message in [
        ({"max_passes": 0}, "`max_passes` is 0"),
        ({"metric": "iou"}, "`metric` is 'iou'"),
        ({"max_images": 9}, "`max_images` is 9"),
        ({"dl": learn.dls.test_dl([tmp_path / "0.png"] * 10)}, "no labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn.tta_find(**arguments)
