"""Selection in a training loop with accelerate."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.data_loader import DataLoaderAdapter
from torch.utils.data import DataLoader

from sbloader import Rule
from sbloader.integrations._prepared import PreparedLoader, check_distribution

__all__ = ["AcceleratedLoader"]


class AcceleratedLoader[Batch](PreparedLoader[Batch]):
    """A SelectiveLoader that `save_state` checkpoints, and that logs `stats()` each epoch.

    As with a prepared loader, batches are on the device, `len` counts one process's steps, and
    `accelerator.accumulate` and `accelerator.skip_first_batches` work.

    Args:
        accelerator: The run's Accelerator.
        loader: A DataLoader, before or after `accelerator.prepare`.
        rule: As for SelectiveLoader, and so are the options.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Iterable[Batch],
        rule: Rule | None = None,
        **options: Any,
    ) -> None:
        if isinstance(loader, DataLoader) and not isinstance(loader, DataLoaderAdapter):
            loader = accelerator.prepare_data_loader(loader)
        super().__init__(loader, rule, **options)
        check_distribution(self, _is_data_parallel(accelerator))
        self._accelerator = accelerator
        accelerator.register_for_checkpointing(self)
        # accelerate would rebuild a stock DataLoader, and has no hook for other loaders.
        accelerator.skip_first_batches = partial(
            _skip_first_batches, accelerator.skip_first_batches
        )

    def _log_metrics(self, metrics: dict[str, float], epoch: int) -> None:
        for tracker in self._accelerator.trackers:
            if tracker.name == "wandb":  # it has one step counter, which belongs to the user
                tracker.log(metrics, commit=False)
            else:
                tracker.log(metrics, step=epoch)


def _is_data_parallel(accelerator: Accelerator) -> bool:
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    names = () if mesh is None else mesh.mesh_dim_names
    return accelerator.distributed_type != DistributedType.MEGATRON_LM and all(
        mesh[name].size() == 1 for name in names if not name.startswith("dp")
    )


def _skip_first_batches(
    skip_stock_batches: Callable[[object, int], object], dataloader: object, num_batches: int = 0
) -> object:
    """Count from the start of the epoch, also if `load_state` has restored a position in it."""
    if not isinstance(dataloader, AcceleratedLoader):
        return skip_stock_batches(dataloader, num_batches)
    dataloader.seek(num_batches)
    return dataloader
