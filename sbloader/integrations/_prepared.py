"""What the integrations for Lightning, Fabric and accelerate have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sbloader.torch import SelectiveLoader


def check_distribution(loader: SelectiveLoader[Any], is_data_parallel: bool) -> None:
    """Raise unless each rank trains on its own batches, and rank 0's state serves them all."""
    if not is_data_parallel:
        raise ValueError(
            "With tensor, context or pipeline parallelism several ranks need the same batch, but "
            "a SelectiveLoader gives each rank its own. Use data parallelism only: DDP or FSDP."
        )
    if loader.has_rank_local_table:
        raise ValueError(
            "With shard=False each rank has its own table, but the framework saves only rank 0's. "
            "Give every rank the whole dataset and drop shard=False."
        )


def is_data_parallel_strategy(strategy: Any) -> bool:
    """`strategy` belongs to Lightning's Trainer or to Fabric."""
    options = getattr(strategy, "distributed_sampler_kwargs", None)
    return not options or options["num_replicas"] == strategy.world_size


def collect_metrics(loader: SelectiveLoader[Any], epoch: int) -> dict[str, float]:
    """Return the statistics of the epoch that has just ended, for a logger. Collective."""
    loader.sync()
    stats = loader.stats() | {"epoch": epoch}
    return {f"selection/{name}": float(value) for name, value in stats.items()}


class PreparedLoader[Batch](SelectiveLoader[Batch], ABC):
    """For a loop that the user writes: logs every epoch, and synchronizes when it is saved."""

    _is_synchronized = True

    @abstractmethod
    def _log_metrics(self, metrics: dict[str, float], epoch: int) -> None: ...

    def __iter__(self) -> Iterator[tuple[Tensor, Batch]]:
        epoch = self.epoch
        for item in super().__iter__():
            self._is_synchronized = False
            yield item
        self._log_metrics(collect_metrics(self, epoch), epoch)

    def sync(self) -> None:
        super().sync()
        self._is_synchronized = True

    def state_dict(self) -> dict[str, Any]:
        # Not unconditionally: between epochs and after sync(), one rank alone may save.
        if not self._is_synchronized:
            self.sync()
        return super().state_dict()
