"""The framework-agnostic entry point."""

import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np

from sbloader._arrays import Indices
from sbloader._distributed import get_launched_world_size
from sbloader._rules import Rule
from sbloader._selector import Selector
from sbloader._source import CandidateSampler, IndexBatches, IndexedSource, Layout
from sbloader._validation import check_integer


@dataclass(frozen=True)
class _IndexSource(IndexedSource[Indices], CandidateSampler):
    """A shuffled dataset whose batches are their own indices."""

    layout: Layout

    def get_layout(self) -> Layout:
        return self.layout

    def set_epoch(self, epoch: int, is_explicit: bool) -> None:
        """There is no sampler or dataset to forward it to."""

    def get_candidate_sampler(self) -> CandidateSampler:
        return self

    def load_batches(self, batches: IndexBatches, seed: int) -> Generator[Indices, None, None]:
        yield from batches

    def take_rows(self, batches: list[Indices], lengths: list[int], rows: Indices) -> Indices:
        return np.concatenate(batches)[rows]


class SelectiveSampler(Selector[Indices]):
    """Yields one epoch of int64 index arrays, for any framework. Also a `batch_sampler`.

    Args:
        size: The number of examples.
        batch_size: The baseline's batch size.
        rule: How to select; by default `Adaptive()`, or the rule of a loaded state.
        score: `score(indices)` returns one score per index, for rules that run forward passes.
        seed: Determines every choice, together with the recorded losses.
        shard: The sampler never splits an epoch between processes, so it raises in a
            torch.distributed job. `shard=False` declares that you split the work yourself.
        lengths: One length for each dataset index. The selected examples are then batched with
            others of similar length, which saves padding.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        rule: Rule | None = None,
        *,
        score: Callable[[Indices], object] | None = None,
        seed: int = 0,
        shard: bool | None = None,
        lengths: object = None,
    ) -> None:
        if size == 0:
            raise ValueError("The dataset is empty (size 0). Pass at least one example.")
        size, batch_size = (
            check_integer("size", size, 1),
            check_integer("batch_size", batch_size, 1),
        )
        if shard:
            raise ValueError("SelectiveSampler cannot shard. Use SelectiveLoader, which does.")
        self.size, self.batch_size, self._shard = size, batch_size, shard
        super().__init__(_IndexSource(Layout(size, size, batch_size)), rule, score, seed, lengths)

    def __iter__(self) -> Iterator[Indices]:
        dist = sys.modules.get("torch.distributed")
        is_initialized = dist is not None and dist.is_available() and dist.is_initialized()
        world_size = dist.get_world_size() if dist and is_initialized else get_launched_world_size()
        if world_size > 1 and self._shard is None:
            raise RuntimeError(
                f"Each of the {world_size} processes would train on everything. Use "
                "SelectiveLoader, which shards, or pass shard=False if you split the work yourself."
            )
        for indices, _ in self._iterate_epoch():
            yield indices
