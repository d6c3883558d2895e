"""How the CPU kernels are compiled, and how their work is spread over threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numba
import torch

Kernel = Callable[..., Any]
Job = TypeVar("Job")

# Kernels work in arrays that they are given, so they go without numba's allocator and its reference counting.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Kernel) -> Kernel:
    """Compile `function` on its first call, without the GIL, and keep the result on disk where a folder allows it."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install nor the home folder is writable.
        return numba.njit(nogil=True, **_OPTIONS)(function)


def subkernel(function: Kernel) -> Kernel:
    """Compile `function` for use inside kernels only."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastai_ensemble")


# numba's own pools either abort in a forked child or refuse concurrent callers. This one is simply made again.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def run_jobs(work: Callable[[Job], None], jobs: Iterable[Job]) -> None:
    """Call `work` on every job, on up to `torch.get_num_threads()` threads, the caller's among them."""
    jobs = list(jobs)
    if len(jobs) == 1:
        return work(jobs[0])
    unclaimed = iter(jobs)

    def drain() -> None:
        for job in unclaimed:
            work(job)

    helpers = [_helpers().submit(drain) for _ in range(min(torch.get_num_threads(), len(jobs)) - 1)]
    try:
        drain()
    finally:
        for _ in unclaimed:  # After an error or Ctrl-C, leave the helpers nothing to start.
            pass
        for helper in helpers:
            if not helper.cancel():
                helper.result()
