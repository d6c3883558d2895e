"""Cheaper passes give the model's own results, whatever its code does, and leave it as it was."""

import platform
import subprocess
import sys
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
from detectors import FAMILIES, detr, fcos
from fastai.vision.all import ConvLayer, Lambda, Resize
from scenes import VOCAB, Reader, block_dls, coco_loaders, plain_learner
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from fastai_ensemble import Views, detection_learner
from fastai_ensemble.adapters import adapt, speedup
from fastai_ensemble.adapters.speedup import Speedup

MANY_PIXELS = 1e12


def with_statistics(model):
    """New batch norms do nothing, which would hide a wrong folding."""
    torch.manual_seed(0)
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            for values in (module.running_mean, module.running_var, module.weight, module.bias):
                if values is not None:
                    values.data.uniform_(0.5, 1.5)
            module.running_mean -= 1
    return model.eval()


def fast(model, images, forward=None):
    return Speedup(model).call(forward or model, images.clone(), MANY_PIXELS, images.clone)


def operations(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.key: event.count for event in profile.key_averages()}


class Block(nn.Module):
    def __init__(self, forward, conv=nn.Conv2d, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv, self.norm, self.other, self.run = conv(3, 3, 3, padding=1), norm(3), nn.BatchNorm2d(3), forward

    def forward(self, images):
        return self.run(self, images)


class NormWithRelu(nn.BatchNorm2d):
    def forward(self, features):
        return super().forward(features).relu()


class StandardisedConv(nn.Conv2d):
    def _conv_forward(self, images, weight, bias):
        return super()._conv_forward(images, weight / weight.std(), bias)


def usual(block, images):
    return block.norm(block.conv(images))


def overwriting(block, images):
    features = block.conv(images)
    images.mul_(2)
    return block.norm(features) + features


def with_other_weights(block, images):
    swapped = [torch.func.functional_call(block.conv, {"weight": n * block.conv.weight}, images) for n in (2, 3)]
    return sum(map(block.norm, swapped)) + usual(block, images)


class Outer(nn.Module):
    """A user's own code around a library's."""

    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = nn.Sequential(ConvLayer(3, 4), ConvLayer(4, 3)), finish

    def forward(self, images):
        return self.finish(self.body(images))


def changed_before_the_norm(block, images):
    features = block.conv(images)
    features[:, 0] = 1
    return block.norm(features)


@torch.jit._script.script
def doubled(features):
    return 2 * features


BLOCKS = {
    "usual": lambda: Block(usual),
    "frozen": lambda: Block(usual, norm=FrozenBatchNorm2d),
    "without weights": lambda: Block(usual, norm=lambda n: nn.BatchNorm2d(n, eps=0.1, affine=False)),
    "timm's": lambda: Block(usual, norm=timm.layers.BatchNormAct2d),
    "without statistics": lambda: Block(usual, norm=lambda n: nn.BatchNorm2d(n, track_running_stats=False)),
    "instance norm": lambda: Block(usual, norm=lambda n: nn.InstanceNorm2d(n, affine=True, track_running_stats=True)),
    "a norm that does more": lambda: Block(usual, norm=NormWithRelu),
    "a conv that does more": lambda: Block(usual, conv=StandardisedConv),
    "reflected": lambda: Block(usual, conv=lambda *sizes, padding: nn.Conv2d(*sizes, 1, 1, padding_mode="reflect")),
    "spectral": lambda: Block(usual, conv=lambda *sizes, padding: nn.utils.spectral_norm(nn.Conv2d(*sizes))),
    "used twice": lambda: Block(lambda block, images: block.norm(own := block.conv(images)) + own),
    "relu between": lambda: Block(lambda block, images: block.norm(F.relu(block.conv(images), inplace=True))),
    "norm first": lambda: Block(lambda block, images: block.conv(block.norm(images))),
    "two norms": lambda: Block(lambda block, images: usual(block, images) + block.other(block.conv(images))),
    "in a list": lambda: Block(lambda block, images: torch.cat([block.conv(images), usual(block, images)])),
    "scripted": lambda: Block(lambda block, images: doubled(block.conv(images))),
    "to numpy": lambda: Block(lambda block, images: torch.tensor(block.conv(images).cpu().numpy())),
    "view": lambda: Block(lambda block, images: usual(block, images).view(2, -1)),
    "written through a view": lambda: Outer(lambda features: (features.flatten(1)[:, :900].zero_(), features)[1]),
    "strided": lambda: Outer(lambda features: features.as_strided((50,), (7,)).clone()),
    "complex": lambda: Outer(lambda features: torch.view_as_complex(features.reshape(2, 3, 32, 12, 2)).abs()),
    "in a library's wrapper": lambda: nn.Sequential(
        Outer(nn.Identity()).body, Lambda(lambda own: own.as_strided((50,), (7,)))
    ),
    "weights swapped": lambda: Block(with_other_weights),
    "input overwritten": lambda: Block(overwriting),
    "changed before the norm": lambda: Block(changed_before_the_norm),
    "by keyword": lambda: Block(lambda block, images: block.norm(input=block.conv(images))),
    "a wide linear layer": lambda: nn.Sequential(nn.Flatten(2), nn.Linear(32 * 24, 8192)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("block", BLOCKS)
def test_any_code_gives_its_own_result(block, mode):
    model, images = with_statistics(BLOCKS[block]()), torch.randn(2, 3, 32, 24)
    with mode():
        output = fast(model, images)
        assert type(output) is torch.Tensor
        torch.testing.assert_close(output, model(images.clone()), atol=2e-5, rtol=1e-5)


@torch.no_grad()
def test_hooks_see_the_layers_own_values():
    model, images, seen = with_statistics(Block(usual)), torch.randn(2, 3, 32, 24), []
    model.conv.register_forward_hook(lambda _, __, output: seen.append(output))
    fast(model, images)
    assert type(seen[0]) is torch.Tensor and torch.allclose(seen[0], model.conv(images), atol=1e-5)


@torch.no_grad()
def test_the_norms_are_really_gone_and_the_layout_is_channels_last():
    model, images = (
        with_statistics(timm.create_model("resnet10t", num_classes=0, global_pool="")),
        torch.rand(1, 3, 64, 64),
    )
    run = Speedup(model)
    assert run.call(model, images, MANY_PIXELS, images.clone).is_contiguous()
    inner = []
    with model.layer2.register_forward_hook(lambda _, __, output: inner.append(output)):  # Too late to be noticed.
        run.call(model, images, MANY_PIXELS, images.clone)
    assert inner[0].is_contiguous(memory_format=torch.channels_last) and not inner[0].is_contiguous()
    assert "aten::batch_norm" not in operations(lambda: run.call(model, images, MANY_PIXELS, images.clone))
    # One small image cannot earn the set-up back.
    assert operations(lambda: Speedup(model).call(model, images, 224**2, images.clone)) == operations(
        lambda: model(images)
    )


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_familys_layers_give_their_own_output(family):
    detector, images, seen = adapt(with_statistics(FAMILIES[family]()), VOCAB), torch.rand(2, 3, 96, 96), []
    detector.backbone().register_forward_hook(
        lambda _, __, output: seen.append(torch.utils._pytree.tree_leaves(output))
    )
    fast(detector.model, images, detector.forward)
    detector.forward(images)
    assert len(seen) == 2
    for ours, own in zip(*seen, strict=True):
        assert (ours.float() - own.float()).abs().max() <= 1e-4 * own.float().abs().max()


def test_the_learner_is_untouched_and_changed_weights_are_never_stale(tmp_path, monkeypatch):
    learn = detection_learner(coco_loaders(tmp_path), with_statistics(detr()))
    state = {name: (one.clone(), one.stride()) for name, one in learn.model.state_dict().items()}
    monkeypatch.setattr(speedup, "_LEAST_PIXELS", 0)
    first, _ = learn.tta_wbf(views=3)
    assert learn.tta_wbf(views=3)[0] == first
    assert not any("forward" in vars(module) for module in learn.model.modules())
    for name, one in learn.model.state_dict().items():
        assert torch.equal(one, state[name][0]) and one.stride() == state[name][1]

    for name, one in learn.model.state_dict().items():
        if name.endswith("running_mean"):
            one.data += 0.5
    changed = learn.tta_preds(views=3)[0][0]
    monkeypatch.setattr(speedup, "_LEAST_PIXELS", float("inf"))
    assert changed[0].scores[:5] == pytest.approx(learn.tta_preds(views=3)[0][0][0].scores[:5], abs=1e-5)


@torch.no_grad()
def test_an_error_leaves_no_layer_replaced_and_other_threads_get_the_plain_ones():
    model, outputs = with_statistics(Block(usual)), []

    def fail(images):
        thread = threading.Thread(target=lambda: outputs.append(model.conv(images)))
        thread.start()
        thread.join()
        raise RuntimeError("the model's own")

    with pytest.raises(RuntimeError, match="the model's own"):
        fast(model, torch.rand(1, 3, 8, 8), fail)
    assert [type(one) for one in outputs] == [torch.Tensor] and "forward" not in vars(model.conv)


def test_a_cpu_takes_large_images_one_by_one_and_small_ones_together(tmp_path):
    for side, most in ((64, 8), (1000, 1)):
        learn, sizes = plain_learner(block_dls(tmp_path, bs=8, item_tfms=Resize(side, "squish")), Reader()), []
        learn.model.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        learn.tta_wbf(views=Views(scales=1))
        assert max(sizes) == most


class Wide(nn.Module):
    """Boxes far from the origin, worked out from a layer's output."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), nn.Conv2d(4, 4, 1)

    def forward(self, images):
        features = self.body(images)
        self.dtype, offsets = features.dtype, self.head(features).mean((2, 3)) * 0
        boxes = offsets + offsets.new_tensor([1001, 11, 1103, 51])
        return torch.cat([boxes, boxes.new_tensor([[0.9, 1]] * len(boxes))], 1)[:, None]


def test_bf16_acts_on_a_cpu_and_boxes_stay_exact(tmp_path):
    learn = detection_learner(coco_loaders(tmp_path, [((1200, 100), {"red": (4, 4, 30, 30)})]), Wide()).to_bf16()
    assert learn.get_preds()[0][0].boxes.tolist() == [[1001, 11, 1103, 51]] and learn.model.dtype == torch.bfloat16
    learn.to_fp32().get_preds()
    assert learn.model.dtype == torch.float32


def test_bf16_rounds_no_anchor_in_prediction_or_training(tmp_path):
    learn, types = detection_learner(coco_loaders(tmp_path, valid_pct=0.5, bs=2), fcos()).to_bf16(), set()
    conv = next(module for module in learn.model.modules() if isinstance(module, nn.Conv2d))
    conv.register_forward_hook(lambda _, __, output: types.add(("features", output.dtype)))
    learn.model.anchor_generator.register_forward_hook(lambda _, __, output: types.add(("anchors", output[0].dtype)))
    for run in (learn.tta_wbf, lambda: learn.fit(1)):
        types.clear()
        run()
        assert types == {("features", torch.bfloat16), ("anchors", torch.float32)}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_large_blocks_are_reused_within_a_run_and_given_back_after():
    """In a new process, for the gaps that other tests leave in the heap would take the blocks."""
    script = """
import resource, torch
from fastai_ensemble._native.memory import memory_kept

def print_resident_megabytes():
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20)

print_resident_megabytes()
with memory_kept():
    torch.ones(2**26)
    print_resident_megabytes()
torch.ones(2**26)
print_resident_megabytes()
"""
    before, within, after = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert within - before > 200 and after - before < 50
