"""Runs a ResolutionScheduler on the input of a LightningModule's submodule."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.hooks import RemovableHandle

from sbloader.integrations.lightning._run_length import get_epoch_count, get_scheduled_epoch
from sbloader.torch import ResolutionScheduler


class ResolutionCallback(Callback):
    """Resizes the first argument of the submodule named `module`, during training steps only.

    The options are ResolutionScheduler's; its `epochs` is the trainer's `max_epochs`.
    """

    def __init__(self, module: str, **options: Any) -> None:
        self._module_name, self._options = module, options
        self._hook: RemovableHandle | None = None
        self._was_called = False
        self.scheduler: ResolutionScheduler | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            epochs = get_epoch_count(trainer, "ResolutionCallback")
            self.scheduler = ResolutionScheduler(epochs=epochs, **self._options)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any
    ) -> None:
        scheduler = self.scheduler
        assert scheduler is not None
        scheduler.set_epoch(get_scheduled_epoch(trainer, len(scheduler.scales)))

        def resize_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            self._was_called |= bool(inputs)
            return (scheduler.resize_images(inputs[0]), *inputs[1:]) if inputs else None

        self._remove_hook()
        self._hook = pl_module.get_submodule(self._module_name).register_forward_pre_hook(
            resize_input
        )

    def on_before_backward(self, *args: Any) -> None:
        if not self._was_called:
            raise ValueError(
                f"training_step did not call the submodule {self._module_name!r} with a positional "
                "argument. Give ResolutionCallback the name of the one that receives the images."
            )

    def on_train_batch_end(self, *args: Any) -> None:
        self._remove_hook()

    def on_exception(self, *args: Any) -> None:
        self._remove_hook()

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None
