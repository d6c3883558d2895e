"""Compiling kernels, running them on threads, and the vector operations that numba lacks."""

from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def on_first_use(name: str) -> ModuleType:
    """A module of ours that brings numba, which is slow to import. An `import` in each call is slow too."""
    return import_module(f"..{name}", __package__)
