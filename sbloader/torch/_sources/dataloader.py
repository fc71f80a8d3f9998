"""A DataLoader over a map-style dataset, as a source of batches."""

from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, default_collate

from sbloader._arrays import Indices
from sbloader._source import IndexBatches, IndexedSource, Layout
from sbloader.torch._sources.batch_indexing import BatchIndexer, Merge
from sbloader.torch._sources.custom_sampler import CustomSampler
from sbloader.torch._sources.private_loader import PrivateLoader, is_multi_epoch_loader
from sbloader.torch._sources.samplers import SamplerView, is_stock_batch_sampler, view_stock_sampler
from sbloader.torch._sources.wrappers import UnwrappedLoader


class _PlannedBatchSampler:
    """The private loader's batch sampler. It counts the batches requested from it."""

    def __init__(self) -> None:
        self._batches: Iterable[Indices] = ()
        self.requested_count = 0

    def reset(self, batches: Iterable[Indices]) -> None:
        self._batches, self.requested_count = batches, 0

    def __iter__(self) -> Iterator[list[int]]:
        for self.requested_count, indices in enumerate(self._batches, 1):  # noqa: B020
            yield indices.tolist()


class DataLoaderSource[Batch](IndexedSource[Batch]):
    def __init__(self, unwrapped: UnwrappedLoader, merge: Merge | None) -> None:
        loader: DataLoader[Any] = unwrapped.loader
        if not isinstance(loader.dataset, Sized) or not len(loader.dataset):
            raise ValueError("The dataset is empty or has no __len__. Give it examples and one.")
        self._unwrapped, self._loader, self._dataset = unwrapped, loader, loader.dataset
        self._is_sharded = unwrapped.shard is not False
        # With batch_size=None, the dataset is indexed by whatever `sampler` yields.
        self._batcher_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._planned = _PlannedBatchSampler()
        self._private_loader: PrivateLoader[Batch] = PrivateLoader(
            loader, **{self._batcher_name: self._planned}
        )
        self._indexer = BatchIndexer(loader.collate_fn is default_collate, merge)
        self._loaded_dataset_size = len(self._dataset)
        self._view: SamplerView | None = None
        self.get_layout().check_not_empty()

    def _get_batcher(self) -> Any:
        batcher = getattr(self._loader, self._batcher_name)
        return batcher.sampler if is_multi_epoch_loader(self._loader) else batcher

    def get_candidate_sampler(self) -> SamplerView:
        batcher = self._get_batcher()
        has_fixed_batches = not is_stock_batch_sampler(batcher)
        sampler = batcher if has_fixed_batches else batcher.sampler
        if self._view is None or self._view.sampler is not sampler:
            stock = view_stock_sampler(sampler, self._dataset, self._is_sharded)
            if stock and has_fixed_batches:
                raise ValueError(
                    "This loader does not batch (batch_size=None), so an index is not an example. "
                    "Give it a batch_size, or a BatchSampler as its sampler."
                )
            self._view = stock or CustomSampler(
                sampler, self._dataset, self._is_sharded, has_fixed_batches
            )
        return self._view

    def get_layout(self) -> Layout:
        batcher, view = self._get_batcher(), self.get_candidate_sampler()
        has_fixed_batches = view.sampler is batcher
        return Layout(
            dataset_size=len(self._dataset),
            candidate_count=view.count_candidates(),
            batch_size=1 if has_fixed_batches else batcher.batch_size,
            drop_last=not has_fixed_batches and batcher.drop_last,
            has_fixed_batches=has_fixed_batches,
            replica_count=view.get_replica_count(),
        )

    def set_epoch(self, epoch: int, is_explicit: bool) -> None:
        self._unwrapped.set_dataset_epoch(epoch, is_explicit)
        self.get_candidate_sampler().set_epoch(epoch, is_explicit, self._get_batcher())

    def load_batches(self, batches: IndexBatches, seed: int) -> Generator[Batch, None, None]:
        if self._loaded_dataset_size != len(self._dataset):
            self._loaded_dataset_size = len(self._dataset)
            self._private_loader.restart_workers()
        self._planned.reset(batches)
        loaded_count = 0
        loaded = self._unwrapped.apply_stages(self._private_loader.create_iterator(seed))
        for loaded_count, batch in enumerate(loaded, 1):
            if loaded_count > self._planned.requested_count:
                break
            yield batch
        if not loaded_count == self._planned.requested_count == len(batches):
            raise RuntimeError(
                f"{type(self._loader).__name__} does not yield one batch for each that its batch "
                "sampler requests, so batches and indices would not match. Wrap a stock DataLoader."
            )

    def take_rows(self, batches: list[Batch], lengths: list[int], rows: Indices) -> Batch:
        return self._indexer.take_rows(batches, lengths, rows)
