"""Mask R-CNN on the nuclei: the mask mAP that TTA gains and the time to fuse, beside supervision; and the memory."""

import time
import tracemalloc

import numpy as np
import supervision as sv
from common import best_times, print_header, print_row
from detectors import mask_rcnn
from PIL import Image

from fastai_ensemble import Detections, DetectionSet, SingleView, Views, fuse, mean_ap

THRESHOLDS = (0.5, 0.6, 0.7)


def mask_map(preds, targs):
    return 100 * mean_ap(preds, targs, iou_type="segm").map


def for_supervision(found, is_compact=False):
    converted = found.to_supervision()
    converted.class_id = converted.class_id.astype(np.int16)  # A wider type draws a warning in every call.
    if is_compact:
        converted.mask = sv.CompactMask.from_dense(converted.mask, converted.xyxy, found.size[::-1])
    return converted


def by_supervision(images, like, **options):
    fused = (sv.Detections.fuse(*views, **options) for views in images)
    found = (Detections.from_supervision(one, size, like.vocab) for one, size in zip(fused, like.catalog.sizes))
    return DetectionSet(found, like.items)


def print_gains(learn):
    (plain, targs), (sources, _) = learn.get_preds(), learn.tta_preds()
    pasted = [learn.tta_preds(views=one.view)[0][0] for one in sources]  # A lone view's are torchvision's own.
    base = mask_map(plain, targs)
    own_view = next(one for one in sources if one.view == SingleView())
    rows = {
        "the plain view, with its masks placed as in TTA": own_view,
        "`tta_wbf()`": fuse(sources),
        "`tta_wbf(views=3)`": learn.tta_wbf(views=3)[0],
    }
    for name, own in (("torchvision's masks", pasted), ("our placed masks", sources)):
        images = [[*map(for_supervision, views)] for views in zip(*own)]
        tried = {one: by_supervision(images, targs, threshold=one) for one in THRESHOLDS}
        best = max(tried, key=lambda one: mask_map(tried[one], targs))
        rows[f"supervision on {name}, at its default threshold"] = tried[0.5]
        rows[f"supervision on {name}, at its best threshold of {best}"] = tried[best]
    print_header("", "mask mAP", "gain")
    print_row("`get_preds`, which pastes as torchvision does", f"{base:.2f}", "")
    for name, preds in rows.items():
        print_row(name, f"{mask_map(preds, targs):.2f}", f"{mask_map(preds, targs) - base:+.2f}")
    return sources


def print_times(name, sources, rounds):
    images = list(zip(*sources))
    hard = [[Detections.from_torchvision(one.to_torchvision()) for one in views] for views in images]
    dense, compact = ([[for_supervision(one, flag) for one in views] for views in images] for flag in (False, True))
    calls = [
        *(lambda own=own: [sv.Detections.fuse(*views) for views in own] for own in (dense, compact)),
        *(lambda own=own: [fuse(views) for views in own] for own in (images, hard)),
    ]
    times = np.array(best_times(*calls, rounds=rounds)) * 1000 / len(images)
    n_masks = sum(len(one.columns.boxes) for one in sources) / len(images)
    print_row(name, f"{n_masks:.0f}", *(f"{one:,.1f} ms" for one in times), f"{times[:2].min() / times[2:].max():.0f}×")


def mosaic(targs, n_nuclei):
    """The crowded images in a grid, as many as hold `n_nuclei`, and the nuclei that it has."""
    counts = np.resize([len(one) for one in targs], 1000).cumsum()
    side = int(np.ceil(np.sqrt(counts.searchsorted(n_nuclei) + 1)))
    width, height = targs[0].size
    canvas = Image.new("RGB", (side * width, side * height))
    for cell in range(side * side):
        canvas.paste(Image.open(targs.items[cell % len(targs)]), (cell % side * width, cell // side * height))
    return canvas, counts[side * side - 1]


def print_memory(name, sources):
    held = sum(len(data) for one in sources for data in one.columns.masks["data"])
    dense = sum(len(found) * np.prod(found.size) for one in sources for found in one)
    tracemalloc.start()
    start, fused = time.perf_counter(), fuse(sources)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sizes = (f"{n / 2**20:,.1f} MB" for n in (held, peak, dense))
    print_row(name, f"{sum(len(one.filter(0.5)) for one in fused):,}", *sizes, f"{seconds:.2f} s")


def main():
    sources, learn = print_gains(mask_rcnn()), mask_rcnn("crowded")
    crowded, targs = learn.tta_preds(views=Views("h", 1, tile=256))
    names = "supervision, dense", "supervision, compact", "ours, soft masks", "ours, from booleans"
    print_header("to fuse one image", "masks", *names, "ratio")
    print_times("256×256, six views", sources, 3)
    print_times("696×520, crowded, four views", [one[:3] for one in crowded], 1)
    print_header("", "nuclei found", "the views' masks", "peak of fusion", "if dense", "fusion, traced")
    print_memory("the 12 crowded images", crowded)
    for n_nuclei in (500, 5000):
        image, n_true = mosaic(targs, n_nuclei)
        tiled, _ = learn.tta_preds(items=[image], views=[SingleView(flip, tile=256) for flip in ("", "h")])
        print_memory(f"a {image.width}×{image.height} mosaic of {n_true:,} nuclei", tiled)


if __name__ == "__main__":
    main()
