"""A YOLO11n that Ultralytics trains on BCCD: `get_preds` and `tta_wbf` beside its own validation and `augment=True`."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from common import best_times, print_header, print_row
from detectors import CACHE, bccd_loaders, quiet_learner

from fastai_ensemble import DetectionDataLoaders, DetectionSet, mean_ap

SIDE = 320


def write_data_set(root):
    dls = bccd_loaders()
    for split, truth in (("train", dls.truth(0)), ("val", dls.truth(1))):
        truth.save_yolo(root / split / "labels")
        (root / split / "images").mkdir()
        for file in truth.items:
            shutil.copyfile(file, root / split / "images" / file.name)
    (root / "data.yaml").write_text(f"train: train/images\nval: val/images\nnames: {list(dls.vocab[1:])}\n")
    return root / "data.yaml"


def trained_yolo(data):
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    if not (file := CACHE / "yolo11n/weights/last.pt").exists():
        plain = {"val": False, "plots": False, "pretrained": False, "amp": False, "cache": "ram", "workers": 0}
        YOLO("yolo11n.yaml").train(
            data=data, epochs=100, imgsz=SIDE, batch=8, nbs=8, project=CACHE, name="yolo11n", exist_ok=True, **plain
        )
    return YOLO(file)


def compare(root):
    import torch

    data, n_threads = write_data_set(root), torch.get_num_threads()
    model, learn = trained_yolo(data), quiet_learner(DetectionDataLoaders.from_yolo(data), trained_yolo(data).model)
    files = learn.dls.valid.items
    targs, rows = learn.get_preds()[1], {}
    for augment in (False, True):
        name = f"val{augment}"
        own = model.val(data=data, augment=augment, plots=False, save_txt=True, save_conf=True, project=root, name=name)
        found = DetectionSet.load(root / name / "labels", targs)
        options = {"augment": augment, "conf": 0.001, "batch": 8, "verbose": False}
        call = partial(model.predict, root / "val/images", **options)
        call()  # Its first call lowers torch's number of threads.
        rows[f"Ultralytics, `augment={augment}`"] = found, f"{100 * own.box.map:.2f}", call
    torch.set_num_threads(n_threads)
    calls = {
        "`get_preds()`": learn.get_preds,
        "`views=3`": partial(learn.tta_wbf, views=3),
        "`tta_wbf()`": learn.tta_wbf,
    }
    rows |= {name: (call()[0], "", call) for name, call in calls.items()}
    times = best_times(*(call for _, _, call in rows.values()), rounds=2)
    print_header(f"{len(files)} images", "mAP", "by Ultralytics' own metric", "ms an image")
    for (name, (preds, own, _)), taken in zip(rows.items(), times):
        print_row(name, f"{100 * mean_ap(preds, targs).map:.2f}", own, f"{1e3 * taken / len(files):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=folder)
        compare(Path(folder))
