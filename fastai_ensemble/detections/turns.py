"""Between a photo's stored pixels and its upright picture."""

import numpy as np

from ..geometry import map_boxes
from .catalog import Catalog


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
