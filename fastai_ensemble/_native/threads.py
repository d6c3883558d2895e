"""Spreading the work of kernels over threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Job = TypeVar("Job")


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
