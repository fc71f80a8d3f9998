"""The units that a rule chooses among: the sampler's examples, or its whole batches."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sbloader._arrays import Floats, Indices, get_index_dtype
from sbloader._losses.table import LossTable
from sbloader._source import IndexBatches, SamplerOutput

# Allows for the padding and dropping with which samplers even out their last batch.
_MIN_OVERLAP = 0.95


class Candidates:
    """A candidate is identified by its position in the sampler's output."""

    def __init__(self, output: SamplerOutput, table: LossTable) -> None:
        self._indices, self._bounds = output.indices, output.bounds
        self._output, self._table = output, table
        self.is_ordered = output.is_ordered
        self.count = len(table) if output.indices is None else len(output.indices)
        if output.bounds is not None:
            self.count = len(output.bounds) - 1

    @cached_property
    def unseen_positions(self) -> Indices:
        """The candidates that are trained on without selection."""
        table = self._table
        if table.seen_count == len(table) or _is_resampled(self._output, table):
            return np.empty(0, np.int64)
        unseen = self.gather(table.sample_counts == 0)
        return np.flatnonzero(unseen if self._bounds is None else unseen >= 0.5)

    def gather(self, column: NDArray[Any]) -> NDArray[Any]:
        """Return each candidate's value of a table column; for a batch, its examples' mean."""
        values = column if self._indices is None else column[self._indices]
        if self._bounds is None:
            return values
        return np.add.reduceat(values, self._bounds[:-1], dtype=np.float64) / np.diff(self._bounds)

    def build_batches(
        self, positions: Indices, weights: Floats | None, batch_size: int, rank_count: int
    ) -> IndexBatches:
        """Batch the candidates at `positions`. The ranks split a short last step evenly."""
        if self._bounds is None:
            remainder = len(positions) % (batch_size * rank_count)
            full_length = len(positions) - remainder
            bounds = np.arange(0, full_length + 1, batch_size)
            if remainder:
                short_bounds = full_length + remainder // rank_count * np.arange(1, rank_count + 1)
                bounds = np.append(bounds, short_bounds)
        else:
            sizes = np.diff(self._bounds)[positions]
            bounds = np.append(0, sizes.cumsum())
            positions = (self._bounds[positions] - bounds[:-1]).repeat(sizes) + np.arange(
                bounds[-1]
            )
            weights = None if weights is None else weights.repeat(sizes)
        order = positions if self._indices is None else self._indices[positions]
        return IndexBatches.from_bounds(
            order.astype(get_index_dtype(len(self._table))),
            bounds.astype(get_index_dtype(len(order))),
            weights,
        )

    def build_scoring_batches(self, batch_size: int, rank_count: int) -> IndexBatches:
        """Return full batches that cover each distinct candidate, equally many for each rank."""
        positions: Indices = np.arange(self.count)
        if self._indices is not None and self._bounds is None:
            positions = np.unique(self._indices, return_index=True)[1]
        padded_count = len(positions) + -len(positions) % (batch_size * rank_count)
        return self.build_batches(np.resize(positions, padded_count), None, batch_size, rank_count)


def _is_resampled(output: SamplerOutput, table: LossTable) -> bool:
    """A custom sampler counts as resampling if it repeats examples or has dropped seen ones."""
    if output.is_resampled is not None or output.indices is None:
        return bool(output.is_resampled)
    is_member = np.zeros(len(table), bool)
    is_member[output.indices] = True
    return bool(
        np.count_nonzero(is_member) < _MIN_OVERLAP * len(output.indices)
        or np.count_nonzero(table.sample_counts[is_member]) < _MIN_OVERLAP * table.seen_count
    )
