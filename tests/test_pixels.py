"""Pixels and boxes stay together, and nothing is flattened."""

import json
import struct
import zlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
import tifffile
from fastai.vision.all import load_learner
from oracles import pycocotools_stats
from PIL import Image
from scenes import (
    SCENES,
    Reader,
    assert_finds,
    block_dls,
    boxes_in,
    coco_document,
    coco_loaders,
    paint,
    plain_learner,
    results_of,
    save_turned,
    stored_sideways,
    write_coco,
)

from fastai_ensemble import DetectionDataLoaders, DetectionSet, detection_learner, ensemble_wbf, fuse, mean_ap
from fastai_ensemble.data.transforms import load_upright

SQUARE = ((120, 120), {"red": (4, 10, 44, 40)})
KINDS = [(".png", False), (".jpg", False), (".jpg", True), (".tif", False), (".webp", False), (".webp", True)]


def photos(folder, scenes, orientations, frames, kinds=None, has_sizes=True, **kwargs):
    """Loaders of turned photos, each labelled in its frame."""
    drawn, names = [], []
    for index, (scene, orientation, frame) in enumerate(zip(scenes, orientations, frames)):
        (suffix, in_xmp), image = kinds[index] if kinds else KINDS[0], paint(*scene)
        names.append(f"photo{index}{suffix}")
        stored = save_turned(image, folder / names[-1], orientation, in_xmp)
        drawn.append((tuple(stored.size), boxes_in(stored)) if frame == "stored" else scene)
    document = coco_document(drawn)
    for image, name in zip(document["images"], names):
        image |= {"file_name": name} | ({} if has_sizes else {"width": None, "height": None})
    return coco_loaders(folder, [], document, **kwargs)


def assert_perfect(dls, scenes):
    for found in results_of(dls):
        assert_finds(found, scenes, tolerance=0)


@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_orientation_in_every_kind_of_file(tmp_path, kind, frame):
    scenes = [SCENES[2]] * 8 + [SQUARE] * 8
    assert_perfect(photos(tmp_path, scenes, [*range(1, 9)] * 2, [frame] * 16, [kind] * 16), scenes)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_photos_in_one_frame(tmp_path, seed):
    rng, scenes, frame = np.random.default_rng(seed), [*SCENES, SQUARE, SQUARE], ["upright", "stored"][seed % 2]
    orientations, kinds = [6, *rng.integers(1, 9, 5).tolist()], [KINDS[n] for n in rng.integers(len(KINDS), size=6)]
    assert_perfect(photos(tmp_path, scenes, orientations, [frame] * 6, kinds, has_sizes=seed < 4), scenes)


def test_a_frame_that_nothing_shows_can_be_stated(tmp_path):
    scenes = [SQUARE, SCENES[0]]
    assert mean_ap(*results_of(photos(tmp_path, scenes, [6, 3], ["stored"] * 2))).map < 1
    assert_perfect(photos(tmp_path, scenes, [6, 3], ["stored"] * 2, frame="stored"), scenes)
    with pytest.raises(ValueError, match="`frame` is 'raw'"):
        coco_loaders(tmp_path, frame="raw")


def test_frames_that_disagree_are_refused_only_if_a_photo_depends_on_them(tmp_path):
    scenes, frames = [*SCENES[:2], SQUARE], ["upright", "stored", "stored"]
    assert_perfect(photos(tmp_path, scenes[:2], [6, 8], frames), scenes[:2])
    with pytest.raises(ValueError, match=r"photo2\.png may be either; pass `frame="):
        photos(tmp_path, scenes, [6, 8, 6], frames)


def test_a_stored_size_with_upright_boxes(tmp_path):
    document = coco_document(SCENES[:1])
    document["images"][0] |= {"width": 120, "height": 200}
    places = write_coco(tmp_path, [], document)
    save_turned(paint(*SCENES[0]), tmp_path / "scene0.png", 6)
    with pytest.raises(ValueError, match="its boxes fit the other; pass `frame="):
        DetectionDataLoaders.from_coco(*places)
    assert_perfect(DetectionDataLoaders.from_coco(*places, valid_pct=1, frame="upright"), SCENES[:1])


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def test_a_png_whose_exif_follows_its_pixels(tmp_path):
    stored, exif = stored_sideways(paint(*SCENES[2]), 6), Image.Exif()
    exif[0x0112] = 6
    places, file = (
        write_coco(tmp_path, [], coco_document([(tuple(stored.size), boxes_in(stored))])),
        tmp_path / "scene0.png",
    )
    stored.save(file)
    file.write_bytes(file.read_bytes()[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + png_chunk(b"IEND", b""))
    assert_perfect(DetectionDataLoaders.from_coco(*places, valid_pct=1), SCENES[2:3])


RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)
COLOURS = np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]])


def write_deep(file, pixels, **options):
    if file.suffix == ".tif":
        tifffile.imwrite(file, pixels, **options)
    elif pixels.ndim == 2:
        Image.fromarray(pixels).save(file)
    else:  # Pillow writes no 16-bit colour.
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
        chunks = [
            (b"IHDR", struct.pack(">2I5B", 64, 48, 16, 2, 0, 0, 0)),
            (b"IDAT", zlib.compress(rows)),
            (b"IEND", b""),
        ]
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks))
    return file


def loaders_of(files, **kwargs):
    document = coco_document([((64, 48), {"red": (4, 4, 30, 30)})] * len(files))
    for image, file in zip(document["images"], files):
        image["file_name"] = file.name
    return coco_loaders(files[0].parent, [], document, **kwargs)


def seen_by(learn, item):
    learn.predict(item)
    return learn.model.seen[-1].permute(1, 2, 0).numpy()


DEEP = [
    ("a.tif", RAMP, np.float32, (0, 1), True),
    ("a.tif", RAMP, np.float32, (0, 255), True),
    ("a.tif", RAMP, np.int32, (0, 255), True),
    ("a.tif", RAMP, np.int32, (0, 65535), True),
    ("a.tif", RAMP, ">u2", (0, 65535), True),
    ("a.png", RAMP, np.uint16, (0, 65535), True),
    ("a.pgm", RAMP, np.uint16, (0, 65535), True),
    ("a.png", COLOURS, np.uint16, (0, 65535), True),
    ("a.png", RAMP, np.uint16, (0, 4095), False),
    ("a.png", RAMP, np.uint16, (0, 255), False),
    ("a.png", RAMP, np.uint16, (7950, 8150), False),
    ("a.pgm", RAMP, np.uint16, (0, 1023), False),
    ("a.tif", RAMP, np.int32, (0, 1_000_000), False),
    ("a.tif", RAMP, np.int16, (-1000, 3000), False),
    ("a.tif", RAMP, np.float32, (-1, 1), False),
    ("a.tif", RAMP, np.float32, (20, 40), False),
    ("a.tif", RAMP, np.float32, (0, 0.0015), False),
    ("a.png", COLOURS, np.uint16, (0, 4095), False),
    ("a.tif", COLOURS, np.uint16, (0, 4095), False),
]


@pytest.mark.parametrize(("name", "picture", "dtype", "limits", "is_evident"), DEEP)
def test_depth_is_kept_or_its_range_is_asked_for(tmp_path, name, picture, dtype, limits, is_evident):
    values = limits[0] + picture * (limits[1] - limits[0])
    pixels = (values if dtype is np.float32 else values.round()).astype(dtype)
    file = write_deep(tmp_path / name, pixels)
    usual = detection_learner(coco_loaders(tmp_path), Reader())
    learners = [detection_learner(loaders_of([file], pixel_range=limits), Reader())]
    if is_evident:
        learners += [usual, detection_learner(loaders_of([file]), Reader())]
    else:
        for call in (lambda: loaders_of([file]), lambda: usual.predict(file)):
            with pytest.raises(ValueError, match=rf"{name}.*`pixel_range=\({limits[0]}, {limits[1]}\)`"):
                call()
    for learn in learners:
        for item in (file, file.read_bytes(), Image.open(file), pixels):
            assert np.abs(seen_by(learn, item) - np.atleast_3d(picture)).max() < 0.006


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}, {"rowsperstrip": 7}], ids=str)
@pytest.mark.parametrize("picture", [RAMP, COLOURS], ids=["grey", "colour"])
def test_a_deep_tiff_on_its_side(tmp_path, picture, options):
    stored = np.rot90((picture * 4095).round().astype(np.uint16))
    file = write_deep(tmp_path / "a.tif", stored, extratags=[(274, "H", 1, 6)], **options)
    learn = detection_learner(loaders_of([file], pixel_range=(0, 4095)), Reader())
    assert np.abs(seen_by(learn, file) - np.atleast_3d(picture)).max() < 0.006


@pytest.mark.parametrize(("low", "span"), [(7950, 200), (0, 4095), (7950, 10)])
def test_dead_and_hot_pixels_hide_no_flat_image(tmp_path, low, span):
    thermal = (low + span * RAMP).astype(np.uint16)
    thermal[0, :2] = 0, 65535
    with pytest.raises(ValueError, match="pixel_range="):
        loaders_of([write_deep(tmp_path / "a.png", thermal)])


def test_a_dark_frame_shares_its_data_sets_range_also_after_export(tmp_path):
    files = [
        write_deep(tmp_path / f"{n}.png", (RAMP * top).astype(np.uint16)) for n, top in enumerate([65535, 50000, 6553])
    ]
    detection_learner(loaders_of(files), Reader(accepts=max)).export(tmp_path / "export.pkl")
    learn = load_learner(tmp_path / "export.pkl")
    assert seen_by(learn, files[2]).max() == pytest.approx(0.1, abs=0.005)
    assert seen_by(learn, write_deep(tmp_path / "a.tif", RAMP.astype(np.float32))).max() == 1
    assert np.asarray(load_upright(files[2])).max() == 25  # As a learner from 0.1.0 was trained.


def test_pixels_without_data_are_black(tmp_path):
    file = write_deep(tmp_path / "a.tif", np.where(RAMP < 0.5, np.nan, RAMP).astype(np.float32))
    seen = seen_by(detection_learner(loaders_of([file]), Reader()), file)
    assert np.abs(seen[..., 0] - np.where(RAMP < 0.5, 0, RAMP)).max() < 0.006


@pytest.mark.parametrize("value", [4095, (1, 1), (9, 0), (0, np.nan), "auto", (0, 1, 2)])
def test_a_bad_range(tmp_path, value):
    with pytest.raises(ValueError, match="`pixel_range` is"):
        coco_loaders(tmp_path, pixel_range=value)


def test_fastais_own_image_block_is_refused_what_it_would_flatten(tmp_path):
    learn = plain_learner(block_dls(tmp_path, bs=1))
    for pixels in (RAMP.astype(np.float32), (RAMP * 4095).astype(np.uint16), (COLOURS * 4095).astype(np.uint16)):
        with pytest.raises(ValueError, match=r"`ImageBlock` flattens.*pixel_range="):
            learn.tta_wbf(items=[write_deep(tmp_path / "a.tif", pixels)])
    assert len(learn.tta_wbf(items=[write_deep(tmp_path / "a.tif", (RAMP * 255).astype(np.uint16))])[0][0]) == 3


def test_a_pgm_has_its_own_values(tmp_path):
    (file := tmp_path / "a.pgm").write_bytes(b"P5 64 48 4095 " + (RAMP * 4095).round().astype(">u2").tobytes())
    seen = seen_by(detection_learner(loaders_of([file], pixel_range=(0, 4095)), Reader()), file)
    assert np.abs(seen[..., 0] - RAMP).max() < 0.006


def test_tiffs_that_pillow_cannot_read_are_refused(tmp_path):
    planes = (COLOURS * 65535).astype(np.uint16).transpose(2, 0, 1)
    with pytest.raises(ValueError, match=r"a\.tif: .*separate planes"):
        loaders_of([write_deep(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")])
    with pytest.raises(OSError, match=r"a\.tif: .*one channel of up to 32"):
        loaders_of([write_deep(tmp_path / "a.tif", COLOURS.astype(np.float32), photometric="rgb")])


def test_a_drawing_in_its_transparency_alone_is_seen(tmp_path):
    Image.fromarray((np.dstack([0 * COLOURS, RAMP]) * 255).round().astype(np.uint8)).save(tmp_path / "a.png")
    seen = seen_by(detection_learner(coco_loaders(tmp_path), Reader()), tmp_path / "a.png")
    assert np.abs(seen[..., 0] - (1 - RAMP)).max() < 0.006


def test_results_files_are_in_the_frame_of_their_annotation_file(tmp_path):
    preds, targs = results_of(photos(tmp_path, [SCENES[0]] * 8, range(1, 9), ["stored"] * 8))
    preds = fuse([preds[:3] + preds[3:], preds])
    preds[5].boxes += 0.123
    preds.save(file := tmp_path / "found.json")
    assert (
        pycocotools_stats(tmp_path / "instances.json", file)[0] == pytest.approx(1) and DetectionSet.load(file) == preds
    )
    records = json.loads(file.read_text())
    del records[0]["fastai_ensemble"]
    file.write_text(json.dumps(records))
    assert DetectionSet.load(file, like=targs) == preds
    DetectionSet(preds, image_ids=preds.catalog.image_ids, category_ids=preds.catalog.category_ids).save(file)
    assert DetectionSet.load(file, like=targs, by="id") == preds  # Upright, as most frameworks read a photo.
    DetectionSet(preds[:4], image_ids=range(100, 104), category_ids=preds.catalog.category_ids).save(file)
    with pytest.raises(ValueError, match="do not show in which frame; pass `frame="):
        DetectionSet.load(file, like=targs, by="id")
    assert DetectionSet.load(file, like=targs, frame="upright")[:4] == preds[:4]


def test_learners_that_see_a_photo_differently_are_not_fused(tmp_path):
    learners = [plain_learner(block_dls(tmp_path, bs=1)), detection_learner(coco_loaders(tmp_path), Reader())]
    save_turned(paint(*SQUARE), tmp_path / "photo.png", 3)
    with pytest.raises(ValueError, match=r"photo\.png has an orientation"):
        ensemble_wbf(learners, items=[tmp_path / "photo.png"])


@pytest.mark.parametrize("is_upright", [True, False])
@pytest.mark.parametrize("as_item", [str, Image.open])
def test_boxes_are_drawn_on_their_objects(tmp_path, as_item, is_upright):
    learn = plain_learner(coco_loaders(tmp_path) if is_upright else block_dls(tmp_path, bs=1))
    save_turned(paint(*SCENES[2]), file := tmp_path / "photo.png", 6)
    preds, _ = learn.tta_wbf(items=[file])
    for show in (lambda: preds[0].show(as_item(file)), preds.show):
        show()
        drawn = boxes_in(np.asarray(plt.gcf().axes[0].images[0].get_array()))
        assert preds[0].boxes[0].tolist() == pytest.approx(drawn["green"], abs=2)
