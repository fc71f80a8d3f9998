"""The batches that all ranks load in one epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from sbloader._checkpoint import read_array, read_field
from sbloader._source import IndexBatches


@dataclass(frozen=True)
class Plan:
    batches: IndexBatches
    """Rank r of n loads batches r, r + n, and so on. The weights undo the selection's bias."""
    is_weighted: bool
    """Whether the weights multiply the loss. If not, they only correct the statistics."""
    step_count: int
    unfiltered_step_count: int
    """The leading steps that load one batch. Each later step loads a pool."""
    has_selected: bool
    """Whether the first pass over the data ended in this epoch or an earlier one."""

    def count_loads_before(self, step: int, rank_count: int) -> int:
        """Return the number of batches that one rank loads before `step`."""
        unfiltered = self.unfiltered_step_count
        if step <= unfiltered:
            return step
        pooled_load_count = len(self.batches) // rank_count - unfiltered
        return unfiltered + pooled_load_count * (step - unfiltered) // (
            self.step_count - unfiltered
        )

    def get_rank_batches(self, rank: int, rank_count: int, first_step: int = 0) -> IndexBatches:
        first_load = self.count_loads_before(first_step, rank_count)
        return self.batches[first_load * rank_count + rank :: rank_count]

    def state_dict(self) -> dict[str, object]:
        return {
            "order": self.batches.order,
            "bounds": self.batches.bounds,
            "weights": self.batches.weights,
            "is_weighted": self.is_weighted,
            "steps": self.step_count,
            "unfiltered": self.unfiltered_step_count,
            "has_selected": self.has_selected,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, object], dataset_size: int) -> Self:
        order, bounds = read_array(state, "order", "iu"), read_array(state, "bounds", "iu")
        weights = (
            None if state["weights"] is None else read_array(state, "weights", "f", len(order))
        )
        are_bounds_valid = bounds[-1] == len(order) and (np.diff(bounds.astype(np.int64)) > 0).all()
        if not are_bounds_valid or order.min() < 0 or order.max() >= dataset_size:
            raise TypeError("the plan's indices or bounds are out of range")
        return cls(
            IndexBatches.from_bounds(order, bounds, weights),
            read_field(state, "is_weighted", bool),
            read_field(state, "steps", int),
            read_field(state, "unfiltered", int),
            read_field(state, "has_selected", bool),
        )
