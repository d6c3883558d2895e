"""Running a model on views of images. This package knows nothing of fastai, and only a reducer knows the task."""

from .crops import Failure
from .passes import Passes, ViewOutput
from .runner import Finished, Reducer, run_views
from .source import ImageSource, MappedImage

__all__ = [
    "Failure",
    "Finished",
    "ImageSource",
    "MappedImage",
    "Passes",
    "Reducer",
    "ViewOutput",
    "run_views",
]
