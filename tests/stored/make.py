"""Store one of each thing that users keep, with what it gives: `python make.py FOLDER`, under the release to record.

Only documented calls and relative paths are used, so the files name nothing but fastai, torch and this package.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from fastai.vision import core
from fastai.vision.all import CrossEntropyLossFlat, Learner, Resize, SegmentationDataLoaders, load_learner, set_seed
from PIL import Image
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import fastai_ensemble as fe

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scenes import SCENES, write_coco

CODES = ["ground", "red", "green", "Void"]


def rows(found):
    """Each image's `x1, y1, x2, y2, score, label`."""
    return [torch.column_stack([one.boxes, one.scores, one.labels]).tolist() for one in found]


def write_data():
    """Scenes and their annotations in the current folder, and the scenes' files."""
    write_coco(Path())
    return [Path(f"scene{index}.png") for index in range(len(SCENES))]


def detection_dls(**kwargs):
    return fe.DetectionDataLoaders.from_coco("instances.json", ".", bs=2, num_workers=0, device="cpu", **kwargs)


def mask_of(file):
    red, green, blue = np.asarray(Image.open(file)).transpose(2, 0, 1) > 0
    return (red + 2 * green + 3 * blue).astype(np.uint8)


def segmentation_dls(files):
    for file in files:
        Image.fromarray(mask_of(file)).save(file.name.replace("scene", "mask"))
    options = {"codes": CODES, "item_tfms": Resize(24, "squish"), "valid_pct": 0.75, "seed": 0, "bs": 1}
    masks = {file: Path(file.name.replace("scene", "mask")) for file in files}
    return SegmentationDataLoaders.from_label_func(".", files, masks.get, num_workers=0, device="cpu", **options)


def bare(source):
    """Its boxes alone, so that what fusion makes of a source's view may improve from release to release."""
    return fe.DetectionSet(source.to_torchvision())


def use_detector(learn, files):
    """What the manual does with a loaded detector."""
    loader = detection_dls(valid_pct=1, item_tfms=fe.ResizeShorter(64, 128)).valid
    return {
        "predict": rows([learn.predict(files[0])]),
        "tta_wbf": rows(fe.fuse([bare(source) for source in learn.tta_preds(items=files)[0]])),
        "metrics": list(learn.validate(dl=loader)[1:]),
    }


def use_segmenter(learn, files):
    loader = segmentation_dls(files).valid
    return {
        "predict": learn.predict(files[0])[1].tolist(),
        "names": [metric.name for metric in learn.metrics],
        "metrics": list(learn.validate(dl=loader)[1:]),
        "report": fe.SegmentationReport.from_learner(learn, dl=loader).to_dataframe().fillna(-1).to_numpy().tolist(),
    }


def describe(found):
    regions = [None if one.region is None else one.region.tolist() for one in found]
    sizes, items = [list(one.size) for one in found], [str(item) for item in found.items]
    return {"rows": rows(found), "sizes": sizes, "items": items, "vocab": found.vocab, "regions": regions}


def train_detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 32, 3, 1, 1))
    backbone.out_channels = 32
    parts = {"anchor_generator": AnchorGenerator(((8,),), ((1.0,),)), "head": FCOSHead(32, 1, 4, num_convs=0)}
    model = FCOS(backbone, 4, 64, 128, detections_per_img=4, **parts)
    dls = detection_dls(valid_pct=0, item_tfms=fe.ResizeShorter(64, 128))
    learn = fe.detection_learner(dls, model)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(100, 2e-2)
    learn.metrics = [fe.MeanAP(), fe.MeanAP("ap50", max_dets=50)]
    learn.add_cb(fe.WBFCallback(fe.Views(scales=(1,)), iou_thr=0.6))
    return learn


def hide_install_path():
    """An export holds the code of fastai's `create` methods, and with it the place where fastai is installed."""
    core.__file__ = "fastai/vision/core.py"
    for method in (core.PILBase.create, core.TensorBBox.create):
        method.__func__.__code__ = method.__code__.replace(co_filename=core.__file__)


def main(folder):
    set_seed(0)
    hide_install_path()
    files = write_data()
    train_detector().export("detector.pkl")
    detector = load_learner("detector.pkl")

    options = [fe.MacroF1("green", "zero"), fe.WeightedF1(weights="predicted"), fe.MeanIoU((), codes=CODES, name="all")]
    loss, metrics = CrossEntropyLossFlat(axis=1, ignore_index=3), [*fe.seg_metrics(), *options]
    segmenter = Learner(segmentation_dls(files), nn.Conv2d(3, 4, 3, padding=1), loss, metrics=metrics)
    with segmenter.no_bar(), segmenter.no_logging():
        segmenter.fit(12, 0.05)
    segmenter.export("segmenter.pkl")

    views = fe.Views(scales=(1,), tile=110)
    sources, targs = detector.tta_preds(dl=detection_dls(valid_pct=1).valid, views=views)
    saved = {f"source{index}": source for index, source in enumerate(sources)}
    saved |= {"fused": fe.fuse(sources), "empty": fe.fuse(sources, skip_box_thr=1)}
    for name, found in saved.items():
        found.save(f"{name}.json")
    many = [index for index in range(len(targs)) for _ in range(5)]
    params = fe.tune_fusion([source[many] for source in sources], targs[many]).params
    Path("settings.json").write_text(json.dumps(params))

    expected = {
        "detector": use_detector(detector, files),
        "segmenter": use_segmenter(load_learner("segmenter.pkl"), files),
        "saved": {name: describe(found) for name, found in saved.items()},
        "map": float(fe.mean_ap(saved["fused"], targs)),
        "settings": rows(fe.fuse(sources, **params)),
    }
    Path("expected.json").write_text(json.dumps(expected))
    for file in [*Path().glob("*.pkl"), *Path().glob("*.json")]:
        if file.name != "instances.json":
            shutil.copy(file, folder)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(destination)
