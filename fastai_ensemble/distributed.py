"""Sharing work and results among the ranks of torch.distributed."""

from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def own_share(n_items: int) -> range:
    """This rank's run of `range(n_items)`. The runs of all ranks, in rank order, hold each item once."""
    world = _world_size()
    rank = dist.get_rank() if world > 1 else 0
    return range(rank * n_items // world, (rank + 1) * n_items // world)


def gather(value: Value) -> list[Value]:
    """Every rank's `value`, in rank order. All ranks must call this."""
    if _world_size() == 1:
        return [value]
    values: list[Any] = [None] * _world_size()
    dist.all_gather_object(values, value)
    return values


def is_sharded(loader: Any) -> bool:
    """Whether `loader` is a running `DistributedDL`, told by its fields since importing it loads accelerate."""
    return "n_padded" in getattr(loader, "__dict__", ())


def unsharded(loader: Any) -> Any:
    """The loader inside a `DistributedDL`, which has the transforms; any other loader itself."""
    return getattr(loader, "__dict__", {}).get("dl", loader)


def shard_start(loader: Any) -> int:
    """The position in the whole epoch of the first item that `loader` gives this rank."""
    return loader.rank * loader.n_padded // loader.world_size if is_sharded(loader) else 0


def count_unpadded(loader: Any, batch_size: int) -> int:
    """How many items of `loader`'s current batch are real, and not the duplicates that even out the ranks."""
    if not is_sharded(loader):
        return batch_size
    batch_start = shard_start(loader) + loader.i - batch_size
    return min(batch_size, max(0, loader.n - batch_start))
