"""Trying settings on folds of the images, so that a choice is made on evidence and scored on unseen ones."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from fastprogress.fastprogress import progress_bar

from ..detections import DetectionSet
from ..detections.outcomes import middle_of_best
from .scoring import Scorer

Params = dict[str, Any]

MIN_IMAGES = 10
_N_HALVES = 12
TRIED_THRESHOLDS = [0.0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]


class _Scores(NamedTuple):
    """Those of one trial, with a column for each of the scorer's thresholds."""

    tuned_on: np.ndarray
    """Without each fold, and last on all the images."""
    held_out: np.ndarray
    """On each fold."""
    halves: np.ndarray
    """On random halves of the images, whose spread is the standard error."""


class Trials:
    """Scores what `predict(params)` gives, once for each `params`."""

    def __init__(self, predict: Callable[[Params], DetectionSet], scorer: Scorer, n_folds: int, seed: int) -> None:
        n_images, rng = len(scorer.truth.targs), np.random.default_rng(seed)
        check_images(n_images)
        if not isinstance(n_folds, int) or not 3 <= n_folds <= MIN_IMAGES:
            raise ValueError(f"`n_folds` is {n_folds!r}; pass a whole number from 3 to {MIN_IMAGES}")
        self.predict, self.scorer, self.n_folds = predict, scorer, n_folds
        fold_of_image = rng.permutation(n_images) % n_folds
        self.subsets = [np.flatnonzero(fold_of_image != fold) for fold in range(n_folds + 1)]
        self.subsets += [np.flatnonzero(fold_of_image == fold) for fold in range(n_folds)]
        self.subsets += [rng.permutation(n_images)[: n_images // 2] for _ in range(_N_HALVES)]
        self._scored: dict[str, _Scores] = {}

    def scores(self, params: Params) -> _Scores:
        key = json.dumps(params, sort_keys=True)
        if key not in self._scored:
            scores = np.nan_to_num(self.scorer.on_subsets(self.predict(params), self.subsets))
            self._scored[key] = _Scores(*np.split(scores, [self.n_folds + 1, 2 * self.n_folds + 1]))
        return self._scored[key]

    def cross_validate(self, search: Callable[[Judge], Params]) -> tuple[Params, list[Params]]:
        """What `search` chooses on all the images, and without each fold."""
        *per_fold, fitted = (search(Judge(self, fold)) for fold in progress_bar(range(self.n_folds + 1), leave=False))
        return fitted, per_fold

    def held_out_gain(self, per_fold: list[Params], baseline: Params) -> float:
        """The mean gain of each fold's choice on that fold, over `baseline` at its own best threshold.

        Folds are scored apart: pooled, the slightly different score scales of their settings would count as a loss.
        """
        judges = [Judge(self, fold) for fold in range(self.n_folds)]
        gains = [one.held_out(own) - one.held_out(one.thresholded(baseline)) for one, own in zip(judges, per_fold)]
        return float(np.mean(gains))


class Judge(NamedTuple):
    """Compares settings on the images outside one fold. The fold after the last has no image."""

    trials: Trials
    fold: int

    def _column(self, params: Params) -> int:
        """That of the best threshold."""
        return middle_of_best(self.trials.scores(params).tuned_on[self.fold])

    def score(self, params: Params) -> float:
        return float(self.trials.scores(params).tuned_on[self.fold].max())

    def held_out(self, params: Params) -> float:
        """The score on the fold itself, at the threshold that is best outside it."""
        return float(self.trials.scores(params).held_out[self.fold, self._column(params)])

    def thresholded(self, params: Params) -> Params:
        """`params` with the best `min_score`, if the metric is a function that gains by one."""
        if not self.trials.scorer.tries_thresholds:
            return params
        return self.best(params, [params | {"min_score": one} for one in TRIED_THRESHOLDS[1:]], 1)

    def finished(self, params: Params) -> Params:
        """`params` with the threshold that they were scored at, if that was to be found."""
        thresholds = self.trials.scorer.thresholds
        return params | {"min_score": float(thresholds[self._column(params)])} if len(thresholds) > 1 else params

    def best(self, current: Params, rivals: Iterable[Params], errors: float) -> Params:
        """The rival whose gain over `current` is furthest above that many standard errors, if any is."""

        def sure_gain(params: Params) -> float:
            rival, own = (self.trials.scores(one).halves[:, self._column(one)] for one in (params, current))
            error = np.std(rival - own, ddof=1)
            return self.score(params) - self.score(current) - errors * error

        return max([current, *rivals], key=sure_gain)


def check_images(n_images: int) -> None:
    if n_images < MIN_IMAGES:
        raise ValueError(f"there are {n_images} images, too few to tell a gain from chance; pass {MIN_IMAGES} or more")
