"""What a data set says of its images' boxes, in the terms of a learner whose vocab may differ from its own."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from fastai.vision.core import PointScaler

from ..detections import Detections, checks
from ..detections.ids import complete_ids
from ..detections.joining import joint_category_ids
from ..detections.vocab import first_class, joint_vocab, match_names
from ..formats.json_files import Id
from ..formats.paths import File
from ..geometry import Size
from .internals import column_steps
from .transforms import Annotations, GetBoxes


def vocab_in(data: object) -> list[str] | None:
    """The names of the labels of a data set or of loaders, if they have any."""
    vocab = getattr(data, "vocab", None)
    return None if vocab is None else [str(name) for name in vocab]


def annotations_in(dataset: object) -> Annotations | None:
    """The annotations behind a data set of `DetectionDataLoaders`."""
    return next(
        (step.annotations for steps in column_steps(dataset) for step in steps if isinstance(step, GetBoxes)), None
    )


class Labelling:
    """The truth of `dataset`, with labels that index `vocab` followed by any classes that only the data set has.

    The COCO ids come from the annotations of `dataset` and its `relatives`.
    """

    def __init__(
        self, dataset: object, vocab: list[str] | None, relatives: Iterable[object], scaler: PointScaler | None
    ) -> None:
        self.scaler, self.own_vocab = scaler, vocab_in(dataset) or vocab
        self.vocab = self.own_vocab if vocab is None else joint_vocab(vocab, [self.own_vocab or []])
        self.new_label = np.array(match_names(self.own_vocab or [], self.vocab or []), np.int64)
        self.annotations = annotations_in(dataset)
        self._all_annotations = list(dict.fromkeys(filter(None, map(annotations_in, [dataset, *relatives]))))

    def _relabelled(self, truth: Detections) -> Detections:
        if self.own_vocab is None:
            return truth
        checks.check_labels_fit(truth.columns.labels, self.own_vocab)
        columns = truth.columns.take(truth.columns.labels >= first_class(self.own_vocab))
        return Detections.wrap(columns._replace(labels=self.new_label[columns.labels]), truth.size)

    def annotated(self, item: object) -> Detections | None:
        """The truth for `item` from the annotation file, crowds included, if the data set has one."""
        if self.annotations is None:
            return None
        return self._relabelled(self.annotations.truth[self.annotations.position(item)])

    def from_target(self, target: Sequence, size: Size) -> Detections | None:
        """The truth in the part of a sample that follows its image."""
        if len(target) == 1 and isinstance(target[0], Mapping):
            return self._relabelled(Detections.from_torchvision(target[0], size))
        if len(target) != 2:
            return None
        boxes = checks.as_array(target[0], "boxes").reshape(-1, 4)
        if self.scaler is not None and self.scaler.y_first:
            boxes = boxes[:, [1, 0, 3, 2]]
        if self.scaler is not None and not self.scaler.do_scale:
            boxes = (boxes + 1) / 2 * np.array(size * 2)
        return self._relabelled(Detections(boxes, None, target[1], size))

    def image_ids(self, files: Sequence[File | None]) -> list[Id] | None:
        """Each file's id in the annotations that list it, or else one that is none of theirs. `None` without ids."""
        listings, taken = [], []
        for annotations in self._all_annotations:
            if ids := annotations.truth.catalog.image_ids:
                positions = map(annotations.find, files)
                listings.append([None if position is None else ids[position] for position in positions])
                taken += ids
        # Two annotation files may number their images alike, so the one that lists most has the first claim.
        listed: list[Id | None] = [None] * len(files)
        for listing in sorted(listings, key=lambda listing: listing.count(None)):
            claimed = set(listed)
            listed = [new if own is None and new not in claimed else own for own, new in zip(listed, listing)]
        return complete_ids(files, listed, taken if None in listed else ()) if listings else None

    def category_ids(self) -> list[Id | None] | None:
        return joint_category_ids(self.vocab or [], (one.truth.catalog for one in self._all_annotations))
