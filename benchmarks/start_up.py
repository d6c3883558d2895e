"""What the import takes, and the first call of each kind: with its kernels yet to compile, and in a later process."""

import os
import subprocess
import sys
import tempfile
from importlib import import_module

import torch
from common import print_header, print_row, seconds


def first_calls():
    """Their seconds. Some kinds share kernels, and the first of them pays."""
    import_module("fastai.vision.all")
    times = [seconds(lambda: import_module("fastai_ensemble"))]

    from fastai_ensemble import Detections, Views, detection_learner, fuse, seg_scores
    from fastai_ensemble.demo import tiny_detector

    found, image = Detections([[0, 0, 9, 9]], [0.9], [1]), torch.zeros(3, 96, 128, dtype=torch.uint8)
    learn = detection_learner(None, tiny_detector(2), classes=["background", "shape"])
    learn.remove_cb(learn.progress)
    calls = [
        lambda: fuse([found, found]),
        lambda: seg_scores(torch.randn(2, 16, 32, 32), torch.randint(16, (2, 32, 32))),
        lambda: learn.tta_wbf(items=image),
        lambda: learn.tta_wbf(items=image, views=Views("", 1, tile=64)),
    ]
    return [*times, *map(seconds, calls)]


def main():
    print_header("seconds", "import", "`fuse`", "a metric", "`tta_wbf`", "with tiles")
    with tempfile.TemporaryDirectory() as cache:
        for name in ("the first process", "a later one"):
            command, environment = [sys.executable, __file__, "measure"], os.environ | {"NUMBA_CACHE_DIR": cache}
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            print_row(name, *(f"{float(one):.2f}" for one in output.split()))


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        print(*first_calls())
    else:
        main()
