"""Time the readers on generated files: COCO's beside pycocotools and hotcoco, and the others at two sizes."""

import contextlib
import gc
import io
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import hotcoco
import numpy as np
from common import best_times, print_header, print_row, seconds
from PIL import Image
from pycocotools.coco import COCO

from fastai_ensemble import DetectionDataLoaders, DetectionSet
from fastai_ensemble.data.annotations import as_set
from fastai_ensemble.formats.coco import read_coco

BOXES_PER_IMAGE, N_CLASSES = 7, 80


def write_images(folder, n_images):
    """Links, since only their headers are read."""
    folder.mkdir(parents=True)
    files = [folder / f"{image:012}.jpg" for image in range(n_images)]
    for image, file in enumerate(files):
        if image % 1000:
            os.link(files[image - image % 1000], file)
        else:
            Image.new("RGB", (640, 480)).save(file)
    return files


def records(rng, n_images, n_boxes):
    boxes = np.hstack([rng.uniform(0, 300, (n_boxes, 2)), rng.uniform(5, 170, (n_boxes, 2))]).round(2).tolist()
    ids = rng.integers(n_images, size=n_boxes).tolist(), (1 + rng.integers(N_CLASSES, size=n_boxes)).tolist()
    return [{"image_id": image, "category_id": kind, "bbox": box} for image, kind, box in zip(*ids, boxes)]


def write_coco(root, n_images, n_points):
    rng, files = np.random.default_rng(0), write_images(root / "images", n_images)
    annotations = records(rng, n_images, BOXES_PER_IMAGE * n_images)
    for number, record in enumerate(annotations):
        polygon = rng.uniform(0, 480, 2 * n_points).round(2).tolist()
        record |= {"id": number, "area": 100.0, "iscrowd": 0, "segmentation": [polygon]}
    document = {
        "info": {},
        "images": [{"id": n, "file_name": file.name, "width": 640, "height": 480} for n, file in enumerate(files)],
        "categories": [{"id": kind, "name": f"class{kind}"} for kind in range(1, 1 + N_CLASSES)],
        "annotations": annotations,
    }
    (root / "instances.json").write_text(json.dumps(document, separators=(",", ":")))
    return root / "instances.json", root / "images"


def beside_peers(root):
    file, images = write_coco(root, 17_000, 30)
    rng = np.random.default_rng(1)
    scored = [one | {"score": round(rng.random(), 3)} for one in records(rng, 5000, 500_000)]
    (results := root / "results.json").write_text(json.dumps(scored))
    del scored
    print_header("seconds", "ours", "pycocotools", "hotcoco", "pycocotools / ours")
    with contextlib.redirect_stdout(io.StringIO()):
        peers = partial(COCO, file), partial(hotcoco.COCO, str(file))
        parsed, loaders, *theirs = best_times(
            lambda: as_set(read_coco(file, images)),
            partial(DetectionDataLoaders.from_coco, file, images),
            *peers,
            rounds=3,
        )
        truth, indexes = as_set(read_coco(file, images)), [peer() for peer in peers]
        gc.freeze()  # Or the peers' index would slow every call's garbage collection.
        calls = (partial(index.loadRes, str(results)) for index in indexes)
        loaded = best_times(partial(DetectionSet.load, results, truth, by="id"), *calls, rounds=3)
    for name, times in {
        f"{file.stat().st_size / 1e6:.0f} MB of annotations, to checked boxes": (parsed, *theirs),
        "the same by `from_coco`, with the headers of its 17,000 images": (loaders, *theirs),
        "500,000 results": loaded,
    }.items():
        print_row(name, *(f"{one:.2f}" for one in times), f"{times[1] / times[0]:.1f}×")


def other_formats(root, n_images):
    truth = as_set(read_coco(*write_coco(root, n_images, 0)))
    preds = DetectionSet.wrap(
        truth.columns._replace(scores=np.full(truth.offsets[-1], 0.5, "f"), fields={}), truth.offsets, truth.catalog
    )
    submission, layout = root / "submission.csv", "id score x y w h"
    truth.save(root / "truth.csv")
    calls = {
        "`from_coco`": partial(DetectionDataLoaders.from_coco, root / "instances.json", root / "images"),
        "`from_csv`": partial(DetectionDataLoaders.from_csv, root / "truth.csv", root / "images"),
        "`save_yolo`": partial(preds.save_yolo, root / "labels"),
        "`from_yolo`": partial(DetectionDataLoaders.from_yolo, root),
        "`load` of YOLO's files": partial(DetectionSet.load, root / "labels", truth),
        "`save` as CSV": partial(preds.save, root / "found.csv"),
        "`load` of that": partial(DetectionSet.load, root / "found.csv", truth),
        "`save_submission`": partial(preds.save_submission, submission, layout),
        "`load` of that too": partial(DetectionSet.load, submission, truth, layout=layout),
    }
    return {name: seconds(call) for name, call in calls.items()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        beside_peers(Path(folder) / "coco")
        small, large = (other_formats(Path(folder) / str(n_images), n_images) for n_images in (10_000, 100_000))
    print_header(f"seconds, with {BOXES_PER_IMAGE} boxes an image", "10,000 images", "100,000 images")
    for name in small:
        print_row(name, f"{small[name]:.2f}", f"{large[name]:.2f}")


if __name__ == "__main__":
    main()
