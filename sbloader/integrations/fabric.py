"""Selection in a training loop with Lightning Fabric."""

from collections.abc import Iterable
from typing import Any, cast

from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from sbloader import Rule
from sbloader.integrations._prepared import (
    PreparedLoader,
    check_distribution,
    is_data_parallel_strategy,
)

__all__ = ["FabricLoader"]


class FabricLoader[Batch](PreparedLoader[Batch]):
    """A SelectiveLoader that can be passed to `fabric.save`, and logs `stats()` each epoch.

    Args:
        fabric: The launched Fabric.
        loader: A DataLoader, before or after `fabric.setup_dataloaders`.
        rule: As for SelectiveLoader, and so are the options.
    """

    def __init__(
        self, fabric: Fabric, loader: Iterable[Batch], rule: Rule | None = None, **options: Any
    ) -> None:
        if isinstance(loader, DataLoader):
            prepared = fabric.setup_dataloaders(loader, use_distributed_sampler=False)
            loader = cast(Iterable[Batch], prepared)
        super().__init__(loader, rule, **options)
        check_distribution(self, is_data_parallel_strategy(fabric.strategy))
        self._fabric = fabric

    def _log_metrics(self, metrics: dict[str, float], epoch: int) -> None:
        self._fabric.log_dict(metrics, step=epoch)
