"""The processes that train together, independent of the communication library."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


class ProcessGroup:
    """A group of one process. Subclasses communicate."""

    rank = 0
    size = 1

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        return [value]

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value, on every rank."""
        return value


SINGLE_PROCESS = ProcessGroup()


@dataclass(frozen=True)
class ShardOptions:
    """How the data and the loss table are spread over the ranks."""

    world: ProcessGroup = SINGLE_PROCESS
    """The ranks that must run the same number of steps."""
    data_parallel_group: ProcessGroup = SINGLE_PROCESS
    """The ranks that split one dataset between them."""
    table_group: ProcessGroup = SINGLE_PROCESS
    """The ranks that share one loss table."""
    shard_count: int = 1
    """The size of `data_parallel_group`, known even before the group is initialized."""

    @property
    def has_rank_local_data(self) -> bool:
        return self.data_parallel_group.size < self.world.size


def get_launched_world_size() -> int:
    """Return the number of processes that a launcher such as torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def check_ranks_agree(configurations: Sequence[Mapping[str, object]]) -> None:
    """Raise if ranks that share a table are configured differently."""
    for rank, configuration in enumerate(configurations):
        for name, value in configuration.items():
            if value != configurations[0][name]:
                raise ValueError(
                    f"The ranks share one table but have different {name}: "
                    f"{configurations[0][name]} on rank 0, {value} on rank {rank}. Build the same "
                    "loader and load the same checkpoint on every rank, or pass shard=False if "
                    "ranks hold different data."
                )
