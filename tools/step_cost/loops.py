"""Hand-written torch loops, on the smallest example model."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from examples.batches import AugmentedImages, build_dataloader
from examples.image_models import build_image_model
from examples.settings import Settings
from examples.task import Split
from examples.training import build_optimizer
from sbloader import DepthScheduler, Prioritized, SelectiveBackprop, SelectiveLoader, Uniform
from tools.step_cost.pairing import Timer, build_loop_timer

SETTINGS = Settings(model="cnn-small", lr=0.01, device="cpu")
SHAPE = (28, 28, 1)

TimerPairs = Iterator[tuple[Timer, Timer]]


def generate_images(size: int) -> Split:
    rng = np.random.default_rng(0)
    return Split(
        rng.integers(256, size=(size, *SHAPE), dtype=np.uint8), rng.integers(10, size=size)
    )


def build_baseline_loader(size: int, workers: int = 0) -> Any:
    return build_dataloader(
        AugmentedImages(generate_images(size), 1, False), replace(SETTINGS, workers=workers)
    )


def build_model() -> nn.Module:
    return build_image_model(SETTINGS.model, SHAPE, 10)


def compute_loss(loader: object, model: nn.Module, batch: Any) -> torch.Tensor:
    if isinstance(loader, SelectiveLoader):
        indices, (x, y) = batch
        return loader.record(indices, F.cross_entropy(model(x), y, reduction="none"))
    return F.cross_entropy(model(batch[0]), batch[1])


def build_training_timer(
    loader: Any, model: nn.Module, backward: Callable[..., Any] = torch.Tensor.backward
) -> Timer:
    optimizer = build_optimizer(model, SETTINGS)

    def step(batch: Any) -> None:
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = compute_loss(loader, model, batch)
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()

    return build_loop_timer(loader, step)


def wrap_without_selection(loader: Any) -> SelectiveLoader[Any]:
    return SelectiveLoader(loader, Prioritized(1))


def _build_timers(loader: Any, model: nn.Module) -> tuple[Timer, Timer]:
    return build_training_timer(loader, model), build_training_timer(
        wrap_without_selection(loader), model
    )


def build_dataloader_timers(size: int, workers: int = 0) -> TimerPairs:
    yield _build_timers(build_baseline_loader(size, workers), build_model())


def build_ddp_timers(size: int) -> TimerPairs:
    """Under torchrun, with its ranks; otherwise in a group of one."""
    with TemporaryDirectory() as directory:
        if dist.is_torchelastic_launched():
            if not dist.is_initialized():
                dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", f"file://{directory}/group", rank=0, world_size=1)
        data = build_baseline_loader(size).dataset
        sampler: Any = torch.utils.data.DistributedSampler(data)
        loader = DataLoader(data, 128, sampler=sampler, drop_last=True, collate_fn=tuple)
        yield _build_timers(loader, nn.parallel.DistributedDataParallel(build_model()))
        if not dist.is_torchelastic_launched():
            dist.destroy_process_group()


def build_accelerate_timers(size: int) -> TimerPairs:
    from accelerate import Accelerator

    from sbloader.integrations.accelerate import AcceleratedLoader

    accelerator = Accelerator(cpu=True)
    model, prepared = accelerator.prepare(build_model(), build_baseline_loader(size))
    selective = AcceleratedLoader(accelerator, prepared, Prioritized(1))
    yield (
        build_training_timer(prepared, model, accelerator.backward),
        build_training_timer(selective, model, accelerator.backward),
    )


def build_fabric_timers(size: int) -> TimerPairs:
    from lightning.fabric import Fabric

    from sbloader.integrations.fabric import FabricLoader

    fabric = Fabric(accelerator="cpu")
    model = fabric.setup_module(build_model())
    prepared = fabric.setup_dataloaders(build_baseline_loader(size))
    selective = FabricLoader(fabric, prepared, Prioritized(1))
    yield (
        build_training_timer(prepared, model, fabric.backward),
        build_training_timer(selective, model, fabric.backward),
    )


class _ImageStream(IterableDataset[Any]):
    def __init__(self, size: int) -> None:
        self.columns = [torch.from_numpy(column) for column in generate_images(size)]

    def __iter__(self) -> Iterator[Any]:
        inputs, labels = self.columns
        return ((inputs[n], labels[n]) for n in range(len(labels)))


def build_stream_timers(size: int) -> TimerPairs:
    model, loader = build_model(), DataLoader(_ImageStream(size), 128)
    selective = SelectiveLoader(
        loader, SelectiveBackprop(0), model=model, score=lambda m, b: m(b[0])[:, 0]
    )
    yield build_training_timer(loader, model), build_training_timer(selective, model)


def build_ffcv_timers(size: int, train: bool = True) -> TimerPairs:
    """Without `train`, the loaders' own throughput."""
    from examples.beton import build_beton_loader, write_beton

    with TemporaryDirectory() as directory:
        split, path = generate_images(size), Path(directory, "train.beton")
        write_beton(split, path)
        loader = build_beton_loader(split, replace(SETTINGS, beton=str(path)), flip=True)
        if train:
            yield _build_timers(loader, build_model())
            return

        def build_epoch_timer(batches: Any) -> Timer:
            """Time full epochs: ffcv's prefetching would otherwise overlap the other timer."""
            timer = build_loop_timer([batches], lambda epoch: sum(1 for _ in epoch), 1)
            return lambda: timer() / len(batches)

        yield build_epoch_timer(loader), build_epoch_timer(SelectiveLoader(loader, Uniform(1)))


def build_depth_timers(size: int) -> TimerPairs:
    """A predictor step against the step of a model built without the blocks."""
    deep = build_image_model("resnet20", SHAPE, 10, stem_stride=2)
    DepthScheduler(deep, [f"layer{s}.{b}" for s in "123" for b in "12"], epochs=2).set_epoch(0)
    shallow = build_image_model("resnet8", SHAPE, 10, stem_stride=2)
    loader = build_baseline_loader(size)
    yield build_training_timer(loader, shallow), build_training_timer(deepcopy(loader), deep)
