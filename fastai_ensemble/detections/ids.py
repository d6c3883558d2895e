"""The id that an image goes by in a results file: its data set's, or else one made from its file's name."""

from collections.abc import Sequence, Set
from os.path import realpath
from typing import cast

from ..formats.ids import Id, id_key, number_key
from ..formats.paths import File, as_posix, name_of, stem_of
from .catalog import Catalog


def _is_same_file(first: str | None, other: str | None) -> bool:
    return first == other or (first is not None and other is not None and realpath(first) == realpath(other))


def complete_ids(files: Sequence[File | None], listed: Sequence[Id | None], taken: Sequence[Set[str]] = ()) -> list[Id]:
    """`listed`, with an id for each image that has none, or whose id is an earlier file's.

    That is the first of its stem, its name and its path that is no other image's, and whose `number_key` is in none
    of the sets that are `taken`.
    """
    paths = [None if file is None else as_posix(file) for file in files]
    owner_of_id: dict[str, str | None] = {}
    ids = list(listed)
    for image, (own, path) in enumerate(zip(listed, paths)):
        if own is not None and not _is_same_file(owner_of_id.setdefault(id_key(own), path), path):
            ids[image] = None
    if None not in ids:
        return cast(list[Id], ids)
    reserved = {number_key(own) for own in ids if own is not None}
    for spell in (stem_of, name_of, as_posix):
        spelled = {image: spell(path) for image, path in enumerate(paths) if path is not None and ids[image] is None}
        owners: dict[str, set[str | None]] = {}
        for image, name in spelled.items():
            owners.setdefault(name, set()).add(paths[image])
        for image, name in spelled.items():
            if len(owners[name]) == 1 and not any(number_key(name) in keys for keys in (reserved, *taken)):
                ids[image] = name
        reserved |= {number_key(name) for image, name in spelled.items() if ids[image] is not None}
    return [
        (f"image {image}" if reserved or any(taken) else image) if own is None else own for image, own in enumerate(ids)
    ]


def ids_of(catalog: Catalog) -> list[Id]:
    """The id of each image. Only in a set that knows neither ids nor files is that its position."""
    if catalog.image_ids is not None:
        return catalog.image_ids
    unknown = [None] * len(catalog.sizes)
    return complete_ids(catalog.image_files() or unknown, unknown)


def sort_key(value: Id) -> tuple[bool, Id]:
    """Orders ids as pycocotools does, and numbers before text."""
    return isinstance(value, str), value
