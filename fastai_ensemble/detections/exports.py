"""Between a set and the files of other tools: tables, submissions and YOLO's labels."""

import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from ..formats import submissions, tables, yolo
from ..formats.boxes import to_pixels
from ..formats.coco_masks import polygons_in_pixels
from ..formats.csv_files import CsvFile, as_cell, write_csv
from ..formats.ids import Id, id_key
from ..formats.paths import short_names
from ..formats.results import Results, read_results, write_results
from ..formats.table_columns import Stated
from ..formats.yolo_layout import names_under
from ..messages import warn
from .catalog import Catalog
from .columns import BoxColumns, offsets_of
from .foreign import Hints, find_images
from .ids import ids_of
from .saving import Contents, to_results
from .turns import turn_columns
from .vocab import classes_in, first_class

_NAMES_A_FORMAT = re.compile(r"\.[a-z][a-z0-9]*")
_COLUMNS = ["file_name", "width", "height", "class", "x1", "y1", "x2", "y2"]
"""Those of our own tables, whose boxes are upright."""


def _file_names(catalog: Catalog, with_suffix: bool) -> list[str]:
    """What tells each image from the others: its file's name with as few folders as will do, or else its id."""
    files = short_names(catalog.image_files() or [None] * len(catalog.sizes))
    names = [file if with_suffix else os.path.splitext(file)[0] for file in files]
    names = names if all(names) else [name or id_key(own) for name, own in zip(names, ids_of(catalog))]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"two images of the set would both be written as {twice[0]!r}; leave one out, or rename its file"
        )
    return names


def _check_boxes(columns: BoxColumns, catalog: Catalog) -> None:
    columns.check(catalog.vocab)
    if columns.masks is not None:
        warn("this format holds boxes alone; masks are kept in .json, and in `to_dataframe().rle`")


def _objects(contents: Contents) -> Contents:
    """Checked, and without crowds, which these formats cannot mark."""
    columns, offsets, catalog, _ = contents
    _check_boxes(columns, catalog)
    kept = ~columns.crowd
    return Contents(columns.take(kept), offsets_of(kept)[offsets], catalog, None)


def _class_names(catalog: Catalog, labels: np.ndarray) -> list[str]:
    return catalog.vocab or [str(label) for label in range(labels.max(initial=0) + 1)]


def _save_table(contents: Contents, path: Path) -> None:
    columns, offsets, catalog, _ = contents
    _check_boxes(columns, catalog)
    images = pd.DataFrame([size or (None, None) for size in catalog.sizes], columns=_COLUMNS[1:3], dtype="Int64")
    images.insert(0, "file_name", [*map(as_cell, _file_names(catalog, with_suffix=True))])
    boxes = pd.DataFrame(columns.boxes, np.arange(len(images)).repeat(np.diff(offsets)), _COLUMNS[4:])
    boxes.insert(0, "class", np.array([*map(as_cell, _class_names(catalog, columns.labels))], object)[columns.labels])
    if columns.scores is not None:
        boxes["score"] = columns.scores
    if columns.crowd.any():
        boxes["iscrowd"] = pd.array(columns.crowd, "Int64")
    write_csv(images.join(boxes), path)


def save_by_suffix(contents: Contents, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _save_table(contents, path)
    if suffix != ".json" and _NAMES_A_FORMAT.fullmatch(suffix):
        raise ValueError(f"`save` writes JSON or CSV, which {path} would not be taken for; end it in .json or .csv")
    write_results(to_results(contents), path)


def _class_ids(catalog: Catalog) -> list[Id | None] | None:
    """The data set's own, or else each class's position from 0."""
    if catalog.vocab is None:
        return None
    first = first_class(catalog.vocab)
    return catalog.category_ids or [*[None] * first, *range(len(catalog.vocab) - first)]


def save_submission(contents: Contents, path: Path, words: str, id_col: str, empty: str, decimals: int | None) -> None:
    layout, (columns, offsets, catalog, _) = submissions.Layout.parse(words), _objects(contents)
    if decimals is not None and decimals not in range(13):
        raise ValueError(f"`decimals` is {decimals!r}; pass a whole number from 0 to 12, or None to round nothing")
    names, labels = _class_names(catalog, columns.labels), columns.labels.tolist()
    if len(used := set(labels)) > 1 and not {"id", "name"} & set(layout.words):
        raise ValueError(f"`layout` has no class, and the set has {len(used)}; add `id` or `name`, or `filter` one out")
    classes = {}
    for word, values in (("name", names), ("id", _class_ids(catalog) or names)):
        if word in layout.words:
            if odd := [label for label in used if values[label] is None or len(str(values[label]).split()) != 1]:
                raise ValueError(
                    f"the class {names[odd[0]]!r} has no {word} of one word; use the other of `id` and `name`"
                )
            classes[word] = [str(values[label]) for label in labels]
    scores = columns.predicted_scores("this set") if "score" in layout.words else np.empty(0)
    corners = turn_columns(columns, offsets, catalog, to_upright=False).boxes
    ids = _file_names(catalog, with_suffix=False)
    submissions.write_submission(path, ids, offsets, corners, scores, classes, layout, id_col, empty, decimals)


def _known_sizes(catalog: Catalog, owner: str) -> list[tuple[int, int]]:
    if None in catalog.sizes:
        raise ValueError(
            f"these boxes are in shares of the image, and image {catalog.sizes.index(None)} of {owner} has no size"
        )
    return [size for size in catalog.sizes if size]


def save_yolo(contents: Contents, folder: Path) -> None:
    columns, offsets, catalog, _ = _objects(contents)
    extents = np.tile(np.array(_known_sizes(catalog, "this set")).reshape(-1, 2), 2).repeat(np.diff(offsets), 0)
    first, stems = first_class(catalog.vocab), _file_names(catalog, with_suffix=False)
    if first and not columns.labels.all():
        raise ValueError("the set has boxes of the background, which is no class to YOLO; `filter` them out")
    if odd := [
        stem for stem in stems if {"", "..", "classes"} & set(stem.split("/")) or ":" in stem or "/." in f"/{stem}"
    ]:
        raise ValueError(f"the image {odd[0]!r} cannot give its name to a label file in {folder}; rename it")
    names = catalog.vocab and classes_in(catalog.vocab)
    yolo.write_yolo(folder, stems, offsets, columns.boxes / extents, columns.labels - first, columns.scores, names)


def _in_pixels(results: Results, like: Catalog | None, hints: Hints, path: Path) -> Results:
    """`results`, whose boxes are shares of the upright pictures."""
    if like is None:
        raise ValueError(
            f"the boxes of {path} are in shares of their images; pass `like=`, a set that knows their sizes"
        )
    images, _ = find_images(results, like, hints.by, path)
    sizes = _known_sizes(like, "`like`")
    masks = results.masks and polygons_in_pixels(results.masks, sizes, images)
    return results._replace(boxes=to_pixels(results.boxes, sizes, images), frame="upright", masks=masks)


def _classes_of(like: Catalog | None) -> list[str]:
    return classes_in(like.vocab if like else None)


def _read_yolo(folder: Path, like: Catalog | None, hints: Hints) -> Results:
    """Without a file of names, the classes are those of `like`, from 0."""
    files = yolo.label_files(folder)
    rows = yolo.read_rows([os.path.join(folder, file) for file in files])
    own_names = names_under(folder) if hints.classes is None or not files else None
    if not (files or own_names) or np.isnan(rows.scores).any():
        raise ValueError(
            f"{rows.place(int(np.isnan(rows.scores).argmax())) if files else folder} has no scored box. "
            "Ultralytics writes scores with `save_conf=True`; true labels are read by `from_yolo`"
        )
    names = [] if hints.classes is not None else own_names or _classes_of(like)
    if names:
        yolo.check_classes(rows, names)
    stems = [file[: -len(".txt")] for file in files]
    images, scores = np.array(stems, object)[rows.owners].tolist(), rows.scores.astype(np.float32)
    polygons = yolo.polygons_of(rows) if rows.n_points.all() and len(images) else None
    named = dict[Id, str](zip(stems, stems)), dict[Id, str](enumerate(names))
    return _in_pixels(
        Results(images, rows.classes.tolist(), rows.corners, scores, {}, None, *named, masks=polygons),
        like,
        hints,
        folder,
    )


def _read_submission(file: CsvFile, words: str | None, like: Catalog | None, hints: Hints) -> Results:
    if words is None:
        raise ValueError(f"{file.path} is a submission; pass its words for one box, such as `layout='score x y w h'`")
    if hints.classes is not None:
        only: str | None = "0"  # The first of those.
    else:
        names = _classes_of(like) or [tables.ONLY_CLASS]
        only = names[0] if len(names) == 1 else None
    results = submissions.read_submission(file, submissions.Layout.parse(words), only)._replace(frame="stored")
    if results.class_names or like is None or like.vocab is None:
        return results
    ids = zip(_class_ids(like) or (), like.vocab)
    return results._replace(class_names={own: name for own, name in ids if own is not None})


def _read_table(path: Path, words: str | None, like: Catalog | None, hints: Hints) -> Results:
    """A submission with these `words` for a box, or a table with a row for each."""
    file = CsvFile(path)
    if submissions.is_submission(file):
        return _read_submission(file, words, like, hints)
    table = tables.read_table(file, Stated())
    (owners, spellings), (has_box, corners) = table.texts(table.columns.file, "image"), tables.read_boxes(table)
    if (scores := tables.read_scores(boxed := table.take(has_box))) is None:
        raise ValueError(f"{path} has no column of scores; true boxes are read by `DetectionDataLoaders.from_csv`")
    classes, names, _ = tables.read_classes(boxed)
    if table.columns.name is None and len(_classes_of(like)) == 1:
        names = _classes_of(like)
    are_ids = all(map(str.isdecimal, names)) and not set(names) <= set(_classes_of(like))
    results = Results(
        np.array(spellings, object)[owners[has_box]].tolist(),
        np.array(names, object)[classes].tolist(),
        corners,
        scores.astype(np.float32),
        {},
        None,
        dict(zip(spellings, spellings)),
        {} if are_ids else dict(zip(names, names)),
        {name: size for name, size in zip(spellings, tables.read_sizes(table, owners)) if size},
        frame="upright" if file.names[: len(_COLUMNS)] == _COLUMNS else None,
    )
    return _in_pixels(results, like, hints, path) if table.columns.are_shares else results


def read_any(path: Path, layout: str | None, like: Catalog | None, hints: Hints) -> Results:
    """The predictions in a folder of YOLO's files, a table or JSON, which release 0.1.0 wrote under any suffix."""
    if path.is_dir():
        return _read_yolo(path, like, hints)
    with path.open("rb") as file:
        is_table = path.suffix.lower() in (".csv", ".tsv") and file.read(2) not in (b"[{", b'{"')
    return _read_table(path, layout, like, hints) if is_table else read_results(path)
