"""Runs DepthScheduler under DDP and FSDP2 on each rank. Rank 0 saves the outcomes."""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from sbloader import DepthScheduler

OUTPUT_DIRECTORY = Path(sys.argv[1])
EPOCHS = 4
INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)).double()


class Model(nn.Module):
    def __init__(self, use_reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.use_reentrant = nn.Linear(4, 4), use_reentrant
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        self.double()

    def forward(self, x):
        if self.use_reentrant is None:
            return {"output": self.blocks(self.stem(x))}
        return {"output": checkpoint(self.blocks, self.stem(x), use_reentrant=self.use_reentrant)}


def skip_block(model):
    return DepthScheduler(model, "blocks.1", epochs=EPOCHS, schedule="alternate")


def grow_model(model):
    return DepthScheduler.grow(model, input="stem", block="blocks.0", copies=1, epochs=EPOCHS)


def shard(model, unit_type=()):
    for module in list(model.modules())[:0:-1]:
        if isinstance(module, unit_type):
            fully_shard(module)
    return fully_shard(model)


def shard_blocks(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def wrap_in_ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def shard_after(scheduler, unit_type=()):
    shard(scheduler.model, unit_type)
    return scheduler


SETUPS = {
    "skip, ddp": lambda: skip_block(wrap_in_ddp(Model(use_reentrant=False))),
    "skip, sharded root": lambda: skip_block(shard(Model())),
    "skip, sharded blocks": lambda: skip_block(shard_blocks(Model())),
    "skip, sharded layers": lambda: shard_after(skip_block(Model()), nn.Linear),
    "grow, sharded root": lambda: shard_after(grow_model(Model())),
    "grow, sharded layers": lambda: shard_after(grow_model(Model()), nn.Linear),
}


def train(scheduler, inputs, epochs=range(EPOCHS), load_path=None, save_path=None):
    model = scheduler.model
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    if load_path:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    for epoch in epochs:
        scheduler.set_epoch(epoch)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            model.train()(inputs)["output"].square().mean().backward()
            optimizer.step()
        if save_path and epoch == epochs[-1]:
            state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=save_path)
        with torch.no_grad():
            model.eval()(inputs)
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def get_error_message(function):
    try:
        function()
    except ValueError as error:
        return str(error)
    return ""


dist.init_process_group("gloo", timeout=timedelta(seconds=60))
train_on_shard = partial(train, inputs=INPUTS.chunk(2)[dist.get_rank()])
outcomes = {}
for name, build_scheduler in SETUPS.items():
    reference = grow_model(Model()) if name.startswith("grow") else skip_block(Model())
    outcomes[name] = {"expected": train(reference, INPUTS)}
    outcomes[name]["uninterrupted"] = train_on_shard(build_scheduler())
    for stop in (1, 3):
        path = OUTPUT_DIRECTORY / f"{name}, {stop}"
        train_on_shard(build_scheduler(), epochs=range(stop), save_path=path)
        outcomes[name][f"resumed at {stop}"] = train_on_shard(
            build_scheduler(), epochs=range(stop, EPOCHS), load_path=path
        )
outcomes["grow after sharding"] = get_error_message(lambda: grow_model(shard(Model())))
outcomes["reentrant"] = get_error_message(
    lambda: train_on_shard(skip_block(wrap_in_ddp(Model(use_reentrant=True))))
)
if dist.get_rank() == 0:
    torch.save(outcomes, OUTPUT_DIRECTORY / "outcomes.pt")
dist.destroy_process_group()
