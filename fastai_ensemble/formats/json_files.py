"""Reading JSON files so that every error names the file and the record."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Id = int | float | str
"""An id as a file gives it."""


def read_json(path: Path) -> object:
    """The value in `path`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


@contextmanager
def naming(place: str | Callable[[], str]) -> Iterator[None]:
    """Turn a fault of the data into a `ValueError` that starts with `place`, which may be worked out only then."""
    try:
        yield
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        fault = f" lacks {error}" if isinstance(error, KeyError) else f": {error}"
        raise ValueError(f"{place() if callable(place) else place}{fault}") from None


def id_key(value: object) -> str:
    """An id for looking up, under which `7`, `7.0` and `'7'` are one, as they are to those who write them."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"the id {value!r} is neither a number nor text")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def corners(bbox: object) -> list[float]:
    """COCO's `[x, y, width, height]` as `x1, y1, x2, y2`."""
    if not isinstance(bbox, list) or len(bbox) != 4 or None in bbox:
        raise ValueError(f"'bbox' is {bbox!r}, and must be [x, y, width, height]")
    x, y, width, height = map(float, bbox)
    if not (width >= 0 and height >= 0 and abs(x) + abs(y) + width + height < 1e30):
        raise ValueError(f"'bbox' is {bbox!r}; its numbers must be finite, and its width and height not negative")
    return [x, y, x + width, y + height]
