"""Tiles beside SAHI and supervision's `InferenceSlicer`, each at the best of a grid of its settings."""

import argparse
import hashlib
import itertools
import logging
from functools import partial

import by_hand
import numpy as np
import supervision
from common import own_process, print_header, print_row, seconds
from detectors import detr, nuclei
from mosaics import mosaics
from PIL import Image
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from fastai_ensemble import Detections, DetectionSet, Views, mean_ap

OVERLAP = 0.2
_OVERLAPS = list(itertools.product(["IOU", "IOS"], [0.3, 0.5, 0.7, 0.9]))
logging.disable(logging.WARNING)


class Remembering:
    """A model's plain output for each crop, computed once, so that many settings can be tried."""

    def __init__(self, learn):
        self.learn, self.found = learn, {}

    def __call__(self, pixels):
        key = hashlib.sha1(np.ascontiguousarray(pixels)).digest()
        if key not in self.found:
            self.found[key] = [one.copy() for one in self.learn.predict(np.array(pixels)).columns[:3]]
        boxes, scores, labels = self.found[key]
        return supervision.Detections(boxes.copy(), confidence=scores, class_id=labels)


class SahiModel(DetectionModel):
    """Gives SAHI what `model(pixels)` finds."""

    def set_model(self, model):
        self.model = model

    def perform_inference(self, image):
        self._original_predictions = self.model(image)

    def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, full_shape_list):
        found = self._original_predictions
        place = [np.ravel(one).tolist() for one in (shift_amount_list, full_shape_list)]
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(box.clip(0).tolist(), int(label), str(label), None, float(score), *place)
                for box, score, label in zip(found.xyxy, found.confidence, found.class_id)
                if score >= self.confidence_threshold
            ]
        ]


def sahi(detect, file, tile, method, metric, threshold, min_score, with_whole):
    model = SahiModel(model=detect, confidence_threshold=min_score, device="cpu")
    options = {"postprocess_match_metric": metric, "postprocess_match_threshold": threshold, "verbose": 0}
    found = get_sliced_prediction(
        str(file), model, tile, tile, OVERLAP, OVERLAP, with_whole, method, force_postprocess_type=True, **options
    ).object_prediction_list
    boxes, scores = [one.bbox.to_xyxy() for one in found], [one.score.value for one in found]
    return Detections(boxes, scores, [one.category.id for one in found])


def slicer(detect, file, tile, method, metric, threshold):
    run = supervision.InferenceSlicer(detect, tile, round(OVERLAP * tile), method, threshold, metric)
    found = run(np.array(Image.open(file).convert("RGB")))
    return Detections(found.xyxy, found.confidence, found.class_id)


PEERS = {"SAHI": sahi, "`InferenceSlicer`": slicer}


def settings_of(peer):
    if peer is slicer:
        return [(method, *overlap) for method in ("non_max_suppression", "non_max_merge") for overlap in _OVERLAPS]
    methods = [("NMS", 0), ("GREEDYNMM", 0.3), ("NMM", 0.3)]
    return [
        (method, *overlap, least, whole)
        for method, least in methods
        for overlap in _OVERLAPS
        for whole in (True, False)
    ]


def _peer_seconds(make_learner, peer, files, tile, settings):
    model = make_learner().model

    def plain_pass(pixels):
        return by_hand.detect(model, [Image.fromarray(pixels)])[0]

    plain_pass(np.zeros((tile, tile, 3), np.uint8))
    return seconds(lambda: [peer(plain_pass, file, tile, *settings) for file in files]) / len(files)


def views_of(tile):
    return {
        "the whole image": Views("", 1),
        "`tta_wbf`": Views("", 1, tile=tile, overlap=OVERLAP),
        "`tta_wbf`, with a flip": Views("h", 1, tile=tile, overlap=OVERLAP),
    }


def scores_of(learn, targs, tile):
    """Each row's mAP, and each peer's best settings."""

    def score(preds):
        return 100 * mean_ap(DetectionSet(preds, targs.items, targs.vocab), targs).map

    scores = {row: score(learn.tta_wbf(items=targs.items, views=views)[0]) for row, views in views_of(tile).items()}
    remembering, best = Remembering(learn), {}
    for row, peer in PEERS.items():
        tried = {own: score([peer(remembering, file, tile, *own) for file in targs.items]) for own in settings_of(peer)}
        best[row], scores[row] = max(tried.items(), key=lambda item: item[1])
    return scores, best


def compare(name, make_learner, targs, tile, n_timed):
    learn, timed = make_learner(), targs.items[:n_timed]
    scores, best = scores_of(learn, targs, tile)
    print_header(f"{name}, tiles of {tile}", "mAP", "seconds an image")
    for row, views in views_of(tile).items():
        taken = seconds(partial(learn.tta_wbf, items=timed, views=views)) / n_timed
        print_row(row, f"{scores[row]:.2f}", f"{taken:.2f}")
    for row, peer in PEERS.items():
        with own_process() as worker:
            taken = worker.submit(_peer_seconds, make_learner, peer, timed, tile, best[row]).result()
        print_row(f"{row} {best[row]}", f"{scores[row]:.2f}", f"{taken:.2f}")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    compare("crowded nuclei", nuclei, nuclei().get_preds()[1], 256, n_timed=12)
    compare("mosaics", detr, mosaics(), 640, n_timed=2)


if __name__ == "__main__":
    main()
