"""The training jobs of a preset, and the keys that identify their results."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from examples.settings import Settings
from tools.benchmark.presets import (
    BASELINE,
    SHARED_SCHEDULE_METHODS,
    Method,
    Preset,
    SharedSchedule,
    Workload,
)

type Row = dict[str, Any]

_ROOT = Path(__file__).parents[2]
_TRAINING_MODULES = ("batches", "selection", "synthetic", "task", "tasks", "training", "*_models")
_TRAINING_CODE = (
    *(f"examples/{name}.py" for name in _TRAINING_MODULES),
    "tools/benchmark/runner.py",
)
_LIBRARY_PACKAGES = ("_losses", "_planning", "_rules", "_selection", "torch")
_METHOD_CODE = (
    "sbloader/*.py",
    *(f"sbloader/{name}/**/*.py" for name in _LIBRARY_PACKAGES),
    "tools/benchmark/peers.py",
)


@cache
def hash_source_files(patterns: tuple[str, ...], root: Path = _ROOT) -> str:
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _hash_values(*values: object) -> str:
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Job:
    stage: str
    """One of tune, test and talk (the shared schedule), as stored in result files."""
    workload: str
    method: str
    settings: Settings
    reference_settings: Settings
    """The workload's own settings, against whose baseline step every method is timed."""

    @property
    def configuration(self) -> str:
        """Identifies the method's settings and source code, at any length, rate and seed."""
        patterns = _TRAINING_CODE + (() if self.method == BASELINE.name else _METHOD_CODE)
        settings = replace(self.settings, epochs=1, lr=1, seed=0, validation=False)
        settings = replace(settings, label_noise=self.reference_settings.label_noise)
        return _hash_values(asdict(settings), hash_source_files(patterns))

    @property
    def key(self) -> str:
        """Changes with the settings and the source code, so that no stale result is reused."""
        identity = self.stage, self.workload, self.method, self.configuration
        return _hash_values(*identity, asdict(self.settings))


def _build_job(stage: str, workload: Workload, method: Method, **changes: Any) -> Job:
    settings = replace(workload.settings, **{**method.changes, **changes})
    return Job(stage, workload.name, method.name, settings, workload.settings)


def _build_trials(workload: Workload, method: Method) -> dict[float, list[Job]]:
    """Return the tuning jobs whose best rates `method` uses, by their steps in baseline epochs."""
    if not workload.rates:
        return {}
    if workload.tunes_every_method and method is not BASELINE:
        lengths = workload.epochs[method][:1]
    else:
        method, own = BASELINE, workload.epochs[BASELINE]
        lengths = workload.tuning_epochs or (min(own), max(own))
    return {
        epochs * method.step_fraction: [
            _build_job("tune", workload, method, epochs=epochs, lr=lr, validation=True, seed=100)
            for lr in workload.rates
        ]
        for epochs in lengths
    }


def build_tuning_jobs(preset: Preset) -> list[Job]:
    trials = (_build_trials(w, method) for w in preset.workloads for method in w.epochs)
    jobs = {job.key: job for by_length in trials for group in by_length.values() for job in group}
    return list(jobs.values())


def _choose_rate(
    workload: Workload, method: Method, epochs: float, rows: Mapping[str, Row]
) -> float | None:
    """Return the best rate, interpolated between tuned lengths; None until tuning is complete.

    The criterion is the product of validation error and loss, which is less noisy than the error.
    """
    trials, best_rates = _build_trials(workload, method), []
    if not trials:
        return workload.settings.lr
    for jobs in trials.values():
        if any(job.key not in rows for job in jobs):
            return None
        products = [rows[job.key]["error"] * rows[job.key]["test_loss"] for job in jobs]
        best_rates.append(workload.rates[np.argmin(np.nan_to_num(products, nan=np.inf))])
    log_length = np.log(epochs * method.step_fraction)
    return float(f"{np.exp(np.interp(log_length, np.log(list(trials)), np.log(best_rates))):.2g}")


def build_test_jobs(preset: Preset, rows: Mapping[str, Row]) -> Iterator[Job]:
    """Methods alternate, so that a drift in the machine's speed affects all of them."""
    for workload in preset.workloads:
        for seed in range(workload.seed_count):
            for method, lengths in workload.epochs.items():
                for epochs in lengths:
                    if (lr := _choose_rate(workload, method, epochs, rows)) is not None:
                        yield _build_job("test", workload, method, epochs=epochs, lr=lr, seed=seed)
    if preset.shared_schedule:
        yield from _build_shared_schedule_jobs(preset.shared_schedule)


def _build_shared_schedule_jobs(schedule: SharedSchedule) -> Iterator[Job]:
    workload = Workload("talk", schedule.settings, {})
    clean_cases = [(0.0, seed) for seed in range(schedule.seed_count)]
    for noise, seed in clean_cases + [(noise, 0) for noise in schedule.label_noises]:
        for method in SHARED_SCHEDULE_METHODS:
            yield _build_job("talk", workload, method, label_noise=noise, seed=seed)
