"""Between a set's arrays and metadata, and the plain data of a results file."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..formats.coco_masks import RunLengths
from ..formats.ids import Id, id_key
from ..formats.paths import short_names
from ..formats.results import KEY, Metadata, Results
from ..messages import naming
from ..views import SingleView
from . import checks
from .catalog import Catalog, Skipped
from .columns import BoxColumns, by_image, offsets_of
from .foreign import DROPPED, Hints, match_results, positions_in, read_ids
from .ids import ids_of
from .masks import first_misfit, from_segmentations
from .painting import run_lengths
from .turns import annotated_sizes, turn_columns

Regions = list[np.ndarray | None] | None
"""For each image, the `[R, 4]` boxes that a source looked at, or `None` if it saw the image whole."""


class Contents(NamedTuple):
    """What a `DetectionSet` is made of."""

    columns: BoxColumns
    offsets: np.ndarray
    catalog: Catalog
    regions: Regions


def _as_metadata(catalog: Catalog, regions: Regions) -> Metadata:
    files = catalog.image_files()
    metadata: Metadata = {
        "sizes": [size and list(size) for size in catalog.sizes],
        "items": None if files is None else [None if file is None else os.fspath(file) for file in files],
        "image_ids": ids_of(catalog),
        "has_own_ids": catalog.image_ids is not None,
        "vocab": catalog.vocab,
        "category_ids": catalog.category_ids,
        "known_labels": catalog.known_labels,
        "has_raw_ids": catalog.has_raw_ids,
        "regions": None if regions is None else [None if one is None else one.tolist() for one in regions],
    }
    if catalog.turns is not None:
        metadata["turns"] = [None if turn is None else asdict(turn) for turn in catalog.turns]
    if catalog.view is not None:
        metadata["view"] = asdict(catalog.view)
    if catalog.zooms is not None:
        metadata["zooms"] = catalog.zooms
    if catalog.skipped:
        metadata["skipped"] = [[str(item), reason] for item, reason in catalog.skipped]
    return metadata


def encoded_masks(columns: BoxColumns, offsets: np.ndarray, catalog: Catalog) -> list[RunLengths] | None:
    """The masks of a set, if it has any."""
    if columns.masks is None:
        return None
    sizes = [size for size, n in zip(catalog.sizes, np.diff(offsets).tolist()) if size for _ in range(n)]
    if len(sizes) != len(columns.masks):
        raise ValueError("the set has masks of an image whose size is unknown; load their file with `like=`")
    return run_lengths(columns.masks, sizes)


def check_mask_sizes(columns: BoxColumns, offsets: np.ndarray, catalog: Catalog) -> None:
    """Refuse run lengths that were made for images of other sizes, which would be skewed."""
    if columns.masks is None:
        return
    images = np.arange(len(catalog.sizes)).repeat(np.diff(offsets))
    sizes = np.array([size or (0, 0) for size in catalog.sizes]).reshape(-1, 2)[images]
    if (row := first_misfit(columns.masks, sizes)) is not None:
        name = catalog.items[images[row]] if catalog.items else f"image {images[row]}"
        own, real = ("{:g}×{:g}".format(*size) for size in (columns.masks["bounds"][row, 2:], sizes[row]))
        raise ValueError(f"a mask of {name} is {own}, and the image {real}; its 'size' must be [height, width]")


def _with_sizes_of_masks(catalog: Catalog, results: Results, images: np.ndarray) -> Catalog:
    """Run lengths tell the size of their image, where nothing else does."""
    told = {image: one.size for image, one in zip(images.tolist(), results.masks or ()) if isinstance(one, RunLengths)}
    return replace(catalog, sizes=[size or told.get(image) for image, size in enumerate(catalog.sizes)])


def to_results(contents: Contents) -> Results:
    """A set as the records and metadata of its file."""
    columns, offsets, catalog, regions = contents
    if columns.scores is None and len(columns.boxes):
        raise ValueError("this set has no scores, and COCO's results format holds predictions only")
    columns.check(catalog.vocab)
    categories = columns.labels.tolist()
    if catalog.category_ids is not None:
        categories = [catalog.category_ids[label] for label in categories]
        if None in categories:
            name = (catalog.vocab or [])[columns.labels[categories.index(None)]]
            raise ValueError(
                f"the class {name!r} has boxes but no category id; pass `category_ids` for the whole vocab"
            )
    metadata, counts = _as_metadata(catalog, regions), np.diff(offsets)
    ids = metadata["image_ids"]
    images, scores = np.fromiter(ids, object).repeat(counts).tolist(), columns.predicted_scores("this set")
    are_unique = len(set(map(id_key, ids))) == len(ids)
    positions = None if are_unique else np.arange(len(ids)).repeat(counts).tolist()
    columns = turn_columns(columns, offsets, catalog, to_upright=False)
    masks = encoded_masks(columns, offsets, replace(catalog, sizes=annotated_sizes(catalog)))
    names = dict(zip(ids, short_names(metadata["items"] or [])))
    fields = columns.numeric_fields
    return Results(images, categories, columns.boxes, scores, fields, metadata, names, positions=positions, masks=masks)


def _from_metadata(metadata: Metadata) -> tuple[Catalog, Regions]:
    sizes = [None if size is None else checks.as_size(size) for size in metadata["sizes"]]
    items, image_ids, regions = metadata["items"], metadata["image_ids"], metadata["regions"]
    zooms = [None if zoom is None else float(zoom) for zoom in metadata.get("zooms", ())] or None
    for name, values in (("items", items), ("image_ids", image_ids), ("regions", regions), ("zooms", zooms)):
        if values is not None and len(values) != len(sizes):
            raise ValueError(f"it has {len(values)} {name} for {len(sizes)} images")
    catalog = Catalog(
        sizes,
        None if items is None else [None if item is None else Path(item) for item in items],
        image_ids if metadata["has_own_ids"] else None,
        metadata["vocab"],
        metadata["category_ids"],
        metadata["known_labels"],
        metadata["has_raw_ids"],
        turns=[None if turn is None else SingleView(**turn) for turn in metadata.get("turns", ())] or None,
        zooms=zooms,
        view=SingleView(**metadata["view"]) if "view" in metadata else None,
        skipped=tuple(Skipped(Path(item), reason) for item, reason in metadata.get("skipped", ())),
    )
    return catalog, None if regions is None else [None if one is None else checks.as_region(one) for one in regions]


def _match_own(results: Results, metadata: Metadata, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each record's image and label, in a file of ours."""

    def positions(field: str, ids: Sequence[Id], known: Sequence[Id | None]) -> np.ndarray:
        def explain(record: int) -> str:
            return f"{path}: record {record} has the {field} {ids[record]!r}, which the entry {KEY!r} does not list"

        return positions_in(read_ids(ids, known), ids, explain)

    if results.positions is None:
        images = positions("image_id", results.image_ids, metadata["image_ids"])
    else:
        images = positions("position", results.positions, range(len(metadata["sizes"])))
    if metadata["vocab"] is None:
        with naming(str(path)):
            return images, checks.as_labels(results.category_ids, len(images), "category_id")
    return images, positions(
        "category_id", results.category_ids, metadata["category_ids"] or range(len(metadata["vocab"]))
    )


def from_results(results: Results, like: Catalog | None, hints: Hints, path: Path) -> Contents:
    """The records, in the images and classes of the file's own metadata, or else as `match_results` finds them."""
    regions = None
    if results.metadata is None:
        catalog, images, labels, frame = match_results(results, like, hints, path)
    else:
        with naming(f"{path}: the entry {KEY!r}"):
            catalog, regions = _from_metadata(results.metadata)
        (images, labels), frame = _match_own(results, results.metadata, path), "stored"
    rows = by_image(images)
    rows = rows[labels[rows] != DROPPED] if DROPPED in labels else rows
    columns = BoxColumns(results.boxes, results.scores, labels, results.fields)
    if results.masks is not None:
        catalog, columns = (
            _with_sizes_of_masks(catalog, results, images),
            columns.with_masks(from_segmentations(results.masks)),
        )
    columns = columns.take(rows)
    offsets = offsets_of(np.bincount(images[rows], minlength=len(catalog.sizes)))
    columns = turn_columns(columns, offsets, catalog, to_upright=True) if frame == "stored" else columns
    with naming(str(path)):
        check_mask_sizes(columns, offsets, catalog)
    return Contents(columns._replace(boxes=columns.boxes.astype(np.float32)), offsets, catalog, regions)
