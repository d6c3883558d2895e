"""Learners whose model hands on its input, so that a test chooses the output."""

import torch
from fastai.vision.all import DataLoaders, Learner
from torch import nn


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, output):
        return output * self.weight if output.is_floating_point() else output


def any_loss(output, _):
    return output.float().sum() * 0


def echo_learner(outputs, targets, metrics=None, loss=any_loss, bs=2):
    samples = list(zip(outputs, targets))
    dls = DataLoaders.from_dsets(samples, samples, bs=bs, num_workers=0, device="cpu")
    learn = Learner(dls, Echo(), loss, metrics=metrics)
    return learn.remove_cb(learn.progress)


def validated(outputs, targets, metrics, loss=any_loss, bs=2):
    return list(echo_learner(outputs, targets, metrics, loss, bs).validate()[1:])


def squares(n=4, side=16):
    """Masks with an off-centre square of class 1, larger in each."""
    masks = torch.zeros(n, side, side + 4, dtype=torch.long)
    for index, mask in enumerate(masks):
        mask[2 : 5 + index, 3 : 7 + index] = 1
    return masks


def random_case(rng, kind):
    """`(logits, targets, void, options, predicted, classes)` with empty images, absent classes and void pixels."""
    n, size = int(rng.integers(2, 6)), rng.integers(3, 14, rng.choice([2, 2, 3])).tolist()
    n_channels = {"classes": int(rng.choice([3, 5, 14])), "one channel": 1, "two channels": 2, "labels": 3}[kind]
    n_classes, multilabel = max(n_channels, 2), kind == "labels"
    logits = torch.tensor(rng.normal(0, 2, (n, n_channels, *size)), dtype=torch.float32)
    targets = torch.tensor(
        rng.integers(2 if multilabel else n_classes, size=logits.shape if multilabel else (n, *size))
    )
    blank = torch.tensor(rng.random(n) < 0.4)
    targets[blank] = 0
    logits[blank & torch.tensor(rng.random(n) < 0.6), int(kind in ("classes", "two channels")) :] = -20
    void = (255,) if rng.random() < 0.5 else ()
    if void:
        targets[torch.tensor(rng.random(targets.shape) < 0.1)] = 255
        targets[0] = 255 if rng.random() < 0.3 else targets[0]
    options = {"per_image": bool(rng.random() < 0.6), "empty": [None, 1.0, 0.0][rng.integers(3)]}
    classes = list(range(n_classes))
    if rng.random() < 0.5:
        options["exclude"] = classes.pop(0)
    if rng.random() < 0.3:
        classes = options["classes"] = classes[-2:]
    if kind == "classes":
        return logits, targets, void, options, logits.argmax(1), classes
    thresh = options["thresh"] = [None, 0.3, 0.8][rng.integers(3)]
    if multilabel:
        return logits, targets, void, options | {"multilabel": True}, logits.sigmoid() > (thresh or 0.5), classes
    yes = logits.softmax(1)[:, 1] if kind == "two channels" else logits[:, 0].sigmoid()
    return logits, targets, void, options, yes > (thresh or 0.5), classes


KINDS = ["classes", "one channel", "two channels", "labels"]
