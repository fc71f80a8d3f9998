"""The interfaces between the core and a loader."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from sbloader._arrays import Floats, Indices
from sbloader._distributed import ProcessGroup


@dataclass(frozen=True)
class Layout:
    """The wrapped loader's dimensions at one moment. They are read again for every epoch."""

    dataset_size: int | None
    """None for a stream."""
    candidate_count: int | None
    """The candidates in a pass over all ranks' data; None for a stream without a length."""
    batch_size: int
    """The candidates in a batch."""
    drop_last: bool = False
    has_fixed_batches: bool = False
    """Whether a candidate is a whole batch of a custom batch sampler, rather than an example."""
    replica_count: int = 1
    """The number of ranks that the user's sampler expects."""

    def count_batches(self, shard_count: int = 1) -> int | None:
        """Return the length of the baseline's epoch on one of `shard_count` ranks."""
        if self.candidate_count is None:
            return None
        shard_size = -(-self.candidate_count // shard_count)
        return (
            shard_size // self.batch_size if self.drop_last else -(-shard_size // self.batch_size)
        )

    def check_not_empty(self) -> None:
        if self.count_batches() == 0:
            raise ValueError(
                f"The loader is empty: it has {self.candidate_count} examples for batches of "
                f"{self.batch_size}. Add examples, lower batch_size, or set drop_last=False."
            )


class SamplerOutput(NamedTuple):
    """What the user's sampler would train on in one epoch. The rule chooses among these."""

    indices: Indices | None = None
    """None stands for the whole dataset."""
    is_ordered: bool = False
    """Whether the order must be preserved."""
    is_resampled: bool | None = False
    """Whether the members are drawn anew each epoch, so that putting unseen examples first would
    change their distribution. None if unknown."""
    bounds: Indices | None = None
    """The offsets of a custom batch sampler's batches in `indices`."""


@dataclass(frozen=True)
class IndexBatches:
    """Batches of dataset indices, stored as one array. Slicing selects batches and copies none."""

    order: Indices
    bounds: Indices
    """Batch n is `order[bounds[n] : bounds[n + 1]]`."""
    batch_numbers: range
    weights: Floats | None = None
    """One for each element of `order`; None if all are 1."""

    @classmethod
    def from_bounds(cls, order: Indices, bounds: Indices, weights: Floats | None = None) -> Self:
        return cls(order, bounds, range(len(bounds) - 1), weights)

    def __len__(self) -> int:
        return len(self.batch_numbers)

    def __getitem__(self, selection: slice) -> Self:
        return replace(self, batch_numbers=self.batch_numbers[selection])

    def __iter__(self) -> Iterator[Indices]:
        order, bounds = self.order, self.bounds
        return (order[bounds[n] : bounds[n + 1]].astype(np.int64) for n in self.batch_numbers)

    def get_weights(self, position: int) -> Floats | None:
        if self.weights is None:
            return None
        number = self.batch_numbers[position]
        return self.weights[self.bounds[number] : self.bounds[number + 1]].astype(np.float32)


class CandidateSampler(Protocol):
    """A view of the user's sampler. The default is a shuffle of the whole dataset."""

    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        return SamplerOutput()

    def can_yield(self, indices: Indices) -> bool:
        """Return False if the sampler is known to exclude any of `indices`."""
        return True

    def compute_checksum(self) -> int:
        """Return a value that differs between samplers whose members are known to differ."""
        return 0


class Source[Batch](Protocol):
    def get_layout(self) -> Layout:
        """Read the current dimensions, in constant time."""

    def set_epoch(self, epoch: int, is_explicit: bool) -> None:
        """Forward the epoch number. `is_explicit` says that the user gave it."""

    def take_rows(self, batches: list[Batch], lengths: list[int], rows: Indices) -> Batch:
        """Return `rows` of the concatenation of `batches`, which hold `lengths` examples."""


class IndexedSource[Batch](Source[Batch], Protocol):
    def get_candidate_sampler(self) -> CandidateSampler: ...

    def load_batches(self, batches: IndexBatches, seed: int) -> Generator[Batch, None, None]:
        """Yield one loaded batch for each array of indices, in order."""

    def retain_batch(self, batch: Batch) -> Batch:
        """Return `batch` in a form that stays valid while further batches are loaded."""
        return batch


class StreamSource[Batch](Source[Batch], Protocol):
    def read_batches(self, seed: int) -> Generator[tuple[int, Batch], None, None]:
        """Yield each batch with its number of examples."""
