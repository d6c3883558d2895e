"""Merging the boxes of several views or models."""

from .api import fuse
from .options import METHODS, FuseOptions, check_options

__all__ = ["METHODS", "FuseOptions", "check_options", "fuse"]
