"""These need a GPU, and skip without one."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sbloader import DepthScheduler, ResolutionScheduler, SelectiveLoader
from sbloader.torch._distributed import DefaultGroup
from tests.helpers import (
    ALL_RULES,
    create_loader,
    parametrize_rules,
    round_trip_state,
    train_first_pass,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compute_losses(model, batch):
    x, y = (tensor.cuda(non_blocking=True) for tensor in batch)
    with torch.autocast("cuda"):
        return nn.functional.cross_entropy(model(x), y, reduction="none")


@parametrize_rules(ALL_RULES)
def test_record_never_waits_for_the_gpu(rule):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)).cuda()
    inputs = torch.randn(1800, 4)
    data = TensorDataset(inputs, inputs[:, :3].argmax(1))
    baseline_loader = DataLoader(data, 6, shuffle=True, pin_memory=True)
    loader = SelectiveLoader(baseline_loader, rule, model=model, score=compute_losses)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
    depth = DepthScheduler(model, "1", epochs=4)
    for epoch in range(4):
        depth.set_epoch(epoch)
        for indices, batch in loader:
            assert batch[0].is_pinned()
            losses = compute_losses(model, batch)
            with forbid_synchronization(), torch.autocast("cuda"):
                loss = loader.record(indices, losses)
                assert loader.compute_mean(indices, losses > 1).is_cuda
                loader.stats()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert loader.losses[indices[-1]] == pytest.approx(losses[-1].item())
    stats = loader.stats()
    assert 0 < stats["train_loss"] < 1
    assert stats["examples_trained"] < 4 * 1800
    loader.load_state_dict(round_trip_state(loader.state_dict()))
    assert loader.stats() == stats


def test_an_unweighted_backward_pass_raises_on_the_gpu():
    loader, parameter = create_loader(), torch.ones((), device="cuda", requires_grad=True)
    train_first_pass(loader)
    indices, _ = next(iter(loader))
    losses = indices.cuda() * parameter
    loader.record(indices, losses)
    with pytest.raises(RuntimeError, match="unweighted"):
        losses.mean().backward()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32])
def test_resizing_matches_the_cpu_and_never_waits(dtype):
    images = torch.randint(256, (4, 3, 32, 32)).to(dtype, memory_format=torch.channels_last)
    scheduler, on_gpu = ResolutionScheduler(epochs=10), images.cuda()
    scheduler.set_epoch(0)
    with forbid_synchronization(), torch.autocast("cuda"):
        resized = scheduler.resize_images(on_gpu)
    assert (resized.dtype, resized.stride(1)) == (dtype, 1)
    expected = scheduler.resize_images(images).float()
    torch.testing.assert_close(resized.cpu().float(), expected, atol=1, rtol=0)


def test_synchronization_is_detected():
    with forbid_synchronization(), pytest.raises(RuntimeError, match="synchroniz"):
        torch.ones(1, device="cuda").item()


def test_nccl_collectives_return_the_values_exactly(tmp_path):
    """In a group of one, because NCCL needs a GPU for each rank."""
    dist.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        group, indices = DefaultGroup(), np.array([2**40 + 1, 3])
        assert [array.tolist() for array in group.gather(indices)] == [[2**40 + 1, 3]]
        assert group.broadcast(2**62 + 1) == 2**62 + 1
    finally:
        dist.destroy_process_group()
