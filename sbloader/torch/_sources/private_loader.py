"""A shallow copy of the user's DataLoader, which keeps its class and settings."""

import sys
from collections.abc import Iterator
from copy import copy

import torch
from torch.utils.data import DataLoader

# Users may assign these between epochs.
_MUTABLE_SETTINGS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def is_multi_epoch_loader(loader: object) -> bool:
    """Return whether `loader` iterates as timm's MultiEpochsDataLoader, which repeats its batch
    sampler forever in order to keep its workers."""
    timm = sys.modules.get("timm.data.loader")
    return timm is not None and vars(timm.MultiEpochsDataLoader)["__iter__"] is getattr(
        type(loader), "__iter__", None
    )


class PrivateLoader[Batch]:
    def __init__(self, loader: DataLoader[Batch], **overrides: object) -> None:
        self._original, self._copy = loader, copy(loader)
        self._generator = torch.Generator()  # otherwise each epoch would use the global one
        # Through vars, because DataLoader forbids assigning its samplers. Batches arrive in order
        # so that each is paired with its indices, and a checkpoint has no gaps behind it.
        vars(self._copy).update(overrides, generator=self._generator, in_order=True, _iterator=None)
        # torchdata's StatefulDataLoader must not resume from a position of the original's.
        vars(self._copy).update(next_iter_state=None, _initial_iter_for_state_dict=False)

    def restart_workers(self) -> None:
        """Persistent workers hold a copy of the dataset from when they started."""
        vars(self._copy)["_iterator"] = None

    def create_iterator(self, seed: int) -> Iterator[Batch]:
        vars(self._copy).update({name: getattr(self._original, name) for name in _MUTABLE_SETTINGS})
        self._generator.manual_seed(seed)
        if is_multi_epoch_loader(self._copy):
            vars(self._copy)["persistent_workers"] = self._copy.num_workers > 0
            return DataLoader.__iter__(self._copy)
        return iter(self._copy)
