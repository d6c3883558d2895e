"""The code in the README and the docs, run as a reader would paste it, and the demo. Nothing is downloaded.

A page's Python blocks run in order, in a new folder. A `text` block right after one shows what it prints, without
fastai's progress bars and table of epochs. A word after `text`, which readers do not see, says how it is compared:

- none: word for word.
- `trained`: any number stands for any other, since training differs between processors.
- `varies`: it must print something. The words too come from a model, such as DETR, which a tiny one stands in for.
- `error`: the block must raise that error, word for word.
"""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fastai.vision.all
import pytest
from detectors import detr
from fastprogress import fastprogress
from transformers import DetrImageProcessor

import fastai_ensemble
from fastai_ensemble import DetectionDataLoaders
from fastai_ensemble.demo import sample_data

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(?P<code>(?s:.*?))^```\n(\n```text ?(?P<kind>.*)\n(?P<shown>(?s:.*?))^```\n)?", re.M)
PRETRAINED = "facebook/detr-resnet-50"


def text_of(page):
    return page.read_text(encoding="utf-8")


def comparable(text, kind):
    return (re.sub(r"[-+]?\d+(\.\d*)?(e[-+]\d+)?", "0", text) if kind == "trained" else text).split()


def run_example(page, example, names):
    """Tracebacks give the page and its own line numbers."""
    lines_before = example.string.count("\n", 0, example.start("code"))
    exec(compile("\n" * lines_before + example["code"], str(page), "exec"), names)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Drawing the sample data takes seconds, so each page finds a copy of it."""
    return sample_data(tmp_path_factory.mktemp("sample") / "new/shapes")


@pytest.mark.parametrize(
    "page",
    # The reference's blocks are signatures.
    [page for page in PAGES if page.stem != "reference" and EXAMPLE.search(text_of(page))],
    ids=lambda page: page.stem,
)
def test_a_pages_code_prints_what_it_shows(page, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "shapes")
    monkeypatch.setattr(fastprogress, "NO_BAR", True)
    monkeypatch.setattr(fastprogress, "WRITER_FN", lambda *args, **kwargs: None)
    if f'from_pretrained("{PRETRAINED}"' in re.sub(r"\s", "", text_of(page)):  # transformers tries a folder first.
        detr().save_pretrained(PRETRAINED)
        DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160}).save_pretrained(PRETRAINED)
    names = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text_of(page)):
        kind, shown = example["kind"] or "", example["shown"] or ""
        assert kind in ("", "trained", "varies", "error")
        if kind == "error":
            with pytest.raises(Exception) as caught:
                run_example(page, example, names)
            print(f"{caught.typename}: {caught.value}")
        else:
            run_example(page, example, names)
        printed = capsys.readouterr().out.replace("█\r", "")  # Even a hidden progress bar tries its character.
        if kind == "varies":
            assert printed.strip() and shown.strip(), example["code"]
        else:
            assert comparable(printed, kind) == comparable(shown, kind), example["code"]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them of headings, and those that are written out."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    written = re.findall(r'<a (?:id|name)="([^"]+)"', prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings} | {*written}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def objects_of(dls):
    samples = zip(dls.valid_ds.items, dls.valid_ds)
    return {
        file.name: (boxes.round().tolist(), [dls.vocab[label] for label in labels])
        for file, (_, boxes, labels) in samples
    }


def test_the_sample_data_has_the_same_boxes_in_every_format(shapes):
    coco = objects_of(DetectionDataLoaders.from_coco(shapes / "coco.json", shapes / "images", valid_pct=1))
    assert len(coco) == 160
    assert objects_of(DetectionDataLoaders.from_voc(shapes / "voc", shapes / "images", valid_pct=1)) == coco
    assert objects_of(DetectionDataLoaders.from_yolo(shapes / "yolo", valid_pct=1)) == coco
    assert objects_of(DetectionDataLoaders.from_csv(shapes / "boxes.csv", shapes / "images", valid_pct=1)) == coco


def test_the_sample_data_replaces_no_file(tmp_path):
    (tmp_path / "codes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is not the sample data"):
        sample_data(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]

    (edited := sample_data(tmp_path / "shapes") / "codes.txt").write_text("edited")
    assert sample_data(tmp_path / "shapes") == edited.parent and edited.read_text() == "edited"


def test_the_demo(tmp_path):
    command = [sys.executable, "-m", "fastai_ensemble.demo", "--scenes", "48", "--epochs", "1", "--out", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"mAP with.* 0\.\d{3}", printed)) == 2 and "void counted" in printed
    assert sorted(file.name for file in tmp_path.iterdir()) == ["detection.png", "segmentation.png"]


def test_importing_loads_nothing_heavy():
    heavy = {"numba", "transformers", "accelerate", "ultralytics", "supervision"}
    script = f"import sys, fastai_ensemble; print({heavy} & set(sys.modules))"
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
