"""Adapts the user's loader to the core's Source protocols."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from sbloader._source import Source
from sbloader.torch._sources.batch_indexing import Merge
from sbloader.torch._sources.dataloader import DataLoaderSource
from sbloader.torch._sources.pipelines import find_pipeline_batch_size
from sbloader.torch._sources.stream import LoaderStream
from sbloader.torch._sources.wrappers import UnwrappedLoader, is_instance


def create_source(unwrapped: UnwrappedLoader, merge: Merge | None) -> Source[Any]:
    loader = unwrapped.loader
    if batch_size := find_pipeline_batch_size(loader):
        return LoaderStream(unwrapped, batch_size, merge)
    if isinstance(loader, DataLoader):
        if isinstance(loader.dataset, IterableDataset):
            return LoaderStream(unwrapped, loader.batch_size, merge)
        return DataLoaderSource(unwrapped, merge)
    if is_instance(loader, "ffcv", "Loader") and not unwrapped.stages:
        from sbloader.torch._sources.ffcv import FFCVSource

        return FFCVSource(loader, unwrapped.shard is not False, merge)
    raise TypeError(
        "SelectiveLoader wraps a torch DataLoader or a loader of ffcv, timm, Fabric, accelerate, "
        f"WebDataset or torchdata, got {type(loader).__name__}. If that wraps a DataLoader, pass "
        "the DataLoader. For other data pipelines, use SelectiveSampler."
    )
