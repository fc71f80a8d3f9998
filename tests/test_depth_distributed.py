"""DepthScheduler under DDP and FSDP2, on two gloo ranks."""

import pytest
import torch

from tests.helpers import run_torchrun


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("depth")
    run_torchrun(2, "tests/scripts/depth_ranks.py", directory)
    return torch.load(directory / "outcomes.pt")


@pytest.mark.parametrize("run", ["uninterrupted", "resumed at 1", "resumed at 3"])
@pytest.mark.parametrize(
    "setup",
    [
        "skip, ddp",
        "skip, sharded root",
        "skip, sharded blocks",
        "skip, sharded layers",
        "grow, sharded root",
        "grow, sharded layers",
    ],
)
def test_two_ranks_match_one_process_and_resume_from_predictor_epochs(outcomes, setup, run):
    assert len(outcomes[setup]["expected"]) >= 8
    torch.testing.assert_close(outcomes[setup][run], outcomes[setup]["expected"])


def test_growing_a_sharded_model_raises(outcomes):
    assert "then apply fully_shard" in outcomes["grow after sharding"]


def test_reentrant_checkpointing_under_ddp_raises(outcomes):
    assert "use_reentrant=False" in outcomes["reentrant"]
