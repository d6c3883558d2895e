"""The settings of fusion: their defaults for each method, and their limits."""

import math
from collections.abc import Iterable
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..detections.checks import as_array

AVG, MAX, BOX_AND_MODEL_AVG, ABSENT_MODEL_AWARE_AVG, RESCALED_MAX = range(5)
CONF_TYPES = {
    "avg": AVG,
    "max": MAX,
    "box_and_model_avg": BOX_AND_MODEL_AVG,
    "absent_model_aware_avg": ABSENT_MODEL_AWARE_AVG,
}
METHODS: dict[str, dict[str, Any]] = {
    "wbf": {"iou_thr": 0.75, "reach": 0.2, "sharpness": 12, "strictness": 2, "doubt": 0.04, "decay": 1.4},
    "wbf_paper": {"iou_thr": 0.55, "conf_type": "avg", "allows_overflow": False},
    "nms": {"iou_thr": 0.5},
    "soft_nms": {"iou_thr": 0.5, "linear": False, "sigma": 0.5, "min_score": 0.001},
    "nmw": {"iou_thr": 0.55},
}
"""Each method's own settings, with their defaults."""
_LIMITS = {"sharpness": (0, 32), "strictness": (0, 32), "decay": (0, 100), "sigma": (1e-9, math.inf)}
_NO_CAP = 2**62


class Options(NamedTuple):
    """Checked settings. The weights are at most 1."""

    method: str
    weights: np.ndarray
    skip_box_thr: float
    class_agnostic: bool
    max_boxes: int
    own: dict[str, Any]
    keeps_all: bool
    """Whether there is nothing to fuse, since one source alone counts under `'wbf'`."""
    is_lenient: bool = False
    """Whether, as in ensemble-boxes, inverted corners are swapped and boxes without area are dropped."""


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` is {value!r}; pass a number")
    low, high = _LIMITS.get(name, (0, 1))
    if not low <= float(value) <= high:
        raise ValueError(f"`{name}` is {value}; pass a number from {low:g} to {high:g}")
    return float(value)


def _setting(name: str, value: Any, default: Any) -> Any:
    if name == "conf_type":
        if value not in CONF_TYPES:
            raise ValueError(f"`conf_type` is {value!r}; pass one of {list(CONF_TYPES)}")
        return CONF_TYPES[value]
    if not isinstance(default, bool):
        return _number(name, value)
    if value not in (True, False):
        raise TypeError(f"`{name}` is {value!r}; pass True or False")
    return bool(value)


def as_weights(weights: Iterable[float] | None, n_sources: int) -> tuple[float, ...]:
    """One finite weight, not negative, for each source."""
    if weights is None:
        return (1.0,) * n_sources
    array = as_array(weights, "weights")
    if array.shape != (n_sources,):
        raise ValueError(f"`weights` is {array.tolist()}, but there are {n_sources} sources; pass one for each")
    values = tuple(array.astype(float).tolist())
    for source, weight in enumerate(values):
        if not 0 <= weight < math.inf:
            raise ValueError(f"`weights` has {weight} for source {source}; pass finite weights, from 0 up")
    return values


@lru_cache(256, typed=True)
def _check(
    method: str, weights: tuple[float, ...], skip_box_thr: Any, class_agnostic: Any, max_boxes: Any, **settings: Any
) -> Options:
    if method not in METHODS:
        raise ValueError(f"`method` is {method!r}; pass one of {list(METHODS)}")
    if not any(weights):
        raise ValueError(f"`weights` is {list(weights)}, which silences every source; give one a weight above 0")
    defaults = METHODS[method]
    for name in settings.keys() - defaults.keys():
        raise TypeError(f"`{name}` is no setting of the method {method!r}, which has {list(defaults)}")
    if max_boxes is not None and (isinstance(max_boxes, bool) or not isinstance(max_boxes, Integral)):
        raise TypeError(f"`max_boxes` is {max_boxes!r}; pass a whole number, or None for no cap")
    if max_boxes is not None and max_boxes < 0:
        raise ValueError(f"`max_boxes` is {max_boxes}; pass a number from 0 up, or None for no cap")
    given = {name: value for name, value in settings.items() if value is not None}
    return Options(
        method,
        np.array(weights) / max(weights),
        _number("skip_box_thr", skip_box_thr),
        _setting("class_agnostic", class_agnostic, False),
        _NO_CAP if max_boxes is None else min(int(max_boxes), _NO_CAP),
        {name: _setting(name, given.get(name, default), default) for name, default in defaults.items()},
        method == "wbf" and sum(map(bool, weights)) == 1,
    )


def check_options(
    n_sources: int,
    method: str = "wbf",
    weights: Iterable[float] | None = None,
    skip_box_thr: float = 0.0,
    class_agnostic: bool = False,
    max_boxes: int | None = None,
    **settings: Any,
) -> Options:
    """The arguments of `fuse`, checked. Calls that go image by image repeat them, so the result is remembered."""
    arguments = method, as_weights(weights, n_sources), skip_box_thr, class_agnostic, max_boxes
    try:
        return _check(*arguments, **settings)
    except TypeError:  # If that was the cache refusing a list, the checks themselves can name the setting.
        pass
    return _check.__wrapped__(*arguments, **settings)
