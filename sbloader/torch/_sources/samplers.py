"""Stock samplers, reimplemented in numpy from their current attributes rather than iterated.

A sampler counts as a stock one if it iterates as one: subclasses qualify unless they override
`__iter__`.
"""

import sys
from collections.abc import Sized
from typing import Any
from zlib import crc32

import numpy as np
from torch.utils import data

from sbloader._arrays import Indices, get_index_dtype, to_numpy
from sbloader._distributed import ProcessGroup
from sbloader._source import CandidateSampler, SamplerOutput
from sbloader._validation import check_index_range

_TORCHDATA = "torchdata.stateful_dataloader.sampler"
# Other libraries' classes that yield what torch's do, as (module, class name).
_EQUIVALENT_CLASSES: dict[type, list[tuple[str, str]]] = {
    data.BatchSampler: [(_TORCHDATA, "BatchSampler")],
    data.DistributedSampler: [(_TORCHDATA, "StatefulDistributedSampler")],
    data.RandomSampler: [
        (_TORCHDATA, "RandomSampler"),
        ("accelerate.data_loader", "SeedableRandomSampler"),
    ],
}


class SamplerView(CandidateSampler):
    def __init__(self, sampler: Any, dataset: Sized) -> None:
        self.sampler, self._dataset = sampler, dataset
        self._forwarded_epoch: int | None = None

    def count_candidates(self) -> int:
        """Return the candidates in an epoch, over all ranks."""
        return len(self.sampler)

    def get_replica_count(self) -> int:
        return 1

    def set_epoch(self, epoch: int, is_explicit: bool, batch_sampler: object = None) -> bool:
        """Forward `epoch` unless the user sets the sampler's epoch directly; return whether so."""
        if epoch == self._forwarded_epoch and not is_explicit:
            return False
        layers = (batch_sampler, self.sampler, getattr(self.sampler, "sampler", None))
        targets = {id(layer): layer for layer in layers if hasattr(layer, "set_epoch")}.values()
        expected = (None, self._forwarded_epoch or 0)
        if not is_explicit and any(getattr(t, "epoch", None) not in expected for t in targets):
            return False
        for target in targets:
            target.set_epoch(epoch)
        self._forwarded_epoch = epoch
        return bool(targets)


class FixedMembers(SamplerView):
    """Yields each of its members once."""

    def _get_members(self) -> Indices | None:
        """Return None for the whole dataset."""
        count = self.count_candidates()
        return (
            None if count == len(self._dataset) else parse_members(np.arange(count), self._dataset)
        )

    def _is_ordered(self) -> bool:
        return False

    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        return SamplerOutput(self._get_members(), self._is_ordered())

    def can_yield(self, indices: Indices) -> bool:
        members = self._get_members()
        return members is None or bool(np.isin(indices, members).all())

    def compute_checksum(self) -> int:
        members = self._get_members()
        return 0 if members is None else crc32(members.data)


class _Sequential(FixedMembers):
    def _is_ordered(self) -> bool:
        return True


class _SubsetRandom(FixedMembers):
    def _get_members(self) -> Indices:
        return parse_members(to_numpy(self.sampler.indices), self._dataset)


class _Distributed(FixedMembers):
    def count_candidates(self) -> int:
        return len(self.sampler.dataset)

    def get_replica_count(self) -> int:
        return int(self.sampler.num_replicas)

    def _is_ordered(self) -> bool:
        return not self.sampler.shuffle


class _Random(FixedMembers):
    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        population_size, count = len(self.sampler.data_source), len(self.sampler)
        if not self.sampler.replacement and count == population_size:
            return super().sample_candidates(rng, group)
        parse_members(np.array([population_size - 1]), self._dataset)
        if self.sampler.replacement:
            return SamplerOutput(rng.integers(population_size, size=count), is_resampled=True)
        return SamplerOutput(np.resize(rng.permutation(population_size), count))

    def can_yield(self, indices: Indices) -> bool:
        return int(indices.max()) < len(self.sampler.data_source)

    def compute_checksum(self) -> int:
        return len(self.sampler.data_source)


class _WeightedRandom(SamplerView):
    def _get_weights(self) -> np.ndarray:
        weights = self.sampler.weights
        return np.asarray(
            weights.numpy(force=True) if hasattr(weights, "numpy") else weights, float
        )

    def sample_candidates(self, rng: np.random.Generator, group: ProcessGroup) -> SamplerOutput:
        weights, count = self._get_weights(), len(self.sampler)
        parse_members(np.array([len(weights) - 1]), self._dataset)
        if self.sampler.replacement:
            repeats = rng.multinomial(count, weights / weights.sum())
            return SamplerOutput(np.arange(len(weights)).repeat(repeats), is_resampled=True)
        # The largest keys have the distribution of sequential draws without replacement.
        keys = weights / rng.standard_exponential(len(weights))
        return SamplerOutput(np.argpartition(-keys, count - 1)[:count], is_resampled=True)

    def can_yield(self, indices: Indices) -> bool:
        return bool(np.isin(indices, np.flatnonzero(self._get_weights())).all())

    def compute_checksum(self) -> int:
        return crc32(self._get_weights().tobytes())


_VIEW_BY_CLASS: dict[type, type[SamplerView]] = {
    data.DistributedSampler: _Distributed,
    data.RandomSampler: _Random,
    data.SequentialSampler: _Sequential,
    data.SubsetRandomSampler: _SubsetRandom,
    data.WeightedRandomSampler: _WeightedRandom,
}


def _iterates_as(sampler: object, stock_class: type) -> bool:
    equivalents = _EQUIVALENT_CLASSES.get(stock_class, [])
    classes = [stock_class, *(getattr(sys.modules.get(m), name, None) for m, name in equivalents)]
    method = getattr(type(sampler), "__iter__", None)
    return any(cls is not None and vars(cls).get("__iter__") is method for cls in classes)


def is_stock_batch_sampler(batch_sampler: object) -> bool:
    return _iterates_as(batch_sampler, data.BatchSampler)


def view_stock_sampler(sampler: object, dataset: Sized, is_sharded: bool) -> SamplerView | None:
    """Return None for a sampler that has to be iterated."""
    for stock_class, view_class in _VIEW_BY_CLASS.items():
        if _iterates_as(sampler, stock_class) and (is_sharded or view_class is not _Distributed):
            return view_class(sampler, dataset)
    return None


def parse_members(indices: np.ndarray, dataset: Sized) -> Indices:
    """Validate a sampler's indices, and return them in the stored dtype."""
    if not indices.size:
        raise ValueError("The sampler is empty. It must yield at least one index.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"The sampler must yield integer indices, but gave {indices.dtype} values of shape "
            f"{indices.shape[1:]}. Look other keys up in the dataset's __getitem__."
        )
    check_index_range("The sampler's indices", indices, len(dataset))
    return indices.astype(get_index_dtype(len(dataset)))
