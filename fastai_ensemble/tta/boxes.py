"""The reducer for boxes: each view's detections in the original image's pixels."""

from typing import NamedTuple

import numpy as np

from ..adapters.base import ImageBoxes
from ..detections import Detections
from ..detections.columns import join_columns
from ..detections.masks import clip_masks
from ..fusion import fuse
from ..geometry import Size, map_boxes
from .runner import ViewOutput


class ViewBoxes(NamedTuple):
    """One image's result."""

    views: list[Detections]
    """What each view found, sorted by score."""
    known_labels: list[int] | None


def _clip(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(boxes, limits[:, [0, 1, 0, 1]]), limits[:, [2, 3, 2, 3]])


class BoxReducer:
    """Keeps each output's boxes, and maps them all back at once."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.outputs: list[ViewOutput[ImageBoxes]] = []

    def add(self, seen: ViewOutput[ImageBoxes]) -> None:
        self.outputs.append(seen)

    def _regions(self, matrices: np.ndarray) -> np.ndarray:
        """`[outputs, 4]`: the part of the image that each input showed."""
        regions = np.array([seen.window for seen in self.outputs], np.float32)
        is_whole = np.array([[seen.n_windows == 1] for seen in self.outputs])
        if is_whole.all():
            return regions
        shown = map_boxes(np.array([(0, 0, *seen.input_size) for seen in self.outputs]), matrices)
        return np.where(is_whole, regions, _clip(shown, regions)).astype(np.float32)

    def finish(self) -> ViewBoxes:
        parts = [seen.output.columns for seen in self.outputs]
        matrices = np.stack([seen.to_original for seen in self.outputs])
        regions, owners = self._regions(matrices), np.repeat(np.arange(len(parts)), [len(part.boxes) for part in parts])
        columns = join_columns(parts, "output").mapped(matrices[owners])
        boxes = _clip(columns.boxes, regions[owners])
        order = np.lexsort((-columns.predicted_scores("the model's output"), owners))
        order = order[(boxes[order, 2:] > boxes[order, :2]).all(1)]  # What lay in the padding has no area left.
        if columns.masks is not None:
            columns = columns.with_masks(clip_masks(columns.masks, regions[owners]))
        columns = columns._replace(boxes=boxes).take(order)
        starts = np.searchsorted(owners[order], range(len(parts) + 1))
        pieces: dict[int, list[Detections]] = {}
        for row, seen in enumerate(self.outputs):
            piece = Detections.wrap(
                columns.take(slice(starts[row], starts[row + 1])), self.size, regions[row : row + 1]
            )
            pieces.setdefault(seen.view_index, []).append(piece)
        zooms = {seen.view_index: float(abs(np.linalg.det(seen.to_original)) ** -0.5) for seen in self.outputs}
        views = [self._merge(pieces[view], zooms[view]) for view in sorted(pieces)]
        return ViewBoxes(views, self.outputs[0].output.known_labels)

    def _merge(self, pieces: list[Detections], zoom: float) -> Detections:
        """The tiles of one view as one source, in which an object that several saw stands once."""
        if len(pieces) == 1:
            return Detections.wrap(pieces[0].columns, self.size, zoom=zoom)
        merged = fuse(pieces, reach=0, decay=0)  # Runners-up and decay are left to the fusion of the views.
        return Detections.wrap(merged.columns, self.size, merged.region_array, zoom=zoom)
