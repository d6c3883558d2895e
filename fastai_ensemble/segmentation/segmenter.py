"""The adapter for a learner whose model gives a score for each class at each pixel."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from fastai.learner import Learner
from fastai.torch_core import apply, get_model
from torch import Tensor

from ..adapters import InputSpec, InvalidOutput
from ..adapters.outputs import describe, read_plain
from ..data.mask_truth import MaskTruth
from ..tta.votes import AS_IS, SIGMOID, SOFTMAX, ClassScores
from .codes import with_background
from .decisions import rules_out_probabilities
from .loss_hints import hints_of, runs_on
from .options import Counting
from .reader import BatchReader
from .shapes import Batch, as_tensor, fits, main_output

MAX_INPUT_PIXELS = 2**25
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**18, 2**23
_TRIAL_SIDE, _IMPOSSIBLE = 32, -1e4


class Channels(NamedTuple):
    """What a model's output means. One channel that is no label of its own counts as two classes."""

    n_classes: int
    codes: list[str] | None
    void: tuple[int, ...]
    """The values of the true masks that count for nothing."""
    ignored: tuple[int, ...]
    """Those that the loss ignores."""
    is_multilabel: bool
    thresh: tuple[float, ...] | None

    @property
    def names(self) -> list[str] | None:
        """One for each channel. A model may lack an output for the last codes, such as void's, or have more."""
        return self.codes and [*self.codes, *map(str, range(len(self.codes), self.n_classes))]


class Segmenter:
    """Reads a model's output as the metrics with these `counting` options would. It is `member` of its ensemble."""

    def __init__(self, learn: Learner, counting: Counting, truths: MaskTruth, member: int) -> None:
        self.learn, self.model, self.counting = learn, get_model(learn.model), counting
        self.truths, self.member = truths, member
        self.channels: Channels | None = None
        """Known from the first output on."""
        self.gives_logits = False
        """Whether the loss, or any output so far, shows that the scores are no probabilities."""
        self.was_read_as_probabilities = False
        self._overshoot = 0.0

    @property
    def input(self) -> InputSpec:
        is_on_cpu = torch.device(getattr(self.learn.dls, "device", None) or "cpu").type == "cpu"
        return InputSpec(min_side=1, batch_pixels=_CPU_BATCH_PIXELS if is_on_cpu else _GPU_BATCH_PIXELS)

    def prepare(self, images: Tensor) -> None:
        if math.prod(images.shape[-2:]) > MAX_INPUT_PIXELS:
            raise ValueError(
                f"the model would get {images.shape[-1]}×{images.shape[-2]} pixels at once, and the limit is "
                f"{MAX_INPUT_PIXELS:,}; cover the image with tiles, as by `views=Views('', 1, tile=512)`"
            )

    def _main_head(self, output: object, images: Tensor) -> Tensor:
        """`[B, C, h, w]` scores, or classes in one channel."""
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", ())
        if "pred_boxes" in fields or read_plain(output, images) is not None:
            raise ValueError(f"the model's output is {describe(output)}, as a detector's is; call `tta_wbf`")
        head = scores = as_tensor(main_output(output))
        scores = scores[None] if len(images) == 1 and scores.shape[:1] != (1,) else scores
        scores = scores.movedim(self.counting.axis, 1) if scores.ndim == 4 else scores.unsqueeze(min(1, scores.ndim))
        if scores.ndim != 4 or len(scores) != len(images) or not fits(scores, images.shape[-2:]):
            raise ValueError(
                f"the model gives {describe(head)} for images of shape {list(images.shape)}, which is no score for "
                "each class at each pixel, at that size or a stride. Pad or resize it in the model; if the classes are "
                "on another axis, set `axis`; for a detector, call `tta_wbf`, and for a classifier `tta`"
            )
        return scores

    def forward(self, images: Tensor) -> object:
        output = self.model(images)
        self._main_head(output, images)  # An output of another size tells the probe that this one is not taken.
        return output

    def _as_floats(self, scores: Tensor) -> Tensor:
        if scores.is_floating_point() or scores.shape[1] > 1 or scores.dtype == torch.bool:
            return scores.float()
        n_classes = len(BatchReader.of(self.counting, self.learn.dls).codes or ())
        if scores.min() < 0 or scores.max() >= max(n_classes, 2):
            raise ValueError("the model gives class indices, so it needs `codes=` with a name for each")
        return F.one_hot(scores[:, 0].long(), max(n_classes, 2)).movedim(-1, 1).float()

    def _understand(self, output: object, scores: Tensor) -> None:
        """Read the loss, on a corner of the first image, and with it what the channels are."""
        loss, n_channels, axis = self.learn.loss_func, scores.shape[1], self.counting.axis
        n_images = 3 if n_channels == 2 else 2  # So that targets of the wrong form cannot be broadcast.

        def corner(part: object) -> object:
            if not isinstance(part, Tensor) or part.ndim < 3:
                return part
            part = as_tensor(part)[:1, ..., :_TRIAL_SIDE, :_TRIAL_SIDE] if axis == 1 else as_tensor(part)[:1]
            return torch.cat([part.float()] * n_images)

        output, scores = apply(corner, output), as_tensor(corner(scores))
        indices, planes = torch.zeros_like(scores[:, 0], dtype=torch.long), torch.zeros_like(scores)
        has_planes = self.truths.has_channels
        if has_planes is None or n_channels == 1:
            has_planes = not runs_on(loss, output, [indices]) and runs_on(loss, output, [planes.movedim(1, axis)])
        hints = hints_of(loss, output, [planes.movedim(1, axis) if has_planes else indices])
        is_multilabel = self.counting.multilabel
        if is_multilabel is None and hints.is_multilabel:
            is_multilabel = True
        elif is_multilabel is None:
            is_multilabel = has_planes and n_channels > 1 and not hints.has_softmax
            if is_multilabel and not hints.is_per_channel:
                raise ValueError(
                    "the masks have a channel for each class, and the loss does not tell whether a pixel may have "
                    "several; pass `multilabel=True` or `multilabel=False`"
                )
        if is_multilabel and n_channels > 1 and self.truths.has_channels is False:
            raise ValueError("`multilabel` needs a true mask for each channel, and these give each pixel one class")
        reader = BatchReader.of(replace(self.counting, axis=1, multilabel=is_multilabel), self.learn.dls, hints)
        _, rules = reader.read(scores, planes if is_multilabel else indices, per_image=False)
        n_classes = n_channels if is_multilabel else max(n_channels, 2)
        codes = with_background(reader.codes, n_classes)
        self.channels = Channels(n_classes, codes, reader.void, hints.ignored, is_multilabel, rules.thresh)
        self.gives_logits, self._overshoot = self.gives_logits or hints.takes_logits, rules.overshoot

    def split(self, output: object, images: Tensor) -> list[ClassScores | InvalidOutput]:
        head = self._main_head(output, images)
        if self.channels is None:
            self._understand(output, self._as_floats(head))
        scores, is_multilabel = self._as_floats(head.cpu()), bool(self.channels and self.channels.is_multilabel)
        are_valid = np.isfinite(scores.sum((1, 2, 3)).numpy())
        if not are_valid.all():  # The logarithm of a probability of 0 is a logit like any other.
            scores = scores.clamp(min=_IMPOSSIBLE)
            are_valid = np.isfinite(scores.amax((1, 2, 3)).numpy())
        if head.is_floating_point() and not self.gives_logits:
            sample = scores[..., ::3, ::3][are_valid]
            self.gives_logits = bool(rules_out_probabilities(Batch(sample, sample, is_multilabel), self._overshoot))
        are_logits = head.is_floating_point() and self.gives_logits
        self.was_read_as_probabilities |= head.is_floating_point() and not are_logits and bool(are_valid.any())
        if scores.shape[1] == 1 and not is_multilabel:
            scores = torch.cat([torch.zeros_like(scores) if are_logits else 1 - scores, scores], 1)
        activation = AS_IS if not are_logits else SIGMOID if is_multilabel else SOFTMAX
        return [
            ClassScores(own, activation, self.member) if is_valid else InvalidOutput()
            for own, is_valid in zip(scores.contiguous().numpy(), are_valid.tolist())
        ]
