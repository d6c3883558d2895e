"""The metadata of two sets' images, one after the other."""

from collections.abc import Iterable, Sequence
from itertools import repeat

from ..formats.ids import Id
from .catalog import Catalog, Chained
from .ids import complete_ids
from .vocab import match_names


def joint_category_ids(vocab: Sequence[str], catalogs: Iterable[Catalog]) -> list[Id | None] | None:
    """The id of each class of `vocab`, from the first of `catalogs` that has one for it which no other class took."""
    ids: list[Id | None] = [None] * len(vocab)
    for catalog in catalogs:
        taken = set(ids)
        for label, own in zip(match_names(catalog.vocab or [], vocab), catalog.category_ids or ()):
            if label >= 0 and ids[label] is None and own not in taken:
                ids[label] = own
    return ids if any(own is not None for own in ids) else None


def join_catalogs(first: Catalog, second: Catalog) -> Catalog:
    """The catalog of the images of both, whose labels must mean the same."""
    if first.vocab != second.vocab or first.has_raw_ids != second.has_raw_ids:
        raise ValueError("only one of the sets has a vocab, so their classes cannot be matched; give the other one too")

    def join[Value](mine: Sequence[Value] | None, theirs: Sequence[Value] | None) -> list[Value | None]:
        return [*(mine or repeat(None, len(first.sizes))), *(theirs or repeat(None, len(second.sizes)))]

    files, known = join(first.image_files(), second.image_files()), (first.known_labels, second.known_labels)
    has_ids = first.image_ids or second.image_ids
    return Catalog(
        first.sizes + second.sizes,
        join(first.items, second.items) if first.items or second.items else None,
        complete_ids(files, join(first.image_ids, second.image_ids)) if has_ids else None,
        first.vocab,
        joint_category_ids(first.vocab or [], [first, second]),
        None if None in known else sorted({label for own in known for label in own or ()}),
        first.has_raw_ids,
        Chained(first.images, len(first.sizes), second.images) if first.images and second.images else None,
        first.view if first.view == second.view else None,
        first.skipped + second.skipped,
        files if first.files or second.files else None,
        join(first.turns, second.turns) if first.turns or second.turns else None,
        join(first.zooms, second.zooms) if first.zooms or second.zooms else None,
    )
