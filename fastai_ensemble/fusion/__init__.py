"""Merging the boxes of several views or models."""

from .api import fuse
from .options import METHODS, check_options

__all__ = ["METHODS", "check_options", "fuse"]
