"""Detection data for fastai: annotation files, loaders, and a loader's images for test-time augmentation."""

from .loaders import DetectionDataLoaders
from .transforms import ResizeShorter

__all__ = ["DetectionDataLoaders", "ResizeShorter"]
