"""Removes the bias of selection from the metrics that the Trainer logs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from sbloader.integrations.transformers._batches import PendingBatch

# The keys that TRL logs, and the per-token outputs of its model that they average.
_TOKEN_METRICS = {"mean_token_accuracy": "is_top1", "entropy": "entropy"}


class _BatchLosses(NamedTuple):
    losses: Tensor
    divisors: Tensor | None
    loss_weights: Tensor | None
    metric_weights: Tensor | None


class LossCorrection:
    """Corrects the logged loss of one optimizer step.

    Some rules do not weight the loss. And a weighted loss is still divided by the selected
    examples' tokens or class weights, which are more than a uniform batch's if selection prefers
    long examples or a rare class.
    """

    def __init__(self) -> None:
        self._batches: list[_BatchLosses] = []
        self._reported_losses: list[Tensor] = []

    def add_batch(self, batch: PendingBatch, losses: Tensor, divisors: Tensor | None) -> None:
        self._batches.append(_BatchLosses(losses, divisors, batch.weights, batch.metric_weights))

    def correct_loss(self, loss: Tensor, is_last_batch: bool) -> Tensor:
        """Return the value to log for a batch. The step's last batch carries the correction."""
        self._reported_losses.append(loss)
        if not is_last_batch:
            return loss
        batches, self._batches = self._batches, []
        reported_losses, self._reported_losses = self._reported_losses, []
        if all(batch.metric_weights is None for batch in batches):
            return loss
        tables = [_stack_columns(batch, loss.device) for batch in batches]
        losses, divisors, loss_weights, metric_weights = torch.cat(tables, dim=1)
        sums = losses * divisors
        ratio = (metric_weights * sums).sum() / (loss_weights * sums).sum()
        ratio *= divisors.mean() * metric_weights.sum() / (metric_weights * divisors).sum()
        return loss + (ratio.nan_to_num(1, 1, 1) - 1) * torch.stack(reported_losses).sum()


def _stack_columns(batch: _BatchLosses, device: torch.device) -> Tensor:
    ones = torch.ones(len(batch.losses), device=device)
    return torch.stack([ones if column is None else column.to(ones) for column in batch])


class TokenMetrics:
    """TRL's token accuracy and entropy, with each example counted by its weight."""

    def __init__(self) -> None:
        self._outputs: list[Tensor] = []
        # Weighted batches, weighted tokens, then the weighted sum of each metric.
        self._totals: Tensor | None = None

    def capture_outputs(self, module: object, args: object, outputs: object) -> None:
        """A forward hook that keeps the per-token outputs for `add_batch`."""
        keys = ("label_mask", *_TOKEN_METRICS.values())
        if isinstance(outputs, Mapping) and all(key in outputs for key in keys):
            self._outputs = [outputs[key].detach() for key in keys]

    def add_batch(self, batch: PendingBatch) -> None:
        layout, weights = batch.layout, batch.metric_weights
        outputs, self._outputs = self._outputs, []
        sums = [item for item in map(layout.sum_by_example, outputs) if item is not None]
        if not sums:
            return
        table = torch.stack(sums)
        totals = (table if weights is None else table * weights.to(table.device)).sum(1)
        totals = torch.cat([totals.new_full((1,), weights is not None), totals])
        self._totals = totals if self._totals is None else self._totals + totals

    def pop_means(self, accelerator: Accelerator) -> dict[str, float]:
        """Return the means since the last call, over all ranks; nothing if all weights were 1."""
        totals, self._totals = self._totals, None
        if totals is None:
            return {}
        weighted_batches, tokens, *sums = accelerator.reduce(totals.to(accelerator.device)).tolist()
        if not weighted_batches or not tokens:
            return {}
        return {key: total / tokens for key, total in zip(_TOKEN_METRICS, sums, strict=True)}
