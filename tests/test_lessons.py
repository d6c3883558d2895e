"""The lessons run as they stand, offline, on tiny drawn stand-ins for their downloads; and what they have stored."""

import importlib.util
import os
import re
from pathlib import Path

import downloads
import nbformat
import numpy as np
import pytest
import torch
import torchvision
from detectors import detr
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from fastai_ensemble import Detections

FILES = sorted(Path(__file__).parents[1].glob("nbs/*.ipynb"))
each_lesson = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)

# The lessons' cells are not changed, but there is no point in many epochs on a few drawn images.
SHORT_TRAINING = """
from fastai.learner import Learner
Learner.fit = lambda self, n_epoch, *args, fit=Learner.fit, **kwargs: fit(self, min(n_epoch, 2), *args, **kwargs)
"""


def scenes(n, width, height):
    """`(name, pixels, masks)` of images with three bright rectangles side by side."""
    rng, third = np.random.default_rng(0), width // 3
    for index in range(n):
        pixels, masks = rng.integers(0, 80, (height, width, 3), np.uint8), np.zeros((3, height, width), bool)
        for channel, mask in enumerate(masks):
            left, top = channel * third + rng.integers(3), rng.integers(height // 2)
            mask[top : top + height // 3, left : left + third - 3] = True
            pixels[mask, channel] += 170
        yield f"scene_{index:02}", pixels, masks


def camvid():
    members = {"codes.txt": b"Road\nCar\nSign\nVoid\nTrain", "valid.txt": b"scene_00.png\nscene_01.png"}
    for name, pixels, masks in scenes(6, 32, 24):
        members[f"images/{name}.png"] = downloads.encoded(pixels)
        members[f"labels/{name}_P.png"] = downloads.encoded(np.tensordot([1, 2, 3], masks, 1).astype(np.uint8))
    return members


def bccd():
    """Either list names half of the images, which is ten: the fewest that tuning takes."""
    names = "\n".join(f"scene_{index:02}" for index in range(10)).encode()
    members = {"ImageSets/Main/train.txt": names, "ImageSets/Main/val.txt": names}
    for name, pixels, masks in scenes(20, 96, 72):
        boxes = torchvision.ops.masks_to_boxes(torch.from_numpy(masks))
        members |= downloads.voc_members(
            name, pixels, Detections(boxes, None, [0, 1, 2], vocab=["RBC", "WBC", "Platelets"])
        )
    return members


def nuclei():
    """One image is larger than the rest, as some of the real ones are."""
    members = {}
    for name, pixels, masks in [*scenes(10, 32, 32), ("wide", *next(scenes(1, 48, 40))[1:])]:
        members |= downloads.nuclei_members(name, pixels, masks)
    return members


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder that serves as fastai's cache, torch's cache and the working folder."""
    folder = tmp_path_factory.mktemp("home")
    downloads.seed_camvid(folder, camvid())
    downloads.seed_bccd(folder, bccd())
    downloads.seed_nuclei(folder, nuclei())
    detr(["person", "cup"]).save_pretrained(folder / "facebook/detr-resnet-50")
    weights = folder / "hub/checkpoints" / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name
    weights.parent.mkdir(parents=True)
    torch.save(torchvision.models.resnet18(zero_init_residual=True).state_dict(), weights)
    return folder


def execute(notebook, kernel):
    client = NotebookClient(notebook, kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


def notebook_of(code):
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])


@pytest.fixture(scope="module")
def kernel(home):
    """One serves all the lessons, since importing fastai takes longer than most of them."""
    settings = {"FASTAI_HOME": str(home), "TORCH_HOME": str(home), "HF_HUB_OFFLINE": "1", "MPLBACKEND": "inline"}
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=home, env=os.environ | settings)
    try:
        execute(notebook_of(SHORT_TRAINING), manager)
        yield manager
    finally:
        run_sync(manager.shutdown_kernel)(now=True)


def code_cells(lesson):
    return [cell for cell in lesson.cells if cell.cell_type == "code"]


def has_picture(cell):
    return any(kind.startswith("image/") for output in cell.outputs for kind in output.get("data", ()))


@each_lesson
def test_a_lesson_runs_from_top_to_bottom(file, kernel):
    stored, lesson = nbformat.read(file, 4), nbformat.read(file, 4)
    code = "\n".join(cell.source for cell in code_cells(lesson))
    if "skimage" in code and not importlib.util.find_spec("skimage"):
        pytest.skip("this lesson's photos come with scikit-image, which is not installed")
    assert "environ" not in code and "getenv" not in code
    # Any other download would go to the network.
    assert set(re.findall(r"https?://[^\"]+", code)) <= {downloads.BCCD, downloads.NUCLEI}
    assert set(re.findall(r"URLs\.(\w+)", code)) <= {"CAMVID"}

    execute(notebook_of("%reset -f"), kernel)
    execute(lesson, kernel)
    for old, new in zip(code_cells(stored), code_cells(lesson)):
        assert has_picture(new) == (has_picture(old) or "shows-data" in old.metadata.get("tags", ())), new.source


@each_lesson
def test_a_lesson_is_stored_with_clean_outputs(file):
    cells = code_cells(nbformat.read(file, 4))
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)]
    assert sum(map(has_picture, cells)) >= 4 and file.stat().st_size < 1_600_000
    for cell in cells:
        if "shows-data" in cell.metadata.get("tags", ()):
            assert not cell.outputs, "CamVid's frames may not be shown"
        for output in cell.outputs:
            texts = [
                output.get("text", ""),
                *(output.get("data", {}).get(f"text/{kind}", "") for kind in ("plain", "html")),
            ]
            assert output.output_type != "error" and output.get("name") != "stderr", cell.source
            assert not re.search(r"<progress|Warning|/(home|root|tmp|Users)/", "".join(texts)), cell.source


@each_lesson
def test_a_lessons_links_lead_somewhere(file):
    prose = "\n".join(cell.source for cell in nbformat.read(file, 4).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert targets and [target for target in targets if not (file.parent / target).exists()] == []
