"""The report on a detector, against pycocotools and cases that are worked out by hand."""

import contextlib
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from crowds import random_sets
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import Reader, coco_loaders

from fastai_ensemble import DetectionReport, Detections, DetectionSet, detection_learner, mean_ap


def coco_of(images):
    rows = zip(images.image_of_each_box().tolist(), images.columns.labels.tolist(), images.columns.xywh().tolist())
    records = [
        {"id": number, "image_id": image, "category_id": label, "bbox": box, "area": 1, "iscrowd": 0}
        for number, (image, label, box) in enumerate(rows, 1)
    ]
    for record, score in zip(records, () if images.columns.scores is None else images.columns.scores.tolist()):
        record["score"] = score
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n} for n in range(len(images))],
        "categories": [{"id": 1}, {"id": 2}],
        "annotations": records,
    }
    coco.createIndex()
    return coco


def hits_by_pycocotools(preds, targs, iou_thr):
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(coco_of(targs), coco_of(preds), "bbox")
        evaluator.params.iouThrs, evaluator.params.areaRng = [iou_thr], [[0, 1e9]]
        evaluator.evaluate()
    hits = [
        own
        for one in filter(None, evaluator.evalImgs)
        for own, match in zip(one["dtIds"], one["dtMatches"][0])
        if match
    ]
    return np.isin(1 + np.arange(len(preds.columns.boxes)), hits)


@pytest.mark.parametrize(("seed", "iou_thr"), [(0, 0.5), (1, 0.75), (2, 0.33)])
def test_scores_and_thresholds_are_those_of_pycocotools_matches(seed, iou_thr):
    (preds, *_), targs = random_sets(seed, jitters=[2])
    report, is_hit = DetectionReport(preds, targs, iou_thr), hits_by_pycocotools(preds, targs, iou_thr)
    _, scores, labels, _ = preds.columns

    def figures(threshold, classes):
        kept = (scores >= np.float32(threshold)) & np.isin(labels, classes)
        hits, n_objects = is_hit[kept].sum(), np.isin(targs.columns.labels, classes).sum()
        return hits / max(1, kept.sum()), hits / n_objects, 2 * hits / (kept.sum() + n_objects)

    table = report.to_dataframe()
    for row, classes, best in [
        ("micro avg", [1, 2], report.best_threshold),
        *((targs.vocab[n], [n], report.best_thresholds.iloc[n - 1]) for n in (1, 2)),
    ]:
        assert figures(best, classes)[2] == max(figures(one, classes)[2] for one in scores)
        assert table.loc[row, ["precision", "recall", "f1"]].tolist() == pytest.approx(
            figures(report.best_threshold, classes)
        )
        assert report.threshold_curve().loc[0.37, row] == pytest.approx(figures(0.37, classes)[2])
    assert table.loc["macro avg", ["ap", "ap50"]].tolist() == pytest.approx(
        [mean_ap(preds, targs).map, mean_ap(preds, targs).ap50]
    )
    each = DetectionReport(preds, targs, iou_thr, report.best_thresholds).to_dataframe()
    assert (each["f1"][:2] >= table["f1"][:2]).all()


def one_of_each_error():
    def box(place, shift=0):
        return [30 * place + shift, 0, 30 * place + 20 + shift, 20]

    vocab = ["#na#", "cat", "$dog^{$", "<b>"]
    truth = Detections([*map(box, range(5)), [0, 50, 90, 90]], None, [1, 1, 1, 1, 2, 1], crowd=[0] * 5 + [1])
    rows = [(box(0), 1), (box(0, 1), 1), (box(1), 2), (box(2, 9), 1), (box(7), 3), (box(4), 2), ([5, 55, 25, 75], 1)]
    found = Detections([own for own, _ in rows], np.linspace(0.9, 0.6, 7), [label for _, label in rows])
    perfect = Detections([box(0), box(3)], [0.9, 0.01], [2, 2])
    return DetectionSet([perfect, found], vocab=vocab), DetectionSet(
        [Detections([box(0)], None, [2]), truth], vocab=vocab
    )


def test_errors_confusions_and_the_worst_images():
    report = DetectionReport(*one_of_each_error(), min_score=0.5)
    assert report.errors()["count"].to_dict() == {
        "wrong class": 1,
        "poor box": 1,
        "wrong class and box": 0,
        "duplicate": 1,
        "background": 1,
        "missed": 1,
    }
    matrix = report.confusion_matrix()
    assert list(matrix.index) == ["cat", "$dog^{$", "<b>", "background"]
    assert matrix.to_numpy().tolist() == [[1, 1, 0, 2], [0, 2, 0, 0], [0, 0, 0, 0], [2, 0, 1, 0]]
    assert report.most_confused().to_numpy().tolist() == [["cat", "$dog^{$", 1, 0.25]]
    assert report.worst_images()[["hits", "false", "missed"]].reset_index().to_numpy().tolist() == [
        [1, 2, 4, 3],
        [0, 1, 0, 0],
    ]
    table = report.to_dataframe()
    assert table.loc["<b>", "precision"] == 0 and table.loc["macro avg", "recall"] == (0.25 + 1) / 2


def test_it_shows_and_plots_with_names_as_text():
    report = DetectionReport(*one_of_each_error(), min_score=0.5)
    assert "best threshold" in repr(report) and "&lt;b&gt;" in report._repr_html_()
    for plot in (report.plot_classes, report.plot_confusion_matrix, report.plot_thresholds, report.plot_errors):
        plot().figure.canvas.draw()
    report.plot_worst(1)
    assert plt.gcf().axes[0].get_title() == "image 1: 4 false, 3 missed"


def test_without_a_single_prediction():
    _, targs = random_sets(n_images=3)
    report = DetectionReport(DetectionSet([Detections([], [], [])] * 3), targs)
    assert report.best_threshold == 0.5 and not report.to_dataframe()[["ap", "precision", "f1"]].any(axis=None)
    assert report.errors().loc["missed", "count"] == report.confusion_matrix()["background"].sum() == 18


def test_more_than_a_hundred_boxes_of_an_image_all_count():
    boxes = [[10 * n, 0, 10 * n + 8, 8] for n in range(300)]
    preds = DetectionSet([Detections(boxes, np.linspace(0.9, 0.6, 300), [0] * 300)])
    report = DetectionReport(preds, DetectionSet([Detections(boxes[:50], None, [0] * 50)]), min_score=0)
    assert report.confusion_matrix().to_numpy().tolist() == [[50, 0], [250, 0]]
    assert report.errors().loc["background", "count"] == report.worst_images()["false"].sum() == 250
    assert preds.filter(report.best_thresholds) == preds.filter(max_boxes=50)


def test_from_a_learner(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path), Reader())
    report = DetectionReport.from_learner(learn, views=2)
    assert report.to_dataframe().loc["macro avg"].tolist() == [1, 1, 1, 1, 1, 6] and report.best_threshold == 0.45
    report.plot_worst()
    assert len(plt.gcf().axes[3].images) == 1
    with pytest.raises(ValueError, match="no labels"):
        DetectionReport.from_learner(learn, dl=learn.dls.test_dl(learn.dls.valid.items))
