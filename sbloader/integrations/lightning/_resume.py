"""Reads from a Lightning checkpoint where the training loop is going to resume."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sbloader import is_state

EPOCH_KEY = "sbloader_epoch"
"""The last epoch that was started. Lightning counts one that `max_steps` interrupts twice."""


@dataclass(frozen=True)
class ResumePoint:
    loader_state: dict[str, Any] | None
    epoch: int
    step: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], has_max_steps: bool) -> Self:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if loop is None:
            return cls(None, 0, 0)
        state = next(filter(is_state, loop["state_dict"].get("combined_loader", [])), None)
        epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
        last_epoch, batches = checkpoint.get(EPOCH_KEY, epochs["started"] - 1), progress["current"]
        # With max_steps, Lightning keeps its batch count even after on_train_epoch_end.
        keeps_batch_count = has_max_steps or epochs["started"] != epochs["processed"]
        has_batches = epochs["ready"] == epochs["started"] and batches["ready"] > 0
        is_at_last_batch_end = (
            progress["is_last_batch"] and batches["processed"] > batches["completed"]
        )
        if keeps_batch_count and has_batches and not is_at_last_batch_end:
            return cls(state, last_epoch, batches["processed"])
        return cls(state, last_epoch + 1, 0)
