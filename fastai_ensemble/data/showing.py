"""The loader whose batches show as our other pictures do. Exported learners refer to it by name."""

import math
from collections.abc import Sequence
from typing import Any

from fastai.data.core import TfmdDL
from matplotlib.axes import Axes

from ..detections import Detections
from ..geometry import size_of
from ..plotting.boxes import Panel, show_panels
from .labelling import vocab_in


class DetectionDL(TfmdDL):
    """fastai's own writes a large name over every box."""

    def _panel(self, sample: Sequence[Any]) -> Panel:
        image, *target = sample
        size, vocab = size_of(image), vocab_in(self)
        if not target or vocab is None:
            return Panel(Detections([], None, [], size), image)
        labels = [vocab.index(name) for name in target[1].lbl]
        masks = ((target[2] == row + 1).any(0) for row in range(len(labels))) if len(target) > 2 else None
        found = Detections(target[1].bbox.view(-1, 4), None, labels, size, vocab=vocab, masks=masks)
        return Panel(found[found.labels > 0], image)

    def show_batch(
        self,
        b: object = None,
        max_n: int = 9,
        ctxs: Sequence[Axes] | None = None,
        show: bool = True,
        unique: bool = False,
        nrows: int | None = None,
        ncols: int | None = None,
        figsize: tuple[float, float] | None = None,
        labels: bool = True,
        imsize: float | None = None,
        **_: object,
    ) -> object:
        """Draw up to `max_n` images of a batch with their boxes. `unique` shows several augmentations of one."""
        if b is None and unique:
            b = self.new(get_idxs=lambda: [0] * max_n, bs=max_n, num_workers=0).one_batch()
        decoded = super().show_batch(b, max_n, show=False)
        if not show:
            return decoded
        panels = [*map(self._panel, decoded[2])]
        if imsize and not figsize:
            ncols = ncols or math.ceil(len(panels) / (nrows or math.isqrt(len(panels))))
            figsize = imsize * ncols, imsize * math.ceil(len(panels) / ncols)
        show_panels(panels, ncols or (nrows and math.ceil(len(panels) / nrows)), figsize, 0, labels, ctxs)
        return None
