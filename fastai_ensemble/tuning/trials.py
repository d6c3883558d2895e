"""Trying settings on folds of the images, so that a choice is made on evidence and scored on unseen ones."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from fastprogress.fastprogress import progress_bar

from ..detections import DetectionSet
from .scoring import Scorer

Params = dict[str, Any]

MIN_IMAGES = 10
_N_HALVES = 12


class _Scores(NamedTuple):
    """Those of one trial."""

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

    def cross_validate(self, search: Callable[["Judge"], Params]) -> tuple[Params, list[Params]]:
        """What `search` chooses on all the images, and without each fold."""
        *per_fold, fitted = (search(Judge(self, fold)) for fold in progress_bar(range(self.n_folds + 1), leave=False))
        return fitted, per_fold

    def held_out_gain(self, per_fold: list[Params], baseline: Params) -> float:
        """The mean gain of each fold's choice on that fold.

        Folds are scored apart: pooled, the slightly different score scales of their settings would count as a loss.
        """
        own = [self.scores(params).held_out[fold] for fold, params in enumerate(per_fold)]
        return float(np.mean(own - self.scores(baseline).held_out))


class Judge(NamedTuple):
    """Compares settings on the images outside one fold. The fold after the last has no image."""

    trials: Trials
    fold: int

    def score(self, params: Params) -> float:
        return float(self.trials.scores(params).tuned_on[self.fold])

    def best(self, current: Params, rivals: Iterable[Params], errors: float) -> Params:
        """The rival whose gain over `current` is furthest above that many standard errors, if any is."""

        def sure_gain(params: Params) -> float:
            error = np.std(self.trials.scores(params).halves - self.trials.scores(current).halves, ddof=1)
            return self.score(params) - self.score(current) - errors * error

        return max([current, *rivals], key=sure_gain)


def check_images(n_images: int) -> None:
    if n_images < MIN_IMAGES:
        raise ValueError(f"there are {n_images} images, too few to tell a gain from chance; pass {MIN_IMAGES} or more")
