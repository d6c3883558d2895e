"""The optional fields of fused boxes, worked out from each member's weight."""

from collections.abc import Sequence

import numpy as np

from ..detections.columns import TRUTH_FIELDS, BoxColumns, Fields, join_columns, offsets_of


def _fields_to_fuse(sources: Sequence[BoxColumns], is_counted: np.ndarray) -> list[BoxColumns]:
    """The sources with those fields alone that all have whose boxes count. The others get zeros, which none takes."""
    filled = [one for one, counts in zip(sources, is_counted) if counts and len(one.boxes)] or list(sources)
    examples = {
        name: values[:0]
        for name, values in filled[0].fields.items()
        if name not in TRUTH_FIELDS and all(name in one.fields for one in filled)
    }

    def field(source: BoxColumns, name: str, counts: bool) -> np.ndarray:
        example = examples[name]
        return (
            source.fields[name]
            if counts and len(source.boxes)
            else np.zeros((len(source.boxes), *example.shape[1:]), example.dtype)
        )

    return [
        one._replace(fields={name: field(one, name, counts) for name in examples})
        for one, counts in zip(sources, is_counted)
    ]


def fused_fields(
    sources: Sequence[BoxColumns],
    is_counted: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    links: np.ndarray,
    weights: np.ndarray,
) -> Fields:
    """Each fused box's fields: those of its heaviest member.

    `is_counted` flags the sources with a weight, `offsets` is that of `fuse_images`, and the rest is of its `Output`.
    """
    kept = _fields_to_fuse(sources, is_counted)
    images = np.concatenate([np.repeat(np.arange(len(counts)), np.diff(own)) for own in offsets])
    by_image = images.argsort(kind="stable")  # The order of `links`.
    members, kinds = np.nonzero(links >= 0)
    fused = offsets_of(counts)[images[by_image[members]]] + links[members, kinds]
    order = np.lexsort((-weights[members, kinds].astype(int), fused))
    heaviest = members[order[np.searchsorted(fused[order], np.arange(counts.sum()))]]
    return join_columns(kept, "source").take(by_image[heaviest]).fields
