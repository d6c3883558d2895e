"""Sample data and tiny models to try the package on, and a tour of it: `python -m fastai_ensemble.demo`."""

from .models import tiny_detector, tiny_segmenter
from .samples import sample_data

__all__ = ["sample_data", "tiny_detector", "tiny_segmenter"]
