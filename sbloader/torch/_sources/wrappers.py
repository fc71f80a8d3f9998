"""Finds the loader inside other libraries' wrappers, and what they do to its batches."""

import sys
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from sbloader.torch._sources.samplers import is_stock_batch_sampler

type Stage = Callable[[Iterator[Any]], Iterable[Any]]

# Wrappers that iterate one of their attributes, as (module, class name, attribute).
_ITERATING_WRAPPERS = (
    ("timm.data.loader", "PrefetchLoader", "loader"),
    ("lightning.fabric.wrappers", "_FabricDataLoader", "_dataloader"),
    ("lightning_fabric.wrappers", "_FabricDataLoader", "_dataloader"),
)


@dataclass(frozen=True)
class UnwrappedLoader:
    loader: Any
    shard: bool | None
    stages: tuple[Stage, ...] = ()
    """What the wrappers do to the batches, innermost first."""
    sets_every_epoch: bool = False
    """Whether a wrapper calls `set_epoch` on the dataset even if the user does not."""

    def set_dataset_epoch(self, epoch: int, is_explicit: bool) -> None:
        dataset: Any = getattr(self.loader, "dataset", None)
        if (is_explicit or self.sets_every_epoch) and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)

    def apply_stages(self, batches: Iterator[Any]) -> Iterator[Any]:
        for stage in self.stages:
            batches = iter(stage(batches))
        return batches


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """As isinstance, without importing a module that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def unwrap_loader(loader: Any, shard: bool | None) -> UnwrappedLoader:
    for module_name, class_name, attribute in _ITERATING_WRAPPERS:
        if is_instance(loader, module_name, class_name):
            inner = unwrap_loader(getattr(loader, attribute), shard)
            return replace(inner, stages=(*inner.stages, partial(_rewrap, loader, attribute)))
    if is_instance(loader, "accelerate.data_loader", "DataLoaderAdapter"):
        return _unwrap_accelerate(loader, shard)
    if is_instance(getattr(loader, "collate_fn", None), "timm.data.mixup", "FastCollateMixup"):
        raise ValueError(
            "FastCollateMixup mixes examples before record can weight them. Create the loader "
            "without collate_fn, and mix in the loop with images, targets = "
            "timm.data.Mixup(...)(images, labels); docs/recipes.md has the loss."
        )
    return UnwrappedLoader(loader, shard)


def _rewrap(wrapper: Iterable[Any], attribute: str, batches: Iterator[Any]) -> Iterable[Any]:
    wrapper = copy(wrapper)
    setattr(wrapper, attribute, batches)
    return wrapper


def _unwrap_accelerate(prepared: Any, shard: bool | None) -> UnwrappedLoader:
    """Undo accelerate's sharding where possible, and keep its transfer to the device."""
    from accelerate import PartialState
    from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
    from accelerate.utils import send_to_device

    state, loader = PartialState(), copy(prepared.base_dataloader)
    # Its __class__ claims to be DataLoader's, but isinstance also checks the real type.
    is_dispatcher = isinstance(prepared, DataLoaderDispatcher)
    is_stream = isinstance(loader.dataset, IterableDataset)
    if state.num_processes > 1:
        required_shard = is_dispatcher or not is_stream
        if shard not in (None, required_shard):
            raise ValueError(
                f"shard={shard} contradicts how accelerate has prepared this loader. Omit shard=, "
                "or wrap the DataLoader from before prepare."
            )
        shard = required_shard
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        batcher = getattr(loader, name)
        is_split = getattr(prepared if is_dispatcher else batcher, "split_batches", False)
        if isinstance(batcher, BatchSamplerShard):
            batcher = batcher.batch_sampler
        if is_split:
            batcher = _split_batches(batcher, state.num_processes)
        # Through vars, because DataLoader forbids assigning these.
        vars(loader)[name] = batcher
        if is_split and is_stream:
            vars(loader)["batch_size"] = batcher.batch_size
    device = state.device if is_dispatcher else prepared.device
    send = partial(send_to_device, device=device, non_blocking=prepared._non_blocking)
    stages = () if device is None else (partial(map, send),)
    return UnwrappedLoader(loader, shard, stages, sets_every_epoch=True)


def _split_batches(batch_sampler: Any, process_count: int) -> Any:
    if not is_stock_batch_sampler(batch_sampler):
        raise ValueError(
            "split_batches=True cannot be followed for a custom batch sampler. Set it to False, "
            "and make the sampler yield one process's batches."
        )
    batch_sampler = copy(batch_sampler)
    batch_sampler.batch_size //= process_count
    return batch_sampler
