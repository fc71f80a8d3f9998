"""Wall time that a change in the machine's speed does not distort.

On a shared machine the same step can take twice as long a minute later. So a run is paused
periodically to time one reference step, and each interval is counted in such steps.
"""

from collections.abc import Callable
from time import perf_counter

_STEPS_PER_INTERVAL = 30


class Clock:
    """The reference step's own time is excluded. Without one, a step counts as one second."""

    def __init__(self, reference_step: Callable[[], object] | None) -> None:
        self._reference_step = reference_step
        self.seconds = self.reference_steps = 0.0
        self.start_interval()

    def start_interval(self) -> None:
        self._start_time, self._step_count = perf_counter(), 0

    def count_step(self, *_: object) -> None:
        """Call after each training step."""
        self._step_count += 1
        if self._step_count == _STEPS_PER_INTERVAL:
            self.end_interval()

    def end_interval(self) -> None:
        end_time, reference_seconds = perf_counter(), 1.0
        if self._reference_step is not None:
            self._reference_step()
            reference_seconds = perf_counter() - end_time
        self.reference_steps += (end_time - self._start_time) / reference_seconds
        self.seconds += end_time - self._start_time
        self.start_interval()
