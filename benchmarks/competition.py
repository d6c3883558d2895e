"""A competition on BCCD: from a CSV of boxes through two folds, tuning and a threshold to a submission file."""

import shutil
import tempfile
from pathlib import Path

from common import NoValidation, data_folder, in_bf16_if_fast, print_header, print_row
from detectors import small_fcos
from fastai.vision.all import Flip, FuncSplitter, set_seed
from torch import nn

from fastai_ensemble import (
    DetectionDataLoaders,
    DetectionReport,
    DetectionSet,
    detection_learner,
    ensemble_wbf,
    fuse,
    mean_ap,
    oof_preds,
    tune_fusion,
)

LAYOUT = "name score x1 y1 x2 y2"


def compete(path):
    """All that a competitor writes."""
    folds = []
    for fold in range(2):
        splitter = FuncSplitter(lambda file, fold=fold: int(file.stem[-1]) % 2 == fold)
        dls = DetectionDataLoaders.from_csv(path / "train.csv", splitter=splitter, batch_tfms=Flip(), bs=4)
        model = small_fcos(len(dls.vocab), min_size=256)
        # A box's four distances pass through a ReLU. From a bias of 0, one can die there and never learn.
        nn.init.ones_(model.head.regression_head.bbox_reg.bias)
        learn = in_bf16_if_fast(detection_learner(dls, model))
        learn.fit_one_cycle(8, slice(4e-4, 1.5e-3), cbs=NoValidation())
        folds.append(learn)

    sources, targs = oof_preds(folds, views=3)
    params = tune_fusion(sources, targs).params
    threshold = DetectionReport(fuse(sources, **params), targs).best_threshold

    preds, _ = ensemble_wbf(folds, items=path / "test", views=3, **params)
    preds.filter(min_score=threshold).save_submission(path / "submission.csv", LAYOUT)
    return folds, preds, params, threshold


def host(path):
    """Lay BCCD out as a competition, and return the hidden truth: that of its val and test images."""
    bccd = data_folder("bccd")
    truth = DetectionDataLoaders.from_voc(bccd / "Annotations", bccd / "JPEGImages", valid_pct=1).truth()
    public = set((bccd / "ImageSets/Main/train.txt").read_text().split())
    files = [path / ("train" if file.stem in public else "test") / file.name for file in truth.items]
    for original, file in zip(truth.items, files):
        file.parent.mkdir(exist_ok=True)
        shutil.copyfile(original, file)
    truth = DetectionSet(truth, files)
    truth[[file.stem in public for file in files]].save(path / "train.csv")
    return truth[[file.stem not in public for file in files]]


def main():
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        hidden = host(path := Path(folder))
        folds, ensemble, params, threshold = compete(path)
        alone = [learn.tta_wbf(items=path / "test", views=3, **params)[0] for learn in folds]
        submitted = DetectionSet.load(path / "submission.csv", hidden, layout=LAYOUT)
    rows = {f"fold {fold}": (preds, preds.filter(threshold)) for fold, preds in enumerate(alone)}
    print_header(f"{len(hidden)} hidden images", "mAP of all boxes", f"mAP from {threshold} up", "F1")
    for name, (preds, cut) in (rows | {"the ensemble": (ensemble, submitted)}).items():
        f1 = DetectionReport(cut, hidden, min_score=0).to_dataframe().loc["micro avg", "f1"]
        print_row(name, *(f"{100 * one:.2f}" for one in (mean_ap(preds, hidden).map, mean_ap(cut, hidden).map, f1)))


if __name__ == "__main__":
    main()
