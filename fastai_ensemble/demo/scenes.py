"""Drawing scenes of noisy shapes, with their boxes and masks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..detections import Detections, DetectionSet

CODES = ["ground", "disc", "block", "wedge", "Void"]
VOID = CODES.index("Void")
SIZE = (128, 96)


def _shape(label: int, box: list[int]) -> np.ndarray:
    stencil = Image.new("1", SIZE)
    draw, (x1, y1, x2, y2) = ImageDraw.Draw(stencil), (box[0], box[1], box[2] - 1, box[3] - 1)
    if CODES[label] == "wedge":
        draw.polygon([(x1, y2), ((x1 + x2) // 2, y1), (x2, y2)], fill=1)
    else:
        (draw.ellipse if CODES[label] == "disc" else draw.rectangle)((x1, y1, x2, y2), fill=1)
    return np.asarray(stencil)


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, Detections]:
    """A picture, its mask of `CODES`, and its objects with their own masks."""
    pixels, mask = np.full((SIZE[1], SIZE[0], 3), rng.uniform(30, 90, 3)), np.zeros(SIZE[::-1], np.uint8)
    boxes, labels, shapes = [], [], []
    for label in rng.integers(1, VOID, 5).tolist():
        extent = (rng.uniform(14, 38) * rng.uniform(0.8, 1.2, 2)).astype(int)
        corner = rng.integers(0, SIZE - extent)
        box = [*corner.tolist(), *(corner + extent).tolist()]
        if not mask[box[1] : box[3], box[0] : box[2]].any():
            shape = _shape(label, box)
            pixels[shape], mask[shape] = rng.uniform(90, 200, 3) + 45 * (np.arange(3) == label - 1), label
            boxes.append(box)
            labels.append(label)
            shapes.append(shape)
    left = rng.integers(SIZE[0] - 16)
    mask[:, left : left + 16] = VOID  # A strip that nobody labelled.
    noisy = (pixels + rng.normal(0, 25, pixels.shape)).clip(0, 255).astype(np.uint8)
    return noisy, mask, Detections(boxes, None, labels, SIZE, masks=shapes)


def mask_file(image_file: Path) -> Path:
    return image_file.parents[1] / "labels" / f"{image_file.stem}_P.png"


def without_masks(truth: DetectionSet) -> DetectionSet:
    return DetectionSet([Detections(one.boxes, None, one.labels, SIZE) for one in truth], truth.items, truth.vocab)


def write_scenes(folder: Path, n: int, seed: int = 0) -> DetectionSet:
    """Write `n` scenes to `images/` and their masks to `labels/`, as CamVid lays them out, and return their objects."""
    rng, files, truths = np.random.default_rng(seed), [folder / "images" / f"{i:04}.png" for i in range(n)], []
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for file in files:
        pixels, mask, truth = draw_scene(rng)
        Image.fromarray(pixels).save(file)
        Image.fromarray(mask).save(mask_file(file))
        truths.append(truth)
    return DetectionSet(truths, files, ["#na#", *CODES[1:VOID]])
