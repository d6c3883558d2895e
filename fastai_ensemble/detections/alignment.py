"""Checking that several sets speak of the same images and classes."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Protocol, TypeVar

from ..formats.json_files import Id
from ..views import SingleView
from .catalog import Catalog
from .columns import BoxColumns
from .vocab import common_vocab

Value = TypeVar("Value")


class Cataloged(Protocol):
    """A `DetectionSet`."""

    columns: BoxColumns
    catalog: Catalog


def _file_name(item: object) -> str | int | None:
    """A file's name without its folder, since sets made on different machines may still be of the same images."""
    if isinstance(item, str | os.PathLike):
        return PurePath(item).name
    return item if isinstance(item, int) else None


def _same_items(first: list[object], other: list[object]) -> bool:
    try:
        return first == other
    except (RuntimeError, ValueError):  # Arrays and tensors as items have no one truth value.
        return False


def _disagreement(what: str, names: tuple[str, str], image: int, first: object, other: object) -> ValueError:
    return ValueError(
        f"{names[0]} and {names[1]} are of different images: image {image} has the {what} {first!r} in one and "
        f"{other!r} in the other. Give them the same images in the same order"
    )


def _merge(
    what: str, names: tuple[str, str], first: list[Value] | None, other: list[Value] | None
) -> list[Value] | None:
    """Two lists of one value per image as one, where `None` is unknown."""
    if first is None or other is None or first is other or first == other:
        return other if first is None else first
    for image, (mine, theirs) in enumerate(zip(first, other)):
        if mine is not None and theirs is not None and mine != theirs:
            raise _disagreement(what, names, image, mine, theirs)
    return [theirs if mine is None else mine for mine, theirs in zip(first, other)]


def _check_items(names: tuple[str, str], first: list[object], other: list[object]) -> None:
    if first is other or _same_items(first, other):
        return
    files = [_file_name(item) for item in first]
    _merge("item", names, files, [_file_name(item) for item in other])
    # Files of one name in several folders can swap places unseen by the check above.
    places = {str(item): image for image, item in enumerate(first) if files[image] is not None}
    for image, item in enumerate(other):
        if files[image] is not None and str(item) in places and str(item) != str(first[image]):
            raise _disagreement("item", names, image, first[image], item)


def _check_unnamed(name: str, one: Cataloged, vocab: list[str], category_ids: list[Id | None] | None) -> None:
    """A set without a vocab takes that of the others, if its labels can be meant that way."""
    ids_are_labels = all(own is None or str(own) == str(label) for label, own in enumerate(category_ids or ()))
    highest = one.columns.labels.max(initial=0)
    if highest >= len(vocab) or (one.catalog.has_raw_ids and not ids_are_labels):
        raise ValueError(
            f"the labels of {name}, which go up to {highest}, do not index the others' vocab of {len(vocab)} names. "
            "If it comes from a file, read that with `DetectionSet.load(file, like=targs)`"
        )


def common_catalog(sets: Sequence[Cataloged], names: Sequence[str] | None = None) -> Catalog:
    """All that `sets` know of their images and classes, or an error that names the set and image that disagree."""
    owner = "source" if names is None else "set"
    names = names or [f"source {position}" for position in range(len(sets))]
    first = sets[0].catalog
    sizes = first.sizes
    items, image_ids, category_ids, images = first.items, first.image_ids, first.category_ids, first.images
    vocab = common_vocab([one.catalog.vocab for one in sets], owner)
    for name, one in zip(names[1:], sets[1:]):
        if len(one.catalog.sizes) != len(sizes):
            raise ValueError(
                f"{names[0]} has {len(sizes)} images and {name} has {len(one.catalog.sizes)}; give them the same "
                "images, with empty `Detections` where nothing was found"
            )
        pair, other = (names[0], name), one.catalog
        if items is not None and other.items is not None:
            _check_items(pair, items, other.items)
        else:  # Two annotation files may number the same images differently, so the items decide where both have them.
            _merge("id", pair, image_ids, other.image_ids)
        sizes = _merge("size", pair, sizes, other.sizes) or []
        items, image_ids = items or other.items, image_ids or other.image_ids
        category_ids = category_ids or other.category_ids
        images = other.images if images is None else images
    for name, one in zip(names, sets):
        if vocab is not None and one.catalog.vocab is None:
            _check_unnamed(name, one, vocab, category_ids)
    known = [one.catalog.known_labels for one in sets]
    known_labels = None if None in known else sorted({label for own in known for label in own or ()})
    has_raw_ids = vocab is None and any(one.catalog.has_raw_ids for one in sets)
    skipped = next((one.catalog.skipped for one in sets if one.catalog.skipped), ())
    return Catalog(sizes, items, image_ids, vocab, category_ids, known_labels, has_raw_ids, images, skipped=skipped)


def source_names(names: Sequence[object] | None, views: Sequence[SingleView | None]) -> list[str]:
    """`names` as text; or else each source's view, if that tells them apart; or else its number."""
    if names is not None and len(names) != len(views):
        raise ValueError(f"`names` has {len(names)} entries, but there are {len(views)} sources; pass one for each")
    if names is None:
        are_distinct = None not in views and len(set(map(str, views))) == len(views)
        names = views if are_distinct else [f"source {source}" for source in range(len(views))]
    return [str(name) for name in names]
