"""The pictures of detections draw what they are given, and names stay text."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from crowds import random_sets
from fastai.vision.all import Resize
from scenes import SCENES, block_dls, paint, plain_learner

from fastai_ensemble import (
    Detections,
    DetectionSet,
    Views,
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
    show_before_after(sources[0], fused, max_n=2, min_score=0)
    assert [drawn_boxes(ax) for ax in plt.gcf().axes[2:]] == [boxes_of(sources[0][1]), boxes_of(fused[1])]


def test_precision_recall_curves_enclose_the_ap():
    sources, targs = random_sets()
    ax = plot_pr_curves({"$one": sources[0]}, targs, 0.75)
    assert ax.lines[0].get_ydata().mean() == pytest.approx(mean_ap(sources[0], targs).ap75)
    ax = plot_pr_curves(sources[0], targs)
    ax.figure.canvas.draw()
    assert sorted(text.rsplit(" ", 1)[0] for text in legend_of(ax)) == sorted(targs.vocab[1:])
