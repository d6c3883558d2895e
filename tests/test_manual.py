"""The lessons, the demo, and the code in the README and the docs, all on drawn scenes and with no download."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import fastai.vision.all
import nbformat
import pytest
import torch
import torchvision
from detectors import detr
from nbclient import NotebookClient

import fastai_ensemble
from fastai_ensemble.demo.scenes import CODES, SIZE, write_scenes

ROOT = Path(__file__).parents[1]


def write_coco(folder, truth):
    rows = zip(truth.image_of_each_box().tolist(), truth.columns.labels.tolist(), truth.columns.xywh().tolist())
    document = {
        "images": [{"id": image, "file_name": file.name} for image, file in enumerate(truth.items)],
        "annotations": [
            {
                "image_id": image,
                "category_id": label,
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x, y + h]],
            }
            for image, label, (x, y, w, h) in rows
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(truth.vocab) if label],
    }
    (folder / "instances.json").write_text(json.dumps(document))


def write_voc(folder, truth):
    (folder / "images").rename(folder / "JPEGImages")
    (folder / "Annotations").mkdir()
    for file, found in zip(truth.items, truth):
        edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        boxes = (edges.format(*box) for box in found.boxes.tolist())
        objects = "".join(
            f"<object><name>{name}</name><bndbox>{box}</bndbox></object>" for name, box in zip(found.names, boxes)
        )
        size = f"<size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
        (folder / "Annotations" / f"{file.stem}.xml").write_text(f"<annotation>{size}{objects}</annotation>")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Drawn stand-ins for the three data sets, and random weights where pretrained ones would be cached."""
    folder = tmp_path_factory.mktemp("data")
    files = write_scenes(folder / "camvid", 20).items
    (folder / "camvid/codes.txt").write_text("\n".join(CODES))
    (folder / "camvid/valid.txt").write_text("\n".join(file.name for file in files[12:]))
    write_coco(folder / "coco_val", write_scenes(folder / "coco_val", 52))
    write_coco(folder / "small/coco_val", truth := write_scenes(folder / "small/coco_val", 10))
    truth.save(folder / "small/boxes.csv")
    write_scenes(folder / "small/yolo/train", 4).save_yolo(folder / "small/yolo/train/labels")
    (folder / "small/yolo/data.yaml").write_text("train: train/images")
    write_coco(folder / "small/nuclei", write_scenes(folder / "small/nuclei", 10))
    (folder / "small/nuclei/instances.json").rename(folder / "small/nuclei/instances_train.json")
    write_voc(folder / "bccd", write_scenes(folder / "bccd", 25))
    detr(CODES[1:4]).save_pretrained(folder / "detr")
    for name in ("camvid", "bccd", "detr"):
        (folder / "small" / name).symlink_to(folder / name)
    (folder / "hub/checkpoints").mkdir(parents=True)
    for name in ("resnet18", "resnet34"):
        model = torchvision.models.get_model(name, zero_init_residual=True)
        for weights in torchvision.models.get_model_weights(name):
            torch.save(model.state_dict(), folder / "hub/checkpoints" / weights.url.split("/")[-1])
    return folder


@pytest.fixture
def offline(data, monkeypatch):
    settings = {
        "FASTAI_ENSEMBLE_DATA": data,
        "FASTAI_ENSEMBLE_DETECTOR": data / "detr",
        "TORCH_HOME": data,
        "HF_HUB_OFFLINE": 1,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(data / "small")


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("file", sorted(ROOT.glob("nbs/*.ipynb")), ids=lambda file: file.stem)
def test_a_lesson_runs_from_top_to_bottom(file, tmp_path):
    lesson = nbformat.read(file, 4)
    assert not any(cell.outputs for cell in lesson.cells if "shows-data" in cell.metadata.get("tags", ()))
    NotebookClient(lesson, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in lesson.cells for output in cell.get("outputs", ()))


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.stem)
def test_a_pages_code_runs(page):
    """Some start from a model or from learners that their reader already has."""
    names = {"__name__": "__main__"}
    exec("from fastai.vision.all import *\nfrom fastai_ensemble import *", names)
    if page.stem == "tuning":
        exec("dls = DetectionDataLoaders.from_coco('coco_val/instances.json', 'coco_val/images', valid_pct=1)", names)
        names["learn"], names["other_learn"] = (names["detection_learner"](names["dls"], detr(3)) for _ in range(2))
    names["model"] = detr(3)
    for block in code_blocks(page):
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo(tmp_path):
    command = [sys.executable, "-m", "fastai_ensemble.demo", "--scenes", "48", "--epochs", "1", "--out", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"mAP with.* 0\.\d{3}", printed)) == 2 and "void counted" in printed
    assert sorted(file.name for file in tmp_path.iterdir()) == ["detection.png", "segmentation.png"]


def test_importing_loads_nothing_heavy():
    script = "import sys, fastai_ensemble; print({'numba', 'transformers', 'accelerate'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "set()"


def test_public_names_are_documented_and_shadow_none_of_fastais(capsys):
    assert not set(fastai_ensemble.__all__) & set(vars(fastai.vision.all))
    learner = fastai.vision.all.Learner
    for public in [
        *(getattr(fastai_ensemble, name) for name in fastai_ensemble.__all__),
        learner.tta_wbf,
        learner.tta_preds,
        learner.tta_masks,
    ]:
        fastai.vision.all.doc(public)
        assert inspect.getdoc(public).splitlines()[0] in capsys.readouterr().out
