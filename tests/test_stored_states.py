"""States of format version 1, with the batches that release 0.1.0 emitted after loading them."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from sbloader import Prioritized, SelectiveBackprop, SelectiveLoader, SelectiveSampler
from tests.helpers import (
    ROOT,
    IndexDataset,
    Stream,
    compute_losses,
    create_loader,
    parametrize_rules,
    round_trip_state,
    train_epoch,
    train_weighted_epoch,
    wrap_loader,
)

STORED = torch.load(ROOT / "tests/stored/loader-states-v1-1-rank.pt")
BATCHES = [list(range(n, n + 4 + n % 3)) for n in range(0, 234, 6)]


def check_stored_state(loader, stored, rank=0):
    loader.load_state_dict(stored["state"])
    loader.sync()
    loader.load_state_dict(round_trip_state(loader.state_dict()))
    np.testing.assert_equal(loader.losses, np.float32(stored["losses"]))
    assert (loader.epoch, loader.stats()["examples_trained"]) == (4, stored["examples_trained"])
    # Prioritized plans new epochs with other constants than 0.1.0 did.
    epoch_count = 1 if isinstance(loader.rule, Prioritized) else 3
    for expected in stored["following_epochs"][rank][:epoch_count]:
        assert train_weighted_epoch(loader) == expected


@parametrize_rules()
def test_shuffled_loader_resumes(rule):
    check_stored_state(create_loader(rule, seed=9), STORED[f"shuffled {type(rule).__name__}"])


@parametrize_rules()
def test_batch_sampler_resumes(rule):
    loader = wrap_loader(DataLoader(IndexDataset(240), batch_sampler=BATCHES), rule, seed=9)
    check_stored_state(loader, STORED[f"batch_sampler {type(rule).__name__}"])


def test_loader_without_a_rule_resumes_with_prioritized():
    loader = SelectiveLoader(DataLoader(IndexDataset(240), 8, shuffle=True))
    check_stored_state(loader, STORED["shuffled Prioritized"])
    assert (loader.rule, len(loader)) == (Prioritized(), 15)


def test_stream_resumes():
    loader = wrap_loader(DataLoader(Stream(range(240)), 8), SelectiveBackprop())
    loader.load_state_dict(STORED["stream"]["state"])
    assert train_weighted_epoch(loader) == STORED["stream"]["following_epochs"][0][0]


def test_state_from_before_the_first_epoch_loads():
    loader = create_loader(seed=9)
    loader.load_state_dict(STORED["new"]["state"])
    assert train_epoch(loader) == train_epoch(create_loader())


@parametrize_rules()
def test_sampler_resumes(rule):
    stored = torch.load(ROOT / "tests/stored/states-v1.pt")[type(rule).__name__]
    sampler = SelectiveSampler(60, 5, rule, score=compute_losses)
    sampler.load_state_dict(stored["state"])
    assert sampler.losses.tolist() == stored["losses"]
    assert sampler.stats()["examples_trained"] == stored["trained"]
    assert len(train_epoch(sampler)) == len(sampler) - 2


def test_incomplete_state_raises():
    state = STORED["shuffled Prioritized"]["state"]
    with pytest.raises(ValueError, match="incomplete"):
        create_loader().load_state_dict(state | {"progress": {}})
