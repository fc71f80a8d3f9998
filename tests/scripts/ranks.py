"""Scenarios for torchrun. Each rank saves what it saw, and test_distributed.py checks it."""

import os
import pickle
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from sbloader import DepthScheduler, Prioritized, SelectiveBackprop, Uniform
from sbloader.torch._distributed import DefaultGroup
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    ROOT,
    RULES,
    IndexDataset,
    SizedStream,
    Stream,
    compute_losses,
    create_loader,
    train_epoch,
    wrap_loader,
)
from tests.test_stored_states import check_stored_state

DIRECTORY = Path(sys.argv[2])
RANK = int(os.environ["RANK"])
early = create_loader(seed=RANK + 7)  # built before the group, as under Lightning
dist.init_process_group("gloo", timeout=timedelta(seconds=120))


def catch_error(action):
    try:
        return action()
    except (ValueError, RuntimeError) as error:
        return str(error)


def train(loader, epochs=6, stop=None):
    """Under DDP, so unequal steps would hang. Losses differ by rank and drift."""
    torch.manual_seed(0)
    model, steps = DistributedDataParallel(nn.Linear(1, 1)), []
    for number in range(loader.epoch, epochs):
        for indices, batch in loader:
            losses = (
                compute_losses(batch) * (1 + RANK + number)
                + 0 * model(batch[:, None].float())[:, 0]
            )
            loss = loader.record(indices, losses)
            loss.backward()
            steps.append((number, batch.tolist(), loss.item()))
            if len(steps) == stop:
                return steps
    loader.sync()
    return steps


def measure_traffic(loader):
    """The collectives during an epoch's steps, and the bytes that one rank then sends."""
    sent, gather = [], DefaultGroup.gather
    DefaultGroup.gather = lambda self, value: (
        sent.append(len(pickle.dumps(value))) or gather(self, value)
    )
    during = []
    for indices, _ in loader:
        loader.record(indices, compute_losses(indices))
        during.append(len(sent))
    sent.clear()
    loader.sync()
    DefaultGroup.gather = gather
    return during[-1] - during[0], sum(sent)


class Shard:
    def __init__(self, declared):
        if declared:
            self.num_replicas = 2

    def __iter__(self):
        return iter(range(RANK, 80, 2))


def train_with_depth(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
    ddp = DistributedDataParallel(model, **options)
    scheduler = DepthScheduler(ddp, ["1"], epochs=4, schedule="alternate")
    optimizer, weights = torch.optim.AdamW(ddp.parameters(), 0.1), []
    for number in range(4):
        scheduler.set_epoch(number)
        for _ in range(2):
            optimizer.zero_grad()
            ddp(torch.full((3, 2), 1.0 + RANK)).sum().backward()
            optimizer.step()
        weights.append([model[0].weight.tolist(), model[1].weight.tolist()])
    return weights


def train_on_stream(data, shard):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = train(wrap_loader(DataLoader(data, 4), SelectiveBackprop(), shard=shard), 1)
    return [batch for _, batch, _ in steps], [str(warning.message) for warning in caught]


def record_large_indices():
    members = [2**24 + 1 + 2 * n for n in range(8)]
    baseline_loader = DataLoader(IndexDataset(2**24 + 20), 2, sampler=SubsetRandomSampler(members))
    loader = wrap_loader(baseline_loader, Uniform(1))
    train_epoch(loader, lambda indices: (indices - 2**24).bfloat16())
    loader.sync()
    return np.nan_to_num(loader.losses[2**24 :]).tolist()


def resume_stored_states():
    stored = torch.load(ROOT / "tests/stored/loader-states-v1-2-ranks.pt")
    names = [type(rule).__name__ for rule in RULES]
    for rule, name in zip(RULES, names, strict=True):
        check_stored_state(create_loader(rule, seed=9), stored[f"shuffled {name}"], RANK)
    return names


def measure_unsharded_batch_sizes():
    """Only rank 0's losses are skewed, until both are."""
    loader = wrap_loader(DataLoader(range(320), 16, shuffle=True), ADAPTIVE, shard=False)
    losses = [compute_losses if RANK == 0 else torch.ones_like] * 3 + [compute_losses] * 5
    return [len(train_epoch(loader, lambda i, loss=loss: loss(i).float())[0]) for loss in losses]


def record_on_rank_zero_only():
    """Return the synchronized step, after rank 1 skipped its last two batches."""
    loader = create_loader()
    for step, (indices, _) in zip(range(3), loader, strict=False):
        if RANK == 0 or step == 0:
            loader.record(indices, compute_losses(indices))
    loader.sync()
    return loader.step, loader.stats()["coverage"]


def run_scenarios():
    seen = {}
    for rule in ALL_RULES:
        loader = create_loader(rule, seed=RANK)
        seen[str(rule)] = train(loader), loader.losses.tolist(), len(loader), loader.stats()
    seen["early"], seen["late"] = train_epoch(early), train_epoch(create_loader(seed=7))
    seen["unsynced"] = catch_error(early.state_dict)
    samplers = {
        "distributed": DistributedSampler(IndexDataset(80)),
        "declared": Shard(True),
        "undeclared": Shard(False),
        "shuffling": np.random.default_rng(RANK).permutation(80).tolist(),
        "subsets": SubsetRandomSampler(range(RANK, 80, 2)),
    }
    for name, sampler in samplers.items():
        loader = wrap_loader(DataLoader(IndexDataset(80), 4, sampler=sampler))
        seen[name] = catch_error(lambda loader=loader: train_epoch(loader) + train_epoch(loader))
    unequal = DataLoader(IndexDataset(80 + 80 * RANK), 4, shuffle=True)
    seen["unequal"] = catch_error(lambda: train_epoch(wrap_loader(unequal)))
    own = wrap_loader(unequal, shard=False)
    seen["unsharded"] = len(train(own)), len(own.losses)
    rank_zeros = DefaultGroup().broadcast(
        wrap_loader(DataLoader(IndexDataset(8)), shard=False).state_dict()
    )
    other = wrap_loader(DataLoader(IndexDataset(8)), shard=False)
    seen["foreign table"] = catch_error(lambda: other.load_state_dict(rank_zeros))
    seen["traffic"] = measure_traffic(create_loader(Prioritized(0.01), 1_000_000, 10))
    seen["unsharded batch sizes"] = measure_unsharded_batch_sizes()
    grouped = wrap_loader(DataLoader(range(320), 8), Uniform(1), lengths=np.arange(320) % 20)
    seen["grouped"] = train_epoch(grouped)
    seen["skipping"] = record_on_rank_zero_only()
    seen["stored"] = resume_stored_states()
    short = create_loader(Uniform(1), size=37)
    seen["short last batch"] = train_epoch(short), len(short)
    seen["exact"] = record_large_indices()
    seen["depth"] = train_with_depth(find_unused_parameters=True)
    seen["depth untold"] = catch_error(train_with_depth)
    seen["stream unstated"] = catch_error(lambda: train_on_stream(Stream(range(8)), None))
    seen["stream shared"] = train_on_stream(Stream(range(250)), True)
    seen["stream uneven"] = train_on_stream(Stream(range(132 + 300 * RANK)), False)
    seen["sized uneven"] = train_on_stream(SizedStream(range(132 + 300 * RANK)), False)
    return seen


def train_until_killed():
    seen = run_scenarios()
    for number, rule in enumerate(ALL_RULES):
        loader = create_loader(rule, seed=RANK)
        before = train(loader, stop=4 * len(loader) + 2)
        loader.sync()
        if RANK == 0:
            torch.save(loader.state_dict(), DIRECTORY / f"state{number}.pt")
        seen["before", str(rule)] = before, loader.losses.tolist()
    torch.save(seen, DIRECTORY / f"first{RANK}.pt")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume_training():
    seen = {}
    for number, rule in enumerate(ALL_RULES):
        loader = create_loader(rule, seed=99)
        loader.load_state_dict(torch.load(DIRECTORY / f"state{number}.pt"))
        seen[str(rule)] = loader.losses.tolist(), train(loader), loader.losses.tolist()
    torch.save(seen, DIRECTORY / f"resumed{dist.get_world_size()}-{RANK}.pt")


{"until_killed": train_until_killed, "resumed": resume_training}[sys.argv[1]]()
dist.barrier()  # gloo can abort if a process exits straight after a gather
dist.destroy_process_group()
