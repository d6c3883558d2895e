"""Painted rectangles, and a detector that reads them, so that the right answer of any view is known."""

import json

import numpy as np
import torch
from fastai.vision.all import BBoxBlock, BBoxLblBlock, DataBlock, ImageBlock, IndexSplitter, Learner
from PIL import Image
from torch import nn

from fastai_ensemble import DetectionDataLoaders, detection_learner

CLASSES = ["blue", "green", "red"]
VOCAB = ["#na#", *CLASSES]
# Sizes, and the box of each colour: off-centre, and some so near an edge that a centre crop would lose them.
SCENES = [
    ((200, 120), {"red": (4, 10, 44, 40), "green": (150, 70, 196, 96)}),
    ((110, 190), {"blue": (60, 6, 100, 36), "red": (12, 140, 40, 184)}),
    ((240, 100), {"green": (30, 50, 80, 80)}),
    ((200, 120), {"blue": (120, 16, 150, 60)}),
]


def paint(size, boxes):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for name, (x1, y1, x2, y2) in boxes.items():
        pixels[y1:y2, x1:x2, 2 - CLASSES.index(name)] = 255
    return Image.fromarray(pixels)


def write_scenes(folder, scenes=SCENES):
    files = [folder / f"scene{index}.png" for index in range(len(scenes))]
    for file, scene in zip(files, scenes):
        paint(*scene).save(file)
    return files


def coco_document(scenes=SCENES):
    """Annotations whose ids are not positions, as real ones are not."""
    images = [
        {"id": 100 + index, "file_name": f"scene{index}.png", "width": size[0], "height": size[1]}
        for index, (size, _) in enumerate(scenes)
    ]
    found = [(100 + index, name, box) for index, (_, boxes) in enumerate(scenes) for name, box in boxes.items()]
    annotations = [
        {
            "id": 1 + number,
            "image_id": image,
            "category_id": 10 * (1 + CLASSES.index(name)),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "iscrowd": 0,
        }
        for number, (image, name, (x1, y1, x2, y2)) in enumerate(found)
    ]
    categories = [{"id": 10 * (1 + index), "name": name} for index, name in enumerate(CLASSES)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(folder, scenes=SCENES, document=None):
    """`(annotation file, image folder)`."""
    write_scenes(folder, scenes)
    (folder / "instances.json").write_text(json.dumps(document or coco_document(scenes)))
    return folder / "instances.json", folder


def block_dls(folder, scenes=SCENES, bs=2, num_workers=0, **tfms):
    """Loaders as users build them from fastai's own blocks. Every scene is in both."""
    files = write_scenes(folder, scenes)
    boxes = dict(zip(files, (boxes for _, boxes in scenes)))
    block = DataBlock(
        (ImageBlock, BBoxBlock, BBoxLblBlock(CLASSES)),
        n_inp=1,
        get_y=[lambda file: list(boxes[file].values()), lambda file: list(boxes[file])],
        splitter=IndexSplitter(range(len(files), 2 * len(files))),
        **tfms,
    )
    return block.dataloaders(files * 2, bs=bs, num_workers=num_workers, path=folder)


def read_rectangles(image, threshold=0.5):
    found = []
    for label, lit in enumerate(image.flip(0) > threshold, 1):
        if lit.any():
            xs, ys = lit.any(0).nonzero(), lit.any(1).nonzero()
            found.append([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, 0.9, label])
    rows = torch.tensor(found, dtype=torch.float32).reshape(-1, 6)
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}


class Reader(nn.Module):
    """Finds the extent of each colour, and remembers what it was shown, but for the runner's blank probes."""

    def __init__(self, threshold=0.5, accepts=lambda height, width: True):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.zeros(1)), nn.BatchNorm2d(3)
        self.threshold, self.accepts, self.seen = threshold, accepts, []

    def forward(self, images):
        if not self.accepts(*images.shape[-2:]):
            raise RuntimeError("the sizes of tensors must match")
        self.norm(images)
        self.seen += [image.clone() for image in images if image.any()]
        return [read_rectangles(image, self.threshold) for image in images]


def no_loss(*_):
    return torch.zeros(())


def plain_learner(dls, model=None, **kwargs):
    return Learner(dls, Reader() if model is None else model, **{"loss_func": no_loss, **kwargs})


def assert_finds(preds, scenes=SCENES, tolerance=2.5):
    assert len(preds) == len(scenes)
    for found, (size, boxes) in zip(preds, scenes):
        assert found.size == size
        assert sorted(found.names) == sorted(boxes)
        for name, box in zip(found.names, found.boxes.numpy()):
            np.testing.assert_allclose(box, boxes[name], atol=tolerance)


def coco_loaders(folder, scenes=SCENES, document=None, **kwargs):
    """Our own loaders at their defaults, with every scene in the validation set."""
    return DetectionDataLoaders.from_coco(
        *write_coco(folder, scenes, document), **{"valid_pct": 1, "num_workers": 0, **kwargs}
    )


def write_voc(folder, scenes=SCENES, edit=lambda text: text, encoding="utf-8", files=None):
    """`(annotation folder, image folder)`. `files` are the images, if they are written already."""
    for file, (size, boxes) in zip(files or write_scenes(folder, scenes), scenes):
        objects = "".join(
            f"<object><name> {name}\n</name><part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>\n<bndbox>"
            f"<ymax>{y2}.0</ymax><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax></bndbox></object>\n"
            for name, (x1, y1, x2, y2) in boxes.items()
        )
        header = f"<filename>renämed.jpg</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        file.with_suffix(".xml").write_bytes(edit(f"<annotation>\n{header}{objects}</annotation>").encode(encoding))
    return folder, folder


def results_of(dls):
    """What a perfect detector finds, and the truth."""
    return detection_learner(dls, Reader()).get_preds()


def stored_sideways(image, orientation):
    """The pixels that a camera would store for `image`."""
    turns = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }
    return image.transpose(Image.Transpose[turns[orientation]]) if orientation > 1 else image


def save_turned(image, file, orientation, in_xmp=False):
    """Save `image` as a camera would, and return its stored pixels."""
    stored, exif = stored_sideways(image, orientation), Image.Exif()
    exif[0x0112] = orientation
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()
    quality = {} if file.suffix == ".tif" else {"quality": 100, "subsampling": 0, "lossless": True}
    stored.save(file, **({"xmp": xmp} if in_xmp else {"exif": exif}), **quality)
    return stored


def boxes_in(image):
    """The box of each colour, as someone would draw it on these pixels."""
    found = read_rectangles(torch.tensor(np.array(image)).permute(2, 0, 1) / 255)
    return {VOCAB[label]: box for label, box in zip(found["labels"], found["boxes"].int().tolist())}
