"""Time tuning, comparing, files and pictures on the six DETR views, at their size and at ten times it."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import print_header, print_row, seconds
from recorded import CASES, load

from fastai_ensemble import (
    DetectionSet,
    Views,
    compare_fusion,
    fuse,
    mean_ap,
    plot_pr_curves,
    show_before_after,
    show_fusion,
    show_members,
    tune_fusion,
    view_budget,
)


def calls(sources, targs, file):
    fused, views, first = fuse(sources), Views(scales=(1, 0.8, 1.2)), [source[0] for source in sources]
    return {
        "`tune_fusion`": lambda: tune_fusion(sources, targs),
        "`compare_fusion`": lambda: compare_fusion(sources, targs),
        "`view_budget`": lambda: view_budget(sources, targs, views),
        "`mean_ap`": lambda: mean_ap(fused, targs),
        "`save`": lambda: fused.save(file),
        "`load`": lambda: DetectionSet.load(file),
        "`to_dataframe`": fused.to_dataframe,
        "`to_torchvision` and back": lambda: DetectionSet(fused.to_torchvision()),
        "`with_vocab`": lambda: fused.with_vocab(fused.vocab[::-1]),
        "`show`": lambda: (fused.show(targs), plt.gcf().canvas.draw()),
        "`show_before_after`": lambda: (show_before_after(sources[0], fused, targs), plt.gcf().canvas.draw()),
        "`show_fusion`": lambda: show_fusion(first, fused[0], targs.items[0], targs[0]).figure.canvas.draw(),
        "`show_members`": lambda: show_members(first, fused[0], 0, targs.items[0]).figure.canvas.draw(),
        "`plot_pr_curves`": lambda: plot_pr_curves(fused, targs).figure.canvas.draw(),
    }


def main():
    plt.switch_backend("Agg")
    sources, targs = load(CASES["DETR, 3 scales × flip"])
    times = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for factor in (1, 10):
            rows = np.arange(factor * len(targs)) % len(targs)
            repeated = [one[rows] for one in (*sources, targs)]
            repeated = [one.with_catalog(replace(one.catalog, image_ids=None)) for one in repeated]
            own = calls(repeated[:-1], repeated[-1], Path(folder) / "found.json")
            times.append({name: seconds(call) for name, call in own.items()})
    print_header("seconds", f"{len(targs)} images", f"{10 * len(targs):,} images")
    for name in times[0]:
        print_row(name, *(f"{own[name]:.3f}" for own in times))


if __name__ == "__main__":
    main()
