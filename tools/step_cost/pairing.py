"""Times two implementations in alternating rounds, so that noise affects both equally."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
from scipy.stats import bootstrap

Timer = Callable[[], float]
"""Runs several steps and returns the mean seconds per step."""

HEADER = ["framework", "examples", "baseline ms per step", "ratio to baseline", "standard error"]


def build_loop_timer(
    batches: Iterable[Any],
    step: Callable[[Any], Any],
    steps: int = 10,
    finish: Callable[[], None] = lambda: None,
) -> Timer:
    """Runs epoch after epoch, so a small dataset's timings include its planning."""

    def repeat_batches() -> Iterator[Any]:
        while True:
            yield from batches

    stream = repeat_batches()

    def time_steps() -> float:
        start = perf_counter()
        for batch in islice(stream, steps):
            step(batch)
        finish()
        return (perf_counter() - start) / steps

    return time_steps


def _compute_ratio(baseline_times: np.ndarray, selective_times: np.ndarray) -> float:
    return float(selective_times.mean() / baseline_times.mean())


def compare_timers(
    name: str, size: int, baseline: Timer, selective: Timer, rounds: int
) -> list[str]:
    """The ratio of total times, with its standard error from resampling the rounds."""
    baseline(), selective()
    times = np.array(
        [
            (baseline(), selective()) if n % 2 else (selective(), baseline())[::-1]
            for n in range(rounds)
        ]
    )
    baseline_mean, selective_mean = times.mean(0)
    error = bootstrap(
        tuple(times.T), _compute_ratio, n_resamples=200, paired=True, method="basic", rng=0
    ).standard_error
    return [
        name,
        f"{size:,}",
        f"{1e3 * baseline_mean:.2f}",
        f"{selective_mean / baseline_mean:.3f}",
        f"{error:.3f}",
    ]
