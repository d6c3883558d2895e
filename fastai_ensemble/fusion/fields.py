"""The optional fields of fused boxes, worked out from each member's weight."""

from collections.abc import Sequence

import numpy as np

from ..detections.columns import TRUTH_FIELDS, BoxColumns, Fields, join_columns, offsets_of


def fused_fields(
    sources: Sequence[BoxColumns], offsets: np.ndarray, counts: np.ndarray, links: np.ndarray, weights: np.ndarray
) -> Fields:
    """Each fused box's fields: those of its heaviest member, where every source with boxes has the field.

    `offsets` is that of `fuse_images`, and the rest is of its `Output`.
    """
    filled = [source for source in sources if len(source.boxes)] or [source for source in sources if source.fields]
    names = [
        name for name in filled[0].fields if name not in TRUTH_FIELDS and all(name in one.fields for one in filled)
    ]
    if not names:
        return {}
    kept = [
        source._replace(fields={name: one for name, one in source.fields.items() if name in names})
        for source in sources
    ]
    images = np.concatenate([np.repeat(np.arange(len(counts)), np.diff(own)) for own in offsets])
    by_image = images.argsort(kind="stable")  # The order of `links`.
    members, kinds = np.nonzero(links >= 0)
    fused = offsets_of(counts)[images[by_image[members]]] + links[members, kinds]
    order = np.lexsort((-weights[members, kinds], fused))
    heaviest = members[order[np.searchsorted(fused[order], np.arange(counts.sum()))]]
    return join_columns(kept, "source").take(by_image[heaviest]).fields
