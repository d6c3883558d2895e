"""Train a tiny detector and a tiny segmenter on drawn scenes, and show what TTA and leaving void out each change."""

import argparse
import tempfile
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
from fastai.learner import Learner
from fastai.torch_core import set_seed
from fastai.vision.all import Flip, SegmentationDataLoaders

from .. import (
    DetectionDataLoaders,
    DetectionSet,
    SegmentationLoss,
    SegmentationReport,
    detection_learner,
    mean_ap,
    seg_metrics,
    show_before_after,
)
from .models import tiny_detector, tiny_segmenter
from .scenes import CODES, mask_file, without_masks, write_scenes

_LOADER = {"valid_pct": 0.25, "seed": 0, "bs": 16, "num_workers": 0}


def detect(truth: DetectionSet, epochs: int, figure: Path) -> None:
    print(f"Training a detector for {epochs} epochs ...", flush=True)
    dls = DetectionDataLoaders.from_detections(truth, batch_tfms=Flip(), **_LOADER)
    learn = detection_learner(dls, tiny_detector(len(dls.vocab)))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, 1e-2)
        plain, _ = learn.get_preds()
        fused, targs = learn.tta_wbf()
    print(f"  mAP without TTA     {mean_ap(plain, targs):.3f}\n  mAP with tta_wbf    {mean_ap(fused, targs):.3f}")
    show_before_after(plain, fused, targs, max_n=2, min_score=0.4)
    plt.savefig(figure)
    print(f"  saved {figure}: the two images that TTA changed most, with the changed boxes in bold\n")


def segment(truth: DetectionSet, epochs: int, figure: Path) -> None:
    print(f"Training a segmenter for {epochs} epochs ...", flush=True)
    dls = SegmentationDataLoaders.from_label_func(".", truth.items, mask_file, codes=CODES, **_LOADER)
    learn = Learner(dls, tiny_segmenter(len(CODES)), SegmentationLoss(dls))
    columns = {}
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, 1e-2)
        report = SegmentationReport.from_learner(learn)
        for title, void in (("void left out", None), ("void counted", ())):
            learn.metrics = seg_metrics(void)
            columns[title] = {f"  {metric.name}": value for metric, value in zip(learn.metrics, learn.validate()[1:])}
    print(pd.DataFrame(columns).round(3).to_string())
    _, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    report.plot_classes(ax=left)
    report.plot_confusion_matrix(ax=right)
    plt.savefig(figure)
    print(f"  saved {figure}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m fastai_ensemble.demo", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("demo_output"), help="the folder for the two figures")
    parser.add_argument("--scenes", type=int, default=400, help="how many scenes to draw")
    parser.add_argument("--epochs", type=int, default=8, help="for each model")
    args = parser.parse_args()
    if args.scenes < 24 or args.epochs < 1:
        parser.error("--scenes must be 24 or more, and --epochs 1 or more")
    matplotlib.use("Agg")
    set_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        truth = without_masks(write_scenes(Path(folder), args.scenes))
        detect(truth, args.epochs, args.out.resolve() / "detection.png")
        segment(truth, args.epochs, args.out.resolve() / "segmentation.png")


if __name__ == "__main__":
    main()
