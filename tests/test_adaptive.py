"""The default rule, and the statistics that it is driven by."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler

from sbloader import Adaptive, Prioritized, SelectiveLoader, SelectiveSampler, StaleSB, Uniform
from tests.helpers import (
    ALL_RULES,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    train_weighted_epoch,
)

SIZE = 12_800
SKEWED = np.random.default_rng(0).exponential(size=SIZE) ** 3


def train(sampler, loss, epoch_count):
    """Return each epoch's batch sizes."""
    return [{len(batch) for batch in train_epoch(sampler, loss)} for _ in range(epoch_count)]


def test_two_baseline_epochs_precede_smaller_batches_and_the_step_count_is_constant():
    baseline_loader = DataLoader(range(1000), 64, shuffle=True)
    loader = SelectiveLoader(baseline_loader)
    assert loader.rule == Adaptive()
    epochs = [train_weighted_epoch(loader) for _ in range(4)]
    assert {len(batches) for batches in epochs} == {len(loader)} == {len(baseline_loader)}
    for batches in epochs[:2]:
        assert sorted(flatten(indices for indices, _ in batches)) == list(range(1000))
        assert set(flatten(weights for _, weights in batches)) == {1}
    assert {len(indices) for batches in epochs[2:] for indices, _ in batches} == {32}
    assert (loader.stats()["batch_size"], loader.batch_size) == (32, 64)
    assert loader.stats()["examples_baseline"] == 2000 + 2 * 16 * 64


@given(st.integers(1, 5000), st.floats(0.01, 1), st.integers(1, 100))
def test_batch_sizes_are_few_bounded_and_at_most_15_percent_noisier(
    batch_size, min_keep, min_batch_size
):
    rule, ratios = Adaptive(min_keep, min_batch_size), np.geomspace(0.1, 200, 100)
    sizes = [rule.choose_batch_size(batch_size, ratio) for ratio in ratios]
    assert len(set(sizes)) <= 5
    assert all(size % 2 <= batch_size % 2 for size in sizes)
    assert sizes == sorted(sizes, reverse=True)
    for size, ratio in zip(sizes, ratios, strict=True):
        assert size == batch_size or batch_size / size <= 1.15 * ratio + 1e-9
    assert min(batch_size, max(min_keep * batch_size, min_batch_size)) <= sizes[-1] <= sizes[0]


def test_batch_sizes_from_128():
    ratios = (math.nan, 1.45, 1.46, 1.77, 1.78, 2.31, 2.32, 3.47, 3.48)
    sizes = [Adaptive().choose_batch_size(128, ratio) for ratio in ratios]
    assert sizes == [128, 128, 88, 88, 72, 72, 48, 48, 32]


@pytest.mark.parametrize(("power", "max_ratio"), [(0.5, 1.15), (0.625, 1)])
def test_smaller_batches_give_an_unbiased_gradient_with_about_the_baselines_noise(power, max_ratio):
    gradients = SKEWED**power * np.random.default_rng(1).choice([-1, 1], SIZE) + 0.1
    sampler = SelectiveSampler(SIZE, 128)
    train(sampler, SKEWED.__getitem__, 2)
    batches = flatten(train_weighted_epoch(sampler, SKEWED.__getitem__) for _ in range(20))
    estimates = [np.mean(gradients[indices] * weights) for indices, weights in batches]
    assert len(batches[-1][0]) == 48
    assert np.mean(estimates) == pytest.approx(gradients.mean(), abs=0.015 * gradients.std())
    assert np.var(estimates) < max_ratio * gradients.var() / 128


@parametrize_rules([Adaptive(), Prioritized(), Prioritized(1), Uniform()])
def test_variance_reduction_is_the_ratio_of_second_moments(rule):
    weights = Prioritized().choose(SKEWED, 0.5, None).weights
    sampler = SelectiveSampler(SIZE, 128, rule)
    train(sampler, SKEWED.__getitem__, 4)
    expected = np.mean(SKEWED**1.25) / np.mean(weights * SKEWED**1.25)
    assert sampler.stats()["variance_reduction"] == pytest.approx(expected, rel=0.1)
    assert sampler.stats()["train_loss"] == pytest.approx(SKEWED.mean(), rel=0.1)


@pytest.mark.parametrize(
    "loss",
    [
        lambda indices: np.ones(len(indices)),
        lambda indices: torch.empty(len(indices)).exponential_() ** 3,
        lambda indices: 3 + np.sin(indices) / 2 + np.cos(indices**2.0) / 2,
        lambda indices: np.full(len(indices), np.nan),
    ],
    ids=["equal", "unpredictable", "no easy examples", "nan"],
)
def test_batches_do_not_shrink_where_sampling_cannot_help(loss):
    sampler = SelectiveSampler(SIZE, 128)
    assert train(sampler, loss, 5) == [{128}] * 5
    assert all(summary["variance_reduction"] < 1.1 for summary in sampler.history)


def test_batches_grow_again_when_the_scores_become_stale():
    sampler = SelectiveSampler(SIZE, 128)
    assert train(sampler, SKEWED.__getitem__, 3)[-1] == {48}
    assert train(sampler, SKEWED[::-1].__getitem__, 2) == [{48}, {128}]


def test_a_loss_floor_does_not_hide_the_gain():
    sampler = SelectiveSampler(SIZE, 128)
    assert train(sampler, lambda indices: 100 + SKEWED[indices], 3)[-1] == {48}


def test_one_large_loss_does_not_shrink_the_batch():
    losses = 1 + np.random.default_rng(0).normal(size=SIZE) / 10
    losses[0] = 1e12
    assert train(SelectiveSampler(SIZE, 128), losses.__getitem__, 4) == [{128}] * 4


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 64}, {"batch_sampler": np.arange(640).reshape(-1, 64).tolist()}],
    ids=["sequential", "batch sampler"],
)
def test_a_fixed_order_gets_the_baselines_batches(options):
    baseline_loader = DataLoader(range(640), **options)
    loader = SelectiveLoader(baseline_loader)
    for _ in range(4):
        assert train_epoch(loader) == [batch.tolist() for batch in baseline_loader]
    assert loader.stats()["batch_size"] == 64


def test_a_weighted_samplers_distribution_is_preserved():
    sampler = WeightedRandomSampler([9.0] * 300 + [1.0] * 2700, 6400)
    loader = SelectiveLoader(DataLoader(range(3000), 64, sampler=sampler))
    batches = [train_weighted_epoch(loader) for _ in range(6)][-1]
    indices, weights = (np.ravel(column) for column in zip(*batches, strict=True))
    assert len(indices) < 6400
    assert np.average(indices < 300, weights=weights) == pytest.approx(0.5, abs=0.04)


def test_truncated_epochs_stay_the_baselines():
    sampler = SelectiveSampler(SIZE, 128)
    batches = flatten(train_epoch(sampler, SKEWED.__getitem__, steps=20) for _ in range(8))
    assert {len(batch) for batch in batches} == {128}


def test_a_compiled_step_compiles_once_for_each_batch_size():
    graphs, loader = [], SelectiveLoader(DataLoader(range(640), 64, shuffle=True))
    step = torch.compile(torch.sin, backend=lambda g, _: graphs.append(g) or g, dynamic=False)
    for _ in range(6):
        for indices, batch in loader:
            loader.record(indices, compute_losses(batch) + 0 * step(batch.float()))
    assert len(graphs) == len({summary["batch_size"] for summary in loader.history}) == 2


@parametrize_rules([rule for rule in ALL_RULES if not isinstance(rule, StaleSB)] + [StaleSB(1)])
def test_compute_mean_corrects_a_running_accuracy(rule):
    loader, means = create_loader(rule, size=6400, batch_size=128), []
    for _ in range(5):
        train_epoch(loader)
    for indices, _ in loader:
        loader.record(indices, compute_losses(indices))
        means.append(loader.compute_mean(indices, indices % 10 != 0))
        assert loader.compute_mean(indices, np.full(len(indices), 7)) == pytest.approx(7)
    assert np.mean(means) == pytest.approx(0.9, abs=0.03)


def test_stats_report_the_running_epoch_and_the_last_finished_ones_figures():
    sampler = SelectiveSampler(8, 2)
    assert math.isnan(sampler.stats()["train_loss"])
    train_epoch(sampler, lambda indices: np.zeros(2))
    for epoch in (1, 2):
        for step, indices in enumerate(sampler):
            sampler.record(indices, np.full(2, epoch))
            assert sampler.stats()["epoch"] == epoch
            assert sampler.stats()["train_loss"] == (epoch if step == 3 else epoch - 1)
    assert [summary["train_loss"] for summary in sampler.history] == [0, 1, 2]


def test_history_is_bounded_and_spans_the_run():
    sampler = SelectiveSampler(2, 2)
    train(sampler, np.sqrt, 700)
    epochs = [summary["epoch"] for summary in sampler.history]
    assert (len(epochs), epochs[0], epochs[-1]) == (256, 0, 699)
    assert np.diff(epochs).max() <= 5


def test_one_loss_spike_on_an_easy_example_counts_in_full():
    sampler, losses = SelectiveSampler(SIZE, 128), SKEWED.copy()
    train(sampler, losses.__getitem__, 1)
    losses[SKEWED.argmin()] = 1e6
    assert train(sampler, losses.__getitem__, 2) == [{128}, {128}]


def test_the_predicted_variance_reduction_equals_the_realized_one_when_losses_tie():
    sampler = SelectiveSampler(SIZE, 128)
    train(sampler, lambda indices: (indices % 20 == 0) * 1.0, 3)
    _, predicted, realized = (summary["variance_reduction"] for summary in sampler.history)
    assert predicted == pytest.approx(realized, rel=0.05)


def test_nan_losses_are_left_out_of_the_statistics():
    sampler = SelectiveSampler(8, 2)
    train_epoch(sampler, lambda indices: np.where(indices < 4, np.nan, 3))
    assert sampler.stats()["train_loss"] == 3


def test_batches_do_not_shrink_if_the_epoch_would_hold_more_examples():
    """The baseline's batches hold 128 examples and 1."""
    sampler = SelectiveSampler(129, 128, Adaptive(min_batch_size=96))
    assert train(sampler, SKEWED.__getitem__, 4) == [{128, 1}] * 4
    assert sampler.stats()["variance_reduction"] > 1.4
