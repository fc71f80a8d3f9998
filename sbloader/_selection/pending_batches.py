"""Matches the indices given to `record` with the batches that were emitted."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sbloader._arrays import Floats, Indices

RETAINED_BATCH_COUNT = 1024  # more than any prefetch queue or accumulation window
_RETAINED_EXAMPLE_COUNT = 1 << 18  # bounds their memory if batches are very large


class SelectedBatch(NamedTuple):
    epoch: int
    step: int
    indices: Indices
    weights: Floats | None = None
    """They undo the selection's bias; None if all are 1."""
    is_weighted: bool = False
    """Whether the weights multiply the loss. If not, they only correct the statistics."""
    rule_state: Any = None
    """A pool rule's state after this batch."""


@dataclass(slots=True)
class _Entry:
    batch: SelectedBatch
    unrecorded_count: int


class Match(NamedTuple):
    """The batches that hold some indices, each with its number of them, and their weights."""

    entries: list[tuple[_Entry, int]]
    weights: Floats | None
    is_weighted: bool


class PendingBatches:
    """A loop may fetch ahead, skip batches, join them, or record them in parts or out of order."""

    def __init__(self, max_pending_count: int = RETAINED_BATCH_COUNT) -> None:
        self._pending: deque[_Entry] = deque(maxlen=max_pending_count)
        self._retired: deque[_Entry] = deque(maxlen=RETAINED_BATCH_COUNT)
        self._last_recorded: list[_Entry] = []

    def start_iterator(self, epoch: int) -> None:
        """Retire earlier epochs' batches, and drop those that `epoch` is about to emit again."""
        self._retired.extend(entry for entry in self._pending if entry.batch.epoch != epoch)
        self._pending.clear()

    def register_batch(self, batch: SelectedBatch) -> None:
        self._pending.append(_Entry(batch, len(batch.indices)))

    def _iterate_entries(self, include_recorded: bool) -> Iterator[_Entry]:
        """Yield the batches that indices may refer to, the most likely first."""
        yield from (entry for entry in self._last_recorded if entry.unrecorded_count > 0)
        yield from self._pending
        yield from self._last_recorded  # as in a step with two forward passes
        for entry in reversed(self._retired):
            if include_recorded or entry.unrecorded_count > 0:
                yield entry

    def find_match(self, indices: Indices, include_recorded: bool) -> Match | None:
        """Return None unless emitted batches hold all of `indices`."""
        key = indices.tobytes()
        for entry in self._iterate_entries(include_recorded):
            if entry.batch.indices.tobytes() == key:
                return Match([(entry, len(indices))], entry.batch.weights, entry.batch.is_weighted)
        entries = list(self._iterate_entries(include_recorded))
        whole = next((e for e in entries if np.isin(indices, e.batch.indices).all()), None)
        weights = np.ones(len(indices), np.float32)
        is_unmatched, matched = np.ones(len(indices), bool), []
        for entry in entries if whole is None else [whole]:
            batch = entry.batch
            order = batch.indices.argsort()
            rows = order.take(batch.indices.searchsorted(indices, sorter=order), mode="clip")
            is_found = is_unmatched & (batch.indices[rows] == indices)
            if is_found.any():
                matched.append((entry, int(is_found.sum())))
                weights[is_found] = 1 if batch.weights is None else batch.weights[rows[is_found]]
                is_unmatched &= ~is_found
            if not is_unmatched.any():
                return Match(matched, weights, any(e.batch.is_weighted for e, _ in matched))
        return None

    def mark_recorded(self, match: Match) -> SelectedBatch:
        """Retire the matched batches and any before them, and return the latest one."""
        for entry, count in match.entries:
            entry.unrecorded_count -= count
        self._last_recorded = [entry for entry, _ in match.entries]
        latest = max((entry.batch for entry in self._last_recorded), key=_get_position)
        while self._pending and _get_position(self._pending[0].batch) <= _get_position(latest):
            entry = self._pending.popleft()
            if entry.batch.rule_state is not None:
                entry.batch = entry.batch._replace(rule_state=None)
            self._retired.append(entry)
        while len(self._retired) > max(_RETAINED_EXAMPLE_COUNT // len(latest.indices), 16):
            self._retired.popleft()
        return latest


def _get_position(batch: SelectedBatch) -> tuple[int, int]:
    return batch.epoch, batch.step
