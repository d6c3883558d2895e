"""The size of a JPEG that can hold no orientation, at a tenth of the time that Pillow takes to open it.

Headers are most of the time of making loaders for a large data set.
"""

from ..geometry import Size
from .paths import File

_HEAD = 8192
_START_OF_SCAN, _EXIF_OR_XMP = 0xDA, 0xE1
_FRAMES = (0xC0, 0xC1, 0xC2)
"""Baseline, extended and progressive."""


def plain_jpeg_size(path: File) -> Size | None:
    """`None` for any other file, and wherever the header is unusual or long."""
    with open(path, "rb", buffering=0) as file:
        head = file.read(_HEAD)
    size, start = None, 2 if head.startswith(b"\xff\xd8") else _HEAD
    # Each segment is 0xFF, its marker, and its length in two bytes.
    while start + 10 <= len(head) and head[start] == 0xFF and (marker := head[start + 1]) != _EXIF_OR_XMP:
        if marker == _START_OF_SCAN:
            return size if size and min(size) > 0 else None
        if marker in _FRAMES and head[start + 4] == 8:
            size = head[start + 7] << 8 | head[start + 8], head[start + 5] << 8 | head[start + 6]
        start += 2 + (head[start + 2] << 8 | head[start + 3])
    return None
