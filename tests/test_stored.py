"""What users stored with each release still opens, and gives what it gave. `stored/make.py` records a release."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from fastai.vision.all import load_learner
from scenes import plain_learner
from stored import make
from torch.utils._pytree import tree_flatten

from fastai_ensemble import DetectionSet, fuse, mean_ap, migration

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("stored/*/expected.json"))
load_old = partial(load_learner, pickle_module=migration)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make.write_data()


def assert_same(actual, expected, tolerance):
    (values, layout), (wanted, wanted_layout) = tree_flatten(actual), tree_flatten(expected)
    assert layout == wanted_layout
    assert values == pytest.approx(wanted, abs=tolerance)


def test_an_exported_detector(release, expected, files):
    assert_same(make.use_detector(load_old(release / "detector.pkl"), files), expected["detector"], 1e-2)


def test_an_exported_segmenter(release, expected, files):
    assert_same(make.use_segmenter(load_old(release / "segmenter.pkl"), files), expected["segmenter"], 1e-9)


def test_a_loaded_learner_exports_again(release, expected, files):
    for name, use in {"detector": make.use_detector, "segmenter": make.use_segmenter}.items():
        load_old(release / f"{name}.pkl").export("again.pkl")
        assert_same(use(load_learner("again.pkl"), files), expected[name], 1e-2)


NOTEBOOK = """
from fastai.vision.all import *
from fastai_ensemble import MeanIoU, migration

class Darker(Transform):
    order = 20
    def encodes(self, image: TensorImage):
        return image / 2

def scaled(factor):
    def scale(image: TensorImage):
        return image * factor
    return scale

files = sorted(Path().glob("scene*.png"))
tfms = [Darker(), Transform(scaled(3), order=21), *aug_transforms()]
label = lambda file: np.zeros((8, 8), np.uint8)
block = DataBlock((ImageBlock, MaskBlock(["a", "b"])), get_y=label, item_tfms=Resize(16), batch_tfms=tfms)
learn = Learner(block.dataloaders(files, bs=1, num_workers=0), nn.Conv2d(3, 2, 1), metrics=MeanIoU())
learn.export()
loaded = load_learner("export.pkl", pickle_module=migration)
print(torch.equal(loaded.predict(files[0])[2], learn.predict(files[0])[2]))
del Darker
for call in (lambda: loaded.dls.test_dl(files, with_labels=True), lambda: load_learner("export.pkl", True, migration)):
    try:
        call().one_batch()
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.usefixtures("files")
def test_a_notebooks_own_code_is_found_by_name_or_asked_for():
    printed = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True, check=True).stdout
    assert "True" in printed.split() and "function `<lambda>`" in printed and "class `Darker`" in printed


def test_saved_detections(release, expected, files):
    for name, description in expected["saved"].items():
        assert_same(make.describe(DetectionSet.load(release / f"{name}.json")), description, 1e-4)
    _, targs = plain_learner(make.detection_dls(valid_pct=1)).tta_wbf()
    assert float(mean_ap(DetectionSet.load(release / "fused.json", like=targs), targs)) == expected["map"]


def test_tuned_settings(release, expected):
    sources = [DetectionSet.load(file) for file in sorted(release.glob("source*.json"))]
    settings = json.loads((release / "settings.json").read_text())
    for rows, old in zip(make.rows(fuse(sources, **settings)), expected["settings"], strict=True):
        # Two of the sources are tiles, whose small boxes the whole views no longer vote against.
        rows, old = np.array(sorted(rows)), np.array(sorted(old))
        np.testing.assert_allclose(np.delete(rows, 4, 1), np.delete(old, 4, 1), atol=1e-4)
        assert (rows[:, 4] > old[:, 4] - 1e-4).all() and np.isclose(rows[:, 4], old[:, 4], atol=1e-4).mean() > 0.8


def test_the_files_name_no_machine(release):
    for file in release.iterdir():
        assert b"site-packages" not in file.read_bytes() and b"/tmp" not in file.read_bytes()
