"""The ids of images and classes, which files write as numbers or as text."""

Id = int | float | str
"""An id as a file gives it."""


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
