"""Keeps a SelectiveLoader's state and position consistent with Lightning's training loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from warnings import warn

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning_utilities.core.apply_func import apply_to_collection

from sbloader.integrations._prepared import (
    check_distribution,
    collect_metrics,
    is_data_parallel_strategy,
)
from sbloader.integrations.lightning._overfit import OverfitLoader
from sbloader.integrations.lightning._resume import EPOCH_KEY, ResumePoint
from sbloader.torch import SelectiveLoader


class SelectionCallback(Callback):
    """Checkpoints and restores the training SelectiveLoader, and logs its `stats()` each epoch.

    In `training_step`, unpack `indices, batch = batch` and return
    `self.trainer.train_dataloader.record(indices, losses)`.
    """

    def __init__(self) -> None:
        self.loader: SelectiveLoader[Any] | None = None
        self._resume_point: ResumePoint | None = None
        self._state_before_tuning: dict[str, Any] | None = None
        self._last_fit_loader: SelectiveLoader[Any] | None = None
        self._is_tuning = False
        self._epoch, self._next_epoch = -1, 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        source = trainer.fit_loop._data_source
        is_continued = trainer.current_epoch > 0 and source.is_module()
        self._last_fit_loader = self.loader if is_continued else None
        self.loader = self._resume_point = self._state_before_tuning = None
        self._epoch, self._next_epoch = trainer.current_epoch - 1, trainer.current_epoch
        self._is_tuning = any(
            isinstance(callback, BatchSizeFinder | LearningRateFinder)
            for callback in vars(trainer)["callbacks"]
        )
        # No hook runs between train_dataloader() and Lightning's reading of the loader's length
        # and first batch, both of which depend on the restored state.
        request = partial(type(source).dataloader, source)
        vars(source)["dataloader"] = partial(self._prepare_loaders, trainer, request)
        trainer.fit_loop._combined_loader = None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer.fit_loop._data_source).pop("dataloader", None)

    def _prepare_loaders(self, trainer: Trainer, request: Callable[[], Any]) -> Any:
        loaders = request()
        if vars(trainer)["overfit_batches"]:
            loaders = _map_selective_loaders(loaders, OverfitLoader)
        previous, loader = self.loader, _find_selective_loader(loaders)
        check_distribution(loader, is_data_parallel_strategy(trainer.strategy))
        loader.yields_numpy_indices = loader.syncs_before_saving = True
        self.loader = loader
        if self._resume_point is not None:
            _restore_loader(trainer, loader, self._resume_point)
        elif previous is None:
            last, self._last_fit_loader = self._last_fit_loader, None
            if last is not None and last is not loader and last.rule == loader.rule:
                _transfer_state(last, loader)
            loader.end_epoch()
            loader.set_epoch(self._next_epoch)
        elif loader is not previous and self in vars(trainer)["callbacks"]:  # not a tuner's trial
            _transfer_state(previous, loader)
        if self._is_tuning and previous is None:
            self._state_before_tuning = loader.state_dict()
        return loaders

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[EPOCH_KEY] = self._epoch  # Lightning saves the loader's state itself

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        point = ResumePoint.from_checkpoint(checkpoint, trainer.max_steps != -1)
        # A tuner restores a checkpoint that it saved before there was a loader.
        state = point.loader_state or self._state_before_tuning
        self._resume_point, self._next_epoch = replace(point, loader_state=state), point.epoch
        self._epoch = checkpoint.get(EPOCH_KEY, point.epoch - 1)
        if self.loader is not None:  # request it again, so that Lightning reads its length again
            trainer.fit_loop._combined_loader = None
            trainer.fit_loop.setup_data()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.loader is not None
        self._resume_point, self._epoch = None, self._next_epoch
        if not vars(trainer)["fast_dev_run"]:
            self.loader.check_run_length(_count_epochs(trainer, self.loader))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.loader is not None
        self._resume_point = self._state_before_tuning = None
        if not trainer.fit_loop.restarting:
            self.loader.end_epoch()
        self._epoch = self._next_epoch
        self.loader.set_epoch(self._epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.loader is not None
        self.loader.end_epoch()
        self._next_epoch = self._epoch + 1
        metrics = collect_metrics(self.loader, self._epoch)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        if trainer.fit_loop._skip_backward:
            # StochasticWeightAveraging's last epoch runs no backward passes. Reloading the state
            # keeps the next iterator from raising because the recorded losses went unused.
            self.loader.load_state_dict(self.loader.state_dict())


def _map_selective_loaders(loaders: Any, function: Callable[[SelectiveLoader[Any]], Any]) -> Any:
    if not hasattr(loaders, "flattened"):
        return apply_to_collection(loaders, SelectiveLoader, function)
    loaders.flattened = _map_selective_loaders(loaders.flattened, function)  # a CombinedLoader
    return loaders


def _find_selective_loader(loaders: object) -> SelectiveLoader[Any]:
    found: list[SelectiveLoader[Any]] = []
    apply_to_collection(getattr(loaders, "flattened", loaders), SelectiveLoader, found.append)
    if len(found) != 1:
        raise ValueError(
            f"SelectionCallback needs one SelectiveLoader among the training loaders, and found "
            f"{len(found)}. Return SelectiveLoader(loader) from train_dataloader()."
        )
    return found[0]


def _restore_loader(trainer: Trainer, loader: SelectiveLoader[Any], point: ResumePoint) -> None:
    if (state := point.loader_state) is not None:
        is_reloading = vars(trainer)["reload_dataloaders_every_n_epochs"] > 0
        if is_reloading and state["dataset_size"] != loader.dataset_size:
            _warn_of_new_dataset()
        else:
            loader.load_state_dict(state)
    step, step_count = point.step, loader.step_count
    if step_count and step > step_count:  # a CombinedLoader restarts its shorter loaders
        step %= step_count
    loader.seek(step, point.epoch)


def _transfer_state(previous: SelectiveLoader[Any], loader: SelectiveLoader[Any]) -> None:
    """Continue in a reloaded loader, if the stored losses are known to belong to its indices."""
    are_streams = previous.dataset_size is None and loader.dataset_size is None
    datasets = [getattr(owner, "dataset", owner) for owner in (previous, loader)]
    if are_streams or datasets[0] is datasets[1]:
        loader.load_state_dict(previous.state_dict())
    else:
        _warn_of_new_dataset()


def _warn_of_new_dataset() -> None:
    warn(
        "train_dataloader() returned a SelectiveLoader over another dataset object, so selection "
        "starts again without stored losses. If the examples are the same, build the dataset "
        "once, in setup().",
        stacklevel=2,
    )


def _count_epochs(trainer: Trainer, loader: SelectiveLoader[Any]) -> float:
    """Return the run's length, by `max_epochs` and `max_steps`."""
    epochs = float("inf") if trainer.max_epochs in (None, -1) else float(trainer.max_epochs or 0)
    if trainer.max_steps != -1 and (step_count := loader.step_count):
        return min(epochs, trainer.max_steps * trainer.accumulate_grad_batches / step_count)
    return epochs
