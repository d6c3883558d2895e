"""Keeping freed memory between a model's layers.

glibc hands each large block back to the system, so every layer's output is faulted in again, page by page. That is a
fifth of a ResNet-50's time at 800 pixels.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}
"""glibc stops adapting its thresholds once one is set, so they are left where its adapting ends."""
_PAGES_KEPT = 2**18
"""A gigabyte. A model that needs far less is allowed three times what it needs."""
_lock = threading.Lock()


def _is_ours_to_tune() -> bool:
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not is_tuned


def _pages_faulted() -> int:
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@contextmanager
def memory_kept() -> Iterator[Callable[[], None]]:
    """Within this, freed memory stays in the process. Afterwards it goes back to the system.

    Call what it yields between batches. Blocks of changing sizes leave gaps, which that gives back once they add up.
    """
    if not _is_ours_to_tune() or not _lock.acquire(blocking=False):
        yield lambda: None
        return
    libc, start = ctypes.CDLL(None), _pages_faulted()
    at_last_trim, at_last_call, most_in_a_batch = start, start, 0

    def give_back(least_pages: int | None = None) -> None:
        nonlocal at_last_trim, at_last_call, most_in_a_batch
        now = _pages_faulted()
        at_last_call, most_in_a_batch = now, max(most_in_a_batch, now - at_last_call)
        if now - at_last_trim > (least_pages or min(_PAGES_KEPT, max(_PAGES_KEPT // 8, 3 * most_in_a_batch))):
            libc.malloc_trim(0)
            at_last_trim = now

    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        yield give_back
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        give_back(_PAGES_KEPT // 8)
        _lock.release()
