"""Runs the user's training function with a rule and with the baseline."""

from collections.abc import Callable, Sequence
from math import isfinite
from time import perf_counter
from typing import Any, SupportsFloat

import numpy as np

from sbloader._rules import Adaptive, Rule, Uniform, describe_rule
from sbloader._sampler import SelectiveSampler
from sbloader._selector import Selector
from sbloader._speedup.analysis import Runs, compute_speedup
from sbloader._speedup.result import SpeedupResult
from sbloader._validation import check_integer

_BASELINE_FRACTIONS = (0.25, 0.5, 1)


def measure_speedup(
    train: Callable[[Any, int, int], SupportsFloat],
    loader: Any,
    *,
    epochs: int,
    rule: Rule | None = None,
    seeds: int | Sequence[int] = 3,
    **options: Any,
) -> SpeedupResult:
    """Measure how much sooner `rule` reaches the baseline's error, on your own model.

    The baseline trains on everything for a quarter, a half and all of `epochs`, and for twice as
    many if the rule's error is lower than any of those. One untimed epoch comes first.

    Args:
        train: `train(loader, epochs, seed)` builds a new model, trains it through `loader` with a
            schedule that ends at `epochs`, and returns its validation error: lower is better.
            The whole call is timed.
        loader: What SelectiveLoader would wrap, or a SelectiveSampler. It is left unchanged:
            each run gets a new SelectiveLoader or SelectiveSampler.
        epochs: The length of the rule's runs.
        rule: By default `Adaptive()`.
        seeds: The number of seeds, or the seeds.
        options: Further arguments of the SelectiveLoader or SelectiveSampler, for every run.
    """
    epochs, rule = check_integer("epochs", epochs, 1), Adaptive() if rule is None else rule
    seeds = seeds if isinstance(seeds, Sequence) else range(check_integer("seeds", seeds, 1))
    check_integer("len(seeds)", len(seeds), 1)
    _create_selector(loader, rule, 0, options).check_run_length(epochs)
    baseline_rule, variance_reductions = Uniform(keep=1), []

    def run(run_rule: Rule, epoch_count: int, seed: int) -> tuple[float, float]:
        selector, start = _create_selector(loader, run_rule, seed, options), perf_counter()
        error = train(selector, epoch_count, seed)
        if not isinstance(error, SupportsFloat) or not isfinite(error):
            raise ValueError(
                f"train must return a finite validation error, but returned {error!r} for "
                f"{describe_rule(run_rule)}, epochs={epoch_count}, seed={seed}."
            )
        seconds = perf_counter() - start
        if not selector.stats()["examples_trained"]:
            raise ValueError("train must iterate the loader that it is given, and call its record.")
        if run_rule is rule:
            variance_reductions.append(selector.stats()["variance_reduction"])
        return seconds, float(error)

    def run_seeds(configurations: list[tuple[Rule, int]]) -> list[Runs]:
        """The configurations alternate, so that a drift in the machine's speed affects all."""
        results = np.array([[run(*each, seed) for each in configurations] for seed in seeds])
        return [Runs(count, *results[:, n].T) for n, (_, count) in enumerate(configurations)]

    run(baseline_rule, 1, seeds[0])
    lengths = sorted({max(round(fraction * epochs), 1) for fraction in _BASELINE_FRACTIONS})
    runs, *baseline = run_seeds([(rule, epochs), *((baseline_rule, count) for count in lengths)])
    if compute_speedup(baseline, runs).bound == "at least":
        baseline += run_seeds([(baseline_rule, 2 * epochs)])
    return SpeedupResult(describe_rule(rule), runs, baseline, float(np.mean(variance_reductions)))


def _create_selector(loader: Any, rule: Rule, seed: int, options: dict[str, Any]) -> Selector[Any]:
    if isinstance(loader, SelectiveSampler):
        return SelectiveSampler(loader.size, loader.batch_size, rule, seed=seed, **options)
    from sbloader.torch import SelectiveLoader

    if isinstance(loader, SelectiveLoader):
        raise TypeError("Pass the unwrapped loader (SelectiveLoader.loader): each run wraps it.")
    return SelectiveLoader(loader, rule, seed=seed, **options)
