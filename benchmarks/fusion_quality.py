"""Score fusion rules on the eight recorded cases, beside ensemble-boxes, supervision and NMS."""

import argparse
import json
from functools import partial

import numpy as np
import peers
from common import print_header, print_row
from recorded import CASES, TILES, load

from fastai_ensemble import fuse
from fastai_ensemble.fusion import METHODS
from fastai_ensemble.tuning.scoring import Scorer

PEERS = {
    "ensemble-boxes": peers.ensemble_boxes_wbf,
    "NMS at 0.7": peers.torchvision_nms,
    "supervision": peers.supervision_wbf,
}
# The default's settings, and their neighbours on both sides.
NEIGHBOURS = {
    "iou_thr": [0.7, 0.8],
    "reach": [0.1, 0.3],
    "sharpness": [6, 24],
    "strictness": [1, 3],
    "doubt": [0.01, 0.1],
    "decay": [0.7, 2.5],
}


def score_case(views, rules):
    """The single view's mAP, then each rule's gain and its F1 at a score of 0.5, all in points."""
    sources, targs = load(views)
    mean_ap, f1, fused = Scorer(targs), Scorer(targs, "f1", 0.5), [rule(sources) for rule in rules]
    single = mean_ap(sources[0])
    return 100 * single, [100 * (mean_ap(one) - single) for one in fused], [100 * f1(one) for one in fused]


def compare(rules):
    print_header("case", "single view", *rules)
    rows = {
        name: score_case(views, rules.values()) for name, views in {**CASES, "DETR, whole and 4 tiles": TILES}.items()
    }
    for name, (single, gains, _) in rows.items():
        print_row(name, f"{single:.1f}", *(f"{gain:+.2f}" for gain in gains))
    gains, f1 = np.mean([rows[name][1:] for name in CASES], 0)
    print_row("mean of the eight", "", *(f"{gain:+.2f}" for gain in gains))
    print_row("their mean F1 at 0.5", "", *(f"{score:.1f}" for score in f1))


def leave_one_detector_out():
    """Choose each setting on the cases without a detector, and score the choice on that detector's own cases."""
    trials = [{}, *({name: value} for name, values in NEIGHBOURS.items() for value in values)]
    gains = np.array([score_case(views, [partial(fuse, **one) for one in trials])[1] for views in CASES.values()])
    models = [{model for model, _ in views} for views in CASES.values()]
    print_header("left out", "chosen on the others", "its gain with those", "with the default")
    for model in sorted(set.union(*models)):
        mean, chosen = gains[[model not in own for own in models]].mean(0), {}
        for name in NEIGHBOURS:
            chosen |= trials[max((n for n, one in enumerate(trials) if one.keys() <= {name}), key=mean.__getitem__)]
        own_cases = [views for views, own in zip(CASES.values(), models) if own == {model}]
        scores = np.mean([score_case(views, [partial(fuse, **chosen), fuse])[1] for views in own_cases], 0)
        print_row(model, chosen, *(f"{gain:+.2f}" for gain in scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", help="""more rules, as arguments of `fuse`: '{"iou_thr": 0.6}'""")
    extra = {text: partial(fuse, **json.loads(text)) for text in parser.parse_args().rules}
    compare({**PEERS, **{f"`'{method}'`": partial(fuse, method=method) for method in reversed(METHODS)}, **extra})
    leave_one_detector_out()
