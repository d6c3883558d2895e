"""Spreading the work of kernels over threads."""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastai_ensemble")


# numba's own pools either abort in a forked child or refuse concurrent callers. This one is simply made again.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def run_jobs[Job](work: Callable[[Job], None], jobs: Iterable[Job]) -> None:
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


@cache
def _openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch was linked with, if it has that."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [_TASK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def run_between_passes[Job](work: Callable[[Job], None], jobs: Iterable[Job]) -> None:
    """`run_jobs` on torch's own threads. After a model's pass they spin for some milliseconds, and crowd ours out."""
    jobs, parallel = list(jobs), _openmp_parallel()
    if parallel is None or min(len(jobs), torch.get_num_threads()) < 2:
        return run_jobs(work, jobs)
    unclaimed, done, errors = iter(jobs), list[Job](), list[BaseException]()

    def drain(_: object) -> None:
        try:
            for job in unclaimed:
                if not errors:
                    work(job)
                    done.append(job)
        except BaseException as error:  # It cannot pass through the library.
            errors.append(error)

    parallel(_TASK(drain), None, torch.get_num_threads(), 0)
    if errors or len(done) < len(jobs):  # Ctrl-C can strike before the `try`, and is then only printed.
        raise errors[0] if errors else KeyboardInterrupt
