"""Answers from other people's code, and from the WBF paper, to test ours against."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics


def sklearn_scores(predicted, targets, void=(), n_classes=None, absent="skip", weights="support"):
    """The eight segmentation metrics, in the order of `seg_metrics`."""
    predicted, targets = (np.asarray(values).ravel().astype(np.int64) for values in (predicted, targets))
    counted = ~np.isin(targets, void)
    predicted, targets = predicted[counted], targets[counted]
    if not len(targets):
        return [None] * 8
    labels = np.setdiff1d(np.arange(n_classes) if absent == "zero" else np.union1d(predicted, targets), void)
    options = {"labels": labels, "zero_division": 0}
    *per_class, pixels = metrics.precision_recall_fscore_support(targets, predicted, **options)
    if weights == "predicted":
        pixels = np.array([(predicted == label).sum() for label in labels])
    return [
        *(scores.mean() for scores in per_class),
        *(np.average(scores, weights=pixels) if pixels.any() else 0 for scores in per_class),
        metrics.accuracy_score(targets, predicted),
        metrics.jaccard_score(targets, predicted, average="macro", **options),
    ]


def pycocotools_stats(annotation_file, results):
    """COCO's twelve figures for `results`, a list of records or a file of them."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(annotation_file))
        evaluator = COCOeval(truth, truth.loadRes(results if isinstance(results, list) else str(results)), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator.stats


def iou(a, b):
    overlap = np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None))
    return overlap / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - overlap)


def paper_wbf(sources, iou_thr=0.55, allows_overflow=False):
    """The steps of Solovyev, Wang and Gabruseva (arXiv 1910.13302), as rows of x1, y1, x2, y2, score, label."""
    found = [
        (score, label, np.array(box))
        for source in sources
        for box, score, label in zip(source.boxes.tolist(), source.scores.tolist(), source.labels.tolist())
    ]
    clusters, fused = [], []
    for score, label, box in sorted(found, key=lambda one: -one[0]):
        overlaps = [iou(box, other) if members[0][1] == label else 0 for other, members in zip(fused, clusters)]
        if max(overlaps, default=0) > iou_thr:
            position = int(np.argmax(overlaps))
        else:
            position = len(clusters)
            clusters.append([])
            fused.append(None)
        clusters[position].append((score, label, box))
        scores, _, boxes = zip(*clusters[position])
        fused[position] = np.average(boxes, axis=0, weights=scores)
    rows = []
    for box, members in zip(fused, clusters):
        votes = len(members) if allows_overflow else min(len(members), len(sources))
        rows.append([*box, np.mean([one[0] for one in members]) * votes / len(sources), members[0][1]])
    return np.array(sorted(rows, key=lambda row: -row[4])).reshape(-1, 6)
