"""The position in a run, and the immutable description of one epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from types import NoneType
from typing import Self

import numpy as np

from sbloader._checkpoint import read_field
from sbloader._distributed import ShardOptions
from sbloader._source import Layout


class RandomStream(IntEnum):
    PLANNING = 0
    LOADING = 1
    SCORING = 2
    SELECTING = 3


@dataclass(frozen=True)
class Epoch:
    index: int
    label: int
    """The number that the user's sampler was given."""
    seed: int
    step_count: int | None
    layout: Layout
    shards: ShardOptions

    def create_rng(self, stream: RandomStream, *key: int) -> np.random.Generator:
        entropy = self.seed if self.label == self.index else [self.seed, self.label % 2**32]
        spawn_key = int(stream), self.index, *key
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=spawn_key))

    def derive_seed(self, stream: RandomStream, *key: int) -> int:
        return int(self.create_rng(stream, *key).integers(2**62))


@dataclass
class Cursor:
    """How far the current epoch has progressed. Only the Selector changes it."""

    epoch: int = -1
    label: int = -1
    """The last argument of `set_epoch`, incremented for each epoch that started without one."""
    step: int = 0
    """The step after the last recorded one."""
    step_count: int | None = None
    step_limit: int | None = None
    """The step at which the loop left the previous epoch, if it left early."""
    rank_count: int | None = None
    loader_batch_size: int | None = None
    is_finished: bool = True
    """Whether the next iterator starts a new epoch, here and in a restored loader."""
    has_records: bool = False
    """Whether anything was recorded since the epoch started or was restored. If so, the next
    iterator starts a new epoch here, but a restored loader resumes this one."""
    is_exhausted: bool = False
    """Whether every batch was emitted, under a rule that needs no records."""

    @property
    def next_epoch(self) -> int:
        return self.epoch + (self.is_finished or self.has_records or self.is_exhausted)

    def finish_if_started(self) -> None:
        self.is_finished |= self.step > 0

    def reopen(self) -> None:
        """Make the next iterator continue this epoch."""
        self.is_finished = self.has_records = self.is_exhausted = False

    def matches(self, epoch: Epoch) -> bool:
        """Return whether `step` means the same in `epoch` as when it was counted."""
        if self.rank_count is None:  # a stream's state of format version 1
            return True
        return (
            (self.rank_count, self.loader_batch_size)
            == (epoch.shards.data_parallel_group.size, epoch.layout.batch_size)
        ) and epoch.step_count in (None, self.step_count)

    def state_dict(self) -> dict[str, object]:
        return {
            "epoch": self.epoch,
            "label": self.label,
            "position": self.step,
            "steps": self.step_count,
            "step_limit": self.step_limit,
            "ranks": self.rank_count,
            "batch_size": self.loader_batch_size,
            "finished": self.is_finished,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, object]) -> Self:
        return cls(
            epoch=read_field(state, "epoch", int),
            label=read_field(state, "label", int),
            step=read_field(state, "position", int),
            step_count=read_field(state, "steps", (int, NoneType)),
            step_limit=read_field(state, "step_limit", (int, NoneType)),
            rank_count=read_field(state, "ranks", (int, NoneType)),
            loader_batch_size=read_field(state, "batch_size", (int, NoneType)),
            is_finished=read_field(state, "finished", bool),
        )
