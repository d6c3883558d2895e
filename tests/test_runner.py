"""The runner with a task of the test's own, and what a run does when a model or a file fails."""

import gc
import weakref
from typing import ClassVar

import numpy as np
import pytest
import torch
from detectors import FAMILIES, detr, fcos, rt_detr, yolos
from fastai.vision.all import Resize
from PIL import Image
from scenes import SCENES, VOCAB, Reader, assert_finds, block_dls, paint, plain_learner, write_scenes
from test_detection_learner import Wrapper, coco_dls, inputs_of
from torch import nn

from fastai_ensemble import Detections, SingleView, Views, detection_learner, ensemble_wbf, fuse, view_budget
from fastai_ensemble.adapters import InputSpec, adapt
from fastai_ensemble.learner.runs import LearnerRun

PLAIN = [SingleView()]


class Brightness:
    """An adapter for another task: it gives each input's red channel."""

    model, input = nn.Identity(), InputSpec(stride=8)

    def prepare(self, images):
        pass

    def forward(self, images):
        return images[:, 0]

    def split(self, output, images):
        return list(output)


class RedCentres:
    """Where each view that shows red has its centre, in the original image."""

    alive: ClassVar = weakref.WeakSet()
    most_alive = 0

    def __init__(self, size):
        self.centres = []
        self.alive.add(self)
        RedCentres.most_alive = max(RedCentres.most_alive, len(self.alive))

    def add(self, seen):
        ys, xs = np.nonzero(seen.output.numpy() > 0.5)
        self.centres.append((seen.to_original @ [xs.mean() + 0.5, ys.mean() + 0.5, 1])[:2])

    def finish(self):
        return np.array(self.centres)


def test_another_task_needs_only_an_adapter_and_a_reducer_which_is_let_go(tmp_path):
    learn = plain_learner(block_dls(tmp_path, SCENES[:2] * 20, item_tfms=Resize(100)))
    views, task, loader = list(Views("hv", (0.7, 1), rot90=True)), Brightness(), learn.dls.valid
    outcome = LearnerRun(learn, loader, loader.dataset, views, task, task.input, RedCentres).run_all("raise")
    assert [index for index, _ in outcome.finished] == list(range(40))
    for index, image in outcome.finished:
        np.testing.assert_allclose(image.result, [[(24, 25), (26, 162)][index % 2]] * 16, atol=1.5)
    gc.collect()
    assert RedCentres.most_alive <= loader.bs and not RedCentres.alive


class Failing(Reader):
    def __init__(self, error, fails):
        super().__init__()
        self.error, self.fails, self.n_calls = error, fails, 0

    def forward(self, images):
        self.n_calls += 1
        if self.fails(images):
            raise self.error
        return super().forward(images)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        RuntimeError("MPS backend out of memory"),
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
        ValueError("anything else"),
    ],
)
def test_an_error_in_mid_run_is_raised_as_it_is(tmp_path, error):
    model = Failing(error, lambda images: min(images.shape[-2:]) > 140)
    learn = plain_learner(block_dls(tmp_path, item_tfms=Resize(128)), model)
    with pytest.raises(type(error), match=r"the view '×1.2'.*scene\d.png") as caught:
        learn.tta_wbf()
    assert caught.value is error
    assert_finds(learn.tta_wbf(views=Views(scales=1))[0])


def test_a_model_with_the_wrong_channels_fails_on_its_first_call(tmp_path):
    model = nn.Conv2d(1, 6, 3)
    calls = inputs_of(model)
    with pytest.raises(RuntimeError, match="1 channels"):
        plain_learner(block_dls(tmp_path, item_tfms=Resize(128)), model).tta_wbf()
    assert len(calls) == 1


@pytest.mark.parametrize("stride", [1, 2, 8, 32, 64, 128])
def test_an_unknown_model_is_probed_once_on_blanks(tmp_path, stride):
    model = Reader(accepts=lambda height, width: height % stride == width % stride == 0)
    learn, calls = plain_learner(block_dls(tmp_path, bs=1), model), inputs_of(model)
    assert_finds(learn.tta_wbf()[0])
    probes = [not images.any() for images in calls]
    assert probes == sorted(probes, reverse=True) and sum(probes) == (1 if stride == 1 else 5)
    assert calls[sum(probes)].shape[-2:] == (96 + -96 % stride, 160 + -160 % stride)
    calls.clear()
    learn.tta_wbf()
    assert len(calls) == 24


@pytest.mark.parametrize("build", [yolos, detr, rt_detr, fcos, lambda: Wrapper(yolos(), dict)])
def test_an_icon_changes_no_other_image(tmp_path, build):
    learn = detection_learner(coco_dls(tmp_path, item_tfms=None), build())
    photo = paint((203, 117), {"red": (4, 10, 44, 40)})
    together, _ = learn.tta_wbf(items=[Image.new("RGB", (8, 8), "white"), photo])
    assert together[1] == learn.tta_wbf(items=[photo])[0][0] and len(together[1])


@pytest.mark.parametrize("build", [yolos, detr, rt_detr, fcos])
def test_a_known_family_is_not_probed(tmp_path, build):
    model = build()
    calls = inputs_of(model)
    detection_learner(coco_dls(tmp_path, item_tfms=None), model).predict(paint(*SCENES[0]))
    assert len(calls) == 1


class Picky(Reader):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def forward(self, images):
        if not self.check(images):
            raise Exception("expected (batch, channels, height, width) otherwise")
        return super().forward(images)


@pytest.mark.parametrize(
    ("check", "told", "n_sizes"),
    [
        (lambda images: min(images.shape[-2:]) >= 100, {}, 3),
        (lambda images: images.any(), {}, 3),
        (lambda images: images.shape[-2:] == (112, 112), {}, 1),
        (lambda images: max(images.shape[-2:]) <= 112, {"fixed_size": True}, 1),
        (lambda images: images.shape[-1] % 14 == images.shape[-2] % 14 == 0, {"stride": 14}, 3),
    ],
)
def test_what_a_model_takes_is_found_or_told(tmp_path, check, told, n_sizes):
    learn = detection_learner(block_dls(tmp_path, item_tfms=Resize(112, "squish")), Picky(check), **told)
    learn.tta_wbf(views=PLAIN)
    learn.model.seen.clear()
    assert_finds(learn.tta_wbf(views=Views(scales=(0.8, 1.2, 1.5)))[0])
    assert len({image.shape for image in learn.model.seen}) == n_sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_tells_of_nan(tmp_path, family):
    learn = detection_learner(coco_dls(tmp_path, SCENES[:2]), FAMILIES[family]())

    def spoil_blue(_, arguments):
        is_blue = arguments[0][:, 2].amax((1, 2)) > arguments[0][:, 1].amax((1, 2))
        arguments[0][is_blue] = torch.nan

    learn.model.register_forward_pre_hook(spoil_blue)
    with pytest.warns(match="NaN"):
        preds, _ = learn.get_preds(errors="skip")
    assert (preds.items, preds.skipped) == ([tmp_path / "scene0.png"], [tmp_path / "scene1.png"])


def test_a_fusion_that_fails_keeps_the_sources(tmp_path):
    def pile(output, _):
        return [Detections(**one)[np.zeros(10_000, int)] for one in output]

    with pytest.raises(ValueError, match="on one spot") as caught:
        plain_learner(block_dls(tmp_path, SCENES[2:3], bs=1)).tta_wbf(views=Views(scales=1), decode=pile)
    assert_finds(fuse(caught.value.results[0], "nms"), SCENES[2:3])


def test_reading_an_output_changes_no_state():
    detector, images = adapt(Wrapper(detr(["red", "cat"]).eval(), dict), VOCAB), torch.rand(1, 3, 64, 64)
    before = dict(vars(detector))
    (found,) = detector.split(detector.forward(images), images)
    assert vars(detector) == before and found.known_labels == [3]


def cut_short(file):
    file.write_bytes(file.read_bytes()[:120])


def zero_the_tail(file):
    """As an interrupted download leaves it. Noise takes several chunks, so the second one's header is lost."""
    Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)).save(file)
    data = file.read_bytes()
    file.write_bytes(data[:30_000] + bytes(len(data) - 30_000))


SPOILERS = [cut_short, zero_the_tail, lambda file: file.write_text("<html>"), lambda file: file.write_bytes(b"")]


@pytest.fixture
def many(tmp_path):
    (tmp_path / "many").mkdir()
    return write_scenes(tmp_path / "many", SCENES * 12)


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_broken_file_is_named_and_the_work_before_it_is_kept(tmp_path, many, spoil, num_workers):
    learn = plain_learner(block_dls(tmp_path, bs=3, num_workers=num_workers, item_tfms=Resize(100)))
    spoil(many[40])
    with pytest.raises(OSError, match=r"scene40\.png") as caught:
        learn.tta_wbf(items=many, views=Views(scales=1))
    preds, targs = caught.value.results
    assert preds.items == many[:40] and targs is None
    assert_finds(preds, SCENES * 10)


def test_missing_files_are_named_before_the_model_runs(tmp_path, many):
    learn = plain_learner(block_dls(tmp_path, item_tfms=Resize(100)))
    calls = inputs_of(learn.model)
    for file in (many[30], many[47], tmp_path / "scene3.png"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match=r"2 of the image files.*scene30.png, .*scene47.png"):
        learn.tta_wbf(items=[paint(*SCENES[0]), *map(str, many)])
    with pytest.raises(FileNotFoundError, match=r"scene3.png"):
        learn.tta_wbf()
    assert not calls


class NanOnMirroredGreen(Reader):
    def forward(self, images):
        records = super().forward(images)
        for record in records:
            is_mirrored = record["labels"].tolist() == [2] and record["boxes"][0, 0] > images.shape[-1] / 2
            record["scores"] = record["scores"] * (torch.nan if is_mirrored else 1)
        return records


def test_nan_names_the_file_and_the_view(tmp_path):
    learn = plain_learner(block_dls(tmp_path, item_tfms=Resize(100)), NanOnMirroredGreen())
    with pytest.raises(ValueError, match=r"scene2.png\) in the view '×1 h-flip'.*NaN") as caught:
        learn.tta_preds(views=Views(scales=1))
    (plain, _), targs = caught.value.results
    assert "decode" not in str(caught.value) and tmp_path / "scene2.png" not in plain.items
    assert plain.items == targs.items and tmp_path / "scene1.png" in plain.items


def test_skipping_goes_on_and_lists_what_it_left_out(tmp_path):
    dls = block_dls(tmp_path, SCENES * 2, item_tfms=Resize(100))
    files, learn = list(dls.valid_ds.items), plain_learner(dls, NanOnMirroredGreen())
    cut_short(files[0])
    files[5].unlink()
    with pytest.warns(match="skipped 4 of"):
        preds, targs = learn.tta_wbf(errors="skip")
        together, same_targs = ensemble_wbf([plain_learner(dls), learn, learn], errors="skip")
    assert preds.skipped == [files[index] for index in (0, 2, 5, 6)] and "4 skipped" in repr(preds)
    assert "NaN" in preds.skip_reasons[1] and together.skipped == preds.skipped and same_targs == targs
    for found in (preds, targs, together):
        assert_finds(found, [SCENES[index] for index in (1, 3, 0, 3)])
    preds.save(tmp_path / "found.json")
    assert type(preds).load(tmp_path / "found.json").skipped == preds.skipped
    with pytest.warns(match="scene0"):
        assert len(learn.tta_wbf(items=[Image.open(file) for file in files[:2]], errors="skip")[0]) == 1
    with pytest.raises(ValueError, match="`errors` is 'ignore'"):
        learn.tta_wbf(errors="ignore")


def test_ctrl_c_keeps_the_finished_images(tmp_path, many):
    model = Failing(KeyboardInterrupt(), lambda _: model.n_calls > 6)
    with pytest.raises(KeyboardInterrupt) as caught:
        plain_learner(block_dls(tmp_path, bs=1), model).tta_wbf(items=many, views=PLAIN)
    assert caught.value.results[0].items == many[:5]


def test_a_source_knows_its_view_and_carries_a_decoders_fields(tmp_path):
    def decode(output, _):
        return [Detections(**one, fields={"hue": torch.eye(4)[one["labels"]]}) for one in output]

    learn, views = plain_learner(block_dls(tmp_path, item_tfms=Resize(100))), Views("v", 1, tile=110)
    sources, targs = learn.tta_preds(views=views, decode=decode)
    assert [source.view for source in sources] == [source[1:][0].view for source in sources] == list(views)
    assert view_budget(sources, targs).best(1)[0].tile is None
    preds, _ = learn.tta_wbf(views=views, decode=decode)
    assert preds.view is None
    for found in [*preds, *sources[-1]]:
        assert torch.equal(found.fields["hue"], torch.eye(4)[found.labels])


@pytest.mark.parametrize("build", [fcos, detr])
def test_parallel_ctx_is_refused(tmp_path, build):
    import fastai.distributed  # noqa: F401

    learn = detection_learner(coco_dls(tmp_path), build())
    with learn.parallel_ctx(), pytest.raises(ValueError, match="use `distrib_ctx`"):
        learn.fit(1)
