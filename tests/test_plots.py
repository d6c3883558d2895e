"""The pictures of detections draw what they are given, and names stay text."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from crowds import random_sets
from fastai.vision.all import Resize, aug_transforms
from scenes import SCENES, Reader, block_dls, coco_loaders, paint, plain_learner

from fastai_ensemble import (
    Detections,
    DetectionSet,
    Views,
    detection_learner,
    fuse,
    mean_ap,
    plot_pr_curves,
    show_before_after,
    show_fusion,
    show_members,
)


def drawn_boxes(ax):
    ax.figure.canvas.draw()  # The name with `$` would fail to parse as mathematics.
    corners = [path.vertices for collection in ax.collections for path in collection.get_paths()]
    return sorted([*points.min(0), *points.max(0)] for points in corners)


def boxes_of(*detections):
    return sorted(box for one in detections for box in one.boxes.tolist())


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_detections_are_drawn_with_names_and_scores():
    (preds, *_), targs = random_sets()
    found = preds[0][preds[0].scores >= 0.5]
    ax = preds[0].show(truth=targs[0], min_score=0.5)
    assert drawn_boxes(ax) == boxes_of(found, targs[0])
    assert {text.get_text() for text in ax.texts} == {
        f"{name} {score:.2f}" for name, score in zip(found.names, found.scores)
    }


def test_a_crowd_gets_a_legend_in_place_of_names():
    crowd = Detections(*random_sets()[0][0].columns[:3], vocab=["#na#", "cost $5^{ or $6", "_<b>"])
    ax = crowd.show(np.zeros((100, 100), np.uint8))
    assert drawn_boxes(ax) and legend_of(ax) == crowd.vocab[1:] and len(ax.texts) == 60


def test_a_set_shows_its_own_images_also_after_saving(tmp_path):
    preds, targs = plain_learner(block_dls(tmp_path, item_tfms=Resize(64))).tta_wbf()
    preds.save(tmp_path / "found.json")
    for shown in (preds[1:], DetectionSet.load(tmp_path / "found.json")[1:]):
        shown.show(targs[1:], max_n=2)
        figure = plt.gcf()
        assert [ax.get_title() for ax in figure.axes] == ["scene1.png", "scene2.png"]
        assert np.array_equal(figure.axes[0].images[0].get_array(), paint(*SCENES[1]))


def test_fusion_its_members_and_before_and_after():
    sources, targs = random_sets()
    fused, views, own = fuse(sources), Views("", (0.8, 1, 1.2)), [source[0] for source in sources]
    ax = show_fusion(own, fused[0], truth=targs[0], names=views, min_score=0)
    assert drawn_boxes(ax) == boxes_of(*own, fused[0], targs[0])
    assert legend_of(ax) == ["×0.8", "×1", "×1.2", "fused", "truth"]
    members = [own[source][box] for source, box in fused[0].members(1)]
    assert drawn_boxes(show_members(own, fused[0], 1)) == boxes_of(*members, fused[0][1])
    show_before_after(sources[0], fused, max_n=2, min_score=0, by_change=False)
    assert [drawn_boxes(ax) for ax in plt.gcf().axes[2:]] == [boxes_of(sources[0][1]), boxes_of(fused[1])]


def test_before_and_after_shows_the_image_that_changed_most_with_the_change_in_bold():
    left, right, astray = [10, 10, 40, 40], [60, 10, 90, 40], [10, 60, 40, 90]

    def as_set(*images, score=0.9):
        return DetectionSet(Detections(own, score and [score] * len(own), [1] * len(own), (99, 99)) for own in images)

    before, after = as_set([left], [left, astray], [left]), as_set([left], [left, right], [[11, 10, 41, 40]])
    show_before_after(before, after, as_set([left], [left, right], [left], score=None), max_n=2)
    axes = plt.gcf().axes
    assert [ax.get_title() for ax in axes[:3]] == [
        "image 1 before: 1 of 2 found, 1 false",
        "image 1 after: 2 of 2 found, 0 false",
        "image 2 before: 1 of 1 found, 0 false",
    ]
    boldest = [max(ax.collections, key=lambda lines: lines.get_linewidth()[0]) for ax in axes[:2]]
    assert [lines.get_paths()[0].get_extents().extents.tolist() for lines in boldest] == [astray, right]
    assert "unchanged" in legend_of(axes[0]) and "unchanged" not in legend_of(axes[2])


def test_precision_recall_curves_enclose_the_ap():
    sources, targs = random_sets()
    ax = plot_pr_curves({"$one": sources[0]}, targs, 0.75)
    assert ax.lines[0].get_ydata().mean() == pytest.approx(mean_ap(sources[0], targs).ap75)
    ax = plot_pr_curves(sources[0], targs)
    ax.figure.canvas.draw()
    assert sorted(text.rsplit(" ", 1)[0] for text in legend_of(ax)) == sorted(targs.vocab[1:])


def test_a_prediction_is_drawn_on_its_photo(tmp_path):
    learn, photo = detection_learner(coco_loaders(tmp_path), Reader()), paint(*SCENES[1])
    sources, _ = learn.tta_preds(views=2)
    fused = fuse([source[1] for source in sources])
    for found in (learn.predict(tmp_path / "scene1.png"), learn.predict(photo)[:1], fused, sources[0].filter(0.1)[1]):
        assert np.array_equal(found.show().images[0].get_array(), photo)
    (tmp_path / "scene1.png").unlink()
    assert not fused.show().images


@pytest.mark.parametrize("labels", [[1, 8, 15], [1, 17, 33, 80], range(1, 60)])
def test_no_two_classes_share_a_colour(labels):
    ax = Detections([[0, 0, 9, 9]] * len(labels), None, list(labels), vocab=["#na#", *map(str, range(80))]).show()
    assert len({tuple(one.get_edgecolor()[0]) for one in ax.collections}) == len(labels)


@pytest.mark.parametrize("figsize", [(3, 3), (9, 9)])
def test_no_label_hides_another_and_all_can_be_turned_off(figsize):
    crowd = Detections(*random_sets()[0][0][:6].columns[:3], size=(100, 100))
    ax = crowd.show(figsize=figsize)
    ax.figure.canvas.draw()
    frames = [text.get_window_extent() for text in ax.texts if text.get_visible()]
    assert len(frames) > 5 and all(one.count_overlaps(frames) == 1 for one in frames)
    ax = crowd[:3].show(labels=False, min_score=0)
    assert not ax.texts and set(legend_of(ax)) == set(crowd[:3].names)


def test_a_batch_shows_each_images_boxes_once(tmp_path):
    dls = coco_loaders(tmp_path, SCENES * 2, valid_pct=None, splitter=lambda _: ([0, 1, 2, 3], [4, 5, 6, 7]), bs=4)
    dls.valid.show_batch(max_n=2)
    for ax, (_, boxes) in zip(plt.gcf().axes, SCENES[:2], strict=True):
        np.testing.assert_allclose(drawn_boxes(ax), sorted(boxes.values()), atol=0.01)
        assert sorted(text.get_text() for text in ax.texts) == sorted(boxes) and not ax.patches
    dls.test_dl(dls.valid.items).show_batch(nrows=1)
    assert len(plt.gcf().axes) == 4
    coco_loaders(tmp_path, valid_pct=0, batch_tfms=aug_transforms()).show_batch(max_n=3, unique=True, labels=False)
    assert len({tuple(legend_of(ax)) for ax in plt.gcf().axes}) == 1 and len(plt.gcf().axes) == 3


def test_in_a_tangle_only_the_sources_that_differ_stand_out():
    boxes = np.array([[20 * n, 0, 20 * n + 15, 15] for n in range(6)])
    sources = [Detections(boxes + 0.1 * view, [0.9] * 6, [0] * 6) for view in range(6)]
    sources[4].boxes[0] = Detections([[0, 40, 9, 50]], None, [0]).boxes[0]
    assert legend_of(show_fusion(sources, fuse(sources))) == ["source 4", "agrees", "fused"]


def test_a_label_stands_beside_a_small_box():
    ax = Detections([[50, 50, 53, 53]], [0.9], [0], (100, 100)).show()
    ax.figure.canvas.draw()
    assert ax.texts[0].get_visible() and ax.texts[0].get_window_extent().y0 >= ax.transData.transform((50, 50))[1] - 1


def test_a_long_file_name_fits_above_its_panel():
    found = DetectionSet([Detections([[1, 1, 5, 5]], [0.9], [1], (64, 48))], [f"smear_00019_jpg.rf.{'0a' * 16}.jpg"])
    show_before_after(found, found, found.as_truth(0))
    plt.gcf().canvas.draw()
    left, right = (ax.title.get_window_extent() for ax in plt.gcf().axes)
    assert left.x0 >= 0 and left.x1 <= right.x0 and "smear_00019" in plt.gcf().axes[0].get_title()
