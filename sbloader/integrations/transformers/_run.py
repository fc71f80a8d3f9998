"""The state of one call of `Trainer.train`."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sbloader.integrations.transformers._batches import TrainBatches
from sbloader.integrations.transformers._logs import LossCorrection, TokenMetrics
from sbloader.integrations.transformers._tracing import Weighting


class TrainingRun:
    """The live loader, and what is accumulated for the logs."""

    def __init__(
        self, batches: TrainBatches, accelerator: Accelerator, mean_label_count: float | None
    ) -> None:
        self.batches = batches
        self.mean_label_count = mean_label_count
        """Labelled tokens per example of the dataset, if batches are grouped by length."""
        self.loss_correction = LossCorrection()
        self.token_metrics = TokenMetrics()
        self._accelerator = accelerator
        self._example_count = 0

    def get_weighting(self, label_counts: Tensor | None) -> Weighting:
        """Return the weights of the current batch, whose examples have `label_counts` labels."""
        weights = self.batches.pending[0].weights
        if self.mean_label_count is None or label_counts is None:
            return Weighting(weights)
        # A mean over a batch of short sequences would give each of their tokens more weight.
        return Weighting(weights, label_counts.mean() / self.mean_label_count)

    def record_batch(self, losses: Tensor, divisors: Tensor | None) -> None:
        """Record the first losses of the current batch: a step may compute its loss again."""
        batch = self.batches.pending[0]
        if batch.is_recorded:
            return
        batch.is_recorded = True
        self.batches.loader.record(batch.indices, losses)
        self._example_count += len(batch.indices)
        self.token_metrics.add_batch(batch)
        has_own_divisor = self.mean_label_count is None
        self.loss_correction.add_batch(batch, losses, divisors if has_own_divisor else None)

    def finish_batch(self) -> None:
        if not self.batches.pending.popleft().is_recorded:
            raise ValueError(
                "training_step did not call self.compute_loss with the model in training mode, so "
                "its loss was neither weighted nor recorded. Call self.compute_loss(model, "
                "inputs), and put a custom loss in compute_loss or compute_example_losses."
            )

    def add_selection_logs(self, logs: dict[str, float]) -> None:
        """Add to the logs of a training step or of the whole run. Collective."""
        if "train_runtime" in logs:
            self.batches.loader.sync()
            count = torch.tensor(self._example_count, device=self._accelerator.device)
            rate = self._accelerator.reduce(count).item() / max(logs["train_runtime"], 1e-4)
            logs["train_samples_per_second"] = round(rate, 3)
        logs |= {f"selection/{key}": value for key, value in self.batches.loader.stats().items()}

    def correct_token_metrics(self, logs: dict[str, float], history: dict[str, float]) -> None:
        means = self.token_metrics.pop_means(self._accelerator)
        for entry in (logs, history):
            entry.update({key: value for key, value in means.items() if key in entry})


class RunCallback(TrainerCallback):
    """Passes the Trainer's events to the current run. It must precede the logging callbacks."""

    def __init__(self, get_run: Callable[[], TrainingRun | None]) -> None:
        self._get_run = get_run

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        if run := self._get_run():
            run.finish_batch()

    on_pre_optimizer_step = on_substep_end

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if run := self._get_run():
            run.batches.pending.clear()  # a callback may end the epoch between two batches

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # SFTTrainer.log adds its metrics after the mixin's log has run.
        if (run := self._get_run()) and is_training_log(kwargs["logs"]):
            run.correct_token_metrics(kwargs["logs"], state.log_history[-1])


def is_training_log(logs: dict[str, float]) -> bool:
    return ("loss" in logs and "learning_rate" in logs) or "total_flos" in logs
