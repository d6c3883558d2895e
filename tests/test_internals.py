"""What we lean on in fastai, torchvision and transformers beyond their documents. A failure here names what changed."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import faster_rcnn, retinanet, rt_detr, ssd
from fastai.distributed import DistributedDL
from fastai.vision.all import (
    Callback,
    CropPad,
    Datasets,
    Flip,
    FlipItem,
    PILImage,
    PILImageBW,
    RandomCrop,
    RandomResizedCrop,
    RandomResizedCropGPU,
    RatioResize,
    Resize,
    TensorImage,
    TensorMask,
    ToTensor,
    Transform,
)
from fastai.vision.augment import aug_transforms, dihedral_mat, flip_mat
from PIL import Image
from scenes import SCENES, block_dls, plain_learner, write_scenes
from test_detection_learner import coco_dls, inputs_of

from fastai_ensemble._native.threads import run_between_passes
from fastai_ensemble.data import internals
from fastai_ensemble.data.contents import FILE_OPENERS
from fastai_ensemble.segmentation.block import PILClassMask, TensorClassMask

ROOT = Path(__file__).parents[1]


@pytest.fixture
def dls(tmp_path):
    return block_dls(tmp_path, SCENES[:3], item_tfms=[FlipItem(p=1), Resize(32)], num_workers=0)


def test_fastai_distributed_dl_keeps_dl_i_n_and_n_padded(dls, monkeypatch):
    monkeypatch.setattr(DistributedDL, "_broadcast", lambda _, indices, rank: indices)
    loader = DistributedDL(dls.valid, rank=1, world_size=2)
    (images, *_) = next(iter(loader))
    assert internals.is_sharded(loader) and not internals.is_sharded(dls.valid)
    assert internals.unsharded(loader) is dls.valid
    assert (internals.shard_start(loader), len(images), internals.count_unpadded(loader, 2)) == (2, 2, 1)


def test_fastai_keeps_the_workers_in_fake_l(dls):
    assert internals.n_workers(dls.valid.new(num_workers=3)) == 3


def test_fastai_pipelines_list_their_steps_in_fs(dls):
    assert Resize in map(type, internals.transforms_of(dls.valid, "after_item"))


def test_fastai_datasets_have_a_column_in_tls_that_ends_in_a_named_opener(dls, tmp_path):
    for dataset, opener in zip((dls.valid_ds, coco_dls(tmp_path).valid_ds), FILE_OPENERS):
        assert internals.column_steps(dataset)[0][-1].name == opener
        assert internals.input_getter(dataset)(dataset.items[0]) == dataset.items[0]
        assert internals.input_column(dataset)[0].size == SCENES[0][0]


def test_fastai_loaders_reach_their_workers_through_fake_l_d(dls):
    steps = [Resize(16) if isinstance(tfm, Resize) else tfm for tfm in dls.valid.after_item.fs]
    other = internals.with_transforms(dls.valid, after_item=steps)
    assert [next(iter(loader))[0].shape[-1] for loader in (other, dls.valid)] == [16, 32]


def test_fastai_columns_keep_their_class_in_subsets_and_empty_copies(dls):
    internals.cast_targets(dls.valid_ds, kind := type("Own", (type(dls.valid_ds.tls[1]),), {}))
    assert isinstance(dls.valid_ds.new_empty().tls[1], kind)


def test_fastai_openers_are_bound_to_their_image_class(tmp_path):
    deep = type("Deep", (PILImage,), {"_open_args": {"mode": "I"}})
    datasets = [Datasets(write_scenes(tmp_path), [kind.create]) for kind in (PILImage, PILImageBW, deep)]
    assert [internals.opens_in_8_bits(dataset) for dataset in datasets] == [True, True, False]


def test_fastai_loaders_take_split_idx_from_their_data_set(dls):
    plain = internals.as_validation(dls.train_ds)
    assert (plain.split_idx, dls.train_ds.split_idx) == (1, 0)


def test_fastai_image_classes_keep_their_mode_in_open_args():
    assert internals.in_own_mode(PILImageBW(Image.new("RGB", (2, 2)))).mode == "L"


def test_pillow_makes_a_fresh_header_with_new():
    image = Image.new("RGB", (2, 2), "red")
    assert PILImage(internals.fresh_header(image)).getpixel((0, 0)) == (255, 0, 0) and type(image) is Image.Image


def test_fastai_affine_transforms_overwrite_their_split_idx():
    flip = Flip()
    flip(TensorImage(torch.ones(1, 3, 4, 4)), split_idx=0)
    assert flip.split_idx == 0 and not internals.is_training_only(flip) and internals.is_training_only(FlipItem())


@pytest.mark.parametrize(
    "tfm",
    [
        CropPad(30),
        RandomCrop(30),
        Resize((20, 30)),
        RatioResize(50),
        RandomResizedCrop(30),
        RandomResizedCropGPU((20, 30)),
        Flip(size=(20, 30)),
    ],
    ids=lambda tfm: type(tfm).__name__,
)
def test_fastai_resizing_transforms_tell_their_size_and_zoom(tfm):
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[50:70, 90:110] = 255
    image = PILImage.create(pixels)
    is_for_batches = isinstance(tfm, RandomResizedCropGPU | Flip)
    result = (
        tfm(ToTensor()(image)[None].float(), split_idx=1)[0] if is_for_batches else ToTensor()(tfm(image, split_idx=1))
    )
    zoom, size = internals.resizing_of(tfm, (200, 120))
    lit = result.as_subclass(torch.Tensor)[0] / 255
    assert size == (lit.shape[1], lit.shape[0]) and float(lit.sum()) == pytest.approx(400 * zoom[0] * zoom[1], rel=0.25)


def test_fastai_merges_flips_into_aff_fs():
    merged, *_ = aug_transforms(flip_vert=True)
    assert dihedral_mat in [one.func for one in merged.aff_fs] and Flip().aff_fs[0].func is flip_mat


def test_torchs_openmp_threads_run_jobs_and_hand_on_their_errors(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    done = []
    run_between_passes(done.append, range(50))
    assert sorted(done) == list(range(50))
    with pytest.raises(ZeroDivisionError):
        run_between_passes(lambda job: 1 / job, range(-3, 3))


def test_fastai_keeps_callbacks_as_attributes_and_the_precision_in_amp_mode(dls):
    learn = plain_learner(dls)
    assert internals.has_callback(learn, "progress") and internals.autocast_dtype(learn) is None
    assert internals.autocast_dtype(learn.to_bf16()) == torch.bfloat16
    assert internals.autocast_dtype(learn.to_fp32().to_fp16()) == torch.float16


def test_fastai_leaves_a_callbacks_stateattrs_out_of_its_pickle():
    callback = type("Own", (Callback,), {"_stateattrs": ("large",)})()
    callback.large = callback.small = 1
    assert {"large", "small"} & callback.__getstate__().keys() == {"small"}


def test_fastai_pads_masks_through_crop_pad_and_affine_coord_and_converts_by_tensor_cls():
    mask = CropPad(4)(PILClassMask(Image.new("L", (2, 2))), split_idx=1)
    converted = ToTensor()(mask)
    assert type(converted) is TensorClassMask and converted[0, 0] == 255
    shift = torch.tensor([[[1.0, 0, 9], [0, 1, 0]]])
    assert TensorClassMask(TensorMask(torch.zeros(1, 2, 2))).affine_coord(shift, pad_mode="zeros").max() == -1


def test_fasttransform_names_a_transform_after_its_function():
    assert Transform(PILImage.create).name == "PILBase.create"


def test_torchvision_resizes_by_transform_min_size_max_size_and_fixed_size():
    model = retinanet().eval()
    seen = inputs_of(model.backbone)
    model.transform.min_size, model.transform.max_size = (64,), 128
    model([torch.rand(3, 32, 64)])
    assert seen[0].shape[-2:] == (64, 128) and model.transform.fixed_size is None
    assert ssd().transform.fixed_size == (96, 96)


def test_torchvision_heads_tell_their_classes():
    assert faster_rcnn(5).roi_heads.box_predictor.cls_score.out_features == 5
    assert retinanet(5).head.classification_head.num_classes == ssd(5).head.classification_head.num_columns == 5


def test_torchvision_gives_its_loss_by_the_training_flags_of_the_model_rpn_and_roi_heads():
    model = faster_rcnn().eval()
    model.training = model.rpn.training = model.roi_heads.training = True
    losses = model([torch.rand(3, 96, 96)], [{"boxes": torch.tensor([[1.0, 1, 40, 40]]), "labels": torch.tensor([1])}])
    assert len(losses) == 4


def test_transformers_rt_detr_tells_its_strides_and_queries():
    config = rt_detr().config
    assert (list(config.feat_strides), config.num_queries, config.anchor_image_size, config.eval_size) == (
        [8, 16, 32],
        8,
        None,
        None,
    )


def test_every_imported_package_is_declared():
    nodes = [node for file in ROOT.glob("fastai_ensemble/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    packages = {name.split(".")[0] for name in modules} - sys.stdlib_module_names
    packages.remove("supervision")  # Only `to_supervision` imports it, whose caller has it.
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared, installed = {re.match(r"[\w-]+", line)[0] for line in requirements}, packages_distributions()
    assert {installed[package][0].lower() for package in packages} == declared
