"""Every rule under FSDP2 on two ranks, with torch.distributed.checkpoint, for torchrun."""

import sys
from datetime import timedelta
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from sbloader import Katharopoulos, SelectiveLoader
from tests.helpers import ALL_RULES, Stream, compute_losses

dist.init_process_group("gloo", timeout=timedelta(seconds=120))
directory, rank, mesh = Path(sys.argv[1]), dist.get_rank(), init_device_mesh("cpu", (2,))
EPOCHS = 5
DATA = {
    "dataset": lambda: (DataLoader(range(94), 8, shuffle=True), None),
    "own dataset": lambda: (DataLoader(range(40 + 14 * rank), 8, shuffle=True), False),
    "stream": lambda: (DataLoader(Stream(range(48)), 8), True),
}


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 2))


def shard_model(model):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compute_model_losses(model, numbers):
    return compute_losses(numbers) * (1 + model(numbers[:, None] / 100).square().mean(1))


def train(rule, data, is_resumed):
    """Save after the first step of the last epoch. Return the later batches, and the weights."""
    model, (dataloader, shard) = shard_model(create_model()), DATA[data]()
    loader = SelectiveLoader(dataloader, rule, model=model, score=compute_model_losses, shard=shard)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), []
    state = {"model": model, f"loader{rank}" if loader.has_rank_local_table else "loader": loader}
    path = directory / f"{data} {type(rule).__name__}"
    if is_resumed:
        dcp.load(state, checkpoint_id=path)
    for epoch in range(loader.epoch, EPOCHS):
        for indices, numbers in loader:
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
            optimizer.zero_grad()
            loader.record(indices, compute_model_losses(model, numbers)).backward()
            optimizer.step()
            batches.append(numbers.tolist())
            if (epoch, loader.step) == (EPOCHS - 1, 1):
                loader.sync()
                dcp.save(state, checkpoint_id=path)
                batches.clear()
    assert batches
    return batches, [parameter.full_tensor().tolist() for parameter in model.parameters()]


outcomes = {}
for data, rule in product(DATA, ALL_RULES):
    try:
        expected = train(rule, data, is_resumed=False)
    except ValueError as error:
        if "Under FSDP" not in str(error) and "which a stream" not in str(error):
            raise
        outcomes[data, type(rule).__name__] = "raises"
    else:
        is_exact = train(rule, data, is_resumed=True) == expected
        outcomes[data, type(rule).__name__] = "resumes" if is_exact else "differs"

# Frameworks shard the model after the loader is built.
model, (dataloader, _) = create_model(), DATA["dataset"]()
loader = SelectiveLoader(dataloader, Katharopoulos(), model=model, score=compute_model_losses)
shard_model(model)
with pytest.raises(ValueError, match="Under FSDP"):
    next(iter(loader))

if rank == 0:
    torch.save(outcomes, directory / "outcomes.pt")
dist.barrier()
dist.destroy_process_group()
