"""Reading JSON files so that every error names the file and the record."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

Id = int | float | str
"""An id as a file gives it."""
_STEP = re.compile(r"\.(\w+)|\[(\d+)]")


def _explain(error: msgspec.ValidationError, content: Any) -> str:
    """The record that `error` is about, and what stands there."""
    fault, _, location = str(error).partition(" - at `$")
    place, field = "", ""
    for key, position in _STEP.findall(location):
        if field and place:
            break
        content, field = content[key or int(position)], key or field
        if position:
            place, field = f": {field}[{position}]" if field else f": record {position}", ""
    if missing := re.search(r"missing required field `(\w+)`", fault):
        return f"{place} lacks {missing[1]!r}"
    return f"{place}: {repr(field) if field else 'it'} is {content!r:.200}; {fault[0].lower()}{fault[1:]}"


def read_json(path: Path, kind: Any) -> Any:
    """The value in `path` as a `kind`, whose structs pass over the keys that they lack. A number may be in quotes."""
    text = path.read_bytes()
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # Python's own parser takes the NaN that it writes and any Unicode, and tells the line of an error.
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}{_explain(error, content)}") from None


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
    if type(value) in (int, str):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"the id {value!r} is neither a number nor text")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def number_key(value: Id) -> str:
    """An `id_key` under which `'007'` is 7 too, as it is to tools that turn a file's stem into a number."""
    key = id_key(value)
    return key.lstrip("0") or "0" if key.isdecimal() else key
