"""The settings of fusion: their defaults for each method, and their limits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple, TypedDict

import numpy as np

from ..detections.checks import NO_CAP, as_array, as_cap
from ..detections.filtering import MinScore, check_min_score
from ..views import SingleView

AVG, MAX, BOX_AND_MODEL_AVG, ABSENT_MODEL_AWARE_AVG, RESCALED_MAX = range(5)
CONF_TYPES = {
    "avg": AVG,
    "max": MAX,
    "box_and_model_avg": BOX_AND_MODEL_AVG,
    "absent_model_aware_avg": ABSENT_MODEL_AWARE_AVG,
}
METHODS: dict[str, dict[str, float]] = {
    "wbf": {"iou_thr": 0.75, "reach": 0.2, "sharpness": 12.0, "strictness": 2.0, "doubt": 0.04, "decay": 1.4},
    "wbf_paper": {"iou_thr": 0.55, "conf_type": AVG, "allows_overflow": False},
    "nms": {"iou_thr": 0.5},
    "soft_nms": {"iou_thr": 0.5, "linear": False, "sigma": 0.5, "min_score": 0.001},
    "nmw": {"iou_thr": 0.55},
}
"""Each method's own settings, with their defaults as the kernels take them."""
_LIMITS = {"sharpness": (0, 32), "strictness": (0, 32), "decay": (0, 100), "sigma": (1e-9, math.inf)}


class Settings(TypedDict, total=False):
    """The methods' own arguments to `fuse`."""

    reach: float
    sharpness: float
    strictness: float
    doubt: float
    decay: float
    conf_type: str
    allows_overflow: bool
    linear: bool
    sigma: float


class OptionsBeyondWeights(Settings, total=False):
    method: str
    iou_thr: float | None
    skip_box_thr: float
    class_agnostic: bool
    max_boxes: int | None
    min_score: MinScore | None


class FuseOptions(OptionsBeyondWeights, total=False):
    """All the arguments of `fuse` but its sources."""

    weights: Iterable[float] | None
    score_scales: Iterable[float] | None
    per_view: bool


class Options(NamedTuple):
    """Checked arguments. The weights are at most 1."""

    method: str
    weights: np.ndarray
    skip_box_thr: float
    class_agnostic: bool
    max_boxes: int
    settings: Mapping[str, float]
    keeps_all: bool
    """Whether there is nothing to fuse, since one source alone counts under `'wbf'`."""
    is_lenient: bool
    """As in ensemble-boxes: all is float64, inverted corners are swapped, flat boxes are dropped, any label goes."""


def _number(name: str, value: object) -> float:
    if type(value) is float and 0 <= value <= 1 and name != "sigma":
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` is {value!r}; pass a number")
    (low, high), number = _LIMITS.get(name, (0, 1)), float(value)
    if not low <= number <= high:
        raise ValueError(f"`{name}` is {value}; pass a number from {low:g} to {high:g}")
    return number


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"`{name}` is {value!r}; pass True or False")
    return bool(value)


def _settings(method: str, given: Mapping[str, object]) -> dict[str, float]:
    settings = METHODS[method].copy()
    for name, value in given.items():
        if name not in settings:
            raise TypeError(f"`{name}` is no setting of the method {method!r}, which has {list(settings)}")
        if value is None:
            continue
        if name != "conf_type":
            settings[name] = _flag(name, value) if type(settings[name]) is bool else _number(name, value)
        elif isinstance(value, str) and value in CONF_TYPES:
            settings[name] = CONF_TYPES[value]
        else:
            raise ValueError(f"`conf_type` is {value!r}; pass one of {list(CONF_TYPES)}")
    return settings


def as_weights(weights: Iterable[float] | None, n_sources: int, name: str = "weights") -> list[float]:
    """One finite number, not negative, for each source."""
    if weights is None:
        return [1.0] * n_sources
    array = as_array(weights, name)  # type: ignore[arg-type]
    if array.shape != (n_sources,):
        raise ValueError(f"`{name}` is {array.tolist()}, but there are {n_sources} sources; pass one for each")
    values = array.astype(float).tolist()
    for source, weight in enumerate(values):
        if not 0 <= weight < math.inf:
            raise ValueError(f"`{name}` has {weight} for source {source}; pass finite numbers, from 0 up")
    return values


def of_each_source(
    values: Iterable[float] | None, views: Sequence[SingleView | None], name: str
) -> Iterable[float] | None:
    """`values`, which are one for each distinct view, for sources with these `views`. Any others stay as they are."""
    distinct = list(dict.fromkeys(views))
    listed = None if values is None else list(values)
    if listed is None or None in distinct or len(listed) != len(distinct):
        return listed
    of_view = dict(zip(distinct, as_weights(listed, len(distinct), name)))
    return [of_view[view] for view in views]


def check_options(
    n_sources: int,
    method: str = "wbf",
    weights: Iterable[float] | None = None,
    skip_box_thr: float = 0.0,
    class_agnostic: bool = False,
    max_boxes: int | None = None,
    score_scales: Iterable[float] | None = None,
    min_score: MinScore | None = None,
    per_view: bool = False,
    **settings: object,
) -> Options:
    """The arguments of `fuse`, checked."""
    check_min_score(min_score)
    _flag("per_view", per_view)
    as_weights(score_scales, n_sources, "score_scales")
    return make_options(n_sources, method, weights, settings, skip_box_thr, class_agnostic, max_boxes)


def make_options(
    n_sources: int,
    method: str,
    weights: Iterable[float] | None,
    settings: Mapping[str, object],
    skip_box_thr: float = 0.0,
    class_agnostic: bool = False,
    max_boxes: int | None = None,
    is_lenient: bool = False,
) -> Options:
    """`check_options`, with the method's own `settings` in a dict."""
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"`method` is {method!r}; pass one of {list(METHODS)}")
    values = as_weights(weights, n_sources)
    if not (heaviest := max(values)):
        raise ValueError(f"`weights` is {values}, which silences every source; give one a weight above 0")
    return Options(
        method,
        np.array(values if heaviest == 1 else [value / heaviest for value in values]),
        _number("skip_box_thr", skip_box_thr),
        class_agnostic is not False and _flag("class_agnostic", class_agnostic),
        NO_CAP if max_boxes is None else as_cap(max_boxes),
        _settings(method, settings),
        method == "wbf" and values.count(0) == n_sources - 1,
        is_lenient,
    )
