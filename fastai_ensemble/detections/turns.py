"""Between a photo's stored pixels and its upright picture."""

from typing import Literal

import numpy as np

from ..geometry import Size, map_boxes
from ..views import SingleView
from .catalog import Catalog
from .columns import BoxColumns

Frame = Literal["upright", "stored"]
STATE_THE_FRAME = "pass `frame='upright'` if they are on the photos as a viewer shows them, or else `frame='stored'`"
_OVERHANG = 1.05


def check_frame(frame: Frame | None) -> None:
    if frame not in (None, "upright", "stored"):
        raise ValueError(f"`frame` is {frame!r}, and tells where boxes lie; {STATE_THE_FRAME}")


def evident_frame(
    name: str, boxes: np.ndarray, stated: Size | None, size: Size, turn: SingleView | None
) -> Frame | None:
    """What its boxes and its stated size show of a photo, if its frames differ in shape. `size` is upright."""
    sizes: dict[Frame, Size] = {"upright": size, "stored": turn.turned_size(size) if turn else size}
    if sizes["stored"] == size:
        return None
    reach = boxes[:, 2:].max(0, initial=0)
    fitting = [frame for frame, own in sizes.items() if (reach <= np.multiply(own, _OVERHANG)).all()]
    by_size = next((frame for frame, own in sizes.items() if own == stated), None)
    if by_size is not None and fitting and by_size not in fitting:
        raise ValueError(
            f"the stated size of {name} is the {by_size} one, but its boxes fit the other; {STATE_THE_FRAME}"
        )
    return by_size or (fitting[0] if len(fitting) == 1 else None)


def turn_columns(columns: BoxColumns, offsets: np.ndarray, catalog: Catalog, to_upright: bool) -> BoxColumns:
    """A set's boxes and masks from the frame of its annotations to the upright one, or back, in float64."""
    if catalog.turns is None:
        return columns
    matrices = np.tile(np.eye(3), (len(catalog.sizes), 1, 1))
    for image, (size, own) in enumerate(zip(catalog.sizes, catalog.turns)):
        if size is not None and own is not None:
            to_stored = own.unorient(own.turned_size(size))
            matrices[image] = np.linalg.inv(to_stored).round() if to_upright else to_stored
    matrices = matrices.repeat(np.diff(offsets), 0)
    return columns.mapped(matrices)._replace(boxes=map_boxes(columns.boxes.astype(np.float64), matrices))


def annotated_sizes(catalog: Catalog) -> list[Size | None]:
    """Each image's size in the frame of its annotations."""
    turns = catalog.turns or [None] * len(catalog.sizes)
    return [own.turned_size(size) if size and own else size for size, own in zip(catalog.sizes, turns)]
