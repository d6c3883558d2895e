"""Dividing work among the ranks of torch.distributed, and gathering its results and its failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

_KINDS = (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_shard(n_items: int) -> range:
    """This rank's run of `range(n_items)`. The runs of all ranks, in rank order, hold each item once."""
    world = world_size()
    rank = dist.get_rank() if world > 1 else 0
    return range(rank * n_items // world, (rank + 1) * n_items // world)


def gather[Value](value: Value) -> list[Value]:
    """Every rank's `value`, in rank order. All ranks must call this."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def any_failure(error: Exception | None) -> Exception | None:
    """This rank's `error`, or one that tells of the first other rank's, so that all raise. All ranks must call this."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
    reports = gather(None if error is None else (kind, str(error)))  # The error itself may not pickle.
    others = (report[0](f"rank {rank} failed: {report[1]}") for rank, report in enumerate(reports) if report)
    return next(others, None) if error is None else error


@contextmanager
def failing_together() -> Iterator[None]:
    """If this block fails on any rank, it raises on all. All ranks must enter it."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    if error := any_failure(error):
        raise error
