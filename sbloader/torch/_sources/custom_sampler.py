"""A sampler of unknown behavior: it is iterated once an epoch, and its order is preserved."""

from collections.abc import Sequence, Sized
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from sbloader._arrays import Indices
from sbloader._distributed import ProcessGroup
from sbloader._source import SamplerOutput
from sbloader.torch._sources.samplers import SamplerView, parse_members

# Attributes by which a sampler declares how many ranks it splits the data between.
_REPLICA_ATTRIBUTES = ("num_replicas", "world_size", "dp_size")
# The number of length-bucketed batches varies a little between epochs.
_LENGTH_TOLERANCE = 0.05
# A sampler without a length counts as infinite beyond this many passes over the dataset.
_MAX_PASS_COUNT = 16
# Ranks whose samplers each cover less of the dataset than this, with different members, shard it.
_MAX_SHARD_FRACTION = 0.75


class _Pass(NamedTuple):
    indices: Indices
    batch_sizes: Indices | None
    """None unless the sampler yields batches."""

    def count_candidates(self) -> int:
        return len(self.indices if self.batch_sizes is None else self.batch_sizes)


class CustomSampler(SamplerView):
    def __init__(
        self, sampler: Any, dataset: Sized, is_sharded: bool, yields_batches: bool
    ) -> None:
        super().__init__(sampler, dataset)
        self._is_sharded, self._yields_batches = is_sharded, yields_batches
        # Without a length, the first epoch is read now and retained: no pass is lost to counting.
        self._first_pass: _Pass | None = None
        self._first_pass_length: int | None = None
        if _get_length(sampler) is None:
            self._first_pass = self._read_pass()
            self._first_pass_length = self._first_pass.count_candidates()

    def _get_own_length(self) -> int:
        return self._first_pass_length or len(self.sampler)

    def count_candidates(self) -> int:
        return self._get_own_length() * self.get_replica_count()

    def get_replica_count(self) -> int:
        layers = (self.sampler, getattr(self.sampler, "sampler", None)) if self._is_sharded else ()
        declared = (getattr(layer, name, None) for layer in layers for name in _REPLICA_ATTRIBUTES)
        return next((count for count in declared if isinstance(count, int)), 1)

    def set_epoch(self, epoch: int, is_explicit: bool, batch_sampler: object = None) -> bool:
        if is_forwarded := super().set_epoch(epoch, is_explicit, batch_sampler):
            self._first_pass = None
        return is_forwarded

    def can_yield(self, indices: Indices) -> bool:
        # Only a container can be read without advancing it, and is known not to resample.
        if not isinstance(self.sampler, Sequence) and not hasattr(self.sampler, "__array__"):
            return True
        return bool(np.isin(indices, self._read_pass().indices).all())

    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        expected_count = self._get_own_length()
        own, self._first_pass = self._first_pass or self._read_pass(), None
        if abs(own.count_candidates() - expected_count) > 1 + _LENGTH_TOLERANCE * expected_count:
            raise ValueError(
                f"{type(self.sampler).__name__} yielded {own.count_candidates()} items in this "
                f"epoch, but its length was {expected_count}. Give it a __len__ that is correct "
                "once set_epoch has been called, before it is iterated."
            )
        if self.get_replica_count() > 1:
            own = _interleave_shards(group.gather(own))
        elif group.size > 1:
            own = _agree_on_pass(own, len(self._dataset), group)
        bounds = None if own.batch_sizes is None else np.append(0, own.batch_sizes.cumsum())
        return SamplerOutput(own.indices, is_ordered=True, is_resampled=None, bounds=bounds)

    def _read_pass(self) -> _Pass:
        """Iterate the sampler, and raise early if it does not end."""
        length, max_index_count = _get_length(self.sampler), _MAX_PASS_COUNT * len(self._dataset)
        items, index_count = [], 0
        for item in self.sampler:
            items.append(item)
            index_count += max(len(_check_batch(item)), 1) if self._yields_batches else 1
            if index_count > max_index_count if length is None else len(items) > 2 * length + 1:
                raise ValueError(
                    f"{type(self.sampler).__name__} has yielded {len(items)} items and not ended "
                    f"(its __len__: {length}; the dataset's: {len(self._dataset)}). Wrap a "
                    "DataLoader whose sampler ends after one epoch and has a correct __len__."
                )
        if not self._yields_batches:
            return _Pass(parse_members(np.array(items), self._dataset), None)
        indices = parse_members(np.array(list(chain.from_iterable(items))), self._dataset)
        return _Pass(indices, np.array([len(batch) for batch in items if len(batch)]))


def _get_length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _check_batch(batch: object) -> Sized:
    if not isinstance(batch, Sized) or getattr(batch, "ndim", 1) != 1:
        raise ValueError(
            "With batch_size=None, the sampler must yield lists of indices. Give the DataLoader "
            "a batch_size, or a BatchSampler as its sampler."
        )
    return batch


def _interleave_shards(shards: list[_Pass]) -> _Pass:
    """Join the ranks' shards, taking an example or a batch from each in turn."""
    indices = np.concatenate([shard.indices for shard in shards])
    turns = np.concatenate([np.arange(shard.count_candidates()) for shard in shards])
    if shards[0].batch_sizes is None:
        return _Pass(indices[turns.argsort(kind="stable")], None)
    sizes = np.concatenate([shard.batch_sizes for shard in shards])
    return _Pass(
        indices[turns.repeat(sizes).argsort(kind="stable")], sizes[turns.argsort(kind="stable")]
    )


def _agree_on_pass(own: _Pass, dataset_size: int, group: ProcessGroup) -> _Pass:
    """Return rank 0's pass, for samplers that are each meant to cover all the data."""
    sizes = np.asarray([] if own.batch_sizes is None else own.batch_sizes)
    order_checksum = crc32(sizes.data, crc32(own.indices.data))
    summaries = group.gather((order_checksum, crc32(np.sort(own.indices).data), len(own.indices)))
    order_checksums, member_checksums, lengths = zip(*summaries, strict=True)
    if len(set(order_checksums)) == 1:
        return own
    if len(set(member_checksums)) > 1 and lengths[0] < _MAX_SHARD_FRACTION * dataset_size:
        raise ValueError(
            "The sampler yields a different part of the data on each rank. If it shards, give it "
            "a num_replicas attribute or pass shard=False. If it subsamples, seed it equally on "
            "every rank."
        )
    return group.broadcast(own)
