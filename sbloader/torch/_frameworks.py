"""What a SelectiveLoader does by itself inside Lightning or accelerate. Imports neither."""

import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from warnings import warn


def check_lightning_caller(is_state_lost: bool) -> None:
    """Warn, or raise if `is_state_lost`, when the caller is Lightning's training loop.

    That loop gives a loader no reference to the Trainer, so only the call stack shows it.
    """
    module_names = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    if {"lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"}.isdisjoint(
        module_names
    ):
        return
    message = (
        "Lightning loses a SelectiveLoader's state when it resumes, tunes or reloads. Pass "
        "callbacks=[SelectionCallback()], from sbloader.integrations.lightning, to the Trainer."
    )
    if is_state_lost:
        raise RuntimeError(message)
    warn(message, stacklevel=3)


def signal_last_batch[T](
    batches: Iterator[T], count_remaining: Callable[[], int] | None
) -> Iterator[T]:
    """Make `accelerator.accumulate` step on an epoch's last batch, as with a prepared loader.

    `count_remaining` is called once the first batch is loaded, and includes it. Without it, one
    batch is read ahead.
    """
    accelerate = sys.modules.get("accelerate.data_loader")
    if accelerate is None or accelerate.GradientState().num_steps == 1:
        yield from batches
        return
    signal = accelerate.DataLoaderStateMixin()
    signal.gradient_state = accelerate.GradientState()
    signal.begin()
    try:
        if count_remaining is None:
            batch = next(batches, None)
            while batch is not None:
                following = next(batches, None)
                signal.end_of_dataloader = following is None
                yield batch
                batch = following
        else:
            count = 0
            for number, batch in enumerate(batches, 1):
                count = count or count_remaining()
                signal.end_of_dataloader = number == count
                yield batch
    finally:
        signal.end()
