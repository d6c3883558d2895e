"""What a data set says of its images' boxes, in the terms of a learner whose vocab may differ from its own."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from fastai.vision.core import PointScaler

from ..detections import Detections, checks
from ..detections.vocab import first_class, joint_vocab, match_names
from ..formats.json_files import Id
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

    The COCO ids come from the annotations of the first of `dataset` and `relatives` that knows them.
    """

    def __init__(
        self, dataset: object, vocab: list[str] | None, relatives: Iterable[object], scaler: PointScaler | None
    ) -> None:
        self.scaler, self.own_vocab = scaler, vocab_in(dataset) or vocab
        self.vocab = self.own_vocab if vocab is None else joint_vocab(vocab, [self.own_vocab or []])
        self.new_label = np.array(match_names(self.own_vocab or [], self.vocab or []), np.int64)
        self.annotations = annotations_in(dataset)
        self._all_annotations = [one for one in map(annotations_in, [dataset, *relatives]) if one is not None]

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

    def image_ids(self, items: Sequence[object]) -> list[Id] | None:
        for annotations in self._all_annotations:
            ids = annotations.truth.catalog.image_ids
            if ids is not None and all(item in annotations for item in items):
                return [ids[annotations.position(item)] for item in items]
        return None

    def category_ids(self) -> list[Id | None] | None:
        ids: list[Id | None] = [None] * len(self.vocab or ())
        for catalog in (annotations.truth.catalog for annotations in self._all_annotations):
            taken = set(ids)
            for label, own in zip(match_names(catalog.vocab or [], self.vocab or []), catalog.category_ids or ()):
                if label >= 0 and ids[label] is None and own not in taken:
                    ids[label] = own
        return ids if any(own is not None for own in ids) else None
