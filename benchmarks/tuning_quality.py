"""Tune on half of each recorded case's images and score on the other half, both ways, also with a spoiled source."""

import argparse
import contextlib
import io

import numpy as np
import peers
from common import print_header, print_row
from recorded import CASES, load

from fastai_ensemble import Detections, DetectionSet, fuse, mean_ap, tune_fusion


def spoiled(source):
    """The same boxes shifted by a fifth of their size, each with a score of 1."""

    def shift(one):
        return one.boxes + 0.2 * (one.boxes[:, 2:] - one.boxes[:, :2]).repeat(1, 2)

    return DetectionSet(Detections(shift(one), np.ones(len(one)), one.labels, one.size) for one in source)


def gains(sources, targs, fitted, scored):
    """Points of mAP over the single view, on the images `scored`."""

    def tuned(own):
        with contextlib.redirect_stdout(io.StringIO()):
            params = tune_fusion([one[fitted] for one in own], targs[fitted]).params
        return fuse([one[scored] for one in own], **params)

    held_out, with_spoiled = [source[scored] for source in sources], [*sources, spoiled(sources[0])]
    runs = [peers.supervision_wbf(held_out), fuse(held_out), tuned(sources)]
    runs += [fuse([one[scored] for one in with_spoiled]), tuned(with_spoiled)]
    return [100 * (mean_ap(one, targs[scored]).map - mean_ap(held_out[0], targs[scored]).map) for one in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the split into halves")
    seed, rows = parser.parse_args().seed, []
    print_header(
        "case", "supervision", "default", "tuned", "spoiled, default", "spoiled, tuned", "worst tuned − default"
    )
    for name, views in CASES.items():
        sources, targs = load(views)
        halves = np.array_split(np.random.default_rng(seed).permutation(len(targs)), 2)
        both = np.array([gains(sources, targs, *halves), gains(sources, targs, *halves[::-1])])
        rows.append([*both.mean(0), (both[:, 2] - both[:, 1]).min()])
        print_row(name, *(f"{gain:+.2f}" for gain in rows[-1]))
    print_row("mean", *(f"{gain:+.2f}" for gain in np.mean(rows, 0)[:-1]), "")


if __name__ == "__main__":
    main()
