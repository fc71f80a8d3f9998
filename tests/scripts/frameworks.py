"""Lightning, Fabric, accelerate and ffcv on two ranks, for torchrun. Each saves its results."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from sbloader import Adaptive, Prioritized
from sbloader.integrations.accelerate import AcceleratedLoader
from sbloader.integrations.fabric import FabricLoader
from sbloader.integrations.lightning import DepthCallback
from tests import test_ffcv, test_lightning, test_stock_equivalence
from tests.helpers import Stream, compute_losses, create_loader, flatten, train_epoch

directory, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
SIZE, SAVED_STEP = 256, 27


def run_lightning():
    """Runs first: Lightning starts the process group, after the loaders are built."""
    loaders = [create_loader(size=SIZE, seed=rank) for _ in range(3)]
    fit = partial(test_lightning.fit, max_epochs=4, devices=2)
    strategy = "ddp_find_unused_parameters_true"
    saving = ModelCheckpoint(directory, "step", every_n_train_steps=SAVED_STEP)
    uninterrupted = fit(loaders[0], DepthCallback("net.1"), saving, strategy=strategy)
    path = directory / "step.ckpt"
    resumed = fit(loaders[1], DepthCallback("net.1"), ckpt_path=path, strategy=strategy)
    with pytest.raises(ValueError, match="find_unused_parameters"):
        fit(loaders[2], DepthCallback("net.1"), strategy="ddp")
    return uninterrupted.batches, resumed.batches, loaders[1].losses.tolist()


def train_and_resume(loader, save, load):
    batches = []
    for _ in range(4):
        for indices, batch in loader:
            loader.record(indices, compute_losses(batch))
            batches.append(batch.tolist())
            if len(batches) == SAVED_STEP:
                save()
    if rank == 0:
        loader.state_dict()  # between epochs, this must not wait for the other rank
    dist.barrier()
    load()
    return batches, train_epoch(loader), loader.losses.tolist()


def run_fabric():
    fabric, path = (
        Fabric(accelerator="cpu", strategy="ddp", devices=2),
        directory / "selecting.ckpt",
    )
    fabric.launch()
    prepared = fabric.setup_dataloaders(DataLoader(range(SIZE), 8, shuffle=True))
    state = {"loader": FabricLoader(fabric, prepared, Prioritized())}
    save, load = (partial(method, path, state) for method in (fabric.save, fabric.load))
    return train_and_resume(state["loader"], save, load)


def run_accelerate(batch_size=8, **options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    prepared = accelerator.prepare(DataLoader(range(SIZE), batch_size, shuffle=True))
    with pytest.raises(ValueError, match="Omit shard="):
        AcceleratedLoader(accelerator, prepared, shard=False)
    loader = AcceleratedLoader(accelerator, prepared, Prioritized())
    path = directory / f"accelerate{list(options)}"
    save, load = (partial(m, path) for m in (accelerator.save_state, accelerator.load_state))
    return train_and_resume(loader, save, load)


def read_accelerate_stream(**options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    prepared = accelerator.prepare(DataLoader(Stream(range(64)), 8))
    expected = [batch.tolist() for batch in prepared]
    return expected, [batch.tolist() for _, batch in AcceleratedLoader(accelerator, prepared)]


def run_ffcv():
    ffcv_loader = test_ffcv.create_ffcv_loader(
        directory / "numbers.beton", distributed=True, seed=0, indices=range(224)
    )
    loader, batches = test_ffcv.wrap_ffcv_loader(ffcv_loader), []
    for indices, (_, numbers) in (item for _ in range(2) for item in loader):
        loader.record(indices, compute_losses(indices))
        batches.append(numbers[:, 0].tolist())
    return len(batches), flatten(batches)


results["lightning"] = run_lightning()
results["fabric"] = run_fabric()
results["accelerate"] = run_accelerate()
results["accelerate split_batches"] = run_accelerate(16, split_batches=True)
results["accelerate dispatch_batches"] = run_accelerate(dispatch_batches=True)
results["accelerate streams"] = [
    read_accelerate_stream(dispatch_batches=is_dispatched, split_batches=is_split)
    for is_dispatched in (False, True)
    for is_split in (False, True)
]
results["ffcv"] = run_ffcv()

check_equivalence = partial(test_stock_equivalence.check_equivalence, rule=Adaptive())
for run, size in (
    (test_stock_equivalence.run_torch, 74),
    (partial(test_stock_equivalence.run_lightning, devices=2, strategy="ddp"), 74),
    (partial(test_stock_equivalence.run_fabric, devices=2, strategy="ddp"), 74),
    (test_stock_equivalence.run_accelerate, 80),  # accelerate would pad a short last batch
):
    check_equivalence(run, directory=directory, size=size)

strategy = ModelParallelStrategy(lambda model, _: model, 1, tensor_parallel_size=2)
fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
fabric.launch()
with pytest.raises(ValueError, match="data parallelism only"):
    FabricLoader(fabric, DataLoader(range(SIZE), 8))

torch.save(results, directory / f"results{rank}.pt")
dist.barrier()
dist.destroy_process_group()
