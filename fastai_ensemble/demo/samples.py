"""The drawn scenes in each layout that the manual reads."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

from ..detections import Detections, DetectionSet
from ..detections.saving import encoded_masks
from .scenes import CODES, SIZE, draw_scene, without_masks, write_scenes

_MARKER = ".fastai_ensemble_sample"
_N_TRAIN, _N_VALID = 128, 32


def _write_coco(truth: DetectionSet, file: Path) -> None:
    columns, masks = truth.columns, encoded_masks(truth.columns, truth.offsets, truth.catalog) or []
    rows = zip(truth.image_of_each_box().tolist(), columns.labels.tolist(), columns.xywh().tolist(), masks)
    document = {
        "images": [
            {"id": image, "file_name": Path(str(item)).name, "width": SIZE[0], "height": SIZE[1]}
            for image, item in enumerate(truth.items or ())
        ],
        "annotations": [
            {"id": row, "image_id": image, "category_id": label, "bbox": box, "segmentation": mask.as_json()}
            for row, (image, label, box, mask) in enumerate(rows, 1)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(truth.vocab or ()) if label],
    }
    file.write_text(json.dumps(document))


def _write_voc(objects: Detections, file: Path) -> None:
    box = "<bndbox><xmin>{:g}</xmin><ymin>{:g}</ymin><xmax>{:g}</xmax><ymax>{:g}</ymax></bndbox>"
    rows = zip(objects.names, objects.boxes.tolist())
    lines = "".join(f"  <object><name>{name}</name>{box.format(*corners)}</object>\n" for name, corners in rows)
    file.write_text(f"<annotation>\n{lines}</annotation>\n")


def _write_yolo(boxes: DetectionSet, folder: Path) -> None:
    for split, part in (("train", boxes[:_N_TRAIN]), ("valid", boxes[_N_TRAIN:])):
        part.save_yolo(folder / split / "labels")
        (folder / split / "images").mkdir()
        for item in part.items or ():
            shutil.copy(str(item), folder / split / "images")
    names = ", ".join((boxes.vocab or [])[1:])
    (folder / "data.yaml").write_text(f"train: train/images\nval: valid/images\nnames: [{names}]\n")


def _write_all(folder: Path) -> None:
    truth = write_scenes(folder, _N_TRAIN + _N_VALID)
    boxes = without_masks(truth)
    for name in ("binary_masks", "voc", "test", "photos"):
        (folder / name).mkdir()
    (folder / "codes.txt").write_text("\n".join(CODES))
    _write_coco(truth, folder / "coco.json")
    _write_yolo(boxes, folder / "yolo")
    boxes.save(folder / "boxes.csv")
    for file, objects in zip(sorted((folder / "images").iterdir()), truth):
        _write_voc(objects, folder / "voc" / f"{file.stem}.xml")
        Image.fromarray(np.asarray(objects.masks).any(0) * np.uint8(255)).save(folder / "binary_masks" / file.name)
    rng = np.random.default_rng(1)
    for i in range(8):
        Image.fromarray(draw_scene(rng)[0]).save(folder / "test" / f"test_{i}.png")
    rows = [np.hstack([draw_scene(rng)[0] for _ in range(5)]) for _ in range(5)]
    Image.fromarray(np.vstack(rows)).save(folder / "large.png")
    shutil.copy(str(get_sample_data("grace_hopper.jpg", asfileobj=False)), folder / "photos")
    (folder / _MARKER).touch()


def sample_data(folder: str | os.PathLike[str] = "shapes") -> Path:
    """Write a small data set of drawn discs, blocks and wedges to `folder`, and return its path. Nothing is downloaded.

    A folder that this function wrote before is returned as it is. Any other that exists is refused, so no file is
    ever replaced. The folder holds:

    - `images/`: 160 pictures of 128×96 pixels.
    - `labels/` and `codes.txt`: their class masks as in CamVid, with a strip of `Void` in each.
    - `binary_masks/`: their masks of 0 and 255, where 255 is any shape.
    - `coco.json`, `voc/`, `yolo/` and `boxes.csv`: their boxes in four formats. The COCO file has instance masks too.
    - `test/` and `large.png`: eight more pictures, and one of 640×480 pixels, without labels.
    - `photos/`: matplotlib's public-domain portrait of Grace Hopper, for pretrained models.
    """
    path = Path(folder)
    if (path / _MARKER).is_file():
        return path
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists and is not the sample data; pass another `folder`")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # An interruption leaves no half-written folder.
        _write_all(draft := Path(scratch) / "draft")
        draft.rename(path)
    return path
