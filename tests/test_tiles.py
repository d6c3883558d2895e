"""Tiles lose no object, and leave no fragment beside one."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scenes import coco_loaders
from scipy import ndimage
from torch import nn

from fastai_ensemble import Detections, DetectionSet, ResizeShorter, SingleView, Views, detection_learner, fuse

TILES = Views("", 1, tile=256)


class Blobs(nn.Module):
    """Finds each red blob of `least_side` or more, with a box that stops `short` of the input's edges."""

    def __init__(self, least_side=4, short=0, score=0.9):
        super().__init__()
        self.weight, self.least_side, self.short, self.score = nn.Parameter(torch.zeros(1)), least_side, short, score

    def find(self, image):
        (height, width), spans = (
            image.shape[1:],
            ndimage.find_objects(ndimage.label(image[0] > 0.5, np.ones((3, 3)))[0]),
        )
        boxes = torch.tensor([[xs.start, ys.start, xs.stop, ys.stop] for ys, xs in spans]).view(-1, 4).float()
        boxes = boxes.clamp(min=self.short).minimum(torch.tensor([width, height] * 2) - self.short)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= self.least_side).all(1)]
        return {"boxes": boxes, "scores": torch.full([len(boxes)], self.score), "labels": torch.ones(len(boxes)).long()}

    def forward(self, images):
        return [self.find(image) for image in images]


@pytest.fixture
def detect(tmp_path):
    dls = coco_loaders(tmp_path, item_tfms=ResizeShorter(256, 1024))

    def detect(size, boxes=(), views=TILES, shape="rectangle", **model):
        image = size if isinstance(size, Image.Image) else Image.new("RGB", size)
        for x1, y1, x2, y2 in boxes:
            getattr(ImageDraw.Draw(image), shape)((x1, y1, x2 - 1, y2 - 1), "red")
        return detection_learner(dls, Blobs(**model)).tta_wbf(items=[image], views=views)[0][0]

    return detect


def assert_boxes(found, boxes, tolerance=1.0, least_score=0.8):
    assert len(found) == len(boxes) and (found.scores >= least_score).all()
    distances = np.abs(found.boxes.numpy()[:, None] - np.array(boxes)).max(2)
    assert distances.min(0).max() <= tolerance


@pytest.mark.parametrize("views", [TILES, Views(tile=256), Views("", 1, tile=256, overlap=0)], ids=str)
@pytest.mark.parametrize("box", [(150, 100, 330, 106), (100, 150, 106, 330), (40, 220, 1000, 226)])
def test_a_thin_object_over_seams_is_joined(detect, box, views):
    assert_boxes(detect((1024, 1024), [box], views), [box], least_score=0.75)


def test_an_object_that_nearly_fills_an_overlap(detect):
    box = (208, 100, 252, 106)
    assert_boxes(detect((460, 1844), [box]), [box])
    assert_boxes(detect((460, 460), [(208, 208, 252, 252)], [SingleView(tile=256)]), [(208, 208, 252, 252)])


@pytest.mark.parametrize("shape", ["rectangle", "ellipse"])
@pytest.mark.parametrize("short", [0, 6, 10])
@pytest.mark.parametrize("views", [TILES, Views(tile=256), [SingleView(tile=256)]], ids=str)
def test_a_large_object_is_one_box_though_its_pieces_stop_short(detect, views, short, shape):
    box = (130, 110, 900, 870)
    assert_boxes(detect((1024, 1024), [box], views, shape, short=short), [box], tolerance=5)


@pytest.mark.parametrize("size", [(512, 512), (2048, 1024)])
def test_a_view_does_not_vote_against_what_is_too_small_for_it(detect, size):
    found = detect(size, [(100, 100, 112, 112), (300, 300, 450, 450)], least_side=8, score=0.5)
    assert found.scores.tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_it_does_vote_against_what_it_would_have_seen():
    whole = Detections([], [], [], (1000, 1000))
    tile = Detections([[10, 10, 20, 20], [100, 100, 200, 200]], [0.5, 0.5], [1, 1], whole.size, [0, 0, 250, 250])
    assert fuse([whole, tile]).scores.tolist() == pytest.approx([0.5, 0.19], abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_scattered_objects_of_any_size_come_back_once_each(detect, seed):
    rng, boxes = np.random.default_rng(seed), []
    size, tile = rng.integers(600, 1000, 2), [256, (320, 256), (256, 400)][seed % 3]
    for _ in range(60):
        sides = np.exp(rng.uniform(np.log(14), np.log(500), 2)).astype(int)
        corner = rng.integers(0, size - sides)
        if all((corner > np.add(box[2:], 30)).any() or (corner + sides + 30 < box[:2]).any() for box in boxes):
            boxes.append((*corner, *(corner + sides)))
    views = Views("h", 1, tile=tile, overlap=[0.2, 0.1, 0.35, 0.2][seed % 4])
    assert_boxes(detect(tuple(size), boxes, views, least_side=2), boxes, tolerance=3, least_score=0.7)


def test_neighbours_on_either_side_of_a_seam_stay_apart(detect):
    boxes = [(150, 100, 228, 108), (232, 100, 330, 108), (150, 112, 330, 120)]
    assert_boxes(detect((460, 1844), boxes, [SingleView(tile=256)]), boxes)


@pytest.mark.parametrize("line", [(120, 100, 330, 200), (100, 700, 900, 300), (500, 80, 640, 940)])
def test_a_slanting_object_that_only_tiles_resolve_is_joined(detect, line):
    box = [min(line[::2]), min(line[1::2]), max(line[::2]), max(line[1::2])]
    assert_boxes(detect((1024, 1024), [line], [SingleView(tile=256)], "line", least_side=1), [box], tolerance=2)


@pytest.mark.parametrize("seed", range(20))
def test_lines_corners_and_frames_are_one_box_each(detect, seed):
    (x1, x2), (y1, y2) = np.sort(np.random.default_rng(seed).choice(range(20, 1000, 7), (2, 2), False)).tolist()
    image = Image.new("RGB", (1024, 1024))
    path = [(x1, y1, x2, y2), (x1, y1, x1, y2, x2, y2), (x1, y1, x1, y2, x2, y2, x2, y1, x1, y1)][seed % 3]
    ImageDraw.Draw(image).line(path, "red", 12)
    assert_boxes(detect(image, views=[SingleView(tile=256)], least_side=1), [image.getbbox()])


@pytest.mark.parametrize("overlap", [0, 0.2, 0.5])
def test_a_dense_grid_stays_apart(detect, overlap):
    boxes = [(x, y, x + 12, y + 12) for x in range(200, 400, 20) for y in range(200, 400, 20)]
    assert_boxes(detect((512, 512), boxes, [SingleView(tile=256, overlap=overlap)], least_side=1), boxes)


def test_a_box_may_overshoot_its_tile():
    left = Detections([[150, 100, 258, 110]], [0.9], [1], (460, 256), [0, 0, 256, 256])
    right = Detections([[204, 100, 258, 110]], [0.9], [1], (460, 256), [204, 0, 460, 256])
    assert_boxes(fuse([left, right]), [(150, 100, 258, 110)])


def test_a_sure_fragment_does_not_drag_down_an_unsure_whole():
    whole = Detections([[100, 100, 290, 200]], [0.5], [1], (1000, 1000))
    tile = Detections([[100, 100, 256, 200]], [0.99], [1], (1000, 1000), [0, 0, 256, 256])
    assert fuse([whole, tile]) == whole


def test_pieces_are_members_of_their_object_whatever_the_order():
    left = Detections([[150, 100, 256, 110]], [0.9], [1], (460, 256), [0, 0, 256, 256])
    right = Detections([[204, 100, 330, 110]], [0.7], [1], (460, 256), [204, 0, 460, 256])
    fused = fuse([left, right])
    assert fused.boxes.tolist() == [[150, 100, 330, 110]] and 0.7 < fused.scores.item() < 0.9
    assert fused.members(0) == [(0, 0), (1, 0)] and fuse([right, left]).boxes.tolist() == fused.boxes.tolist()
    right.labels += 1
    assert fuse([left, right]).scores.max() < 0.1  # Loose ends of two classes.


def test_oblong_tiles_are_width_by_height_and_survive_saving(tmp_path):
    view = SingleView(tile=[120, 60])
    assert view in Views(tile=(120, 60)) and str(view) == "×1 tiles of 120×60"
    sources, _ = detection_learner(coco_loaders(tmp_path), Blobs()).tta_preds(views=[SingleView(scale=0.5), view])
    assert sources[1][0].region[0].tolist() == [0, 0, 120, 60] and sources[0][0].zoom == pytest.approx(0.5)
    for index, source in enumerate(sources):
        source.save(tmp_path / f"{index}.json")
    loaded = [DetectionSet.load(tmp_path / f"{index}.json", like=sources[0]) for index in range(2)]
    assert loaded[1].view == view and loaded[0].catalog.zooms == sources[0].catalog.zooms
    assert fuse(loaded)[1] == fuse([source[1] for source in sources])
    for tile, error in (((0, 5), ValueError), ((5, 5, 5), TypeError), ((5.5, 5), TypeError)):
        with pytest.raises(error, match="`tile`"):
            Views(tile=tile)
