"""Running a detector on views of images. This package knows nothing of fastai."""

from .engine import ViewRunner
from .source import ImageSource, Picture, size_of

__all__ = ["ImageSource", "Picture", "ViewRunner", "size_of"]
