"""Each rule draws examples as often as its formula says, and weights give the claimed gradient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from sbloader import (
    Adaptive,
    Choice,
    Katharopoulos,
    Prioritized,
    Rule,
    SelectiveBackprop,
    SelectiveSampler,
    StaleSB,
    Uniform,
)
from tests.helpers import ADAPTIVE, flatten, parametrize_rules, train_epoch, train_first_pass

SIZE = 600
SKEWED = np.random.default_rng(0).exponential(size=SIZE) ** 3


def create_trained_sampler(rule, losses, batch_size=100):
    sampler = SelectiveSampler(len(losses), batch_size, rule, score=losses.__getitem__)
    train_first_pass(sampler, losses.__getitem__)
    return sampler


def measure_frequencies(rule, losses, epochs=400):
    """How often each example comes in an epoch, and its total weight there."""
    sampler, counts, total_weights = (
        create_trained_sampler(rule, losses),
        np.zeros(len(losses)),
        np.zeros(len(losses)),
    )
    for _ in range(epochs):
        for indices in sampler:
            np.add.at(counts, indices, 1 / epochs)
            np.add.at(total_weights, indices, sampler.weights(indices) / epochs)
            sampler.record(indices, losses[indices])
    return counts, total_weights


def average_by_loss_rank(values, losses, groups=6):
    return values[np.argsort(losses)].reshape(groups, -1).mean(1)


def test_prioritized_samples_by_a_power_of_the_excess_loss():
    lowest, quartile = np.sort(SKEWED)[[6, 150]]
    norms = (SKEWED - lowest + (quartile - lowest)) ** 0.625
    scale = brentq(lambda scale: np.minimum(0.3 + scale * norms, 4).mean() - 1, 0, 100)
    counts, _ = measure_frequencies(Prioritized(), SKEWED)
    assert counts == pytest.approx(0.5 * np.minimum(0.3 + scale * norms, 4), abs=0.1)


def test_scores_are_a_moving_average_that_renews_70_percent_each_epoch():
    sampler = SelectiveSampler(4, 4, Prioritized(1))
    for loss in (8, 0, 0, 6):
        train_epoch(sampler, lambda indices, loss=loss: np.full(4, loss))
    assert sampler.get_table().compute_scores() == pytest.approx([8 * 0.3**3 + 6 * 0.7] * 4)


@parametrize_rules([ADAPTIVE, Prioritized(), StaleSB()])
@pytest.mark.parametrize("outlier", [-1e6, -10, 1e12, 1e30])
@pytest.mark.parametrize("epoch_count", [2, 8], ids=["transient", "persistent"])
def test_one_extreme_loss_does_not_disable_selection(rule, outlier, epoch_count):
    def measure_hard_fractions(value):
        losses = np.where(np.arange(2000) < 100, 3, 0.002) * np.random.default_rng(0).random(2000)
        sampler = SelectiveSampler(2000, 50, rule, score=losses.__getitem__)
        fractions = []
        for epoch in range(8):
            losses[-1] = value if epoch < epoch_count else 0.001
            fractions.append(np.mean(np.less(train_epoch(sampler, losses.__getitem__), 100)))
        return fractions[4:]

    expected = measure_hard_fractions(0.001)
    assert min(expected) > 0.1
    assert measure_hard_fractions(outlier) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    "rule", [SelectiveBackprop(1), SelectiveBackprop(2), StaleSB(1), StaleSB(2)]
)
def test_percentile_rules_draw_by_percentile_without_weights(rule):
    percentiles = (np.argsort(np.argsort(SKEWED)) + 0.5) / SIZE
    counts, total_weights = measure_frequencies(rule, SKEWED, 200)
    assert average_by_loss_rank(counts, SKEWED) == pytest.approx(
        average_by_loss_rank(percentiles**rule.beta, SKEWED), abs=0.02
    )
    assert total_weights == pytest.approx(counts)


def test_tied_losses_get_their_mid_rank():
    counts = StaleSB(1).choose(np.array([0.0, 0.0, 0.0, 1.0]), 0.25, None).counts
    assert counts / counts[-1] == pytest.approx([3 / 7] * 3 + [1])


def test_selective_backprop_retains_the_last_1024_losses():
    rule, state = SelectiveBackprop(1), None
    for start in range(0, 2000, 100):
        state = rule.choose(np.arange(start, start + 100.0), 0.5, state).state
    assert state.tolist() == list(range(976, 2000))


def test_uniform_draws_evenly_and_never_twice():
    counts, total_weights = measure_frequencies(Uniform(0.5), SKEWED)
    assert counts == pytest.approx(np.full(SIZE, 0.5), abs=0.11)
    assert total_weights == pytest.approx(counts)
    assert len(set(flatten(train_epoch(create_trained_sampler(Uniform(0.5), SKEWED))))) == SIZE // 2


def test_katharopoulos_draws_by_score_when_scores_are_skewed():
    scores = np.where(np.arange(SIZE) % 10, 1.0, 30.0)
    counts, _ = measure_frequencies(Katharopoulos(), scores, 200)
    expected = scores / scores.mean() / 3
    assert counts[::10].mean() == pytest.approx(expected[0], rel=0.03)
    assert counts[1::10].mean() == pytest.approx(expected[1], rel=0.1)


def test_katharopoulos_stays_uniform_while_tau_is_low():
    scores = np.where(np.arange(SIZE) % 2, 1.0, 3.0)
    counts, total_weights = measure_frequencies(Katharopoulos(), scores, 100)
    assert counts[::2].mean() == pytest.approx(1 / 3, abs=0.01)
    assert total_weights == pytest.approx(counts)


def test_katharopoulos_tau_is_a_moving_average():
    rule, scores = Katharopoulos(3), np.array([0.0] * 8 + [1.0])
    assert rule.choose(scores, 1 / 3, 1.0).state == pytest.approx(0.9 + 0.1 * 3)
    assert (rule.filters(None), rule.filters(1.99), rule.filters(2.01)) == (False, False, True)


@pytest.mark.parametrize("rule", [Prioritized(), Katharopoulos()], ids=["ours", "pooled"])
def test_weighted_rules_are_unbiased(rule):
    losses = np.where(np.arange(SIZE) % 10, 1.0, 30.0) + SKEWED / 100
    gradients = np.where(np.arange(SIZE) % 10, -1.0, 20.0)
    sampler = create_trained_sampler(rule, losses)
    estimates, unweighted = [], []
    for _ in range(300):
        for indices in sampler:
            estimates.append(np.mean(sampler.weights(indices) * gradients[indices]))
            unweighted.append(gradients[indices].mean())
            sampler.record(indices, losses[indices])
    assert np.mean(estimates) == pytest.approx(gradients.mean(), abs=0.05)
    assert np.mean(unweighted) > 5


def test_prioritized_fits_the_mean_of_skewed_targets():
    """Any rule that let the loss change an example's total weight would miss it."""
    targets = np.random.default_rng(0).exponential(size=2000) ** 2
    sampler, estimate = SelectiveSampler(2000, 100, Prioritized()), 0.0
    for number in range(60):
        for indices in sampler:
            residuals = estimate - targets[indices]
            estimate -= np.mean(sampler.weights(indices) * residuals) / (10 + 10 * number)
            sampler.record(indices, residuals**2)
    assert estimate == pytest.approx(targets.mean(), rel=0.02)


def test_noise_argument_downweights_the_highest_losses():
    counts, total_weights = measure_frequencies(Prioritized(noise=1 / 6), SKEWED, 200)
    total_weights = average_by_loss_rank(total_weights, SKEWED)
    assert total_weights[-1] / total_weights[:-1].mean() == pytest.approx(0.1, rel=0.15)
    assert average_by_loss_rank(counts, SKEWED).argmin() == 5


@given(st.floats(1e-12, 1e12), st.floats(-10, 10))
def test_prioritized_ignores_scale_and_offset(scale, offset):
    original, transformed = (
        Prioritized().choose(x, 0.5, None) for x in (SKEWED, (SKEWED + offset) * scale)
    )
    assert transformed.counts == pytest.approx(original.counts, abs=1e-3)


@parametrize_rules()
@pytest.mark.parametrize(
    "losses",
    [np.ones(SIZE), np.zeros(SIZE), -SKEWED, SKEWED**4, np.eye(1, SIZE)[0] * 1e30, SKEWED * 1e-30],
    ids=["tied", "zero", "negative", "skewed", "outlier", "tiny"],
)
def test_epoch_size_does_not_depend_on_the_losses(rule, losses):
    sampler = create_trained_sampler(rule, losses, 20)
    for _ in range(4):
        batches = train_epoch(sampler, losses.__getitem__)
        assert [len(batch) for batch in batches] == [20] * round(rule.keep * 30)
        assert np.isfinite(sampler.weights(batches[-1])).all()


@parametrize_rules([Prioritized(), StaleSB(), SelectiveBackprop()])
def test_higher_losses_are_preferred_when_negative_and_ties_are_equal(rule):
    counts, _ = measure_frequencies(rule, np.repeat([-9.0, -9.0, -1.0], SIZE // 3), 100)
    low, tied, high = counts.reshape(3, -1).mean(1)
    assert low == pytest.approx(tied, abs=0.02)
    assert high > 3 * low


def test_stale_sb_scores_everything_every_third_epoch_after_the_first_pass():
    scored = []
    sampler = SelectiveSampler(SIZE, 20, StaleSB(), score=lambda i: scored.extend(i) or -SKEWED[i])
    counts = []
    for _ in range(8):
        scored.clear()
        chosen = flatten(train_epoch(sampler, SKEWED.__getitem__))
        counts.append(len(set(scored)))
    assert counts == [20, 0, 0, SIZE, 0, 0, SIZE, 0]  # one batch is a trial of the function
    assert sampler.losses[chosen] == pytest.approx(SKEWED[chosen])  # training updates the store
    assert (sampler.losses < 0).any()  # and so does the scoring pass


class HighestLossRule(Rule):
    keep = 0.25

    def choose(self, scores, keep, state):
        return Choice(scores >= np.quantile(scores, 1 - keep), state=(state or 0) + 1)


def test_custom_rule_selects_and_keeps_its_state():
    sampler = create_trained_sampler(HighestLossRule(), SKEWED, 10)
    assert sorted(flatten(train_epoch(sampler))) == sorted(np.argsort(SKEWED)[-150:])
    train_epoch(sampler)
    assert sampler.state_dict()["selection"]["rule_states"] == (2,)


@pytest.mark.parametrize("counts", [np.zeros(SIZE), -np.ones(SIZE), np.full(SIZE, np.nan), [1.0]])
def test_invalid_counts_raise_with_the_rule_name(counts):
    class InvalidRule(Rule):
        def choose(self, scores, keep, state):
            return Choice(counts)

    with pytest.raises(ValueError, match=r"InvalidRule\.choose must return counts"):
        train_epoch(create_trained_sampler(InvalidRule(), SKEWED))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(lambda k=k: Prioritized(k), r"keep must be in \(0, 1\]") for k in (0, -1, 1.1, np.nan)],
        (lambda: Adaptive(0), "min_keep must be"),
        (lambda: Adaptive(min_batch_size=0), "min_batch_size must be"),
        (lambda: Uniform("half"), "keep must be"),
        (lambda: Prioritized(noise=10), "fraction of the labels"),
        (lambda: SelectiveBackprop(-1), "beta must be"),
        (lambda: StaleSB(refresh_every=0), "refresh_every must be"),
        (lambda: Katharopoulos(0.5), "presample must be"),
    ],
)
def test_invalid_rule_arguments_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()
