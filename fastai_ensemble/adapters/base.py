"""The adapter for any model whose output is boxes in the batch's pixels, and the base of the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..detections import Detections, DetectionSet, checks
from ..detections.catalog import Catalog
from ..detections.sets import offsets_of
from ..detections.single import Columns
from ..detections.vocab import first_class
from ..geometry import Size
from .classes import labels_by_name

Decode = Callable[[Any, Tensor], Sequence[Detections]]
"""`decode(output, images)` gives one `Detections` per image, in the batch's pixels."""
Stats = tuple[Sequence[float], Sequence[float]]
"""The mean and standard deviation of each channel."""
Target = dict[str, Tensor]
"""One image's `boxes`, in the batch's pixels, and `labels`."""
Found = tuple[Any, Any, Any, Any]
"""The boxes, scores and classes of a whole batch end to end, and the number of them in each image."""

UNNORMALISED: Stats = ((0.0,), (1.0,))
_HOW_TO_DECODE = (
    "It must be a list of {'boxes', 'scores', 'labels'} per image or a [B, N, 6] tensor of x1, y1, x2, y2, score, "
    "label; for anything else pass `decode=`, a function from `(output, images)` to a list of `Detections`"
)


def _describe(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    if isinstance(output, Mapping):
        return f"a dict with the keys {list(output)}"
    if isinstance(output, list | tuple) and output:
        return f"a {type(output).__name__} of {len(output)}, first {_describe(output[0])}"
    return f"a {type(output).__name__}"


def _to_float(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.float()
    if isinstance(output, Mapping):
        return {key: _to_float(value) for key, value in output.items()}
    return type(output)(map(_to_float, output))


def keep_rows(rows: Tensor, kept: Tensor) -> Found:
    """The `kept` of `[B, N, 6]` rows."""
    rows, kept = rows.cpu(), kept.cpu()
    picked = rows[kept]
    return picked[:, :4], picked[:, 4], picked[:, 5], kept.sum(1).tolist()


def _join_records(records: Sequence[Mapping[str, Any]]) -> Found:
    """Joined on the device, so that a batch takes three copies to the host and not three per image."""
    filled = [record for record in records if len(record["boxes"])]
    for image, record in enumerate(records):
        lengths = {key: len(record[key]) for key in ("boxes", "scores", "labels")}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"image {image} of the batch has lengths {lengths}; give every box a score and a label")
    boxes, scores, labels = (
        torch.cat([torch.as_tensor(record[key]).as_subclass(Tensor) for record in filled] or [torch.empty(0)])
        for key in ("boxes", "scores", "labels")
    )
    return boxes, scores, labels, [len(record["boxes"]) for record in records]


class Detector:
    """Runs `model`, and reads its output as detections whose labels index `vocab`.

    `core` is the known detector inside `model`, or `model` itself. `classes` names the model's outputs.
    """

    fixed_size: Size | None = None
    """The only size that the model sees, if it has one."""

    def __init__(
        self,
        model: nn.Module,
        core: Any,
        vocab: list[str] | None,
        decode: Decode | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        if decode is not None and not callable(decode):
            raise TypeError(f"`decode` is {decode!r}; pass a function from `(output, images)` to `Detections`")
        self.model, self.core, self.vocab, self.custom_decode = model, core, vocab, decode
        self.is_wrapped = core is not getattr(model, "_orig_mod", model)
        """Whether the user's own module, and not just torch.compile's, stands around the known detector."""
        self.stats = self.expected_stats()
        """What the model's input is to be normalised by. `None` leaves it as the loader made it."""
        self.label_of_class: np.ndarray | None = None
        """The label of each class of the model, or -1. `None` where its classes are labels already."""
        if vocab is not None and classes is not None:
            self.label_of_class = labels_by_name(classes, vocab)
        elif vocab is not None and decode is None and not self.is_wrapped:  # A wrapper numbers classes its own way.
            self.label_of_class = self.match_head(vocab)

    def expected_stats(self) -> Stats | None:
        """The normalisation that the model's family is trained with, where that is known."""
        return None

    def box_heads(self) -> list[nn.Module]:
        """The last learned layers before the model works out its boxes."""
        return []

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        """`label_of_class`, from what the model says of itself."""
        return None

    def known_labels(self) -> list[int] | None:
        """The labels that the model can predict, if it lacks some of the vocab's."""
        if self.label_of_class is None or self.vocab is None:
            return None
        known = sorted(set(self.label_of_class.tolist()) - {-1})
        return known if len(known) < len(self.vocab) - first_class(self.vocab) else None

    def zoom(self, size: Size) -> tuple[float, float]:
        """How much the model itself would magnify an image of `size`, along x and y."""
        return 1, 1

    def forward(self, images: Tensor) -> Any:
        """The model's output for `images` at exactly their size."""
        # Under autocast the boxes would take their head's type, and bf16 rounds a coordinate to every fourth pixel.
        heads = self.box_heads() if torch.is_autocast_enabled(images.device.type) else []
        with ExitStack() as hooks:
            for head in heads:
                hooks.enter_context(head.register_forward_hook(lambda _, __, output: _to_float(output)))
            return self.model(images)

    def read(self, output: Any, images: Tensor) -> Found | None:
        """What `output` holds, or `None` if it is not understood."""
        if isinstance(output, Tensor) and output.ndim == 3 and output.shape[2] == 6:
            rows = output.as_subclass(Tensor)
            # Images have different numbers of boxes, and the rest is filled with zeros or -1.
            return keep_rows(rows, ~((rows[..., 4] == 0) | (rows[..., 5] == -1)))
        if isinstance(output, list | tuple | DetectionSet):
            records = [one.to_torchvision() if isinstance(one, Detections) else one for one in output]
            if all(isinstance(one, Mapping) and {"boxes", "scores", "labels"} <= one.keys() for one in records):
                return _join_records(records)
        return None

    def decode(self, output: Any, images: Tensor) -> DetectionSet:
        """`output` as detections in the pixels of `images`, less the background and the classes not in the vocab."""
        if self.custom_decode is None:
            what, found = "the model's output", self.read(output, images)
        else:
            what, output = "the result of `decode`", self.custom_decode(output, images)
            found = Detector.read(self, output, images)
        if found is None:
            raise ValueError(f"{what} is not understood: it is {_describe(output)}. {_HOW_TO_DECODE}")
        boxes, scores, classes, counts = found
        if len(counts) != len(images):
            raise ValueError(f"{what} has {len(counts)} entries for {len(images)} images. {_HOW_TO_DECODE}")
        try:
            boxes = checks.as_boxes(boxes)
            labels = self._to_labels(checks.as_labels(classes, len(boxes)))
            columns = Columns(boxes, checks.as_scores(scores, len(boxes)), labels)
        except ValueError as error:
            raise ValueError(f"{what} is not valid: {error}. {_HOW_TO_DECODE}") from None
        kept = labels >= first_class(self.vocab)
        offsets = offsets_of(kept)[offsets_of(counts)]
        sizes: Any = [(images.shape[-1], images.shape[-2])] * len(images)
        return DetectionSet.wrap(columns.take(kept), offsets, Catalog(sizes, vocab=self.vocab))

    def _to_labels(self, classes: np.ndarray) -> np.ndarray:
        if self.label_of_class is None:
            checks.check_labels_fit(classes, self.vocab)
            return classes
        if len(classes) and classes.max() >= len(self.label_of_class):
            raise ValueError(f"it holds class {classes.max()}, but `classes` has {len(self.label_of_class)} names")
        return self.label_of_class[classes]

    def to_classes(self, targets: list[Target]) -> list[Target]:
        """`targets` with the model's classes for labels, less the boxes of classes that it lacks."""
        if self.label_of_class is None or self.vocab is None:
            return targets
        class_of_label = torch.full((len(self.vocab) + 1,), -1)  # The spare entry takes the writes to -1.
        class_of_label[self.label_of_class] = torch.arange(len(self.label_of_class))
        class_of_label = class_of_label.to(targets[0]["labels"].device)
        classes = [class_of_label[target["labels"]] for target in targets]
        return [{"boxes": one["boxes"][new >= 0], "labels": new[new >= 0]} for one, new in zip(targets, classes)]

    @property
    def has_loss(self) -> bool:
        """Whether `loss_inputs` and `loss` work."""
        return False

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[Any, ...]:
        """The positional arguments for which the model returns its loss."""
        raise NotImplementedError

    def loss(self, output: Any) -> Tensor:
        """The loss in the model's output for `loss_inputs`."""
        raise NotImplementedError

    @contextmanager
    def validation_loss_mode(self) -> Iterator[None]:
        """Within this, the model in eval mode returns a loss for `loss_inputs`."""
        yield

    def backbone(self) -> nn.Module | None:
        """The pretrained part, which `freeze` keeps still."""
        return getattr(self.core, "backbone", None)
