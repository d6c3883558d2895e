"""What the benchmarks share: the data folder, pretrained ResNets, timing and tables."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torchvision
from fastai.vision.all import Callback, CancelValidException

CACHE = Path(os.environ.get("FASTAI_ENSEMBLE_CACHE", Path.home() / ".cache/fastai_ensemble"))


def data_folder(name):
    """A folder of the real data, which `FASTAI_ENSEMBLE_DATA` points at."""
    folder = Path(os.environ.get("FASTAI_ENSEMBLE_DATA", "")) / name
    if not folder.is_dir():
        sys.exit(f"skipped: set FASTAI_ENSEMBLE_DATA to the folder that holds {name}/ (see docs/benchmarks.md)")
    return folder


def pretrained_resnet(depth, **kwargs):
    """torchvision's ResNet with timm's ImageNet weights from the Hugging Face hub."""
    import timm

    model = getattr(torchvision.models, f"resnet{depth}")(**kwargs)
    model.load_state_dict(timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).state_dict())
    return model


def has_bf16(device):
    """Whether a device has instructions for bf16. Without them it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def in_bf16_if_fast(learn):
    return learn.to_bf16() if has_bf16(learn.dls.device) else learn


class NoValidation(Callback):
    """For a model that is scored once it is trained. Validating after each epoch would add up to a quarter."""

    def before_validate(self):
        raise CancelValidException


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_times(*calls, rounds=5):
    """The least time of each call. They take turns, so that a slow spell of the machine hits them all."""
    for call in calls:
        call()
    return [min(times) for times in zip(*([seconds(call) for call in calls] for _ in range(rounds)))]


def own_process():
    """Where a peer's model is timed. In ours, it would gain by the heap that our runs leave behind."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def print_header(*names):
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
