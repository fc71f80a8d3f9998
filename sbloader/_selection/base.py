"""The interface between the Selector and a way of producing batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any

from sbloader._arrays import Indices
from sbloader._checkpoint import read_field
from sbloader._distributed import ProcessGroup
from sbloader._epoch import Epoch
from sbloader._selection.pending_batches import SelectedBatch


class Selection[Batch](ABC):
    """Owns the epoch's plan, if there is one, and the rule's state."""

    def __init__(self) -> None:
        self._rule_state: Any = None
        self._rule_states_by_rank: list[Any] = []

    @abstractmethod
    def start_epoch(self, epoch: Epoch) -> None:
        """Prepare a new epoch. Collective."""

    @abstractmethod
    def iterate_batches(
        self, epoch: Epoch, first_step: int
    ) -> Generator[tuple[SelectedBatch, Batch], None, None]: ...

    def can_resume(self) -> bool:
        """Return whether the rest of the current epoch is still valid for the user's sampler."""
        return True

    def compute_length_ratio(self, indices: Indices) -> float:
        """Return a batch's mean length over the epoch's; 1 unless batches are grouped by length."""
        return 1.0

    def mark_consumed(self, batch: SelectedBatch) -> None:  # noqa: B027
        """Advance the rule's state to the one that follows `batch`."""

    def mark_unrecorded_epoch(self) -> None:  # noqa: B027
        """Count the examples of an epoch that was iterated without `record`."""

    def get_rule_state(self) -> Any:
        return self._rule_state

    def set_rule_states_by_rank(self, states: list[Any]) -> None:
        """Retain the states of all ranks that share the table, for `state_dict`."""
        self._rule_states_by_rank = states

    def state_dict(self) -> dict[str, object]:
        has_several = len(self._rule_states_by_rank) > 1
        states = self._rule_states_by_rank if has_several else [self._rule_state]
        return {"plan": [None], "refreshed": None, "rule_states": states}

    def load_state_dict(self, state: Mapping[str, Any], group: ProcessGroup) -> None:
        states: list[Any] = read_field(state, "rule_states", list)
        self._rule_state = states[group.rank % len(states)]
        self._rule_states_by_rank = states if group.size > 1 else []
