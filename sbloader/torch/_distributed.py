"""The ranks of torch.distributed's default group, on any backend."""

from typing import cast

import torch.distributed as dist

from sbloader._distributed import (
    SINGLE_PROCESS,
    ProcessGroup,
    ShardOptions,
    get_launched_world_size,
)
from sbloader._source import Layout


class DefaultGroup(ProcessGroup):
    """Object collectives keep int64 exact, and under NCCL use the current CUDA device."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather[T](self, value: T) -> list[T]:
        values: list[T | None] = [None] * self.size
        dist.all_gather_object(values, value)
        return cast(list[T], values)

    def broadcast[T](self, value: T) -> T:
        values = [value]
        dist.broadcast_object_list(values, src=0)
        return values[0]


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_shard_options(shard: bool | None, is_stream: bool) -> ShardOptions:
    """Call at each use: frameworks initialize their group after the loader is built."""
    world = DefaultGroup() if is_initialized() and dist.get_world_size() > 1 else SINGLE_PROCESS
    if shard is False:
        return ShardOptions(world)
    shard_count = world.size if is_initialized() else get_launched_world_size()
    return ShardOptions(world, world, SINGLE_PROCESS if is_stream else world, shard_count)


def check_sharding(shard: bool | None, layout: Layout) -> None:
    """Raise if the ranks would not get disjoint shards."""
    if shard is False:
        return
    if not is_initialized() and get_launched_world_size() > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {get_launched_world_size()} but torch.distributed is not initialized, "
            "so every process would train on everything. Call init_process_group before "
            "iterating, or pass shard=False."
        )
    world_size = dist.get_world_size() if is_initialized() else 1
    if layout.replica_count not in (1, world_size):
        raise ValueError(
            f"The sampler splits the data {layout.replica_count} ways, but there are {world_size} "
            "ranks. Pass shard=False to keep the sampler's own split."
        )
    if world_size > 1 and shard is None and layout.dataset_size is None:
        raise ValueError(
            "With several ranks, a stream needs shard=: True if every rank reads the same "
            "stream, False if each reads its own part."
        )
