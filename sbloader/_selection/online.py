"""Selection from fresh scores: the plan says what to load, and each step selects from a pool."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice

import numpy as np

from sbloader._epoch import Epoch, RandomStream
from sbloader._losses.store import LossStore
from sbloader._selection.pending_batches import SelectedBatch
from sbloader._selection.planned import PlannedSelection
from sbloader._selection.pools import PoolSampler
from sbloader._source import IndexBatches, IndexedSource
from sbloader._statistics import Statistics

_VALIDATION_BATCH_COUNT = 3


class OnlineSelection[Batch](PlannedSelection[Batch]):
    def __init__(
        self,
        source: IndexedSource[Batch],
        pool_sampler: PoolSampler[Batch],
        store: LossStore,
        statistics: Statistics,
    ) -> None:
        super().__init__(source, pool_sampler.rule, pool_sampler.scorer, store, statistics)
        self._pool_sampler = pool_sampler

    def _validate_on_first_batches(self, epoch: Epoch, batches: IndexBatches) -> None:
        """Also take rows from several batches, which fails for some batch structures."""
        batches, size = batches[:_VALIDATION_BATCH_COUNT], epoch.layout.batch_size
        loaded = list(map(self._source.retain_batch, self._load_for_scoring(epoch, batches)))
        self._pool_sampler.scorer.score_on_device(next(iter(batches)), loaded[0])
        if not epoch.layout.has_fixed_batches:
            self._source.take_rows(loaded, [size] * len(loaded), np.arange(size))

    def iterate_batches(
        self, epoch: Epoch, first_step: int
    ) -> Generator[tuple[SelectedBatch, Batch], None, None]:
        assert self._plan is not None
        plan, group, rule_state = self._plan, epoch.shards.data_parallel_group, self._rule_state
        batches = plan.get_rank_batches(group.rank, group.size, first_step)
        seed = epoch.derive_seed(RandomStream.LOADING, epoch.shards.world.rank)
        with closing(self._source.load_batches(batches, seed)) as loaded:
            pairs = zip(batches, loaded, strict=True)
            for step in range(first_step, plan.step_count):
                if step < plan.unfiltered_step_count:
                    pool = [next(pairs)]
                    indices, batch = pool[0]
                    selected = SelectedBatch(epoch.index, step, indices, rule_state=rule_state)
                else:
                    start, stop = (plan.count_loads_before(s, group.size) for s in (step, step + 1))
                    with self._statistics.measure_time("seconds_scoring"):
                        retain = self._source.retain_batch
                        pool = [(i, retain(batch)) for i, batch in islice(pairs, stop - start)]
                        selected, batch = self._pool_sampler.select_batch(
                            pool, rule_state, epoch, step
                        )
                self._statistics.add_count("examples_loaded", sum(len(i) for i, _ in pool))
                rule_state = selected.rule_state
                yield selected, batch
            next(pairs, None)  # lets the wrapped loader finish its epoch

    def mark_consumed(self, batch: SelectedBatch) -> None:
        self._rule_state = batch.rule_state
