"""Selection from a stream, which has no dataset indices: indices count the epoch's examples."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import count, islice
from warnings import warn

import numpy as np

from sbloader._arrays import Indices
from sbloader._distributed import ProcessGroup
from sbloader._epoch import Epoch, RandomStream
from sbloader._losses.store import LossStore
from sbloader._rules.importance import ImportanceCurve
from sbloader._selection.base import Selection
from sbloader._selection.pending_batches import SelectedBatch
from sbloader._selection.pools import Pool, PoolSampler
from sbloader._source import StreamSource
from sbloader._statistics import EpochSettings, Statistics

_LOOKAHEAD_STEPS = 8  # between the ranks' checks that every stream continues
_MAX_BUFFERED_CHUNKS = (
    16  # an epoch may never end, so losses must leave their device before it does
)


class StreamSelection[Batch](Selection[Batch]):
    """Without a `pool_sampler`, every batch is emitted unchanged."""

    def __init__(
        self,
        source: StreamSource[Batch],
        pool_sampler: PoolSampler[Batch] | None,
        store: LossStore,
        statistics: Statistics,
    ) -> None:
        super().__init__()
        self._source, self._pool_sampler = source, pool_sampler
        self._store, self._statistics = store, statistics

    def start_epoch(self, epoch: Epoch) -> None:
        curve = ImportanceCurve(floor=0, scale=0)
        self._statistics.start_epoch(
            EpochSettings(epoch.index, epoch.layout.batch_size, curve, False)
        )

    def iterate_batches(
        self, epoch: Epoch, first_step: int
    ) -> Generator[tuple[SelectedBatch, Batch], None, None]:
        world, group = epoch.shards.world, epoch.shards.data_parallel_group
        # Ranks that split one stream must all read it in the same order.
        seed = epoch.derive_seed(RandomStream.LOADING, world.rank - group.rank)
        rule_state = self._rule_state
        with closing(self._source.read_batches(seed)) as stream:
            # A resumed epoch reads the consumed batches again, and discards them.
            pools: Iterator[Pool[Batch]] = islice(self._read_pools(stream, epoch), first_step, None)
            if world.size > 1 and epoch.step_count is None:
                pools = _stop_with_shortest(pools, world)
            for step, pool in enumerate(pools, first_step):
                self._statistics.add_count("examples_loaded", sum(len(i) for i, _ in pool))
                if self._store.buffer.chunk_count > _MAX_BUFFERED_CHUNKS:
                    self._store.flush()
                if self._pool_sampler is None:
                    ((indices, batch),) = pool
                    selected = SelectedBatch(epoch.index, step, indices)
                else:
                    with self._statistics.measure_time("seconds_scoring"):
                        selected, batch = self._pool_sampler.select_batch(
                            pool, rule_state, epoch, step
                        )
                rule_state = selected.rule_state
                yield selected, batch

    def _read_pools(
        self, stream: Iterable[tuple[int, Batch]], epoch: Epoch
    ) -> Iterator[Pool[Batch]]:
        """Yield this rank's pools. The ranks that read the same stream take pools in turn."""
        group, step_count = epoch.shards.data_parallel_group, epoch.step_count
        batches, pool_size, min_example_count = _assign_indices(stream), 1.0, 1
        if self._pool_sampler is not None:
            pool_size, min_example_count = 1 / self._pool_sampler.rule.keep, epoch.layout.batch_size
            if step_count is not None:  # spread the pools over the whole stream
                pool_size = max((epoch.layout.count_batches() or 0) / (step_count * group.size), 1)
        elif epoch.shards.world.size == 1:
            step_count = None  # as in a DataLoader, __len__ is only an estimate
        for step in count() if step_count is None else range(step_count):
            pools = []
            for turn in range(step * group.size, (step + 1) * group.size):
                batch_count = int((turn + 1) * pool_size + 1e-6) - int(turn * pool_size + 1e-6)
                pool = list(islice(batches, batch_count))
                if step_count is None and sum(len(i) for i, _ in pool) < min_example_count:
                    if step:
                        return
                    raise RuntimeError(
                        "The stream ended before it had filled one batch for each rank. Lower "
                        "batch_size, and check that the dataset can be iterated more than once."
                    )
                if not pool:
                    raise RuntimeError(
                        f"The stream ended after {step} of the {step_count} steps that its length "
                        "implies. Correct its __len__, or remove it."
                    )
                pools.append(pool if turn % group.size == group.rank else [])
            yield pools[group.rank]

    def mark_consumed(self, batch: SelectedBatch) -> None:
        self._rule_state = batch.rule_state


def _assign_indices[Batch](stream: Iterable[tuple[int, Batch]]) -> Iterator[tuple[Indices, Batch]]:
    offset = 0
    for length, batch in stream:
        yield np.arange(offset, offset + length, dtype=np.int64), batch
        offset += length


def _stop_with_shortest[T](items: Iterator[T], group: ProcessGroup) -> Iterator[T]:
    """End every rank's epoch with the shortest stream, so that none waits for a gradient."""
    lookahead = deque(islice(items, _LOOKAHEAD_STEPS))
    while True:
        available_counts = group.gather(len(lookahead))
        for _ in range(min(available_counts)):
            yield lookahead.popleft()
            lookahead.extend(islice(items, 1))
        if min(available_counts) < _LOOKAHEAD_STEPS:
            if max(available_counts) > min(available_counts):
                warn(
                    f"The stream of rank {np.argmin(available_counts)} ended before the others, so "
                    "the epoch ends here on every rank. Give the ranks streams of equal length to "
                    "train on all of the data.",
                    stacklevel=2,
                )
            return
