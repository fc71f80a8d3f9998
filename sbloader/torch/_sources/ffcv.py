"""An ffcv Loader as a source of batches. Only the selected examples are decoded."""

from collections.abc import Generator
from copy import copy
from typing import Any

import numpy as np
import torch
from ffcv.loader.epoch_iterator import EpochIterator
from ffcv.traversal_order import Random, Sequential

from sbloader._arrays import Indices
from sbloader._distributed import ProcessGroup
from sbloader._source import IndexBatches, IndexedSource, Layout, SamplerOutput
from sbloader.torch._sources.batch_indexing import BatchIndexer, Merge
from sbloader.torch._sources.samplers import FixedMembers, parse_members

type FFCVBatch = tuple[torch.Tensor | np.ndarray, ...]


class _StoppableIterator(EpochIterator):
    """ffcv's own iterator would hang if its thread failed, and leak the thread on `break`."""

    error: Exception | None = None
    _is_closed = False

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self.error = error
            self.output_queue.put(None)

    def close(self) -> None:
        # ffcv calls this at the end and again on deletion, and must release its pages once.
        if not self._is_closed:
            self._is_closed = True
            super().close()

    def stop(self) -> None:
        if not self._is_closed:
            self.iter_ixes = iter(())
            for _ in self:
                pass
        self.join()


class _TraversalOrder(FixedMembers):
    def __init__(self, order: Any, dataset_size: int, epoch: int) -> None:
        super().__init__(order, range(dataset_size))
        self._epoch = epoch

    def count_candidates(self) -> int:
        return len(self.sampler.indices)

    def _get_members(self) -> Indices | None:
        # This also checks the range, which ffcv does not: a large index would crash it.
        members = parse_members(np.asarray(self.sampler.indices), self._dataset)
        return None if np.array_equal(members, np.arange(len(self._dataset))) else members

    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        method = type(self.sampler).sample_order
        if method in (Random.sample_order, Sequential.sample_order):
            return SamplerOutput(self._get_members(), is_ordered=method is Sequential.sample_order)
        # Quasi-random order keeps few pages in memory, so it is preserved.
        order = group.broadcast(np.asarray(self.sampler.sample_order(self._epoch)))
        return SamplerOutput(parse_members(order, self._dataset), is_ordered=True)


class FFCVSource(IndexedSource[FFCVBatch]):
    def __init__(self, loader: Any, is_sharded: bool, merge: Merge | None) -> None:
        if loader.distributed and not is_sharded:
            raise ValueError(
                "distributed=True splits one dataset between the ranks, and shard=False declares "
                "that they hold different data. Remove one of the two."
            )
        self._loader, self._epoch = loader, 0
        self._indexer = BatchIndexer(is_default_collate=True, merge=merge)
        self.get_candidate_sampler().compute_checksum()  # validates the indices
        self.get_layout().check_not_empty()

    def get_candidate_sampler(self) -> _TraversalOrder:
        dataset_size = int(self._loader.reader.num_samples)
        return _TraversalOrder(self._loader.traversal_order, dataset_size, self._epoch)

    def get_layout(self) -> Layout:
        loader, count = self._loader, self.get_candidate_sampler().count_candidates()
        return Layout(int(loader.reader.num_samples), count, loader.batch_size, loader.drop_last)

    def set_epoch(self, epoch: int, is_explicit: bool) -> None:
        self._epoch = epoch

    def load_batches(self, batches: IndexBatches, seed: int) -> Generator[FFCVBatch, None, None]:
        if not batches:
            return
        if self._loader.recompile:
            self._loader.generate_code()
        index_arrays, loader = list(batches), copy(self._loader)
        loader.batch_size = len(index_arrays[0])
        # A private, contiguous int64 array: other types make ffcv compile again.
        iterator = _StoppableIterator(loader, np.concatenate(index_arrays))
        try:
            yield from iter(iterator.__next__, object())
        finally:
            iterator.stop()
        if iterator.error is not None:
            raise iterator.error

    def retain_batch(self, batch: FFCVBatch) -> FFCVBatch:
        """ffcv writes later batches into the same buffers."""
        return tuple(x.clone() if isinstance(x, torch.Tensor) else np.array(x) for x in batch)

    def take_rows(self, batches: list[FFCVBatch], lengths: list[int], rows: Indices) -> FFCVBatch:
        return self._indexer.take_rows(batches, lengths, rows)
