"""Bringing several sets into one order, and checking that they speak of the same images and classes."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self

from ..formats.ids import Id, number_key
from ..formats.paths import File, FileIndex, as_posix
from ..views import SingleView
from .catalog import Catalog
from .columns import BoxColumns
from .ids import ids_of
from .vocab import common_vocab, first_class

_N_FILES_COMPARED = 8


class Cataloged(Protocol):
    """A `DetectionSet`."""

    columns: BoxColumns
    catalog: Catalog

    def __getitem__(self, index: Sequence[int], /) -> Self: ...


def _same_items(first: list[object] | None, other: list[object] | None) -> bool:
    try:
        return first is other or first == other
    except RuntimeError, ValueError:  # Arrays and tensors as items have no one truth value.
        return False


def _disagreement(what: str, names: tuple[str, str], image: int, first: object, other: object) -> ValueError:
    return ValueError(
        f"{names[0]} and {names[1]} are of different images: image {image} has the {what} {first!r} in one and "
        f"{other!r} in the other. Give them the same images"
    )


def _merge[Value](
    what: str, names: tuple[str, str], first: list[Value] | None, other: list[Value] | None
) -> list[Value] | None:
    """Two lists of one value per image as one, where `None` is unknown."""
    if first is None or other is None or first is other or first == other:
        return other if first is None else first
    for image, (mine, theirs) in enumerate(zip(first, other)):
        if mine is not None and theirs is not None and mine != theirs:
            raise _disagreement(what, names, image, mine, theirs)
    return [theirs if mine is None else mine for mine, theirs in zip(first, other)]


def check_contents(names: tuple[str, str], pairs: list[tuple[File, File]]) -> None:
    """Files of one name in two folders may be a copy or a move, or another split. A few that are at hand tell."""
    for first, other in pairs[:: 1 + len(pairs) // _N_FILES_COMPARED]:
        are_two = os.path.isfile(first) and os.path.isfile(other) and not os.path.samefile(first, other)
        if are_two and not filecmp.cmp(first, other, shallow=False):
            raise ValueError(
                f"{names[0]} and {names[1]} are of different images: {first} and {other} share only their name. If "
                "they show the same scenes, give one set the other's files: `DetectionSet(one, items=other.items)`"
            )


def _check_items(names: tuple[str, str], first: Catalog, other: Catalog) -> None:
    if first.files == other.files and _same_items(first.items, other.items):
        return
    numbers = [[item if isinstance(item, int) else None for item in one.items or ()] for one in (first, other)]
    files, other_files = first.image_files(), other.image_files()
    if files is None or other_files is None:
        _merge("item", names, *numbers)
        return
    index, pairs = FileIndex(other_files), []
    for image, (mine, theirs) in enumerate(zip(files, other_files)):
        if mine is not None and theirs is not None:
            if image not in index.find(mine):
                raise _disagreement("file", names, image, str(mine), str(theirs))
            pairs.append((mine, theirs))
    check_contents(names, pairs)


def _find_ids(own: list[Id], wanted: list[Id]) -> list[list[int]]:
    positions: dict[str, list[int]] = {}
    for position, value in enumerate(own):
        positions.setdefault(number_key(value), []).append(position)
    return [positions.get(number_key(value), []) for value in wanted]


def _check_stems(names: tuple[str, str], first: Catalog, other: Catalog) -> None:
    """Where one set knows only ids and the other only files, an id that is a file's stem must be that file's."""
    if (first.image_ids or first.image_files()) and (other.image_ids or other.image_files()):
        ids, other_ids = ids_of(first), ids_of(other)
        for image, found in enumerate(_find_ids(other_ids, ids)):
            if image not in found and (found or first.has_raw_ids or other.has_raw_ids):
                raise _disagreement("id or stem", names, image, ids[image], other_ids[image])


def order_like(own: Catalog, like: Catalog) -> list[int] | None:
    """Where each image of `like` stands in `own`, by its file or else its id or stem. `None` if that is unclear."""
    files, wanted = own.image_files(), like.image_files()
    if files is not None and wanted is not None:
        index = FileIndex(files)
        found = [index.find(file) if file else [] for file in wanted]
        n_different = len({as_posix(file) for file in wanted if file})
    elif (own.image_ids or files) and (like.image_ids or wanted):
        found, n_different = _find_ids(ids_of(own), ids_of(like)), len(set(ids_of(like)))
    else:
        return None
    order = [own[0] for own in found if len(own) == 1]
    return order if len(order) == len(found) and len(set(order)) == n_different else None


def in_one_order[Set: Cataloged](sets: Sequence[Set]) -> list[Set]:
    """`sets` in the order of the first. One whose images cannot be told to be the first's is left as it is."""
    first, ordered = sets[0].catalog, [sets[0]]
    for one in sets[1:]:
        own = one.catalog
        is_alike = own.image_ids == first.image_ids and own.files == first.files and _same_items(own.items, first.items)
        order = None if is_alike or len(own.sizes) != len(first.sizes) else order_like(own, first)
        ordered.append(one if order is None or order == sorted(order) else one[order])
    return ordered


def _check_unnamed(name: str, one: Cataloged, vocab: list[str], category_ids: list[Id | None] | None) -> None:
    """A set without a vocab takes that of the others, if its labels can be meant that way."""
    ids_are_labels = all(own is None or str(own) == str(label) for label, own in enumerate(category_ids or ()))
    highest = one.columns.labels.max(initial=0)
    if highest >= len(vocab) or (one.catalog.has_raw_ids and not ids_are_labels):
        raise ValueError(
            f"the labels of {name}, which go up to {highest}, do not index the others' vocab of {len(vocab)} names. "
            "If it comes from a file, read that with `DetectionSet.load(file, like=targs)`"
        )
    if first_class(vocab) and not one.columns.labels.all():
        raise ValueError(
            f"{name} has no vocab and boxes of label 0, which is the background in the others'. If its classes count "
            "from 0, name them and match them: `DetectionSet(one, vocab=names).with_vocab(targs.vocab)`"
        )


def common_catalog(sets: Sequence[Cataloged], names: Sequence[str] | None = None) -> Catalog:
    """All that `sets` know of their images and classes, or an error that names the set and image that disagree."""
    owner = "source" if names is None else "set"
    names = names or [f"source {position}" for position in range(len(sets))]
    first = sets[0].catalog
    sizes = first.sizes
    named, image_ids, category_ids, images = first, first.image_ids, first.category_ids, first.images
    vocab = common_vocab([one.catalog.vocab for one in sets], owner)
    for name, one in zip(names[1:], sets[1:]):
        if len(one.catalog.sizes) != len(sizes):
            raise ValueError(
                f"{names[0]} has {len(sizes)} images and {name} has {len(one.catalog.sizes)}; give them the same "
                "images, with empty `Detections` where nothing was found"
            )
        pair, other = (names[0], name), one.catalog
        if named.items is not None and other.items is not None:
            _check_items(pair, named, other)
        elif (image_ids is None) != (other.image_ids is None):
            _check_stems(pair, replace(named, image_ids=image_ids), other)
        else:  # Two annotation files may number the same images differently, so the items decide where both have them.
            _merge("id", pair, image_ids, other.image_ids)
        sizes = _merge("size", pair, sizes, other.sizes) or []
        named, image_ids = named if named.items else other, image_ids or other.image_ids
        category_ids = category_ids or other.category_ids
        images = other.images if images is None else images
    for name, one in zip(names, sets):
        if vocab is not None and one.catalog.vocab is None:
            _check_unnamed(name, one, vocab, category_ids)
    known = [one.catalog.known_labels for one in sets]
    known_labels = None if None in known else sorted({label for own in known for label in own or ()})
    has_raw_ids = vocab is None and any(one.catalog.has_raw_ids for one in sets)
    skipped = next((one.catalog.skipped for one in sets if one.catalog.skipped), ())
    return Catalog(
        sizes,
        named.items,
        image_ids,
        vocab,
        category_ids,
        known_labels,
        has_raw_ids,
        images,
        None,
        skipped,
        named.files,
        next((one.catalog.turns for one in sets if one.catalog.turns), None),
    )


def source_names(names: Sequence[object] | None, views: Sequence[SingleView | None]) -> list[str]:
    """`names` as text; or else each source's view, if that tells them apart; or else its number."""
    if names is not None and len(names) != len(views):
        raise ValueError(f"`names` has {len(names)} entries, but there are {len(views)} sources; pass one for each")
    if names is None:
        are_distinct = None not in views and len(set(map(str, views))) == len(views)
        names = views if are_distinct else [f"source {source}" for source in range(len(views))]
    return [str(name) for name in names]
