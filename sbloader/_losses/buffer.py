"""Recorded losses that have not been written to the table yet."""

from typing import NamedTuple

import numpy as np

from sbloader._arrays import (
    Array,
    Floats,
    Indices,
    concatenate_on_device,
    copy_detached,
    get_index_dtype,
    is_on_host,
    to_numpy,
)

_MAX_CHUNK_BATCHES = 256
_MAX_CHUNK_EXAMPLES = 1 << 18


class LossChunk(NamedTuple):
    """Consecutive batches' losses, on the host."""

    indices: Indices
    losses: Floats
    batch_sizes: Indices


class _DeviceChunk(NamedTuple):
    indices: Indices
    losses: list[Array]
    batch_sizes: Indices
    weights: Floats | None


class LossBuffer:
    """Keeps losses on their device, in chunks of batches, until their values are needed."""

    def __init__(self) -> None:
        self._batches: list[tuple[Indices, Array, Floats | None]] = []
        self._example_count = 0
        self._chunks: list[_DeviceChunk] = []

    @property
    def is_empty(self) -> bool:
        return not (self._batches or self._chunks)

    @property
    def chunk_count(self) -> int:
        return len(self._chunks)

    @property
    def can_drain_chunks(self) -> bool:
        """Whether the last batch completed a chunk, and no chunk is on a device."""
        return not self._batches and self.is_on_host

    @property
    def is_on_host(self) -> bool:
        """Whether `drain` returns without waiting for a device."""
        return all(is_on_host(part) for chunk in self._chunks for part in chunk.losses) and all(
            is_on_host(losses) for _, losses, _ in self._batches
        )

    def append(self, indices: Indices, losses: Array, weights: Floats | None = None) -> bool:
        """Buffer one batch, and return whether it completed a chunk."""
        self._batches.append((indices, copy_detached(losses), weights))
        self._example_count += len(indices)
        if len(self._batches) == _MAX_CHUNK_BATCHES or self._example_count >= _MAX_CHUNK_EXAMPLES:
            self._close_chunk()
        return not self._batches

    def _close_chunk(self) -> None:
        batches, self._batches, self._example_count = self._batches, [], 0
        if not batches:
            return
        indices = np.concatenate([indices for indices, _, _ in batches])
        weights = None
        if any(weights is not None for _, _, weights in batches):
            weights = np.concatenate(
                [np.ones(len(i), np.float32) if w is None else w for i, _, w in batches]
            )
        self._chunks.append(
            _DeviceChunk(
                indices.astype(get_index_dtype(int(indices.max()))),
                concatenate_on_device([losses for _, losses, _ in batches]),
                np.array([len(indices) for indices, _, _ in batches]),
                weights,
            )
        )

    def drain(self) -> list[tuple[LossChunk, Floats | None]]:
        """Empty the buffer, and return each chunk with its sampling weights."""
        self._close_chunk()
        drained: list[tuple[LossChunk, Floats | None]] = []
        for chunk in self._chunks:
            with np.errstate(over="ignore"):
                losses = np.concatenate(list(map(to_numpy, chunk.losses)), dtype=np.float32)
            drained.append((LossChunk(chunk.indices, losses, chunk.batch_sizes), chunk.weights))
        self._chunks = []
        return drained


def interleave_chunks(chunks: list[LossChunk]) -> tuple[Indices, Floats]:
    """Merge ranks' chunks in step order, so that the result does not depend on chunk bounds."""
    if len(chunks) == 1:
        return chunks[0].indices, chunks[0].losses
    steps = [np.arange(len(c.batch_sizes), dtype=np.uint16).repeat(c.batch_sizes) for c in chunks]
    order = np.concatenate(steps).argsort(kind="stable")
    indices = np.concatenate([chunk.indices for chunk in chunks])
    return indices[order], np.concatenate([chunk.losses for chunk in chunks])[order]
