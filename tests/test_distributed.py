"""Real torchrun jobs on gloo. The ranks' side is tests/scripts/ranks.py."""

import numpy as np
import pytest
import torch

from sbloader import Uniform
from tests.helpers import ADAPTIVE, ALL_RULES, RULES, flatten, parametrize_rules, run_torchrun


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    result = run_torchrun(2, "tests/scripts/ranks.py", "until_killed", directory, check=False)
    assert "SIGKILL" in result.stderr, result.stderr[-6000:]
    assert (directory / "first1.pt").exists(), result.stderr[-6000:]
    for ranks in (2, 3):
        run_torchrun(ranks, "tests/scripts/ranks.py", "resumed", directory)
    return directory


@pytest.fixture(scope="module")
def seen(directory):
    ranks = [torch.load(directory / f"first{rank}.pt") for rank in range(2)]
    return {key: [rank[key] for rank in ranks] for key in ranks[0]}


@pytest.mark.parametrize(
    ("rule", "min_hard_fraction"), [(rule, 0.02 if rule == Uniform() else 0.15) for rule in RULES]
)
def test_ranks_share_one_table_and_take_equal_disjoint_shards(seen, rule, min_hard_fraction):
    (zero, table, length, stats), (one, other_table, _, _) = seen[str(rule)]
    assert length == round(rule.keep * 15)
    assert len(zero) == len(one) == 6 * length
    assert table == other_table
    assert stats["examples_trained"] == 2 * 6 * length * 8
    together = flatten(a[1] + b[1] for a, b in zip(zero, one, strict=True))
    assert set(together[:256]) == set(range(240))
    assert np.mean(np.array(together[-160:]) % 10 == 0) > min_hard_fraction


def test_ranks_agree_on_the_adaptive_batch_size_and_statistics(seen):
    (zero, _, length, stats), (one, _, _, other_stats) = seen[str(ADAPTIVE)]
    sizes = [len(batch) for _, batch, _ in zero]
    assert sizes == [len(batch) for _, batch, _ in one]
    assert (length, sizes[: 2 * length]) == (15, [8] * 30)
    assert stats["batch_size"] == sizes[-1] < 8
    assert stats["variance_reduction"] == other_stats["variance_reduction"] > 2


def test_ranks_split_the_short_last_step_evenly(seen):
    (zero, length), (one, _) = seen["short last batch"]
    assert (length, list(map(len, zero)), list(map(len, one))) == (3, [8, 8, 3], [8, 8, 3])
    assert set(flatten(zero + one)) == set(range(37))


def test_unsharded_ranks_shrink_their_batches_only_together(seen):
    zero, one = seen["unsharded batch sizes"]
    assert zero == one
    assert zero[:4] == [16] * 4
    assert zero[-1] < 16


def test_ranks_get_equal_lengths_in_each_step(seen):
    zero, one = ([{index % 20 for index in batch} for batch in rank] for rank in seen["grouped"])
    assert zero == one
    assert sorted(flatten(zero)) == list(range(20))


def test_sync_takes_the_furthest_step_and_every_ranks_examples(seen):
    assert seen["skipping"] == [(3, 4 * 8 / 240)] * 2


def test_version_1_states_resume_on_two_ranks(seen):
    assert seen["stored"] == [[type(rule).__name__ for rule in RULES]] * 2


def test_loader_built_before_the_group_shards_with_rank_zeros_seed(seen):
    zero, one = seen["early"]
    assert seen["early"] == seen["late"]
    assert len(set(flatten(zero + one))) == 2 * 8 * 8


@pytest.mark.parametrize("sampler", ["distributed", "declared", "shuffling"])
def test_samplers_are_sharded_once(seen, sampler):
    zero, one = seen[sampler]
    assert len(zero) == len(one) == 10
    assert sorted(flatten(zero + one)) == list(range(80))


@pytest.mark.parametrize(
    ("scenario", "hint"),
    [
        ("unsynced", "loader.sync()"),
        ("undeclared", "num_replicas"),
        ("subsets", "shard=False"),
        ("unequal", "80 on rank 0, 160 on rank 1"),
        ("depth untold", "find_unused_parameters=True"),
        ("stream unstated", "shard="),
    ],
)
def test_invalid_configurations_raise_on_every_rank(seen, scenario, hint):
    assert all(hint in message for message in seen[scenario])


def test_unsharded_ranks_keep_their_own_tables_and_take_equal_steps(seen):
    assert seen["unsharded"] == [(90, 80), (90, 160)]
    assert seen["foreign table"][0] is None
    assert "rank 0" in seen["foreign table"][1]


def test_steps_do_not_communicate_and_an_epoch_sends_only_what_was_trained(seen):
    for during_steps, sent in seen["traffic"]:
        assert during_steps == 0
        assert 5000 * 8 < sent < 5000 * 10


def test_indices_stay_exact_past_2_to_the_24(seen):
    assert seen["exact"] == [[n if n % 2 and n < 16 else 0 for n in range(20)]] * 2


def test_depth_under_ddp(seen):
    zero, one = seen["depth"]
    assert zero == one
    assert zero[2][0] != zero[1][0]
    assert zero[0][1] != zero[1][1] == zero[2][1] != zero[3][1]


def test_shared_stream_is_split(seen):
    (zero, _), (one, _) = seen["stream shared"]
    assert len(zero) == len(one) == 10
    assert not set(flatten(zero)) & set(flatten(one))


def test_stream_that_ends_early_ends_the_epoch_everywhere(seen):
    for batches, warnings in seen["stream uneven"]:
        assert len(batches) == 11
        assert any("rank 0 ended" in warning for warning in warnings)
    assert [len(batches) for batches, _ in seen["sized uneven"]] == [11, 11]


@parametrize_rules(ALL_RULES)
def test_killed_job_resumes_exactly(directory, seen, rule):
    for rank in range(2):
        _, after, table = torch.load(directory / f"resumed2-{rank}.pt")[str(rule)]
        uninterrupted, final_table, _, _ = seen[str(rule)][rank]
        assert seen["before", str(rule)][rank][0] + after == uninterrupted
        assert table == final_table


@parametrize_rules(ALL_RULES)
def test_table_is_restored_on_three_ranks(directory, seen, rule):
    ranks = [torch.load(directory / f"resumed3-{rank}.pt")[str(rule)] for rank in range(3)]
    for restored, after, table in ranks:
        assert restored == seen["before", str(rule)][0][1]
        assert len(after) % round(rule.keep * 10) == 0 < len(after) == len(ranks[0][1])
        assert table == ranks[0][2]
