"""python -m tools.batch_size_cost --model resnet18 --batch-size 1024"""

from dataclasses import replace
from itertools import islice
from time import perf_counter

import click
import numpy as np
import torch
from torch.utils.benchmark import Timer

from examples import cli
from examples.batches import AugmentedImages, DeviceImages, build_dataloader, resolve_device
from examples.image_models import build_image_model
from examples.settings import Settings
from examples.task import DataSplits, Split, Task
from examples.training import TrainingRun
from sbloader import Adaptive, ResolutionScheduler
from tools.markdown import format_table

_SHAPE = (32, 32, 3)
_STEP_COUNT = 20
_ROUND_COUNT = 5


def create_run(settings: Settings) -> TrainingRun:
    count, device = _STEP_COUNT * settings.batch_size, resolve_device(settings)
    images = np.random.default_rng(0).integers(256, size=(count, *_SHAPE), dtype=np.uint8)
    split, model = (
        Split(images, np.arange(count) % 10),
        build_image_model(settings.model, _SHAPE, 10),
    )
    is_cuda = device.type == "cuda"
    dataset = DeviceImages(split, 4, True, device) if is_cuda else AugmentedImages(split, 4, True)
    task = Task(
        DataSplits(split, split, []), model, build_dataloader(dataset, settings), np.asarray
    )
    run = TrainingRun(task, settings)
    if run.resolution:
        run.resolution.set_epoch(0)
    return run


def measure_step_seconds(run: TrainingRun) -> float:
    start = perf_counter()
    for indices, batch in islice(run.loader, _STEP_COUNT):
        run.train_step(indices, batch)
    run.synchronize_device()
    return (perf_counter() - start) / _STEP_COUNT


def measure_resizing(batch_size: int, device: torch.device) -> dict[str, float]:
    """Return the milliseconds that `resize_images` takes at the most expensive default scale."""
    scheduler = ResolutionScheduler(epochs=2)
    scheduler.set_epoch(0)
    images = torch.randint(256, (batch_size, *_SHAPE), device=device).permute(0, 3, 1, 2)
    batches = {
        "uint8, channels-last": images.byte(),
        "float32, channels-last": images.float(),
        "float32, contiguous": images.float().contiguous(),
    }
    milliseconds = {}
    for name, batch in batches.items():
        timer = Timer("resize(x)", globals={"resize": scheduler.resize_images, "x": batch})
        milliseconds[f"resizing alone: {name}"] = 1e3 * timer.blocked_autorange().median
    return milliseconds


@click.command()
@cli.setting_option("--model", str)
@cli.setting_option("--batch-size", click.IntRange(2))
def main(model: str, batch_size: int) -> None:
    """Time a step at each of Adaptive's batch sizes, and at lower resolutions."""
    torch.backends.cudnn.benchmark = True
    baseline = Settings(model=model, batch_size=batch_size, rule="plain", lr=1e-3)
    sizes = {Adaptive().choose_batch_size(batch_size, ratio) for ratio in np.linspace(1, 4, 31)}
    cases = {"baseline": baseline}
    for size in sorted(sizes, reverse=True):
        cases[f"batch size {size}"] = replace(baseline, batch_size=size, rule="uniform", keep=1)
    for scale in (0.75, 0.5):
        cases[f"resolution {scale}"] = replace(baseline, resolution_scales=(scale,))
    runs = [create_run(settings) for settings in cases.values()]
    rounds = [list(map(measure_step_seconds, runs)) for _ in range(1 + _ROUND_COUNT)]
    medians = np.median(rounds[1:], axis=0)
    rows = [
        [name, f"{1e3 * seconds:.2f}", f"{seconds / medians[0]:.3f}"]
        for name, seconds in zip(cases, medians, strict=True)
    ]
    for name, milliseconds in measure_resizing(batch_size, runs[0].device).items():
        rows.append([name, f"{milliseconds:.2f}", f"{milliseconds / 1e3 / medians[0]:.3f}"])
    click.echo(format_table([model, "ms a step", "relative to the baseline"], rows))


if __name__ == "__main__":
    main()
