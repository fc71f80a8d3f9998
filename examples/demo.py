"""About a minute of training on the synthetic set: does selection beat a shorter run?"""

from dataclasses import replace
from typing import Any

import click
import torch

from examples.cli import POSITIVE_FLOAT
from examples.settings import Settings
from examples.tasks import build_task
from examples.training import TrainingRun


def run_training(settings: Settings) -> dict[str, Any]:
    return TrainingRun(build_task(settings), settings).train()


@click.command()
@click.option("--epochs", type=POSITIVE_FLOAT, default=16, show_default=True)
def main(epochs: float) -> None:
    """Compare the default rule with the baseline, and with a baseline shortened to its time."""
    torch.set_num_threads(1)  # the model is too small to gain from more
    base = Settings(dataset="synthetic-patterns", model="cnn-small", width=8, epochs=epochs)
    run_training(replace(base, epochs=0.1))  # warm-up: keeps kernel set-up out of the timings

    def train_and_print(name: str, **changes: Any) -> float:
        result = run_training(replace(base, **changes))
        click.echo(f"{name:<34}{result['error']:>9.2f}%{result['seconds']:>9.1f}")
        return float(result["seconds"])

    click.echo(f"{'':<34}{'test error':>10}{'seconds':>9}")
    baseline_seconds = train_and_print("Baseline", rule="plain")
    selective_seconds = train_and_print("Adaptive (the default rule)")
    train_and_print(
        "Baseline, shortened to that time",
        rule="plain",
        epochs=epochs * selective_seconds / baseline_seconds,
    )
    click.echo("One seed each. docs/benchmarks.md has real data, seeds and spread.")


if __name__ == "__main__":
    main()
