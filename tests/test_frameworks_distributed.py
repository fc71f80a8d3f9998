"""Frameworks on two gloo ranks: see frameworks.py and sharded_model.py in tests/scripts."""

import pytest
import torch

from tests import test_ffcv
from tests.helpers import ALL_RULES, flatten, run_torchrun


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frameworks")
    test_ffcv.write_beton(directory / "numbers.beton")
    run_torchrun(2, "tests/scripts/frameworks.py", directory)
    return [torch.load(directory / f"results{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    "framework",
    [
        "lightning",
        "fabric",
        "accelerate",
        "accelerate split_batches",
        "accelerate dispatch_batches",
    ],
)
def test_ranks_split_the_data_share_the_table_and_resume(ranks, framework):
    batches, resumed_batches, tables = zip(*(rank[framework] for rank in ranks), strict=True)
    assert sorted(flatten(batches[0][:16] + batches[1][:16])) == list(range(256))
    assert len(batches[0]) == len(batches[1]) == 32
    assert resumed_batches == (batches[0][27:], batches[1][27:])
    assert tables[0] == tables[1]


def test_each_rank_reads_the_batches_of_its_prepared_stream(ranks):
    for rank in ranks:
        assert [len(batches) for _, batches in rank["accelerate streams"]] == [4, 8, 4, 8]
        assert all(batches == expected for expected, batches in rank["accelerate streams"])


def test_a_distributed_ffcv_loader_is_sharded_once(ranks):
    step_counts, numbers = zip(*(rank["ffcv"] for rank in ranks), strict=True)
    assert step_counts == (14, 14)
    assert sorted(flatten(numbers)) == list(range(224))


def test_under_fsdp2_every_rule_resumes_exactly_or_raises_at_construction(tmp_path):
    run_torchrun(2, "tests/scripts/sharded_model.py", tmp_path)
    names = [type(rule).__name__ for rule in ALL_RULES]
    raising = {
        "dataset": {"Katharopoulos"},
        "own dataset": {"StaleSB", "SelectiveBackprop", "Katharopoulos"},
        "stream": set(names) - {"Adaptive"},
    }
    assert torch.load(tmp_path / "outcomes.pt") == {
        (data, name): "raises" if name in raising[data] else "resumes"
        for data in raising
        for name in names
    }
