"""YOLO's text files: one for each image, with a line `class cx cy w h` for each box, in shares of the image."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..messages import naming
from .annotations import AnnotationFile
from .boxes import Place, check_corners, check_scores, check_shares, from_corners, to_corners
from .coco_masks import Segmentation
from .paths import FileIndex, files_under
from .yolo_layout import NAMES_FILE, are_apart, find_layout

_LAST_IMAGE_FOLDER = re.compile(r"^(.*/|)(?:images|JPEGImages)(?=/)", re.IGNORECASE)


class Rows(NamedTuple):
    """The lines of some label files."""

    corners: np.ndarray
    """`[N, 4]`, in shares."""
    classes: np.ndarray
    scores: np.ndarray
    """NaN where a line has none."""
    owners: np.ndarray
    """The file of each."""
    place: Place
    values: np.ndarray
    """All the numbers."""
    starts: np.ndarray
    """Where those of each line start."""
    n_points: np.ndarray
    """Those of each line's polygon, or 0 for a box."""


def _as_numbers(words: list[str], place_of_word: Place) -> np.ndarray:
    try:
        return np.fromiter(map(float, words), float, len(words))
    except ValueError:
        for position, word in enumerate(words):
            with naming(f"{place_of_word(position)} must be numbers with spaces between"):
                float(word)
        raise


def _around_polygons(values: np.ndarray, starts: np.ndarray, n_points: np.ndarray) -> np.ndarray:
    """`[N, 4]` corners of the polygons whose `x, y` pairs begin at `starts`."""
    firsts = np.cumsum(n_points) - n_points
    xs = np.repeat(starts - 2 * firsts, n_points) + 2 * np.arange(n_points.sum())
    points = values[np.column_stack([xs, xs + 1])]
    return np.hstack([np.minimum.reduceat(points, firsts), np.maximum.reduceat(points, firsts)])


def read_rows(files: Sequence[str | None], has_keypoints: bool = False) -> Rows:
    """Boxes or polygons, each with a score after it or without. `None` is a file without lines."""
    words: list[str] = []
    widths: list[int] = []
    n_lines = []
    with naming(lambda: str(file)):
        for file in files:
            lines = []
            if file is not None:
                with open(file, "rb", buffering=0) as opened:
                    lines = [line.split() for line in opened.read().decode("utf-8-sig").splitlines()]
            for line in lines:
                words += line
            widths += map(len, lines)
            n_lines.append(len(lines))
    filled, ends = np.flatnonzero(widths), np.cumsum(n_lines, dtype=int)
    owners, counts = np.searchsorted(ends, filled, "right"), np.array(widths, int)[filled]
    starts = np.cumsum(counts) - counts

    def place(row: int) -> str:
        return f"{files[owners[row]]}: line {filled[row] - ends[owners[row]] + n_lines[owners[row]] + 1}"

    values = _as_numbers(words, lambda word: place(int(np.searchsorted(starts, word, "right")) - 1))
    if (counts < 5).any():
        row = int((counts < 5).argmax())
        raise ValueError(f"{place(row)} has {counts[row]} numbers; a box is `class cx cy w h`")
    corners, classes = to_corners(values[starts[:, None] + np.arange(1, 5)], "cxcywh"), values[starts]
    n_points = (counts - 1) // 2 * (counts > 6) * (not has_keypoints)
    if (is_polygon := n_points > 0).any():
        corners[is_polygon] = _around_polygons(values, starts[is_polygon] + 1, n_points[is_polygon])
    check_corners(corners, place)
    check_shares(corners, place, "divide pixels by its width and height, and give keypoints a `kpt_shape` in the YAML")
    if not (is_whole := (classes >= 0) & (classes < 2**31) & (classes == classes.round())).all():
        raise ValueError(f"{place(int(is_whole.argmin()))} must start with a class, a whole number from 0 up")
    has_score = (counts % 2 == 0) & (not has_keypoints)
    check_scores(scores := np.where(has_score, values[starts + counts - 1], 1), place)
    scores = np.where(has_score, scores, np.nan)
    return Rows(corners, classes.astype(np.int64), scores, owners, place, values, starts, n_points)


def polygons_of(rows: Rows) -> list[Segmentation | None]:
    """Each line's, in shares of its image."""
    if not rows.n_points.all():
        raise ValueError(f"{rows.place(int(rows.n_points.argmin()))} is a box, and `masks=True` needs polygons")
    spans = zip(rows.starts.tolist(), rows.n_points.tolist())
    return [(rows.values[start + 1 : start + 1 + 2 * n].reshape(-1, 2),) for start, n in spans]


def check_classes(rows: Rows, names: Sequence[object]) -> None:
    if (is_unnamed := rows.classes >= len(names)).any():
        row = int(is_unnamed.argmax())
        raise ValueError(
            f"{rows.place(row)} has the class {rows.classes[row]}, but there are {len(names)} names, counted from 0"
        )


def label_files(folder: Path) -> list[str]:
    """Those in `folder` and its subfolders, relative to it."""
    return [file for file in files_under(folder, (".txt",)) if file.rpartition("/")[2] != NAMES_FILE]


def _usual_labels() -> Callable[[str], str | None]:
    """What finds an image's label file: in a `labels` folder in the place of `images`, or else beside the image."""

    @cache
    def listed(folder: str) -> dict[str, str]:
        others = [_LAST_IMAGE_FOLDER.sub(rf"\g<1>{name}", folder) for name in ("Labels", "labels")]
        files = {
            name: own + name
            for own in (folder, *others)
            if os.path.isdir(own or ".")
            for name in os.listdir(own or ".")
        }
        labels = {name: file for name, file in files.items() if name.lower().endswith(".txt")}
        # Windows and macOS do not tell `D.jpg` from `d.jpg`, so there its label may be either.
        stems = {name.rpartition(".")[0] for name in files.keys() - labels.keys()}
        return {name.casefold(): file for name, file in labels.items() if name[:-4] not in stems} | labels

    def find(image: str) -> str | None:
        name = image.rpartition("/")[2]
        labels, usual = listed(image.removesuffix(name)), name.rpartition(".")[0] + ".txt"
        return labels.get(usual) or labels.get(usual.casefold()) or labels.get(f"{name}.txt")

    return find


def _labels_in(folder: Path, image_folder: Path) -> Callable[[str], str | None]:
    files = label_files(folder)
    index = FileIndex(files)

    def find(image: str) -> str | None:
        found = [files[position] for position in index.find(image.rpartition(".")[0] + ".txt")]
        found = [file for file in found if "/" not in file or not are_apart(file, os.path.relpath(image, image_folder))]
        if len(found) > 1:
            raise ValueError(f"the labels of {image} may be {found[0]} or {found[1]} in {folder}")
        return os.path.join(folder, found[0]) if found else None

    return find


def read_yolo(
    path: Path, image_folder: Path | None, names: list[str] | None, with_masks: bool = False
) -> AnnotationFile:
    """A data set's splits. An image without a label file has no objects; a test split without any is left out."""
    layout = find_layout(path, image_folder, needs_names=names is None)
    find_label = _labels_in(path, image_folder) if image_folder and path.is_dir() else _usual_labels()
    if stray := next(filter(find_label, layout.strays), None):
        raise ValueError(f"{stray} has labels, but its folder is named for no split; list the splits in a YAML")
    labels = {image: find_label(image) for images in layout.images.values() for image in images}
    splits = {split: images for split, images in layout.images.items() if any(labels[image] for image in images)}
    for split, images in layout.images.items():
        if split not in splits and (split != "test" or not splits):
            raise FileNotFoundError(
                f"no image of the {split} split of {path}, such as {images[0]}, has a label file, beside it or in a "
                "`labels` folder in the place of `images`; for others, pass their folder and `image_folder=`"
                if images
                else f"the {split} split of {path} holds no image"
            )
    if not splits:
        raise FileNotFoundError(f"{image_folder or path} holds no image; pass the images' folder as `image_folder=`")
    if (names := names or layout.names) is None:
        raise ValueError(f"{path} names no classes, in a YAML, in {NAMES_FILE} or in obj.names; pass `classes=`")
    images = list(dict.fromkeys(image for own in splits.values() for image in own))
    position_of_image = {image: position for position, image in enumerate(images)}
    rows = read_rows([labels[image] for image in images], layout.has_keypoints)
    check_classes(rows, names)
    return AnnotationFile(
        [*map(Path, images)],
        [None] * len(images),
        rows.corners,
        rows.owners,
        rows.classes,
        names,
        {"score": np.nan_to_num(rows.scores, nan=1)},
        splits={split: [position_of_image[image] for image in dict.fromkeys(own)] for split, own in splits.items()},
        are_shares=True,
        masks=polygons_of(rows) if with_masks else None,
    )


def write_yolo(
    folder: Path,
    stems: Sequence[str],
    offsets: np.ndarray,
    corners: np.ndarray,
    classes: np.ndarray,
    scores: np.ndarray | None,
    names: Sequence[str] | None,
) -> None:
    """A file for each of `stems`, which has the rows between its `offsets`, in a folder that has no such files yet."""
    if folder.is_dir() and (earlier := files_under(folder, (".txt",))):
        raise FileExistsError(
            f"{folder} holds {earlier[0]} already; pass a new folder, so that no labels are mixed or lost"
        )
    if odd := [name for name in names or () if [name.strip()] != name.splitlines()]:
        raise ValueError(f"the class {odd[0]!r} cannot be one line of {NAMES_FILE}; rename it")
    # So many digits that the pixels come back exactly.
    columns = [classes.tolist(), *from_corners(corners, "cxcywh").T.tolist()]
    line = "%d" + " %.15g" * 4 + ("\n" if scores is None else " %.9g\n")
    lines = [line % row for row in zip(*columns, *([] if scores is None else [scores.tolist()]))]
    for inner in {stem.rpartition("/")[0] for stem in stems} | {""}:
        (folder / inner).mkdir(parents=True, exist_ok=True)
    for stem, start, stop in zip(stems, offsets.tolist(), offsets[1:].tolist()):
        with open(os.path.join(folder, f"{stem}.txt"), "xb") as file:
            file.write("".join(lines[start:stop]).encode())
    if names is not None:
        (folder / NAMES_FILE).write_text("".join(f"{name}\n" for name in names), "utf-8")
