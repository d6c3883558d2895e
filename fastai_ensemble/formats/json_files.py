"""Reading JSON files so that every error names the file and the record."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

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
    except msgspec.DecodeError, UnicodeDecodeError:
        pass  # Python's own parser takes the NaN that it writes and any Unicode, and tells the line of an error.
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}{_explain(error, content)}") from None
