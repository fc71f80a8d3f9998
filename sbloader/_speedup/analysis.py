"""From the times and errors of whole runs to a speed-up with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sbloader._arrays import Floats

_RESAMPLE_COUNT = 1000
CONFIDENCE = 0.9

type Bound = Literal["", "at least", "at most"]


@dataclass(frozen=True)
class Runs:
    """One method at one length: a wall time and an error for each seed."""

    epochs: float
    seconds: Floats
    errors: Floats

    @property
    def mean_seconds(self) -> float:
        return float(self.seconds.mean())

    @property
    def mean_error(self) -> float:
        return float(self.errors.mean())

    @property
    def error_spread(self) -> float:
        """The standard deviation over seeds."""
        return float(self.errors.std(ddof=1)) if len(self.errors) > 1 else 0.0


class Speedup(NamedTuple):
    ratio: float
    bound: Bound = ""
    """Set if the error lies outside the baseline's range, so that the ratio is only a bound."""

    def __str__(self) -> str:
        return f"{self.bound} {self.ratio:.2f}x".strip()


def interpolate_speedup(
    baseline_points: Sequence[tuple[float, float]], seconds: float, error: float
) -> Speedup:
    """Return the time at which the baseline first reaches `error`, divided by `seconds`.

    The points are (seconds, error), shortest run first. The error is interpolated linearly in log
    time and never extrapolated: below the baseline's best, the time is that of its best run.
    """
    previous_seconds, previous_error = baseline_points[0]
    if not error <= previous_error:
        return Speedup(previous_seconds / seconds, "at most")
    for point_seconds, point_error in baseline_points:
        if point_error <= error:
            decrease = previous_error - point_error
            fraction = (previous_error - error) / decrease if decrease else 0
            return Speedup(
                previous_seconds * (point_seconds / previous_seconds) ** fraction / seconds
            )
        previous_seconds, previous_error = point_seconds, point_error
    return Speedup(min(baseline_points, key=lambda point: point[1])[0] / seconds, "at least")


def compute_speedup(baseline: Sequence[Runs], runs: Runs) -> Speedup:
    points = [(each.mean_seconds, each.mean_error) for each in baseline]
    return interpolate_speedup(points, runs.mean_seconds, runs.mean_error)


def estimate_interval(baseline: Sequence[Runs], runs: Runs) -> tuple[Speedup, Speedup] | None:
    """Return the 90% interval of the speed-up, or None with one seed.

    Each mean is redrawn from Student's t distribution, with its standard error. Resampling three
    seeds would understate the spread.
    """
    rng, draws = np.random.default_rng(0), []
    for each in (*baseline, runs):
        seed_count = len(each.errors)
        if seed_count < 2:
            return None
        values = np.stack([np.log(each.seconds), each.errors], axis=1)
        noise = rng.standard_t(seed_count - 1, (_RESAMPLE_COUNT, 2))
        means = values.mean(0) + noise * values.std(0, ddof=1) / np.sqrt(seed_count)
        draws.append(list(zip(np.exp(means[:, 0]).tolist(), means[:, 1].tolist(), strict=True)))
    speedups = sorted(
        interpolate_speedup(points, *own) for *points, own in zip(*draws, strict=True)
    )
    tail_count = round(_RESAMPLE_COUNT * (1 - CONFIDENCE) / 2)
    return speedups[tail_count], speedups[-1 - tail_count]
