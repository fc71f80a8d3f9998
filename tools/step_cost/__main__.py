"""python -m tools.step_cost"""

import os
from importlib import import_module
from typing import Any

import click

from tools.markdown import format_table
from tools.step_cost.pairing import HEADER, compare_timers

# Name -> module, function, its options, and rounds. Imported on use: JAX runs without torch.
FRAMEWORKS: dict[str, tuple[str, str, dict[str, Any], int]] = {
    "torch": ("loops", "build_dataloader_timers", {}, 100),
    "torch-2-workers": ("loops", "build_dataloader_timers", {"workers": 2}, 100),
    "ddp": ("loops", "build_ddp_timers", {}, 60),
    "stream": ("loops", "build_stream_timers", {}, 60),
    "accelerate": ("loops", "build_accelerate_timers", {}, 60),
    "fabric": ("loops", "build_fabric_timers", {}, 60),
    "ffcv": ("loops", "build_ffcv_timers", {}, 150),
    "ffcv-loading-only": ("loops", "build_ffcv_timers", {"train": False}, 40),
    "lightning": ("trainers", "build_lightning_timers", {}, 60),
    "transformers": ("hugging_face", "build_trainer_timers", {}, 60),
    "trl": ("hugging_face", "build_sft_timers", {}, 60),
    "trl-wide": ("hugging_face", "build_sft_timers", {"width": 192}, 20),
    "depth": ("loops", "build_depth_timers", {}, 150),
    "jax": ("jax_loop", "build_jax_timers", {}, 100),
    "jax-waiting": ("jax_loop", "build_jax_timers", {"blocking": True}, 100),
}


@click.command()
@click.argument("frameworks", nargs=-1, type=click.Choice(list(FRAMEWORKS)))
@click.option("--size", "sizes", type=int, multiple=True, default=(2560, 200_000))
@click.option("--rounds", type=click.IntRange(2), help="Timing rounds. More reduce the noise.")
def main(frameworks: tuple[str, ...], sizes: tuple[int, ...], rounds: int | None) -> None:
    """Time a step with keep=1 against the framework without sbloader. Default: all but jax."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rows = []
    for name in frameworks or [name for name in FRAMEWORKS if "jax" not in name]:
        module, function, options, default_rounds = FRAMEWORKS[name]
        for size in sizes:
            for baseline, selective in getattr(
                import_module(f"tools.step_cost.{module}"), function
            )(size, **options):
                rows.append(
                    compare_timers(name, size, baseline, selective, rounds or default_rounds)
                )
    if os.environ.get("RANK", "0") == "0":
        click.echo(format_table(HEADER, rows))


if __name__ == "__main__":
    main()
