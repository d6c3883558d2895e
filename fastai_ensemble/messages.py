"""Errors that name the place of a fault, and warnings that point at the user's own line."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PACKAGE = os.path.dirname(__file__) + os.sep


def warn(text: str) -> None:
    warnings.warn(text, skip_file_prefixes=(_PACKAGE,))


@contextmanager
def naming(place: str | Callable[[], str]) -> Iterator[None]:
    """Turn a fault of the data into a `ValueError` that starts with `place`, which may be worked out only then."""
    try:
        yield
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        fault = f" lacks {error}" if isinstance(error, KeyError) else f": {error}"
        raise ValueError(f"{place() if callable(place) else place}{fault}") from None
