"""Runs a DepthScheduler over a LightningModule."""

from typing import Any
from warnings import warn

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging

from sbloader.integrations.lightning._run_length import get_epoch_count, get_scheduled_epoch
from sbloader.torch import DepthScheduler, unwrap_model


class DepthCallback(Callback):
    """Runs a DepthScheduler over the LightningModule for the trainer's `max_epochs`.

    `skip` and the options are DepthScheduler's; names start at the LightningModule.
    """

    def __init__(self, skip: Any, **options: Any) -> None:
        self._skip, self._options, self._epoch_count = skip, options, 0
        self.scheduler: DepthScheduler | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._epoch_count = get_epoch_count(trainer, "DepthCallback")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert trainer.model is not None
        unwrap_model(trainer.model)  # raises for a DDP that would wait for the skipped blocks
        self.scheduler = DepthScheduler(
            pl_module, self._skip, epochs=self._epoch_count, **self._options
        )
        _check_weight_averaging(trainer, self.scheduler)
        self._set_epoch(trainer)  # a resumed run may begin with validation

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        # Not in on_train_epoch_start, which Lightning omits after some checkpoints.
        self._set_epoch(trainer)

    def _set_epoch(self, trainer: Trainer) -> None:
        assert self.scheduler is not None
        self.scheduler.set_epoch(get_scheduled_epoch(trainer, self._epoch_count))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.scheduler is not None
        self.scheduler.detach()

    def on_exception(self, trainer: Trainer, *args: Any) -> None:
        if self.scheduler is not None:
            self.scheduler.detach()


def _check_weight_averaging(trainer: Trainer, scheduler: DepthScheduler) -> None:
    first_epoch = scheduler.phases.index("corrector")
    for callback in vars(trainer)["callbacks"]:
        # The first average is taken at the start of epoch `swa_start`.
        if isinstance(callback, StochasticWeightAveraging) and (
            first_epoch > 0 and callback.swa_start <= first_epoch
        ):
            warn(
                "StochasticWeightAveraging starts before the skipped blocks have been trained, so "
                f"it averages their initial weights. Pass swa_epoch_start={first_epoch + 2} or "
                "more, or lower DepthCallback's share.",
                stacklevel=2,
            )
