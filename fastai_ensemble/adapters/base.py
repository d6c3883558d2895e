"""The adapter for any detector whose output is boxes in the batch's pixels, and the base of the others."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..detections import Detections, checks
from ..detections.columns import BoxColumns, offsets_of
from ..detections.vocab import classes_in, first_class
from ..geometry import size_of
from ..modes import modes_restored
from .classes import labels_by_name
from .grid import is_yolo_grid, read_grid
from .matching import MatchedModel
from .outputs import BatchBoxes, as_record, describe, read_plain
from .precision import float_outputs, unnormalised_layers
from .spec import InputSpec, InvalidOutput, Preprocessing
from .wrappers import classes_handed_on, one_of_each, plant_plain, signatures

Target = dict[str, Tensor]
"""One image's `[N, 4]` `boxes`, in the batch's pixels, their `[N]` `labels`, and any `[N, H, W]` `masks`."""

_HOW_TO_DECODE = (
    "It must be a list of {'boxes', 'scores', 'labels'} per image or a [B, N, 6] tensor of x1, y1, x2, y2, score, "
    "label. Rotated boxes and keypoints cannot be carried; for anything else pass `decode=`, "
    "a function from `(output, images)` to a list of `Detections`"
)

_handed_on: WeakKeyDictionary[nn.Module, WeakKeyDictionary[object, list[int]]] = WeakKeyDictionary()
"""What each model was found to hand on, alone or through a `decode`."""


class ImageBoxes(NamedTuple):
    """What a detector found in one input, in its pixels, with labels that index the vocab."""

    columns: BoxColumns
    known_labels: list[int] | None
    """The labels that it could have given, if not all."""


def _refuse_label_0(columns: BoxColumns, what: str) -> None:
    if columns.predicted_scores(what)[columns.labels == 0].any():
        raise ValueError(
            f"{what} has a scored box of label 0, which is the background in the vocab. Name the model's classes with "
            "`detection_learner(..., classes=)`: `dls.vocab[1:]` if they count from 0, or `dls.vocab` if 0 is no class"
        )


class Detector(MatchedModel):
    """Runs `model`, and reads its output as detections whose labels index `vocab`."""

    feeds_fusion = False
    """Whether to keep, as votes, what the model's own post-processing drops: runners-up, and a mask's exact place."""
    _is_prepared = False

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        """Whether `module` is of this adapter's family."""
        return False

    @property
    def input(self) -> InputSpec:
        """The size, stride and normalisation that the model takes, as far as its family tells."""
        return InputSpec()

    def preprocessing(self, processor: object | None = None) -> Preprocessing:
        """What the model's own code does to an image before calling it. This may read its checkpoint's files."""
        return Preprocessing()

    def float_layers(self) -> list[nn.Module]:
        """The modules whose output must be float32 for the boxes to be."""
        return unnormalised_layers(self.model)

    def max_boxes(self) -> tuple[int, str] | None:
        """The most boxes that it gives for an image, and the setting that says so."""
        return None

    def plant(self, output: object, rows: Tensor, images: Tensor) -> object:
        """The detector's `output` for `images`, with `[N, 6]` `rows` in place of each image's boxes."""
        return plant_plain(output, rows)

    def _try_every_class(self, n_classes: int, image: Tensor) -> list[int]:
        planted: list[np.ndarray] = []

        def replace_output(_: nn.Module, __: object, output: object) -> object:
            output = self.plant(output, one_of_each(n_classes, image), image)
            planted.extend(signatures(found) for found in [self.read(output, image)] if found is not None)
            return output

        with torch.no_grad(), modes_restored(self.model), self.core.register_forward_hook(replace_output):
            self.model.eval()
            return classes_handed_on(self.find(self.forward(image), image), np.hstack(planted))

    def prepare(self, images: Tensor) -> None:
        """Find out whether a wrapper or a `decode` hands on the detector's classes, which then need mapping."""
        if self._is_prepared or self.label_of_class is not None or not self.vocab or self.may_give_background():
            return
        self._is_prepared, n_classes = True, self.n_classes() or len(self.own_names() or ())
        found, reader = _handed_on.setdefault(self.model, WeakKeyDictionary()), self.custom_decode or self.model
        classes: list[int] = []
        with suppress(Exception):  # What works only on the detector's real output does not just hand that on.
            if n_classes and reader not in found:
                found[reader] = self._try_every_class(n_classes, images[:1].clone())
            classes = found.get(reader, [])
        try:
            self.label_of_class = self.match_head(self.vocab) if classes else None
        except ValueError:  # Those that it keeps of a head that does not fit may be meant as labels.
            if max(classes) >= len(self.vocab):
                raise

    def forward(self, images: Tensor) -> object:
        """The model's output for `[B, C, H, W]` images, at exactly their size."""
        with float_outputs(self.float_layers() if torch.is_autocast_enabled(images.device.type) else ()):
            return self.model(images)

    def read(self, output: object, images: Tensor) -> BatchBoxes | None:
        """What `output` holds, or `None` if it is not understood."""
        found = read_plain(output, images)
        if found is None and is_yolo_grid(output, images):
            return self._read_grid(output)
        return found

    def _read_grid(self, output: Tensor) -> BatchBoxes:
        """As an exported YOLO gives it. Its classes count from 0."""
        n_classes, names = output.shape[1] - 4, self.names or (self.vocab and classes_in(self.vocab))
        if names and len(names) != n_classes:
            raise ValueError(
                f"the model's output is {describe(output)}, as YOLO's is for {n_classes} classes, but {len(names)} are "
                "named; pass `classes=` with a name for each, or `decode=` if it holds more than boxes and classes"
            )
        return read_grid(output, n_classes)[0]._replace(names=names)

    def _from_supervision(self, output: object, images: Tensor) -> object:
        """Its `Detections` as records: by their ids if the model's classes are known, or else by their names."""
        if not isinstance(output, list | tuple) or not all(hasattr(one, "xyxy") for one in output):
            return output
        vocab = self.vocab if self.label_of_class is None else None
        return [as_record(Detections.from_supervision(one, vocab=vocab), size_of(images)) for one in output]

    def find(self, output: object, images: Tensor) -> BatchBoxes:
        """The boxes in `output`, by the user's `decode` or else by `read`."""
        if self.custom_decode is None:
            found = self.read(self._from_supervision(output, images), images)
        else:
            found = read_plain(self._from_supervision(output := self.custom_decode(output, images), images), images)
        if found is None:
            raise ValueError(
                f"{self._what} is not understood: it is {describe(output)}. For a model that gives a class to each "
                f"pixel, call `tta_masks`. A detector's is read as follows. {_HOW_TO_DECODE}"
            )
        if len(found.counts) != len(images):
            raise ValueError(f"{self._what} has {len(found.counts)} entries for {len(images)} images. {_HOW_TO_DECODE}")
        return found

    @property
    def _what(self) -> str:
        return "the model's output" if self.custom_decode is None else "the result of `decode`"

    def _label_of_class(self, found: BatchBoxes) -> np.ndarray | None:
        """That of the model, or else the one that this output shows."""
        if self.label_of_class is not None or self.vocab is None:
            return self.label_of_class
        if found.names is not None:
            return labels_by_name(found.names, self.vocab)
        return self.match_head(self.vocab) if found.are_own_classes else None

    def split(self, output: object, images: Tensor) -> list[ImageBoxes | InvalidOutput]:
        """Each image's boxes, less the background and the classes that are not in the vocab."""
        found = self.find(output, images)
        label_of_class = self._label_of_class(found)
        try:
            columns, is_finite = self._checked(found, label_of_class)
        except ValueError as error:
            raise ValueError(f"{self._what} is not valid: {error}. {_HOW_TO_DECODE}") from None
        if label_of_class is None and first_class(self.vocab) and not self.may_give_background():
            _refuse_label_0(columns, self._what)
        kept, known = columns.labels >= first_class(self.vocab), self.known_labels(label_of_class)
        starts, columns = offsets_of(found.counts), columns.take(kept)
        spans, n_spoiled = pairwise(offsets_of(kept)[starts].tolist()), np.diff(offsets_of(~is_finite)[starts])
        return [
            InvalidOutput() if n else ImageBoxes(columns.take(slice(*span)), known) for span, n in zip(spans, n_spoiled)
        ]

    def _checked(self, found: BatchBoxes, label_of_class: np.ndarray | None) -> tuple[BoxColumns, np.ndarray]:
        """The boxes with labels for classes, and whether each was finite. Those that were not are zeros."""
        boxes, scores, classes = (checks.as_array(values, name) for values, name in zip(found[:3], found._fields))
        is_finite = np.ones(len(boxes), bool)
        if not all(np.isfinite(values).all() for values in (boxes, scores, classes)):
            is_finite = np.isfinite(np.column_stack([boxes, scores, classes])).all(1)
            boxes, scores, classes = (np.where(is_finite, values.T, 0).T for values in (boxes, scores, classes))
        boxes, labels = checks.as_boxes(boxes), checks.as_labels(classes, len(boxes))
        if label_of_class is None:
            checks.check_labels_fit(labels, self.vocab)
        elif len(labels) and labels.max() >= len(label_of_class):
            raise ValueError(f"it holds class {labels.max()}, but its classes have {len(label_of_class)} names")
        else:
            labels = label_of_class[labels]
        return BoxColumns(boxes, checks.as_scores(scores, len(boxes)), labels, found.fields), is_finite

    @property
    def has_loss(self) -> bool:
        """Whether `loss_inputs` and `loss` work."""
        return False

    @property
    def needs_masks(self) -> bool:
        """Whether its loss takes the objects' masks too."""
        return False

    def why_no_loss(self) -> str:
        return "gives no loss as torchvision's and transformers' detectors do"

    def loss_inputs(self, images: Tensor, targets: list[Target]) -> tuple[object, ...]:
        """The positional arguments for which the model returns its loss. The targets hold the model's classes."""
        raise NotImplementedError

    def loss(self, output: Mapping[str, Tensor]) -> Tensor:
        """The scalar loss in the model's output for `loss_inputs`."""
        raise NotImplementedError

    @contextmanager
    def validation_loss_mode(self) -> Iterator[None]:
        """Within this, the model in eval mode returns a loss for `loss_inputs`."""
        yield

    def sized_input_mode(self, images: Tensor) -> AbstractContextManager[None]:
        """Within this, the model resizes no further a batch whose images have their size already."""
        return nullcontext()

    def before_training(self) -> None:
        """Make the model one that can be trained."""

    def replace_head(self, names: list[str]) -> None:
        """Give the model outputs for these classes in place of its own."""
        raise ValueError(
            f"`new_head` is for Ultralytics' YOLO; build {type(self.core).__name__} with the vocab's classes, as by "
            "torchvision's `num_classes=`, or transformers' `id2label=..., ignore_mismatched_sizes=True`"
        )

    def needs_new_head(self, vocab: list[str]) -> bool:
        """Whether its head is evidently not yet made for any classes, and does not fit these."""
        return False

    def before_export(self) -> None:
        """Make the model one that can be pickled."""

    def constants(self) -> list[nn.Parameter]:
        """The parameters that its own code never trains."""
        return []

    def backbone(self) -> nn.Module | None:
        """The pretrained part, which `freeze` keeps still."""
        return getattr(self.core, "backbone", None)
