"""Running a model on views of images. This package knows nothing of fastai, and only a reducer knows the task."""

from .crops import Failure
from .passes import ViewOutput
from .runner import Finished, Reducer, Runner
from .source import ImageSource, MappedImage, RawImage, size_of

__all__ = [
    "Failure",
    "Finished",
    "ImageSource",
    "MappedImage",
    "RawImage",
    "Reducer",
    "Runner",
    "ViewOutput",
    "size_of",
]
