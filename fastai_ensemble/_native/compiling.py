"""How the CPU kernels are compiled. numba is slow to import, so modules of kernels are imported on first use."""

from collections.abc import Callable

import numba

# Kernels work in arrays that they are given, so they go without numba's allocator and its reference counting.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel[**Arguments, Result](
    function: Callable[Arguments, Result], **options: object
) -> Callable[Arguments, Result]:
    """Compile `function` on its first call, without the GIL, and keep the result on disk where a folder allows it."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS, **options)(function)
    except RuntimeError:  # Neither the install nor the home folder is writable.
        return numba.njit(nogil=True, **_OPTIONS, **options)(function)


def float_kernel[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A `kernel` that may fuse a product with a sum, so that its last bit depends on the processor."""
    return kernel(function, fastmath={"contract"})


def subkernel[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile `function` for use inside kernels only."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def outlined[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A `subkernel` that is large and seldom called, so that a copy in each caller would only slow the compiler."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
