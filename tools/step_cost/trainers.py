"""Lightning's trainer. Each round is a new run, timed between its steps."""

from functools import partial
from time import perf_counter
from typing import Any

import lightning
import numpy as np
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch import Tensor, nn, optim

from examples.training import build_optimizer
from sbloader import SelectiveLoader
from sbloader.integrations.lightning import SelectionCallback
from tools.step_cost.loops import (
    SETTINGS,
    TimerPairs,
    build_baseline_loader,
    build_model,
    compute_loss,
    wrap_without_selection,
)

_STEPS = 45


def _compute_step_seconds(timestamps: list[float]) -> float:
    return float(np.diff(timestamps[4:]).mean())  # excludes the warm-up steps


class _Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Tensor:
        return compute_loss(self.trainer.train_dataloader, self.model, batch)

    def configure_optimizers(self) -> optim.Optimizer:
        return build_optimizer(self.model, SETTINGS)


def build_lightning_timers(size: int) -> TimerPairs:
    baseline_loader, model = build_baseline_loader(size), build_model()

    def time_steps(wrap: Any) -> float:
        timestamps: list[float] = []

        def record_timestamp(trainer: Any, *_: Any) -> None:
            timestamps.append(perf_counter())
            trainer.should_stop = len(timestamps) == _STEPS

        loader = wrap(baseline_loader)
        callbacks: list[Callback] = [LambdaCallback(on_train_batch_end=record_timestamp)]
        if isinstance(loader, SelectiveLoader):
            callbacks.append(SelectionCallback())
        lightning.Trainer(
            accelerator="cpu",
            callbacks=callbacks,
            max_epochs=_STEPS,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(_Classifier(model), loader)
        return _compute_step_seconds(timestamps)

    yield partial(time_steps, lambda loader: loader), partial(time_steps, wrap_without_selection)
