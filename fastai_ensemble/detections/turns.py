"""Between a photo's stored pixels and its upright picture."""

from typing import Literal

import numpy as np

from ..geometry import Size, map_boxes
from ..views import SingleView
from .catalog import Catalog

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


def turn_boxes(boxes: np.ndarray, offsets: np.ndarray, catalog: Catalog, to_upright: bool) -> np.ndarray:
    """A set's `[N, 4]` boxes from the frame of its annotations to the upright one, or back, exactly."""
    if catalog.turns is None:
        return boxes
    turned = boxes.astype(np.float64)
    for image, (size, turn) in enumerate(zip(catalog.sizes, catalog.turns)):
        if size is not None and turn is not None:
            rows, to_stored = slice(*offsets[image : image + 2]), turn.unorient(turn.turned_size(size))
            turned[rows] = map_boxes(turned[rows], np.linalg.inv(to_stored).round() if to_upright else to_stored)
    return turned
