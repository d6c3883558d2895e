"""Tune on random halves of each recorded case's images and score on the others, also with a source that is amiss."""

import argparse
import contextlib
import io

import numpy as np
from common import print_header, print_row
from recorded import CASES, load

from fastai_ensemble import Detections, DetectionSet, fuse, mean_ap, tune_fusion


def spoiled(source):
    """The same boxes shifted by a fifth of their size, each with a score of 1."""

    def shift(one):
        return one.boxes + 0.2 * (one.boxes[:, 2:] - one.boxes[:, :2]).repeat(1, 2)

    return DetectionSet(Detections(shift(one), np.ones(len(one)), one.labels, one.size) for one in source)


def fainter(source):
    return DetectionSet(Detections(one.boxes, 0.3 * one.scores, one.labels, one.size) for one in source)


def default_and_tuned(sources, targs, seed):
    """Points of mAP on one half of the images, with the default settings and with those tuned on the other."""
    fitted, scored = np.array_split(np.random.default_rng(seed).permutation(len(targs)), 2)
    with contextlib.redirect_stdout(io.StringIO()):
        params = tune_fusion([one[fitted] for one in sources], targs[fitted]).params
    held_out = [source[scored] for source in sources]
    return [100 * mean_ap(fuse(held_out, **own), targs[scored]).map for own in ({}, params)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--halves", type=int, default=20)
    seeds, all_gains = range(parser.parse_args().halves), []
    print_header("case", "mean gain over the default", "worst", "halves that lose over 0.3")
    for name, views in CASES.items():
        gains = np.diff([default_and_tuned(*load(views), seed) for seed in seeds])[:, 0]
        all_gains += gains.tolist()
        print_row(name, f"{gains.mean():+.2f}", f"{gains.min():+.2f}", (gains < -0.3).sum())
    print_row("all", f"{np.mean(all_gains):+.2f}", f"{min(all_gains):+.2f}", np.less(all_gains, -0.3).sum())

    (first, second), targs = load(CASES["2 models"])
    print_header("2 models, over 4 halves", "default", "tuned")
    for name, sources in {
        "as they are": [first, second],
        "Faster R-CNN's scores × 0.3": [fainter(first), second],
        "with a third source, shifted and sure of all": [first, second, spoiled(first)],
    }.items():
        scores = np.mean([default_and_tuned(sources, targs, seed) for seed in range(4)], 0)
        print_row(name, *(f"{score:.2f}" for score in scores))


if __name__ == "__main__":
    main()
