"""Objects' masks in the containers, in fusion, in files and in scores."""

import contextlib
import io
import json
import pickle
import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import CLASSES, VOCAB, stored_sideways
from shapes import (
    ELLS,
    MaskReader,
    as_plain_rle,
    as_polygon,
    as_rle,
    ell,
    ell_document,
    ell_loaders,
    iou,
    outline,
    paint_ells,
)

from fastai_ensemble import (
    DetectionDataLoaders,
    DetectionReport,
    Detections,
    DetectionSet,
    compare_fusion,
    detection_learner,
    fuse,
    mean_ap,
    tune_fusion,
    view_budget,
)
from fastai_ensemble.formats.coco_masks import RunLengths

SIZE = (90, 60)


def found_ells(boxes, scores=None, size=SIZE, **kwargs):
    masks = np.array([ell(size, box) for box in boxes]).reshape(-1, size[1], size[0])
    return Detections(boxes, scores, [1] * len(boxes), size, masks=masks, **kwargs)


def truth_of(dls):
    return detection_learner(dls, MaskReader()).get_preds()[1]


@pytest.mark.parametrize("seed", range(30))
def test_run_lengths_and_crops_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 70, 2).tolist()
    mask = rng.random((height, width)) < rng.choice([0, 0.02, 0.5, 0.98, 1])
    mask[: rng.integers(2) * rng.integers(height)] = mask[:, : rng.integers(2) * rng.integers(width)] = False
    runs = RunLengths.of(coco_mask.encode(np.asfortranarray(mask, np.uint8)))
    left, top, flags = runs.crop()
    assert flags.sum() == mask.sum() and np.array_equal(flags, mask[top:, left:][: len(flags), : flags.shape[1]])
    assert RunLengths.of_crop(left, top, flags, (width, height)) == runs
    assert np.array_equal(Detections([[0, 0, 1, 1]], None, [0], masks=[mask]).masks[0], mask)


def test_masks_follow_their_boxes():
    boxes = [(3, 4, 40, 30), (50, 20, 90, 60), (0, 0, 12, 9)]
    found = found_ells(boxes, [0.9, 0.2, 0.5], vocab=VOCAB)
    masks = found.masks
    assert masks.dtype == torch.bool and not found.fields and Detections([], [], []).masks is None
    assert torch.equal(found[[2, 0]].masks, masks[[2, 0]]) and torch.equal(found.filter(0.4).masks, masks[[0, 2]])
    joined = DetectionSet([found, Detections([], [], [], SIZE)]) + DetectionSet([found[1:]]).with_vocab(VOCAB[::-1])
    assert [len(one.masks) for one in joined] == [3, 0, 2] and torch.equal(joined[2].masks, masks[1:])
    assert torch.equal(joined.as_truth(0.6)[0].masks, masks[:1])
    for copy in (pickle.loads(pickle.dumps(found)), Detections.from_torchvision(found.to_torchvision())):
        assert copy == found
    assert torch.equal(Detections.from_supervision(found.to_supervision()).masks, masks)
    other = found[:]
    other.masks = masks.flip(0)
    assert other != found != Detections(boxes, found.scores, found.labels, SIZE) and torch.equal(found.masks, masks)
    assert DetectionSet([found]).to_dataframe().rle[2].startswith("1 9 61 9")


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.zeros((2, 60, 90), bool), "2 `masks` for 1"),
        (np.zeros((1, 90, 60), bool), "60×90"),
        (np.zeros((60, 90), bool), "shape"),
        (np.full((1, 60, 90), -3.0), "sigmoid"),
    ],
)
def test_bad_masks_are_refused(masks, message):
    with pytest.raises(ValueError, match=message):
        Detections([[0, 0, 5, 5]], None, [1], SIZE, masks=masks)


def test_a_set_with_masks_is_not_joined_to_one_without():
    with pytest.raises(ValueError, match="masks"):
        DetectionSet([found_ells([(3, 4, 40, 30)], [0.5])]) + DetectionSet([Detections([[0, 0, 5, 5]], [0.5], [1])])


@pytest.mark.parametrize("method", ["wbf", "wbf_paper", "nmw"])
@pytest.mark.parametrize("seed", range(4))
def test_a_fused_mask_is_the_weighted_vote_of_soft_masks(method, seed):
    rng, soft = np.random.default_rng(seed), np.zeros((4, 60, 90))
    boxes = np.array([20, 10, 70, 50]) + rng.integers(-1, 2, (4, 4))
    for plane, (x1, y1, x2, y2) in zip(soft, boxes):
        plane[y1:y2, x1:x2] = rng.random((y2 - y1, x2 - x1))
    sources = [Detections([box], [rng.uniform(0.4, 1)], [1], masks=[plane]) for box, plane in zip(boxes, soft)]
    fused = fuse(sources, method, weights=[1, 2, 1, 0.5])
    vote = np.tensordot(fused.member_weights(0), soft[[source for source, _ in fused.members(0)]], 1)
    (x1, y1), (x2, y2) = fused.boxes[0, :2].floor().int(), fused.boxes[0, 2:].ceil().int()
    is_sure, mask = abs(vote - 0.5)[y1:y2, x1:x2] > 0.005, fused.masks[0].numpy()
    assert len(fused.members(0)) == 4 and mask.sum() == mask[y1:y2, x1:x2].sum() > 500
    assert np.array_equal(mask[y1:y2, x1:x2][is_sure], (vote > 0.5)[y1:y2, x1:x2][is_sure])


@pytest.mark.parametrize("method", ["nms", "soft_nms"])
def test_methods_that_keep_a_box_keep_its_mask(method):
    best, others = found_ells([(20, 10, 70, 50)], [0.9]), [found_ells([(22, 12, 72, 52)], [0.8])] * 3
    assert torch.equal(fuse([*others, best], method).masks[0], best.masks[0])


def test_sources_without_masks_move_the_box_and_the_mask_goes_with_it():
    masked, plain = (
        found_ells([(20, 10, 70, 50)], [0.9]),
        Detections([[24, 10, 74, 50], [0, 0, 9, 9]], [0.9] * 2, [1] * 2),
    )
    fused = fuse([plain, masked])
    assert fused.boxes[0].tolist() == [22, 10, 72, 50] and np.array_equal(fused.masks[0], ell(SIZE, (22, 10, 72, 50)))
    surer = Detections([[24, 10, 74, 50]], [1], [1])
    assert np.array_equal(fuse([surer, masked], "nms").masks[0], ell(SIZE, (24, 10, 74, 50)))
    assert not fused.masks[1].any() and fuse([plain, masked], weights=[1, 0]).masks is None


def test_a_box_far_larger_than_its_image_costs_only_its_mask():
    found = Detections([[-1e7, -1e7, 1e7, 1e7]], [0.9], [1], masks=[ell(SIZE, (20, 10, 70, 50))])
    assert torch.equal(fuse([found, found]).masks, found.masks)


def random_sources(n_images, n_sources=3, size=(120, 100), seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.integers(4, 50, (n_images, 4, 2))
    truths = np.concatenate([corners, corners + rng.integers(15, 45, corners.shape)], -1)

    def source():
        images = (own + rng.integers(-2, 3, own.shape) for own in truths)
        return DetectionSet([found_ells(own, rng.random(4), size) for own in images], vocab=VOCAB)

    return [source() for _ in range(n_sources)], [(size, own) for own in truths]


def test_a_set_fuses_as_its_images_do_in_any_order_of_the_sources():
    sources, _ = random_sources(120)
    fused = fuse(sources)
    assert all(fused[image] == fuse([one[image] for one in sources[::-1]]) for image in range(0, 120, 7))


def test_memory_goes_by_the_objects_area_and_not_by_the_images(tmp_path):
    size, corners = (6000, 5000), np.mgrid[0:5900:150, 0:4900:200].reshape(2, -1).T
    records = [
        {
            "image_id": 1,
            "category_id": 1,
            "score": 0.5,
            "segmentation": RunLengths.of_crop(x, y, ell((20, 20), (0, 0, 20, 20)), size).as_json(),
        }
        for x, y in corners.tolist()
    ]
    (tmp_path / "many.json").write_text(json.dumps(records))
    fuse([found_ells([(3, 4, 40, 30)], [0.5])] * 2)  # Compiles.
    tracemalloc.start()
    loaded = DetectionSet.load(tmp_path / "many.json")
    fused = fuse([loaded] * 3)
    fused.save(tmp_path / "fused.json")
    score = mean_ap(fused, loaded.as_truth(0), iou_type="segm").map
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.999 and len(fused[0]) == 1000 and peak < size[0] * size[1] / 2


@pytest.mark.parametrize(
    "encode",
    [
        as_rle,
        as_plain_rle,
        as_polygon,
        lambda _, box: outline(*box),
        lambda _, box: np.reshape(outline(*box), (-1, 2)).tolist(),
        lambda *own: [as_rle(*own)],
    ],
)
def test_coco_masks_are_read_in_every_form(tmp_path, encode):
    for truth, (size, boxes) in zip(truth_of(ell_loaders(tmp_path, document=ell_document(encode=encode))), ELLS):
        assert np.array_equal(truth.masks, np.reshape([ell(size, box) for box in boxes.values()], (-1, *size[::-1])))
    assert truth_of(ell_loaders(tmp_path, masks=False))[0].masks is None


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], r"annotations\[1\] has no 'segmentation'"),
        ([[1, 2, 3, 4, 5, 6, 7]], r"annotations\[1\].*pairs"),
        ({"size": [2, 2], "counts": [3, 9]}, r"annotations\[1\].*RLE"),
        ({"size": [400, 250], "counts": [3, 9]}, r"0.png is 250×400"),
        ({"counts": [3, 9]}, r"annotations\[1\].*size"),
    ],
)
def test_a_bad_segmentation_is_named(tmp_path, segmentation, message):
    document = ell_document()
    document["annotations"][1]["segmentation"] = segmentation
    with pytest.raises(ValueError, match=message):
        ell_loaders(tmp_path, document=document)


def test_a_box_comes_from_its_mask_and_masks_that_miss_their_boxes_are_told_of(tmp_path):
    document, expected = ell_document(encode=as_polygon), truth_of(ell_loaders(tmp_path))
    first, second, _ = document["annotations"]
    del first["bbox"]
    second["bbox"] = [0, 0, 0, 0]
    assert truth_of(ell_loaders(tmp_path, document=document)) == expected
    document = ell_document(encode=lambda size, box: [np.divide(outline(*box), size * 6).tolist()])
    with pytest.raises(ValueError, match="in pixels"):
        ell_loaders(tmp_path, document=document)
    document["annotations"][:2] = first, second
    with pytest.warns(UserWarning, match=r"annotations\[2\]"):
        ell_loaders(tmp_path, document=document)


def test_yolo_polygons_are_masks_in_the_truth_and_in_predictions(tmp_path):
    for folder, score in (("train/labels", ""), ("predicted", " 0.8")):
        (tmp_path / folder).mkdir(parents=True)
        for image, (size, boxes) in enumerate(ELLS):
            shares = {name: np.divide(outline(*box), size * 6) for name, box in boxes.items()}
            lines = [f"{CLASSES.index(name)} {' '.join(map(str, own))}{score}\n" for name, own in shares.items()]
            (tmp_path / folder / f"{image}.txt").write_text("".join(lines))
    (tmp_path / "train/images").mkdir()
    for image, scene in enumerate(ELLS):
        paint_ells(*scene).save(tmp_path / f"train/images/{image}.png")
    options = {"classes": CLASSES, "masks": True, "valid_pct": 1, "num_workers": 0}
    targs = truth_of(DetectionDataLoaders.from_yolo(tmp_path, **options))
    assert np.array_equal(targs[1].masks[0], ell(ELLS[1][0], ELLS[1][1]["blue"]))
    assert mean_ap(DetectionSet.load(tmp_path / "predicted", targs), targs, iou_type="segm").map > 0.999
    (tmp_path / "train/labels/2.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(ValueError, match=r"2.txt: line 1 is a box"):
        DetectionDataLoaders.from_yolo(tmp_path, **options)


def by_pycocotools(truth_file, results_file):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_file)
        truth.dataset["info"] = {}
        evaluator = COCOeval(truth, truth.loadRes(str(results_file)), "segm")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return [np.nan if value < 0 else value for value in evaluator.stats[[0, 1, 2, 3, 4, 5, 8]]]


def figures(result):
    return [getattr(result, name) for name in ("map", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall")]


@pytest.fixture(params=[as_rle, lambda size, box: [(np.array(outline(*box)) * 1.013).tolist()]])
def scored(request, tmp_path):
    """Sources, and their truth, which has a crowd and ids that do not ascend."""
    sources, truths = random_sources(12)
    document = ell_document([(size, {}) for size, _ in truths])
    for image, (size, boxes) in enumerate(truths):
        document["images"][image]["id"] = 50 - image
        for record in (
            ell_document([(size, {"blue": box})], request.param)["annotations"][0] for box in boxes.tolist()
        ):
            number = len(document["annotations"]) + 1
            document["annotations"].append(record | {"id": number, "image_id": 50 - image, "iscrowd": int(number == 3)})
    targs = truth_of(ell_loaders(tmp_path, [(size, {}) for size, _ in truths], document))
    return [one.with_catalog(targs.catalog) for one in sources], targs


def test_pycocotools_scores_our_saved_file_as_we_do(scored, tmp_path):
    sources, targs = scored
    fused = fuse(sources)
    fused.save(tmp_path / "results.json")
    expected = by_pycocotools(tmp_path / "instances.json", tmp_path / "results.json")
    assert 0.2 < expected[0] < mean_ap(fused, targs).map
    assert figures(mean_ap(fused, targs, iou_type="segm")) == pytest.approx(expected, nan_ok=True)
    assert DetectionSet.load(tmp_path / "results.json") == fused
    keys = ("image_id", "category_id", "score", "segmentation")
    bare = [{key: record[key] for key in keys} for record in json.loads((tmp_path / "results.json").read_text())]
    (tmp_path / "bare.json").write_text(json.dumps(bare))
    assert mean_ap(DetectionSet.load(tmp_path / "bare.json", targs), targs, iou_type="segm").map == expected[0]
    with pytest.warns(UserWarning, match="boxes alone"):
        fused.save(tmp_path / "boxes.csv")


def test_tuning_and_the_report_score_masks(scored):
    sources, targs = scored
    expected = mean_ap(fuse(sources), targs, iou_type="segm").map
    assert tune_fusion(sources, targs, iou_type="segm").default_score == pytest.approx(expected)
    assert compare_fusion(sources, targs, n_resamples=20, iou_type="segm").loc["wbf", "mAP"] == pytest.approx(expected)
    assert view_budget(sources, targs, 3, iou_type="segm").tried.mAP.iloc[-1] == pytest.approx(expected)
    solid = [Detections(one.boxes, one.scores, one.labels, masks=one.masks.flip(1) & False) for one in sources[0]]
    report = DetectionReport(DetectionSet(solid).with_catalog(targs.catalog), targs, min_score=0, iou_type="segm")
    assert report.to_dataframe().loc["blue", "recall"] == 0 == report.confusion_matrix().loc["blue", "blue"]
    assert report.errors().loc["background", "count"] == 48 and "mask mAP" in repr(report)
    report.plot_worst(2)


def test_scoring_masks_needs_them_on_both_sides():
    masked, plain = (
        DetectionSet([found_ells([(3, 4, 40, 30)], [0.5])]),
        DetectionSet([Detections([[3, 4, 40, 30]], [0.5], [1])]),
    )
    for preds, targs, name in ((masked, plain, "targs"), (plain, masked, "preds")):
        with pytest.raises(ValueError, match=f"`{name}` has no masks"):
            mean_ap(preds, targs, iou_type="segm")
    assert mean_ap(DetectionSet([Detections([], [], [])]), masked, iou_type="segm").map == 0
    with pytest.raises(ValueError, match="iou_type"):
        mean_ap(masked, masked, iou_type="mask")


@pytest.mark.parametrize("encode", [as_rle, as_polygon])
def test_masks_that_were_drawn_on_a_turned_photos_stored_pixels(tmp_path, encode):
    ell_loaders(tmp_path, ELLS[:1], ell_document(ELLS[:1], encode))
    exif, stored = Image.Exif(), paint_ells(*ELLS[0])
    exif[0x0112] = 6
    stored.save(tmp_path / "0.png", exif=exif)
    dls = DetectionDataLoaders.from_coco(tmp_path / "instances.json", masks=True, valid_pct=1, num_workers=0)
    preds, targs = detection_learner(dls, MaskReader()).get_preds()
    upright = Image.fromarray(targs[0].masks[0].numpy())
    assert iou(stored_sideways(upright, 6), ell(ELLS[0][0], ELLS[0][1]["red"])) == 1
    preds.save(tmp_path / "results.json")
    assert by_pycocotools(tmp_path / "instances.json", tmp_path / "results.json")[0] == pytest.approx(1)
    assert mean_ap(preds, targs, iou_type="segm").map > 0.999 and DetectionSet.load(tmp_path / "results.json") == preds


def test_pictures_show_the_masks(tmp_path):
    found = found_ells([(20, 10, 70, 50)], [0.9])
    layer = found.show(np.zeros((60, 90, 3), np.uint8)).images[-1].get_array()
    assert iou(layer[5::10, 5::10, 3] > 0, found.masks[0]) == 1
    dls = ell_loaders(tmp_path)
    dls.valid.show_batch()
    assert [len(ax.images) for ax in plt.gcf().axes] == [2, 2]
    detection_learner(dls, MaskReader()).show_results(shuffle=False, max_n=1)
    assert len(plt.gcf().axes[0].images) == 3
