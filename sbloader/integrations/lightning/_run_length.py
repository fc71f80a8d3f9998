"""The epochs of a fit, for the callbacks whose schedule must end with the run."""

from lightning.pytorch import Trainer


def get_epoch_count(trainer: Trainer, callback_name: str) -> int:
    """Call in `setup`: StochasticWeightAveraging adds an epoch to `max_epochs` after that."""
    epoch_count = trainer.max_epochs or 0
    if not vars(trainer)["fast_dev_run"] and (trainer.max_steps != -1 or epoch_count < 1):
        raise ValueError(
            f"{callback_name} must know the last epoch, to complete its schedule. Give the Trainer "
            "max_epochs, and no max_steps."
        )
    return epoch_count


def get_scheduled_epoch(trainer: Trainer, epoch_count: int) -> int:
    """StochasticWeightAveraging's added epoch, which only updates BatchNorm, counts as the last."""
    return min(trainer.current_epoch, epoch_count - 1)
