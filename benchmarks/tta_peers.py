"""mAP and seconds of `tta_wbf` beside plain float32 passes fused by supervision, and the chart of them."""

import argparse
from functools import cache, partial

import by_hand
import matplotlib.pyplot as plt
import numpy as np
import peers
from common import has_bf16, own_process, print_header, print_row, seconds
from detectors import CACHE, DETECTORS

from fastai_ensemble import DetectionSet, SingleView, Views, fuse, mean_ap
from fastai_ensemble.plotting.axes import PALETTE
from fastai_ensemble.views import as_views

OURS = {f"views={n}": as_views(n) for n in (1, 2, 3, 4)} | {"default": list(Views())}
PEER_SCALES = {"2 views": (1,), "6 views": (0.8, 1, 1.2)}
PEER_FUSION = {"supervision": peers.supervision_wbf, "ensemble-boxes": peers.ensemble_boxes_wbf}
BF16 = "views=3, bf16"


def best_class_only(source):
    """What the model's own post-processing gives: a runner-up has the box of a better class."""
    return DetectionSet(one[np.sort(np.unique(one.boxes, return_index=True, axis=0)[1])] for one in source)


def scores_of(learn):
    """Each row's mAP. All float32 rows are fused from the same six passes."""
    sources, targs = learn.tta_preds()
    of_view = {source.view: source for source in sources}
    preds = {name: fuse([of_view[view] for view in views]) for name, views in OURS.items()}
    preds["views=1"] = best_class_only(of_view[SingleView()])
    for views, scales in PEER_SCALES.items():
        own = [best_class_only(of_view[view]) for view in Views(scales=scales)]
        preds |= {f"{peer}, {views}": merge(own) for peer, merge in PEER_FUSION.items()}
    if has_bf16(learn.dls.device):
        preds[BF16] = learn.to_bf16().tta_wbf(views=3)[0]
        learn.to_fp32()
    return {name: 100 * mean_ap(own, targs).map for name, own in preds.items()}


@cache
def _peers_model(name):
    return DETECTORS[name]().model


def _peer_seconds(name, files, scales, batch_size):
    return seconds(partial(by_hand.tta, _peers_model(name), files, scales, batch_size))


def times_of(name, learn, n_images, batch_sizes):
    """Each row's seconds an image, from file to fused boxes. The peer runs at its fastest batch size."""
    items = learn.dls.valid_ds.items
    files = items[:: len(items) // n_images][:n_images]

    def own(views, is_bf16=False):
        taken = seconds(partial((learn.to_bf16() if is_bf16 else learn).tta_wbf, items=files, views=views))
        learn.to_fp32()
        return taken

    with own_process() as worker:

        def peer(*arguments):
            return worker.submit(_peer_seconds, name, *arguments).result()

        learn.tta_wbf(items=files[:1], views=3)
        peer(files[:1], (1,), 1)
        batch_size = min(batch_sizes, key=lambda size: peer(files[: max(batch_sizes)], (1,), size))
        calls = {row: partial(own, views) for row, views in OURS.items()}
        if has_bf16(learn.dls.device):
            calls[BF16] = partial(own, 3, True)
        calls |= {f"supervision, {row}": partial(peer, files, one, batch_size) for row, one in PEER_SCALES.items()}
        rounds = [{row: call() / n_images for row, call in calls.items()} for _ in range(2)]
    times = {row: min(one[row] for one in rounds) for row in calls}
    # Fusing is under 1% of either peer's time.
    return times | {f"ensemble-boxes, {views}": times[f"supervision, {views}"] for views in PEER_SCALES}


def report(name, rows):
    print_header(name, "mAP", "gain", "seconds an image", "speed / supervision's six views")
    for row, (score, taken) in rows.items():
        gain, speed = score - rows["views=1"][0], rows["supervision, 6 views"][1] / taken
        print_row(row, f"{score:.2f}", f"{gain:+.2f}", f"{taken:.3f}", f"{speed:.2f}×")


def chart(results, file):
    figure, axes = plt.subplots(1, len(results), figsize=(4 * len(results), 3.6), layout="constrained", squeeze=False)
    for ax, (name, rows) in zip(axes[0], results.items()):
        lines = {"tta_wbf: 1, 2, 3, 4 and 6 views": list(OURS), "tta_wbf: 3 views in bf16": [BF16]}
        lines["supervision: 2 and 6 views"] = [f"supervision, {views}" for views in PEER_SCALES]
        lines["ensemble-boxes: 6 views"] = ["ensemble-boxes, 6 views"]
        for (label, names), color, style in zip(lines.items(), [PALETTE[0], *PALETTE], ["o-", "*", "s--", "^"]):
            if names[0] in rows:
                scores, times = np.array([rows[one] for one in names]).T
                ax.plot(times, scores, style, color=color, label=label, markersize=12 if style == "*" else 5)
        ax.set(title=name, xlabel="seconds an image, on two CPU cores", ylabel="mAP", xlim=(0, None))
        ax.grid(alpha=0.3)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=list(DETECTORS), help=f"some of {list(DETECTORS)}")
    parser.add_argument("--chart", default=CACHE / "tta.png")
    args, results = parser.parse_args(), {}
    for name in args.detectors:
        learn, is_large = DETECTORS[name](), name == "DETR"
        times = times_of(name, learn, *((8, (1, 2)) if is_large else (24, (1, 2, 4, 8))))
        results[name] = {row: (score, times[row]) for row, score in scores_of(learn).items()}
        report(name, results[name])
    chart(results, args.chart)


if __name__ == "__main__":
    main()
