"""Between a set's arrays and metadata, and the plain data of a results file."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..formats.json_files import Id, id_key, naming
from ..formats.results import KEY, Metadata, Results
from ..views import SingleView
from . import checks
from .catalog import Catalog, Skipped
from .columns import BoxColumns, offsets_of

Regions = list[np.ndarray | None] | None
"""For each image, the `[R, 4]` boxes that a source looked at, or `None` if it saw the image whole."""


class Contents(NamedTuple):
    """What a `DetectionSet` is made of."""

    columns: BoxColumns
    offsets: np.ndarray
    catalog: Catalog
    regions: Regions


def _image_ids(catalog: Catalog) -> list[Id]:
    return list(range(len(catalog.sizes))) if catalog.image_ids is None else catalog.image_ids


def _as_metadata(catalog: Catalog, regions: Regions) -> Metadata:
    names = [os.fspath(item) for item in catalog.items or () if isinstance(item, str | os.PathLike)]
    metadata: Metadata = {
        "sizes": [size and list(size) for size in catalog.sizes],
        "items": names if catalog.items is not None and len(names) == len(catalog.items) else None,
        "image_ids": catalog.image_ids,
        "vocab": catalog.vocab,
        "category_ids": catalog.category_ids,
        "known_labels": catalog.known_labels,
        "has_raw_ids": catalog.has_raw_ids,
        "regions": None if regions is None else [None if one is None else one.tolist() for one in regions],
    }
    if catalog.view is not None:
        metadata["view"] = asdict(catalog.view)
    if catalog.skipped:
        metadata["skipped"] = [[str(item), reason] for item, reason in catalog.skipped]
    return metadata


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
    images = np.fromiter(_image_ids(catalog), object).repeat(np.diff(offsets)).tolist()
    scores = columns.predicted_scores("this set")
    return Results(images, categories, columns.boxes, scores, columns.fields, _as_metadata(catalog, regions))


def _from_metadata(metadata: Metadata) -> tuple[Catalog, Regions]:
    sizes = [None if size is None else checks.as_size(size) for size in metadata["sizes"]]
    items, image_ids, regions = metadata["items"], metadata["image_ids"], metadata["regions"]
    for name, values in (("items", items), ("image_ids", image_ids), ("regions", regions)):
        if values is not None and len(values) != len(sizes):
            raise ValueError(f"it has {len(values)} {name} for {len(sizes)} images")
    catalog = Catalog(
        sizes,
        None if items is None else [Path(item) for item in items],
        image_ids,
        metadata["vocab"],
        metadata["category_ids"],
        metadata["known_labels"],
        metadata["has_raw_ids"],
        view=SingleView(**metadata["view"]) if "view" in metadata else None,
        skipped=tuple(Skipped(Path(item), reason) for item, reason in metadata.get("skipped", ())),
    )
    return catalog, None if regions is None else [None if one is None else checks.as_region(one) for one in regions]


def _positions(path: Path, field: str, ids: list[Id], known: list[Id | None]) -> np.ndarray:
    """Where each record's id stands in `known`."""
    position_of_key = {id_key(value): position for position, value in enumerate(known) if value is not None}
    position_of_id = {value: position_of_key.get(id_key(value), -1) for value in set(ids)}
    positions = np.array([position_of_id[value] for value in ids], np.int64)
    if (positions < 0).any():
        record = int(positions.argmin())
        raise ValueError(
            f"{path}: record {record} has the {field} {ids[record]!r}, which the data set lacks; pass as `like` a set "
            "with all the file's images and classes"
        )
    return positions


def from_results(results: Results, like: Catalog | None, path: Path) -> Contents:
    """The records, in the images and classes of the file's own metadata, or else of `like`, or else of their ids."""
    regions = None
    if results.metadata is not None:
        with naming(f"{path}: the entry {KEY!r}"):
            catalog, regions = _from_metadata(results.metadata)
    elif like is not None:
        catalog = replace(like, known_labels=None, view=None, skipped=())
    else:
        unique = {id_key(one): one for one in results.image_ids}.values()
        seen = sorted(unique, key=lambda one: (isinstance(one, str), one))
        catalog = Catalog([None] * len(seen), image_ids=seen, has_raw_ids=True)
    images = _positions(path, "image_id", results.image_ids, [*_image_ids(catalog)])
    if catalog.category_ids is not None or catalog.vocab is not None:
        known = catalog.category_ids or [*range(len(catalog.vocab or ()))]
        labels = _positions(path, "category_id", results.category_ids, known)
    else:
        with naming(f"{path} needs `like`, a set that knows the categories"):
            labels = checks.as_labels(results.category_ids, len(images), "category_id")
    columns = BoxColumns(results.boxes, results.scores, labels, results.fields).take(images.argsort(kind="stable"))
    return Contents(columns, offsets_of(np.bincount(images, minlength=len(catalog.sizes))), catalog, regions)


def order_like(saved: Catalog, like: Catalog) -> list[int] | None:
    """Where each image of `like` stands in a saved set, by its file's name or else by its id, if either tells."""
    names = [[Path(str(item)).name for item in one.items or ()] for one in (saved, like)]
    for own, wanted in (names, (saved.image_ids, like.image_ids)):
        if own and wanted and len(set(own)) == len(own) and set(wanted) <= set(own):
            position = {key: position for position, key in enumerate(own)}
            return [position[key] for key in wanted]
    return None
