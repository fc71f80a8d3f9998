import gc
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from sbloader import (
    Katharopoulos,
    Prioritized,
    SelectiveBackprop,
    SelectiveSampler,
    StaleSB,
    Uniform,
)
from tests.helpers import (
    ADAPTIVE,
    ROOT,
    IndexDataset,
    compute_losses,
    flatten,
    get_state_without_timers,
    parametrize_rules,
    run_python,
    train_epoch,
    train_weighted_epoch,
)

rules = st.one_of(
    st.builds(Prioritized, st.floats(0.05, 0.99)),
    st.builds(Uniform, st.floats(0.05, 0.99)),
    st.builds(StaleSB, st.floats(0.01, 4), st.integers(1, 3)),
    st.builds(SelectiveBackprop, st.floats(0.01, 4)),
    st.builds(Katharopoulos, st.floats(1.01, 4)),
)


@given(st.integers(1, 150), st.integers(1, 20), rules)
def test_epochs_are_equal_and_full_and_the_first_pass_covers_the_data(size, batch_size, rule):
    sampler = SelectiveSampler(size, batch_size, rule, score=compute_losses)
    step_count = max(round(rule.keep * -(-size // batch_size)), 1)
    emitted = []
    while len(emitted) < size + 2 * step_count * batch_size:
        batches = train_epoch(sampler)
        assert len(sampler) == step_count
        assert [len(batch) for batch in batches] == [batch_size] * step_count
        emitted += flatten(batches)
        assert len(set(emitted)) == min(len(emitted), size)
        assert sampler.stats()["coverage"] == len(set(emitted)) / size


@given(st.integers(1, 150), st.integers(1, 20), st.sampled_from([None, Prioritized(1), StaleSB(0)]))
def test_keep_one_has_the_baselines_batch_sizes(size, batch_size, rule):
    sampler = SelectiveSampler(size, batch_size, rule, score=compute_losses)
    for _ in range(3):
        batches = train_epoch(sampler)
        assert sorted(flatten(batches)) == list(range(size))
        assert list(map(len, batches)) == list(map(len, DataLoader(range(size), batch_size)))


@pytest.mark.parametrize("keep", [0.3, 0.35, 0.4, 0.45, 0.6, 0.7])
def test_epoch_that_ends_the_first_pass_weights_seen_and_unseen_examples_equally(keep):
    sampler, total_weights = SelectiveSampler(20_000, 100, Prioritized(keep)), np.zeros(20_000)
    for _ in range(int(1 / keep)):
        train_epoch(sampler)
    is_unseen = np.isnan(sampler.losses)
    batches = train_weighted_epoch(sampler)
    for indices, weights in batches:
        np.add.at(total_weights, indices, weights)
    assert total_weights[is_unseen] == pytest.approx(keep, rel=1e-3)
    assert total_weights[~is_unseen].mean() == pytest.approx(keep, rel=0.05)
    assert np.mean([weights for _, weights in batches[:10]]) == pytest.approx(1, rel=0.3)


def test_few_examples_that_pad_the_first_pass_do_not_get_large_weights():
    sampler = SelectiveSampler(1000, 64, Prioritized())
    train_epoch(sampler)
    batches = train_weighted_epoch(sampler)
    assert np.max([weights for _, weights in batches]) <= 5
    assert np.all([weights == [1] * 64 for _, weights in batches[:7]])


def test_keep_one_trains_on_everything_with_weight_one():
    sampler = SelectiveSampler(100, 10, Prioritized(1))
    for _ in range(3):
        assert sorted(flatten(train_epoch(sampler))) == list(range(100))
        assert sampler.weights(np.arange(100)).tolist() == [1] * 100


def test_seed_determines_the_batches():
    runs = [
        [train_epoch(s) for _ in range(4)]
        for s in (SelectiveSampler(99, 9, seed=n) for n in (1, 1, 2))
    ]
    assert runs[0] == runs[1] != runs[2]


def test_losses_holds_the_last_finite_loss_and_is_a_copy():
    sampler = SelectiveSampler(5, 2)
    buffer = np.array([1.0, 2.0, 3.0])
    sampler.record([0, 1, 1], buffer)
    buffer[:] = 9
    assert not np.isfinite(sampler.record([0, 2, 3], [np.nan, np.inf, 4]))
    sampler.losses[:] = 0
    np.testing.assert_equal(sampler.losses, [1, 3, np.nan, 4, np.nan])


def test_examples_with_nan_losses_are_sampled_at_the_average_rate():
    def loss(indices):
        return np.where(indices < 60, np.nan, 1.0)

    sampler = SelectiveSampler(100, 10, Prioritized())
    chosen = np.array([flatten(train_epoch(sampler, loss)) for _ in range(20)])
    assert np.mean(chosen[2:] < 60) == pytest.approx(0.6, abs=0.06)


def test_many_batches_reach_the_table():
    sampler = SelectiveSampler(3000, 2, Uniform(1))
    train_epoch(sampler, lambda indices: indices / 2)
    assert sampler.losses.tolist() == (np.arange(3000) / 2).tolist()


@pytest.mark.parametrize(
    ("indices", "losses", "error", "hint"),
    [
        ([0, 1], 0.5, ValueError, 'reduction="none"'),
        ([0, 1], torch.tensor(0.5), ValueError, 'reduction="none"'),
        ([0, 1], torch.ones(2, 7), ValueError, r"flatten\(1\)\.mean\(1\)"),
        ([0, 1], torch.ones(5), ValueError, "per-box"),
        ([0, 20], [1, 1], IndexError, "20 is out of range for a dataset of 20"),
        ([0, -1], [1, 1], IndexError, "-1 is out of range"),
        (torch.ones(2), [0, 1], ValueError, r"record\(indices, losses\)"),
        ([], [], ValueError, "non-empty"),
    ],
)
def test_invalid_record_raises_with_a_hint_and_changes_nothing(indices, losses, error, hint):
    sampler = SelectiveSampler(20, 2)
    train_epoch(sampler, steps=2)
    before = get_state_without_timers(sampler)
    with pytest.raises(error, match=hint):
        sampler.record(indices, losses)
    assert get_state_without_timers(sampler) == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 4), ValueError, "empty"),
        ((10, 0), ValueError, "batch_size"),
        ((10.5, 2), ValueError, "size must be an integer"),
        ((10, 2, Prioritized), TypeError, "rule object"),
        ((10, 2, 0.5), TypeError, "rule object"),
        ((10, 2, StaleSB()), ValueError, "Pass score="),
        ((10, 2, SelectiveBackprop()), ValueError, "Pass score="),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        SelectiveSampler(*arguments)


@parametrize_rules([ADAPTIVE, Prioritized(), StaleSB(), Katharopoulos()])
@pytest.mark.parametrize("epoch_count", [0, 4])
def test_one_pass_without_records_changes_nothing_and_a_second_raises(rule, epoch_count):
    sampler, reference = (SelectiveSampler(60, 5, rule, score=compute_losses) for _ in range(2))
    for _ in range(epoch_count):
        assert train_epoch(sampler) == train_epoch(reference)
    for _ in range(2):
        list(sampler)
        assert train_epoch(sampler) == train_epoch(reference)
    list(sampler)
    with pytest.raises(RuntimeError, match=r"record\(indices, losses\)"):
        list(sampler)
    assert train_epoch(sampler) == train_epoch(reference)


@parametrize_rules([Uniform(1 / 3), SelectiveBackprop()])
def test_rules_that_need_no_records_cover_the_data_without_them(rule):
    sampler = SelectiveSampler(60, 5, rule, score=compute_losses)
    epochs = [flatten(sampler) for _ in range(5)]
    assert sorted(flatten(epochs[:3])) == list(range(60))
    assert epochs[3] != epochs[4]


@pytest.mark.parametrize("workers", [0, 2])
def test_sampler_works_as_a_batch_sampler(workers):
    sampler, reference_loader = (SelectiveSampler(200, 5, Prioritized()) for _ in range(2))
    loader = DataLoader(IndexDataset(200), batch_sampler=sampler, num_workers=workers)
    for _ in range(3):
        batches = []
        for indices in loader:
            loss = sampler.record(indices, compute_losses(indices).requires_grad_())
            loss.backward()
            batches.append(indices.tolist())
        assert batches == train_epoch(reference_loader)


def test_unsharded_iteration_raises_in_a_distributed_job(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="SelectiveLoader"):
        train_epoch(SelectiveSampler(20, 2))
    assert len(train_epoch(SelectiveSampler(20, 2, shard=False))) == 10


def test_indices_stay_exact_past_2_to_the_24_with_bf16_losses():
    size = 2**24 + 2**20
    sampler = SelectiveSampler(size, size // 2, Prioritized())
    for _ in range(2):
        epoch_indices = next(iter(sampler))
        hard = (epoch_indices > 2**24) & (epoch_indices % 2 == 1)  # float32 holds none of these
        sampler.record(epoch_indices, torch.from_numpy(hard).bfloat16())
    indices = next(iter(sampler))
    assert indices.dtype == np.int64
    assert np.bincount(indices)[2**24 + 1 :: 2].min() > 1
    assert sampler.losses[-2:].tolist() == [0, 1]


@pytest.mark.parametrize("keep", [0.5, 0.9])
def test_at_most_16_bytes_an_example_are_kept(keep):
    size = 2_000_000
    tracemalloc.start()
    sampler = SelectiveSampler(size, 128, Prioritized(keep))
    for _ in range(3):
        for indices in sampler:
            sampler.record(indices, indices % 7)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept <= 16 * size + 2_000_000  # the last batches, whatever the size


def test_importing_sbloader_imports_no_framework():
    run_python(
        "-c", "import sys, sbloader; assert not {'torch', 'jax', 'matplotlib'} & set(sys.modules)"
    )


def test_star_import_works_without_the_extras():
    code = "from sbloader import *; SelectiveSampler; assert 'SelectiveLoader' not in dir()"
    run_python("-c", code, python=ROOT / ".venv-jax/bin/python")


@pytest.mark.parametrize("repeat_count", [5_000, 70_000])
def test_sample_counts_saturate(repeat_count):
    sampler = SelectiveSampler(2, 2)
    for _ in range(14):
        sampler.record(np.zeros(repeat_count, int), np.ones(repeat_count))
        assert sampler.stats()["coverage"] == 0.5
    assert sampler.get_table().sample_counts.tolist() == [60_000, 0]
