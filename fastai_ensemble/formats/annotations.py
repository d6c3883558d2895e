"""What an annotation file says, whatever its format."""

from pathlib import Path
from typing import NamedTuple

from .json_files import Id


class AnnotatedImage(NamedTuple):
    file: Path
    stated_size: tuple[int, int]
    """The width and height in the annotation, or 0. They tell the pixels that its boxes were drawn on."""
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


def find_image(folder: Path, file_name: str) -> Path:
    """The path of an image that an annotation names, on Windows or not."""
    return folder / file_name.replace("\\", "/")


def as_stated_size(width: str | float | None, height: str | float | None) -> tuple[int, int]:
    return round(float(width or 0)), round(float(height or 0))
