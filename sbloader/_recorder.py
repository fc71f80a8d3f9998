"""Turns a batch's losses into the weighted loss, and stores them."""

from typing import Any

import numpy as np

from sbloader._arrays import Array, Floats, Indices, copy_to_device_of
from sbloader._components import Components
from sbloader._rules import PoolRule
from sbloader._selection.pending_batches import (
    RETAINED_BATCH_COUNT,
    Match,
    PendingBatches,
    SelectedBatch,
)
from sbloader._selection.weight_check import WeightCheck
from sbloader._source import Layout, Source
from sbloader._validation import check_index_range

_MAX_PENDING_PLANNED_BATCHES = 1 << 16


class Recorder[Batch]:
    def __init__(
        self, source: Source[Batch], components: Components[Batch], has_started: bool
    ) -> None:
        self._source, self._components, self._has_started = source, components, has_started
        # A pool rule's batches each hold a rule state, and a stream may never end.
        is_online = (
            isinstance(components.rule, PoolRule) or source.get_layout().dataset_size is None
        )
        max_pending_count = RETAINED_BATCH_COUNT if is_online else _MAX_PENDING_PLANNED_BATCHES
        self._pending_batches = PendingBatches(max_pending_count)
        self._weight_check = WeightCheck()
        self._baseline_ratio = 1.0

    def check_last_epoch(self) -> None:
        """Raise, once, if the last epoch ignored its weights."""
        weight_check, self._weight_check = self._weight_check, WeightCheck()
        weight_check.check_epoch()

    def start_iterator(self, epoch: int, layout: Layout) -> None:
        self._has_started = True
        self._pending_batches.start_iterator(epoch)
        self._baseline_ratio = 1 / self._components.rule.keep
        batch_size = self._components.statistics.get_batch_size()
        if batch_size is not None and not layout.has_fixed_batches:
            self._baseline_ratio *= layout.batch_size / batch_size

    def register_batch(self, batch: SelectedBatch) -> None:
        self._pending_batches.register_batch(batch)

    def _match_indices(self, indices: Indices, include_recorded: bool = True) -> Match:
        if match := self._pending_batches.find_match(indices, include_recorded):
            return match
        if (dataset_size := self._source.get_layout().dataset_size) is not None:
            check_index_range("indices", indices, dataset_size)
            if not self._has_started:  # losses known before training, which overwrite nothing
                self._components.store.table.resize(dataset_size)
                return Match([], None, False)
        raise ValueError(
            f"The indices {np.array2string(indices, threshold=8)} are not those of a training "
            "batch that this loader emitted and that is still to be recorded. Pass the indices "
            "that came with the batch, and use losses.mean() for validation batches."
        )

    def record_losses(self, indices: Indices, losses: Array) -> tuple[Any, SelectedBatch | None]:
        """Return the weighted mean, and the latest emitted batch among `indices`."""
        match = self._match_indices(indices, include_recorded=False)
        if match.is_weighted and match.weights is not None:
            loss = (losses * copy_to_device_of(match.weights, losses)).mean()
            self._weight_check.watch_loss(losses, loss)
        else:
            loss = losses.mean()
        statistics = self._components.statistics
        statistics.add_count("examples_trained", len(indices))
        statistics.add_count("examples_baseline", len(indices) * self._baseline_ratio)
        self._components.store.add_losses(indices, losses, match.weights)
        return loss, self._pending_batches.mark_recorded(match) if match.entries else None

    def read_loss_weights(self, indices: Indices) -> Floats:
        """Return a copy of the weights, which the caller is then trusted to apply."""
        _, weights, is_weighted = self._match_indices(indices)
        self._weight_check.mark_weights_read()
        if weights is None or not is_weighted:
            return np.ones(len(indices), np.float32)
        return weights.copy()

    def has_unit_weights(self, indices: Indices) -> bool:
        _, weights, is_weighted = self._match_indices(indices)
        return weights is None or not is_weighted or bool((weights == 1).all())

    def get_metric_weights(self, indices: Indices) -> Floats | None:
        """Return the batch's sampling weights, normalized to a mean of 1; None if all are 1."""
        weights = self._match_indices(indices).weights
        return None if weights is None or not weights.any() else weights / weights.mean()
