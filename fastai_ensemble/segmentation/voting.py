"""Matching the classes of several segmenters by name, and weighing their votes."""

from collections.abc import Sequence

import numpy as np

from ..detections.vocab import joint_vocab, match_names
from ..tta.votes import Ballot
from .codes import is_background
from .mask_set import MaskClasses
from .segmenter import Channels


def _match(members: Sequence[Channels]) -> tuple[list[str] | None, list[list[int]]]:
    """The joint codes, and the index in them of each member's classes."""
    names = [own.names for own in members]
    if len({tuple(own) for own in names if own}) < 2:
        if None in names and len({own.n_classes for own in members}) > 1:
            raise ValueError("the learners have different numbers of classes, so all need codes to match them by name")
        joint = next(filter(None, names), None)
        return joint, [list(range(len(joint) if joint else own.n_classes)) for own in members]
    if None in names:
        raise ValueError(f"learner {names.index(None)} has no codes, so its classes cannot be matched to the others'")
    joint = joint_vocab(names[0] or [], (own or [] for own in names[1:]))
    return joint, [match_names(own or [], joint) for own in names]


def _banned(own: Channels, void_is_stated: bool) -> set[int]:
    """The classes that are never predicted. A background that only the metrics leave out is a class like any other."""
    backgrounds = {index for index, name in enumerate(own.names or ["background"]) if is_background(name)}
    return set(own.void) - (set() if void_is_stated else backgrounds - set(own.ignored))


def _thresholds(members: Sequence[Channels], channels: list[np.ndarray], gains: np.ndarray) -> np.ndarray | None:
    """The mean of the members' own, by their `[members, classes]` weights."""
    if not members[0].is_multilabel and (gains.any(0).sum() != 2 or all(own.thresh is None for own in members)):
        return None
    means = np.zeros(gains.shape[1])
    for own, (channel, label), gain in zip(members, channels, gains):
        thresh = np.array(own.thresh or (0.5,))
        of_channel = np.resize(thresh if own.is_multilabel else np.r_[1 - thresh, thresh], own.n_classes)
        means[label] += gain[label] * of_channel[channel]
    return np.where(means > 0, means, np.inf).astype(np.float32)


def make_ballot(
    members: Sequence[Channels], weights: Sequence[float], n_views: Sequence[int], void_is_stated: bool
) -> tuple[Ballot, MaskClasses]:
    """A member votes only on the classes that it knows: a class's probability is the weighted mean of those votes."""
    first = members[0]
    if any(own.is_multilabel != first.is_multilabel for own in members):
        raise ValueError("some of the learners are multi-label and some are not, so their masks cannot be averaged")
    codes, labels = _match(members)
    n_classes = len(codes) if codes else first.n_classes
    banned = {
        own[index]
        for one, own in zip(members, labels)
        for index in _banned(one, void_is_stated)
        if 0 <= index < len(own)
    }
    pairs = [[(i, own[i]) for i in range(one.n_classes) if own[i] not in banned] for one, own in zip(members, labels)]
    if not first.is_multilabel and min(map(len, pairs)) < 2:
        raise ValueError(
            "all classes but one are void, so that one would be painted everywhere; to predict them all, pass `void=()`"
        )
    channels = [np.array(own, np.int32).reshape(-1, 2).T.copy() for own in pairs]
    gains = np.zeros((len(members), n_classes))
    for gain, (_, known), weight in zip(gains, channels, weights):
        gain[known] = weight
    candidates = np.flatnonzero(gains.any(0)).astype(np.int32)
    gains[:, candidates] /= gains[:, candidates].sum(0)
    of_views = [(gain[known] / n).astype(np.float32) for gain, (_, known), n in zip(gains, channels, n_views)]
    ballot = Ballot(
        channels, of_views, n_classes, candidates, first.is_multilabel, _thresholds(members, channels, gains)
    )
    thresh = None
    if ballot.thresholds is not None:
        finite = np.nan_to_num(ballot.thresholds.astype(float), posinf=0.5).round(6)
        thresh = tuple(finite[slice(None) if first.is_multilabel else candidates[1:]].tolist())
        thresh = thresh[:1] if len(set(thresh)) == 1 else thresh
    return ballot, MaskClasses(n_classes, codes, tuple(sorted({*first.void, *banned})), first.is_multilabel, thresh)
