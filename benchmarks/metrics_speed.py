"""Time the eight segmentation metrics inside `learn.validate`, beside torchmetrics and one read of the batch."""

import argparse
import time
from statistics import median

import numpy as np
import torch
from common import data_folder, print_header, print_row
from fastai.vision.all import Callback, DataLoaders, Learner, Metric, Recorder
from PIL import Image
from torch import nn
from torchmetrics import MetricCollection, classification

from fastai_ensemble import seg_metrics

VOID = 255
# Logits' shape, masks, type and layout.
SHAPES = [
    ((8, 32, 360, 480), "CamVid", torch.float32, torch.contiguous_format),
    ((8, 32, 360, 480), "noise", torch.float32, torch.contiguous_format),
    ((8, 32, 360, 480), "CamVid", torch.float32, torch.channels_last),
    ((8, 32, 360, 480), "CamVid", torch.bfloat16, torch.contiguous_format),
    ((8, 32, 180, 240), "CamVid", torch.float32, torch.contiguous_format),
    ((2, 19, 1024, 2048), "noise", torch.float32, torch.contiguous_format),
    ((8, 21, 256, 256), "noise", torch.float32, torch.channels_last),
    ((4, 19, 512, 1024), "noise", torch.float32, torch.channels_last),
    ((8, 4, 512, 512), "noise", torch.float32, torch.channels_last),
    ((8, 16, 256, 256), "noise", torch.float32, torch.contiguous_format),
    ((2, 150, 512, 512), "noise", torch.float32, torch.contiguous_format),
    ((8, 150, 64, 64), "noise", torch.float32, torch.contiguous_format),
    ((8, 16, 64, 64), "noise", torch.float32, torch.contiguous_format),
    ((8, 2, 512, 512), "noise", torch.float32, torch.contiguous_format),
    ((8, 2, 64, 64), "noise", torch.float32, torch.contiguous_format),
]


class Collection(Metric):
    """torchmetrics' six precision, recall and F1 metrics, which share one update."""

    def __init__(self, n_classes, device):
        kinds = classification.MulticlassPrecision, classification.MulticlassRecall, classification.MulticlassF1Score
        metrics = {
            f"{average}{kind.__name__}": kind(n_classes, average=average, ignore_index=VOID)
            for kind in kinds
            for average in ("macro", "weighted")
        }
        self.collection = MetricCollection(metrics).to(device)

    def reset(self):
        self.collection.reset()

    def accumulate(self, learn):
        self.collection.update(learn.pred, learn.y)

    @property
    def value(self):
        return float(self.collection.compute()["macroMulticlassF1Score"])


class OneRead(Metric):
    """The physical limit: reading the logits and the targets once."""

    def accumulate(self, learn):
        self.total = learn.pred.sum(), learn.yb[0].sum()

    @property
    def value(self):
        return float(self.total[0])


class Nothing(Metric):
    value = 0


class Stopwatch(Callback):
    """Times what the `Recorder` does after each batch."""

    def __init__(self, order, ticks):
        self.order, self.ticks = order, ticks

    def after_batch(self):
        if self.pred.is_cuda:
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())


class Passthrough(nn.Linear):
    def forward(self, logits):
        return logits


def make_batch(shape, masks, dtype, layout):
    n, n_classes, height, width = shape
    logits = torch.randn(shape)
    if masks == "noise":
        targets = torch.randint(n_classes, (n, height, width))
        targets[torch.rand(targets.shape) < 0.02] = VOID
    else:
        files = sorted((data_folder("camvid") / "labels").iterdir())[:n]
        arrays = [np.array(Image.open(file).resize((width, height), Image.Resampling.NEAREST)) for file in files]
        targets = torch.from_numpy(np.stack(arrays)).long()
        logits.scatter_(1, targets[:, None], 3.0)  # Mostly right, as a trained model is.
        targets[targets == 30] = VOID
    return logits.to(dtype).contiguous(memory_format=layout), targets


def seconds_a_batch(metrics, batch, n_batches):
    ticks = []
    cbs = [Stopwatch(Recorder.order - 0.5, ticks), Stopwatch(Recorder.order + 0.5, ticks)]
    dls = DataLoaders([batch], [batch] * n_batches)
    dls._device = batch[0].device
    learn = Learner(dls, Passthrough(1, 1), lambda *_: torch.zeros(()), metrics=metrics, cbs=cbs)
    with learn.no_bar():
        values = learn.validate()
    return median(stop - start for start, stop in zip(ticks[2::2], ticks[3::2])), values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print_header("logits", "masks", "ours, ms", "torchmetrics / ours", "ours / one read")
    for shape, masks, dtype, layout in SHAPES:
        batch = tuple(tensor.to(device) for tensor in make_batch(shape, masks, dtype, layout))
        n_batches = 40 if batch[0].numel() > 5e6 else 400
        idle, _ = seconds_a_batch(Nothing(), batch, n_batches)
        theirs, (_, their_f1) = seconds_a_batch(Collection(shape[1], device), batch, n_batches // 10)
        turns = [[seconds_a_batch(one, batch, n_batches) for one in (seg_metrics(VOID), OneRead())] for _ in range(3)]
        ours, read = (min(time for time, _ in runs) - idle for runs in zip(*turns))
        assert abs(turns[0][0][1][3] - their_f1) < 1e-5
        notes = " bf16" * (dtype == torch.bfloat16) + " channels-last" * (layout == torch.channels_last)
        ratios = f"{(theirs - idle) / ours:.0f}×", f"{ours / read:.2f}"
        print_row("×".join(map(str, shape)) + notes, masks, f"{1e3 * ours:.2f}", *ratios)


if __name__ == "__main__":
    main()
