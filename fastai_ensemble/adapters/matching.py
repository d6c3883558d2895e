"""What a detector's classes are called, and which label of a vocab each of them is."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from ..detections import BACKGROUND, Detections
from ..detections.vocab import first_class
from .classes import NO_CLASS, Classes, as_names, explain_unmatched, labels_by_name, names_of

Decode = Callable[..., Sequence[Detections]]
"""`decode(output, images)` gives one `Detections` per image, in the batch's pixels."""


class MatchedModel:
    """A `model` whose classes are matched to `vocab`. A family tells of its own through the first few methods.

    `core` is the known detector inside `model`, or `model` itself. `classes` names or renames its outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        core: nn.Module,
        vocab: list[str] | None,
        decode: Decode | None = None,
        classes: Classes | None = None,
    ) -> None:
        if decode is not None and not callable(decode):
            raise TypeError(f"`decode` is {decode!r}; pass a function from `(output, images)` to `Detections`")
        self.model, self.core, self.vocab, self.custom_decode = model, core, vocab, decode
        self.is_wrapped = core is not getattr(model, "_orig_mod", model)
        """Whether the user's own module, and not just torch.compile's, stands around the known detector."""
        self.label_of_class: np.ndarray | None = None
        """The label of each class of the model, or -1. `None` where its classes are labels already."""
        self.names = None if classes is None else as_names(classes, self.own_names())
        """The names by which the model's classes were matched, if they were."""
        if self.names is None and decode is None:
            self.names = names_of(model) if self.is_wrapped else self.own_names()
        if vocab is not None and self.names is not None:
            self.label_of_class = self.match_classes(self.names, vocab)
        elif vocab is not None and decode is None and not self.is_wrapped:  # A wrapper numbers classes its own way.
            self.label_of_class = self.match_head(vocab)

    def own_names(self) -> list[str] | None:
        """What the model calls its classes, as YOLO's do in `names`."""
        return names_of(self.core)

    def n_classes(self) -> int | None:
        """The number of classes that its head tells apart, with any background among them."""
        return None

    def may_give_background(self) -> bool:
        """Whether label 0 is known to be the background, where the model's classes are taken for labels."""
        return False

    def match_classes(self, classes: Sequence[str], vocab: list[str]) -> np.ndarray:
        """`label_of_class`, from the name of each class."""
        n_classes = None if self.is_wrapped or self.custom_decode else self.n_classes()
        if n_classes not in (None, len(classes)):
            raise ValueError(
                f"`classes` has {len(classes)} names, but the model's head has {n_classes} classes, so they would be "
                "shifted; name every one, with any background and gaps, as `weights.meta['categories']` does"
            )
        return labels_by_name(classes, vocab)

    def match_head(self, vocab: list[str]) -> np.ndarray | None:
        """`label_of_class` for the known detector itself."""
        names = self.own_names()
        return None if names is None else labels_by_name(names, vocab)

    def known_labels(self, label_of_class: np.ndarray | None) -> list[int] | None:
        """The labels that a model with these classes can predict, if it lacks some of the vocab's."""
        if label_of_class is None or self.vocab is None:
            return None
        known = sorted(set(label_of_class.tolist()) - {-1})
        return known if len(known) < len(self.vocab) - first_class(self.vocab) else None

    def class_of_label(self) -> np.ndarray | None:
        """The model's class for each label of the vocab, or -1. `None` where its classes are labels already."""
        if self.label_of_class is None or self.vocab is None:
            return None
        classes = np.full(len(self.vocab) + 1, -1)  # The spare entry takes the writes to -1.
        classes[self.label_of_class] = np.arange(len(self.label_of_class))
        return classes[:-1]

    def describe_unmatched(self) -> str | None:
        """What to tell the user, if the vocab has classes that the model lacks."""
        known = self.known_labels(self.label_of_class)
        if known is None or self.vocab is None or self.label_of_class is None:
            return None
        missing = [name for label, name in enumerate(self.vocab) if label not in known and name != BACKGROUND]
        unused = dict.fromkeys(name for name, label in zip(self.names or (), self.label_of_class) if label < 0)
        return explain_unmatched(missing, [name for name in unused if name not in NO_CLASS])
