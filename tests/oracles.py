"""Answers from other people's code, and from the WBF paper, to test ours against."""

import contextlib
import io
from unittest import mock

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

# MONAI marks two classes for TorchScript on import, and torch has withdrawn that mark.
with mock.patch("torch.jit.interface", lambda cls: cls, create=True):
    import monai  # noqa: F401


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


def _averages(scores, support, is_present, empty):
    """The macro and the weighted means of `[4, classes]` scores; NaN with nothing to score."""
    filled = np.where(is_present, scores, np.nan if empty is None else empty)
    macro = np.nanmean(filled, 1) if len(filled[0]) and not np.isnan(filled).all() else np.full(4, np.nan)
    weighted = np.average(scores, 1, support) if support.any() else np.zeros(4)
    return macro, weighted if is_present.any() else macro


def _one_image(predicted, targets, void, classes, empty, multilabel):
    if multilabel:
        pairs = [(targets[label], predicted[label]) for label in classes]
        pairs = [(true[~np.isin(true, void)] == 1, own[~np.isin(true, void)] == 1) for true, own in pairs]
    else:
        counted = ~np.isin(targets, void)
        pairs = [(targets[counted] == label, predicted[counted] == label) for label in classes]
    pairs = [pair for pair in pairs if len(pair[0])]
    if not pairs:
        return [np.nan] * 8
    options = {"average": "binary", "zero_division": 0, "pos_label": True}
    scores = [
        [*metrics.precision_recall_fscore_support(*pair, **options)[:3], metrics.jaccard_score(*pair, **options)]
        for pair in pairs
    ]
    support, is_present = np.array([true.sum() for true, _ in pairs]), np.array([np.any(pair) for pair in pairs])
    macro, weighted = _averages(np.array(scores).T, support, is_present, empty)
    accuracy = metrics.accuracy_score(*map(np.concatenate, zip(*pairs))) if multilabel else weighted[1]
    return [*macro[:3], *weighted[:3], accuracy, macro[3]]


def sklearn_with_options(predicted, targets, classes, void=(), per_image=False, empty=None, multilabel=False):
    """The eight metrics over `classes`, from scikit-learn's scores of each class against the rest."""
    predicted, targets = np.asarray(predicted), np.asarray(targets)
    pooled = [[side.swapaxes(0, 1) if multilabel else side for side in (predicted, targets)]]
    rows = [
        _one_image(*one, void, classes, empty, multilabel) for one in (zip(predicted, targets) if per_image else pooled)
    ]
    return [None if np.isnan(column).all() else np.nanmean(column) for column in np.array(rows).T]
