"""python -m tools.benchmark --preset quick"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import torch

from examples import cli
from examples.settings import TEXT_DEFAULTS, Settings
from tools.benchmark import plots, presets, tables
from tools.benchmark.jobs import Job, build_test_jobs, build_tuning_jobs
from tools.benchmark.results import load_results, read_rows
from tools.benchmark.runner import run_jobs


def build_own_settings(data: Path, text_column: str | None, label_column: str | None) -> Settings:
    if data.is_dir() and not any(data.glob("train*.[ct]sv", case_sensitive=False)):
        return Settings(dataset="folder", data=str(data))
    text = Settings(dataset="text", data=str(data), model="transformer", **TEXT_DEFAULTS)
    return replace(text, text_column=text_column, label_column=label_column)


def iterate_stages(
    preset: presets.Preset, path: Path, pattern: str
) -> Iterator[tuple[str, list[Job]]]:
    """Yield the jobs without a result. The test jobs depend on the tuning jobs' results."""
    for stage in ("tuning", "testing"):
        rows = read_rows(path)
        jobs = build_tuning_jobs(preset) if stage == "tuning" else build_test_jobs(preset, rows)
        yield (
            stage,
            [
                job
                for job in jobs
                if job.key not in rows
                and re.search(pattern, f"{job.stage}/{job.workload}/{job.method}")
            ],
        )


def write_summary(output_directory: Path, is_timed: bool) -> str:
    """Write the tables and plots of the results so far, and return the tables."""
    frame = load_results(output_directory / "results.jsonl")
    tests, shared_schedule = (frame[frame["stage"] == stage] for stage in ("test", "talk"))
    if len(tests) and is_timed:
        plots.plot_error_against_time(tests, output_directory / "speed.png")
    if len(shared_schedule):
        plots.plot_shared_schedule(shared_schedule, output_directory)
    page = tables.format_page(tests, is_timed)
    (output_directory / "README.md").write_text(page, encoding="utf-8")
    return page


@click.command()
@click.option(
    "--preset", type=click.Choice(presets.PRESET_NAMES), default="quick", show_default=True
)
@click.option("--datasets", default="data", show_default=True, help="Has a directory for each one.")
@click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    help="Your own image directory, or CSV or TSV of text and labels, instead of a preset.",
)
@cli.column_options
@cli.setting_option("--batch-size", click.IntRange(2), "For --data.")
@click.option(
    "--budgets",
    type=(cli.POSITIVE_FLOAT,) * 3,
    default=(4, 8, 16),
    show_default=True,
    help="For --data: the runs' steps, in baseline epochs.",
)
@click.option("--only", default="", help="A regex that STAGE/WORKLOAD/METHOD of a job must match.")
@click.option("--out", type=click.Path(file_okay=False), help="By default runs/PRESET.")
@click.option(
    "--processes", type=cli.POSITIVE_INT, help="By default one a core, or one with a GPU."
)
@click.option("--run/--no-run", default=True, help="--no-run only summarizes the results so far.")
def main(
    preset: str,
    datasets: str,
    data: Path | None,
    text_column: str | None,
    label_column: str | None,
    batch_size: int,
    budgets: tuple[float, ...],
    only: str,
    out: str | None,
    processes: int | None,
    run: bool,
) -> None:
    """Measure each method's speed-up at equal test error. Run it again to resume."""
    if data:
        settings = replace(
            build_own_settings(data, text_column, label_column), batch_size=batch_size
        )
        selected = presets.build_own_data_preset(settings, tuple(sorted(budgets)))
    else:
        selected = presets.build_preset(preset, Path(datasets))
    output_directory = Path(out or f"runs/{data.resolve().stem if data else preset}")
    with cli.convert_input_errors():
        if run:
            output_directory.mkdir(parents=True, exist_ok=True)
            path = output_directory / "results.jsonl"
            core_count = 1 if torch.cuda.is_available() else os.cpu_count() or 1
            run_jobs(iterate_stages(selected, path, only), path, processes or core_count)
        click.echo(write_summary(output_directory, is_timed=bool(data) or preset != "safety"))
    click.echo(f"The tables, plots and raw results are in {output_directory}.")


if __name__ == "__main__":
    main()
