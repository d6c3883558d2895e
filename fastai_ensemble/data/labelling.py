"""What a data set says of its images' boxes, in the terms of a learner whose vocab may differ from its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from fastai.vision.core import PointScaler

from ..detections import Detections, checks
from ..detections.catalog import Catalog
from ..detections.ids import complete_ids
from ..detections.joining import joint_category_ids
from ..detections.vocab import first_class, joint_vocab, match_names
from ..formats.ids import Id
from ..geometry import Size
from ..views import SingleView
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

    def described(self, catalog: Catalog) -> Catalog:
        """`catalog` with what the annotations say of its files: their ids and frames, and the classes' ids."""
        files = catalog.image_files() or [None] * len(catalog.sizes)
        listings = [(one.truth.catalog, [one.find(file) for file in files]) for one in self._all_annotations]
        # Two annotation files may number their images and classes alike, so the one that lists most comes first.
        listings.sort(key=lambda listing: listing[1].count(None))
        ids: list[Id | None] = [None] * len(files)
        turns: list[SingleView | None] = [None] * len(files)
        for own, positions in listings:
            claimed = set(ids)
            for image, position in enumerate(positions):
                if position is not None and ids[image] is None:
                    turns[image] = own.turns[position] if own.turns else None
                    if own.image_ids and own.image_ids[position] not in claimed:
                        ids[image] = own.image_ids[position]
        taken = [one.taken_ids for one in self._all_annotations] if None in ids else []
        return replace(
            catalog,
            image_ids=complete_ids(files, ids, taken) if any(own.image_ids for own, _ in listings) else None,
            category_ids=joint_category_ids(self.vocab or [], (own for own, _ in listings)),
            turns=turns if any(turns) else None,
        )
