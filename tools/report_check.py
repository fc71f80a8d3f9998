"""python -m tools.report_check --dataset fashion-mnist"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import click
import numpy as np

import sbloader
from examples import cli
from examples.image_files import read_images
from examples.tasks import build_task
from examples.training import TrainingRun


def time_report(size: int) -> float:
    rng, sampler = np.random.default_rng(0), sbloader.SelectiveSampler(size, 128)
    sampler.record(rng.permutation(size), rng.exponential(size=size))
    labels, image = rng.integers(1000, size=size), np.zeros((224, 224, 3), np.uint8)
    with TemporaryDirectory() as directory:
        start = perf_counter()
        sbloader.report(
            sampler, Path(directory, "report.html"), show=lambda _: image, labels=labels
        )
        return perf_counter() - start


@click.command()
@cli.source_options
@cli.setting_option("--epochs", cli.POSITIVE_FLOAT)
@cli.setting_option("--expected-noise", cli.FRACTION)
@click.option("--seeds", type=cli.POSITIVE_INT, default=3, show_default=True)
@click.option("--size", type=cli.POSITIVE_INT, default=10**7, help="Example count to time at.")
@click.option("--report", type=cli.FILE_PATH, help="Output path of the last run's report.")
def main(seeds: int, size: int, report: Path | None, **options: Any) -> None:
    """Corrupt 10% of the labels, measure the precision of likely_label_errors, time a report."""
    settings = cli.build_image_settings(rule="prioritized", **options)
    clean = read_images(settings.dataset, settings.data, settings.image_size)
    # A random label equals the true label with probability 1 / class count.
    settings = replace(settings, label_noise=0.1 / (1 - 1 / len(clean.classes)))
    for seed in range(seeds):
        seed_settings = replace(settings, seed=seed)
        run = TrainingRun(build_task(seed_settings), seed_settings)
        run.train()
        is_mislabelled = run.task.data.train.labels != clean.train.labels
        precision = is_mislabelled[
            sbloader.likely_label_errors(run.loader, len(is_mislabelled) // 10)
        ].mean()
        click.echo(
            f"seed {seed}: {is_mislabelled.mean():.1%} are mislabelled, "
            f"and {precision:.1%} of the top tenth"
        )
    if report:
        cli.write_report(run, report)
    click.echo(f"A report on {size:,} examples takes {time_report(size):.1f} s.")


if __name__ == "__main__":
    main()
