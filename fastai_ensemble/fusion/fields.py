"""The optional fields of fused boxes, worked out from each member's weight."""

from collections.abc import Sequence

import numpy as np

from ..detections.columns import TRUTH_FIELDS, BoxColumns, Fields, join_columns, offsets_of
from ..detections.masks import MASK, MASKS, NONE
from .masks import Members, fused_masks
from .options import Options

_KEEP_ONE_BOX = ("nms", "soft_nms")


def _fields_to_fuse(sources: Sequence[BoxColumns], is_counted: np.ndarray) -> list[BoxColumns]:
    """The sources with those fields alone that all have whose boxes count, and with masks if any of those has them.

    What a source lacks is filled with zeros, which for masks are none.
    """
    counted = [one for one, counts in zip(sources, is_counted) if counts]
    filled = [one for one in counted if len(one.boxes)] or list(sources)
    examples = {
        name: values[:0]
        for name, values in filled[0].fields.items()
        if name not in TRUTH_FIELDS and all(name in one.fields for one in filled)
    }
    if any(one.masks is not None for one in counted):
        examples[MASKS] = np.zeros(0, MASK)

    def field(source: BoxColumns, name: str, counts: bool) -> np.ndarray:
        if counts and len(source.boxes) and name in source.fields:
            return source.fields[name]
        return np.zeros((len(source.boxes), *examples[name].shape[1:]), examples[name].dtype)

    return [
        one._replace(fields={name: field(one, name, counts) for name in examples})
        for one, counts in zip(sources, is_counted)
    ]


def _members(offsets: np.ndarray, counts: np.ndarray, links: np.ndarray, weights: np.ndarray) -> Members:
    images = np.tile(np.arange(len(counts)), len(offsets)).repeat(np.diff(offsets).ravel())
    by_image = images.argsort(kind="stable")  # The order of `links`.
    linked, kinds = np.nonzero(links >= 0)
    rows, own_weights = by_image[linked], weights[linked, kinds].astype(float)
    members = Members(offsets_of(counts)[images[rows]] + links[linked, kinds], rows, own_weights)
    return members.take(np.lexsort((-own_weights, members.owners)))


def fused_fields(
    sources: Sequence[BoxColumns],
    regions: np.ndarray | None,
    options: Options,
    offsets: np.ndarray,
    boxes: np.ndarray,
    *links: np.ndarray,
) -> Fields:
    """Each fused box's fields: those of its heaviest member, but for masks, on which all vote.

    `regions` is `[sources, images, 4]`: the box around what each looked at, if any did not see an image whole.
    `offsets` is that of `fuse_images`, and `boxes` and `links` are its `Output`'s boxes, counts, links and weights.
    """
    inputs, members = join_columns(_fields_to_fuse(sources, options.weights > 0), "source"), _members(offsets, *links)
    heaviest = members.rows[np.searchsorted(members.owners, np.arange(len(boxes)))]
    if inputs.masks is None:
        return inputs.take(heaviest).fields
    if options.method in _KEEP_ONE_BOX:  # The kept box's mask; or if its source has none, the best of a dropped box.
        lacks_mask, scores = inputs.masks["kind"][members.rows] == NONE, inputs.predicted_scores("a source")
        order = np.lexsort((-scores[members.rows], -members.weights, lacks_mask, members.owners))
        members, regions = members.take(order[np.searchsorted(members.owners, np.arange(len(boxes)))]), None
    of_rows = None if regions is None else regions.reshape(-1, 4).repeat(np.diff(offsets).ravel(), 0)
    masks = fused_masks(inputs.masks, inputs.boxes, of_rows, members, boxes)
    return inputs.with_masks(None).take(heaviest).with_masks(masks).fields
