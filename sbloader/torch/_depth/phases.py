"""Which epochs train the shallow predictor, and which the deep corrector."""

from typing import Literal, get_args

from sbloader._validation import check_integer

Phase = Literal["predictor", "corrector"]
Schedule = Literal["alternate", "shallow_first"]


def build_phases(epochs: int, schedule: Schedule, share: float) -> tuple[Phase, ...]:
    """Return each epoch's phase: `floor(share * epochs)` predictor epochs, never the last one."""
    epochs = check_integer("epochs", epochs, 1)
    if schedule not in get_args(Schedule):
        raise ValueError(f"schedule must be one of {get_args(Schedule)}, got {schedule!r}.")
    if not 0 <= share < 1:
        raise ValueError(
            f"share must be in [0, 1), got {share!r}. It is the fraction of predictor epochs."
        )
    predictor_count = min(int(share * epochs + 1e-9), epochs - 1)
    if schedule == "shallow_first":
        return tuple(
            "predictor" if epoch < predictor_count else "corrector" for epoch in range(epochs)
        )
    # Space the corrector's epochs evenly, counting backwards from the last.
    corrector_count = epochs - predictor_count
    return tuple(
        "corrector" if remaining_count * corrector_count % epochs < corrector_count else "predictor"
        for remaining_count in reversed(range(epochs))
    )
