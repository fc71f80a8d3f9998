"""Datasets whose examples are their own indices, so that a test can check what was loaded."""

import io
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils.data import DataLoader, Dataset, IterableDataset

from sbloader import (
    Adaptive,
    Katharopoulos,
    Prioritized,
    SelectiveBackprop,
    SelectiveLoader,
    SelectiveSampler,
    StaleSB,
    Uniform,
)

ROOT = Path(__file__).parent.parent
ADAPTIVE = Adaptive(min_batch_size=1)  # so that the small test batches can shrink
PLANNED_RULES = [Prioritized(), StaleSB(), Uniform(0.5)]
POOL_RULES = [SelectiveBackprop(), Katharopoulos()]
RULES = PLANNED_RULES + POOL_RULES  # those with fewer steps than the baseline
ALL_RULES = [ADAPTIVE, *RULES]


def parametrize_rules(rules=RULES):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: type(rule).__name__)


class IndexDataset(Dataset):
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


class SizedStream(Stream):
    def __len__(self):
        return len(self.numbers)


def compute_losses(numbers):
    """Skewed losses: every tenth example is hard."""
    numbers = torch.as_tensor(numbers)
    return (numbers % 10 == 0) * 5.0 + (numbers * 37 % 101) / 1000


def wrap_loader(loader, rule=None, score=compute_losses, seed=0, **options):
    """By default with Prioritized, which selects even in a short test."""
    model, rule = torch.nn.Identity(), rule or Prioritized()
    return SelectiveLoader(
        loader, rule, model=model, score=lambda _, batch: score(batch), seed=seed, **options
    )


def create_loader(rule=None, size=240, batch_size=8, seed=0, **options):
    return wrap_loader(
        DataLoader(IndexDataset(size), batch_size, shuffle=True, **options), rule, seed=seed
    )


def train_epoch(loader, loss=compute_losses, steps=None):
    """Train for an epoch, or part of one, and return its batches of indices."""
    batches = []
    for item in islice(loader, steps):
        indices = item if isinstance(loader, SelectiveSampler) else item[0]
        loader.record(indices, loss(indices))
        batches.append(indices.tolist())
    assert batches, "the epoch was empty"
    return batches


def train_weighted_epoch(loader, loss=compute_losses, steps=None):
    """As train_epoch, but return each batch's indices and weights."""
    batches = []
    for item in islice(loader, steps):
        indices = item if isinstance(loader, SelectiveSampler) else item[0]
        batches.append((indices.tolist(), loader.weights(indices).tolist()))
        loader.record(indices, loss(indices))
    assert batches, "the epoch was empty"
    return batches


def flatten(batches):
    return [index for batch in batches for index in batch]


def train_first_pass(loader, loss=compute_losses):
    return [
        batch
        for _ in range(int(np.ceil(1 / loader.rule.keep)))
        for batch in train_epoch(loader, loss)
    ]


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def get_state_without_timers(loader):
    state = loader.state_dict()
    tally = state["statistics"]["tally"]
    state["statistics"]["tally"] = {k: v for k, v in tally.items() if not k.startswith("seconds")}
    return state


def run_python(*arguments, python=sys.executable, cwd=ROOT, check=True):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def run_torchrun(ranks, *arguments, **options):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_python(*launch, *arguments, **options)


def invoke_command(module, *arguments, status=0):
    result = CliRunner().invoke(module.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
