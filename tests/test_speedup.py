"""`measure_speedup`, and the analysis that the benchmark shares."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from sbloader import Prioritized, SelectiveLoader, SelectiveSampler, Uniform, measure_speedup
from sbloader._speedup import measurement
from sbloader._speedup.analysis import Runs, estimate_interval, interpolate_speedup
from tests.helpers import train_epoch


@pytest.mark.parametrize(
    ("error", "expected"),
    [(10, "1.00x"), (9, "2.00x"), (8, "4.00x"), (7, "at least 4.00x"), (11, "at most 1.00x")],
)
def test_speedup_interpolates_and_never_extrapolates(error, expected):
    assert str(interpolate_speedup([(10, 10), (40, 8), (80, 8.5)], 10, error)) == expected


def test_interval_covers_the_true_speedup_about_as_often_as_stated():
    rng, hits = np.random.default_rng(0), []

    def simulate_runs(seconds, speedup=1):
        return Runs(1, np.full(3, seconds), rng.normal(20 - 2 * np.log(seconds * speedup), 0.2, 3))

    for _ in range(60):
        baseline = [simulate_runs(seconds) for seconds in (10, 20, 40, 80)]
        lower, upper = estimate_interval(baseline, simulate_runs(20, 1.5))
        hits.append(lower.ratio < 1.5 < upper.ratio < 2 * lower.ratio)
    assert np.mean(hits) > 0.8


@pytest.fixture
def train(monkeypatch):
    """A simulated model: time is proportional to the examples, and error falls with the steps."""
    now = [0.0]
    monkeypatch.setattr(measurement, "perf_counter", lambda: now[0])

    def train(loader, epochs, seed):
        train.calls.append((type(loader.rule).__name__, epochs, seed))
        batches = [batch for _ in range(epochs) for batch in train_epoch(loader)]
        now[0] += sum(map(len, batches)) / 1280
        return 20 - np.log2(len(batches)) - train.bonus * (loader.rule != Uniform(1)) + seed / 100

    train.calls, train.bonus = [], 0
    return train


@pytest.mark.parametrize(
    "loader", [DataLoader(range(1280), 64, shuffle=True), SelectiveSampler(1280, 64)]
)
def test_default_rule_is_compared_with_shortened_baselines(train, loader, tmp_path):
    train.bonus = -0.25
    result = measure_speedup(train, loader, epochs=8)
    configurations = [("Adaptive", 8), ("Uniform", 2), ("Uniform", 4), ("Uniform", 8)]
    assert train.calls[1:] == [(*each, seed) for seed in range(3) for each in configurations]
    assert result.speedup.ratio == pytest.approx(8 * 2**-0.25 / (2 + 6 / 2))
    assert "at equal error: 1.35x" in str(result)
    assert "Selection saves time" in str(result)
    result.plot(tmp_path / "speedup.png")
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")


def test_the_random_control_shows_no_saving(train):
    result = measure_speedup(train, SelectiveSampler(1280, 64), epochs=8, rule=Uniform())
    assert result.speedup.ratio == pytest.approx(1)
    assert "No saving" in str(result)


def test_the_baseline_is_extended_if_the_rule_beats_all_of_its_runs(train):
    train.bonus = 1.5
    result = measure_speedup(
        train, SelectiveSampler(1280, 64), epochs=4, rule=Prioritized(), seeds=1
    )
    assert [runs.epochs for runs in result.baseline] == [1, 2, 4, 8]
    assert result.speedup.ratio == pytest.approx(2**1.5)
    assert "One seed" in str(result)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda *_: None, {}, "finite validation error"),
        (lambda *_: np.nan, {}, "finite validation error"),
        (lambda *_: 0.1, {}, "must iterate the loader"),
        (print, {"seeds": 0}, "seeds must be"),
        (print, {"rule": Prioritized(0.1)}, "only 20% of the data"),
        (print, {"loader": SelectiveLoader(DataLoader(range(8)))}, "unwrapped"),
    ],
)
def test_invalid_arguments_raise(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        measure_speedup(function, **{"loader": DataLoader(range(8)), "epochs": 2} | options)
