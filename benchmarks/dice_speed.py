"""Time per-image Dice inside `learn.validate`, beside MONAI, torchmetrics and one read of the batch."""

import argparse

import torch
from common import print_header, print_row
from fastai.vision.all import Metric
from metrics_speed import Nothing, OneRead, seconds_a_batch
from monai_peer import DiceMetric
from torchmetrics.segmentation import DiceScore

from fastai_ensemble import MeanDice

# Logits' shape, whether each channel is a label, the targets' type, and what else differs.
CASES = [
    ((8, 4, 512, 512), True, torch.float32, ""),
    ((8, 4, 512, 512), True, torch.bool, ""),
    ((8, 4, 512, 512), True, torch.int64, ""),
    ((8, 4, 512, 512), True, torch.float32, "probabilities"),
    ((8, 4, 512, 512), True, torch.float32, "channels-last"),
    ((16, 1, 384, 384), True, torch.float32, ""),
    ((2, 3, 128, 128, 128), True, torch.uint8, ""),
    ((4, 14, 320, 400), True, torch.float32, ""),
    ((8, 3, 64, 64), True, torch.float32, ""),
    ((8, 4, 512, 512), False, torch.int64, ""),
    ((16, 2, 512, 512), False, torch.int64, ""),
    ((2, 14, 96, 96, 96), False, torch.int64, ""),
]


class Monai(Metric):
    """MONAI's Dice, on the masks that it needs."""

    def __init__(self, n_classes, multilabel, cut):
        self.multilabel, self.cut = multilabel, cut
        self.dice = DiceMetric(ignore_empty=False, num_classes=None if multilabel else n_classes)

    def reset(self):
        self.dice.reset()

    def accumulate(self, learn):
        if self.multilabel:
            self.dice(learn.pred > self.cut, learn.y)
        else:  # `max` finds the classes several times as fast as `argmax` does.
            self.dice(learn.pred.max(1, keepdim=True).indices, learn.y[:, None])

    @property
    def value(self):
        return float(self.dice.aggregate())


class Torchmetrics(Monai):
    def __init__(self, n_classes, multilabel, cut):
        self.multilabel, self.cut = multilabel, cut
        self.dice = DiceScore(n_classes, average="macro", input_format="one-hot" if multilabel else "index")

    def accumulate(self, learn):
        masks = learn.pred > self.cut if self.multilabel else learn.pred.max(1).indices
        self.dice.update(masks, learn.y.bool() if self.multilabel else learn.y)  # It takes floats for logits.

    @property
    def value(self):
        return float(self.dice.compute())


def make_batch(shape, multilabel, dtype, note):
    logits = torch.randn(shape)
    noisy = logits + torch.randn(shape)
    targets = (noisy > 1 if multilabel else noisy.argmax(1)).to(dtype)
    logits = logits.sigmoid() if note == "probabilities" else logits
    return logits.contiguous(memory_format=torch.channels_last) if note == "channels-last" else logits, targets


class LogitsAndBytes(OneRead):
    """torch sums narrow integers far slower than it can read them, so their bytes are summed as floats."""

    def accumulate(self, learn):
        self.total = learn.pred.sum(), learn.yb[0].view(torch.float32).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print_header("logits", "targets", "ours, ms", "MONAI / ours", "torchmetrics / ours", "ours / one read")
    for shape, multilabel, dtype, note in CASES:
        batch = tuple(tensor.to(device) for tensor in make_batch(shape, multilabel, dtype, note))
        n_batches = 40 if batch[0].numel() > 1e6 else 400
        idle, _ = seconds_a_batch(Nothing(), batch, n_batches)
        peers = [kind(shape[1], multilabel, 0.5 * (note == "probabilities")) for kind in (Monai, Torchmetrics)]
        theirs = [seconds_a_batch(peer, batch, n_batches // 8) for peer in peers]
        dice = MeanDice(per_image=True, empty=1.0, multilabel=multilabel)
        turns = [[seconds_a_batch(one, batch, n_batches) for one in (dice, LogitsAndBytes())] for _ in range(3)]
        ours, read = (min(time for time, _ in runs) - idle for runs in zip(*turns))
        assert all(abs(turns[0][0][1][1] - values[1]) < 1e-6 for _, values in theirs)
        targets = ("multi-label " if multilabel else "indices ") + str(dtype).removeprefix("torch.")
        ratios = *(f"{(time - idle) / ours:.0f}×" for time, _ in theirs), f"{ours / read:.2f}"
        print_row(f"{'×'.join(map(str, shape))} {note}".strip(), targets, f"{1e3 * ours:.2f}", *ratios)


if __name__ == "__main__":
    main()
