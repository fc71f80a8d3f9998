import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbloader._sampling import compute_inclusion_probabilities, impute_scores, sample_systematic

counts = st.lists(st.just(0.0) | st.floats(1e-6, 1e6), min_size=1, max_size=60).filter(any)


@given(counts, st.integers(1, 200), st.integers(0, 99))
def test_each_count_is_rounded_up_or_down_and_the_total_is_exact(counts, total, seed):
    counts = np.array(counts)
    drawn = np.bincount(
        sample_systematic(counts, total, np.random.default_rng(seed)), minlength=len(counts)
    )
    assert drawn.sum() == total
    assert (np.abs(drawn - counts * total / counts.sum()) < 1).all()


@pytest.mark.parametrize("size", [16_384, 16_385, 50_000])
def test_counts_hold_across_blocks(size):
    rng = np.random.default_rng(0)
    counts = rng.exponential(size=size).astype(np.float32)
    counts[100:20_000:3] = 0
    expected = counts * (size // 2) / counts.sum(dtype=np.float64)
    draws = [
        np.bincount(sample_systematic(counts, size // 2, rng), minlength=size) for _ in range(100)
    ]
    assert (np.abs(draws - expected) < 1).all()
    fraction = expected % 1
    variance = np.mean(fraction * (1 - fraction)) / 100
    assert np.mean((np.mean(draws, 0) - expected) ** 2) == pytest.approx(variance, rel=0.15)


def test_alternating_classes_are_both_drawn():
    drawn = sample_systematic(np.ones(4000), 2000, np.random.default_rng(0))
    assert np.mean(drawn % 2) == pytest.approx(0.5, abs=0.05)


@given(counts, st.floats(0.01, 1))
def test_probabilities_have_the_mean_and_keep_the_order(priorities, mean):
    priorities = np.array(priorities)
    result = compute_inclusion_probabilities(priorities, mean)
    assert result.mean() == pytest.approx(mean, rel=1e-4)
    assert 0 <= result.min() <= result.max() <= 1
    assert (np.diff(result[np.argsort(priorities)]) >= 0).all()


@pytest.mark.parametrize("outlier", [1e12, -1e12, 2.0])
def test_imputed_scores_are_the_mean_without_outliers(outlier):
    scores = np.array([1.0, 3.0] * 200 + [outlier, np.nan, np.inf], np.float32)
    assert impute_scores(scores)[-2:] == pytest.approx([2, 2], abs=0.01)
