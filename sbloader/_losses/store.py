"""Moves recorded losses from the buffer to the table, on one rank or on several."""

from collections.abc import Callable, Iterable

import numpy as np

from sbloader._arrays import Array, Floats, Indices
from sbloader._distributed import SINGLE_PROCESS, ProcessGroup
from sbloader._losses.buffer import LossBuffer, LossChunk, interleave_chunks
from sbloader._losses.table import LossTable
from sbloader._statistics import Statistics


class LossStore:
    """The table and its buffer. A stream's table has no rows: its losses feed `statistics` only."""

    def __init__(self, memory: float, statistics: Statistics) -> None:
        self.table = LossTable(memory)
        self.buffer = LossBuffer()
        self._statistics = statistics
        self._uncounted: list[Indices] = []

    def add_losses(self, indices: Indices, losses: Array, weights: Floats | None) -> None:
        """Buffer a training batch with its sampling weights."""
        self._uncounted.append(indices)
        if self.buffer.append(indices, losses, weights):
            self.flush_sample_counts()

    def flush_sample_counts(self) -> None:
        """Count this rank's buffered batches, which needs no losses and so no device."""
        if self._uncounted and len(self.table):
            self.table.increment_sample_counts(np.concatenate(self._uncounted))
        self._uncounted = []

    def flush(self) -> None:
        """Write the buffer to a table that no other rank shares. Waits for the device."""
        if not self.buffer.is_empty:
            self.exchange(SINGLE_PROCESS)

    def exchange[Header](
        self,
        group: ProcessGroup,
        header: Header | None = None,
        check_headers: Callable[[list[Header]], None] | None = None,
    ) -> list[Header]:
        """Write every rank's buffer to the table, and return every rank's `header`.

        The header is sent with the first chunk, so that a short epoch needs one collective.
        `check_headers` may raise before the table is changed.
        """
        self.flush_sample_counts()
        chunks = []
        for chunk, weights in self.buffer.drain():
            scores = self.table.get_committed_scores(chunk.indices) if len(self.table) else None
            self._statistics.add_losses(chunk.losses, weights, scores)
            chunks.append(chunk)
        if not len(self.table):
            chunks = []
        messages = group.gather((header, self._statistics.get_unshared(), len(chunks), chunks[:1]))
        headers, increments, chunk_counts, first_chunks = map(list, zip(*messages, strict=True))
        if check_headers is not None:
            check_headers(headers)
        self._statistics.merge_unshared(increments)
        for number in range(max(chunk_counts)):
            by_rank = group.gather(chunks[number : number + 1]) if number else first_chunks
            for rank, rank_chunks in enumerate(by_rank):
                if rank_chunks and rank != group.rank:
                    self.table.increment_sample_counts(rank_chunks[0].indices)
            self._write_chunks(by_rank)
        return headers

    def refresh_losses(self, batches: Iterable[tuple[Indices, Array]], group: ProcessGroup) -> None:
        """Store every rank's losses from a scoring pass, or none if `batches` raises."""
        buffer = LossBuffer()
        for indices, losses in batches:
            buffer.append(indices, losses)
        chunks = [chunk for chunk, _ in buffer.drain()]
        for number in range(max(group.gather(len(chunks)))):
            self._write_chunks(group.gather(chunks[number : number + 1]))

    def _write_chunks(self, by_rank: list[list[LossChunk]]) -> None:
        self.table.write_losses(*interleave_chunks([c for chunks in by_rank for c in chunks]))
