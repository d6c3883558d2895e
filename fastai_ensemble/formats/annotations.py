"""What an annotation file says, whatever its format."""

import math
import mimetypes
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .json_files import Id
from .paths import FileIndex, as_posix, files_under


class AnnotatedImage(NamedTuple):
    file: Path
    stated_size: tuple[int, int] | None
    """The width and height in the annotation. They tell the pixels that its boxes were drawn on."""
    boxes: list[list[float]]
    """`x1, y1, x2, y2`."""
    classes: list[int]
    """Indices into the file's `names`."""
    fields: dict[str, list[float]]
    place: str
    """Where this stands in the file, for errors."""


class AnnotationFile(NamedTuple):
    images: list[AnnotatedImage]
    names: list[str]
    image_ids: list[Id] | None = None
    category_ids: list[Id] | None = None


class ImageFolder:
    """Finds the images that annotations name. The folder is listed only when a name is not enough."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _images(self) -> list[Path]:
        return [file for file in files_under(self.path) if (mimetypes.guess_type(file)[0] or "").startswith("image/")]

    @cached_property
    def _by_name(self) -> FileIndex:
        return FileIndex(self._images)

    @cached_property
    def _by_stem(self) -> FileIndex:
        return FileIndex(file.with_suffix("") for file in self._images)

    def find(self, file_name: str) -> Path:
        """The image `file_name`, whose folders may be those of the machine that it was labelled on."""
        as_written = self.path / as_posix(file_name)
        if as_written.exists():
            return as_written
        from_url = unquote(file_name).rpartition("?d=")[2]  # As Label Studio serves files.
        found = [self._images[position] for position in self._by_name.find(file_name) or self._by_name.find(from_url)]
        if len(found) > 1:
            raise ValueError(
                f"{file_name!r} is not in {self.path}, and may be {found[0]} or {found[1]} there; pass the folder that "
                "holds the right one as `image_folder`"
            )
        return self.path / found[0] if found else as_written

    def twin_of(self, annotation: Path) -> Path | None:
        """The one image whose stem is that of `annotation`, which is relative to its own folder."""
        found = self._by_stem.find(annotation.with_suffix(""))
        return self.path / self._images[found[0]] if len(found) == 1 else None


def as_stated_size(width: str | float | None, height: str | float | None) -> tuple[int, int] | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


def around_turned(box: list[float], degrees: str | float | None) -> list[float]:
    """The upright box around `box` turned about its centre, as CVAT's `rotation` says."""
    angle = math.radians(float(degrees or 0))
    if not angle:
        return box
    (x1, y1, x2, y2), cos, sin = box, abs(math.cos(angle)), abs(math.sin(angle))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return [(x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2]
