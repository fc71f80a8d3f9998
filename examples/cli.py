"""The options and the main routine that the image and text trainers share."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import sbloader
from examples.checkpoints import Checkpoint, read_checkpoint, restore_settings
from examples.image_files import DATASETS
from examples.selection import RULES
from examples.settings import InputError, Settings
from examples.tasks import build_task
from examples.training import LOSSES, LR_SCHEDULES, TrainingRun

Decorator = Callable[[Any], Any]

POSITIVE_INT = click.IntRange(1)
FRACTION = click.FloatRange(0, 1)
POSITIVE_FLOAT = click.FloatRange(0, min_open=True)
FILE_PATH = click.Path(dir_okay=False, path_type=Path)


def setting_option(flag: str, value_type: Any, help: str | None = None, **extra: Any) -> Decorator:
    """Return a click option whose name and default are those of a field of Settings."""
    default = getattr(Settings, flag.split("/")[0][2:].replace("-", "_"))
    return click.option(
        flag, type=value_type, default=default, show_default=True, help=help, **extra
    )


def combine_options(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


label_options = combine_options(
    setting_option("--max-examples", POSITIVE_INT, "Train on a random subset of this size."),
    setting_option("--label-noise", FRACTION, "Fraction of training labels to randomise."),
    setting_option(
        "--imbalance", click.FloatRange(1), "Subsample classes to this largest:smallest ratio."
    ),
    setting_option("--validation", bool, "Evaluate on 10% of the training data.", is_flag=True),
)
source_options = combine_options(
    setting_option("--dataset", click.Choice(DATASETS), "By default 'folder' if --data is given."),
    setting_option("--data", click.Path(), "The dataset's directory, or its download target."),
    setting_option("--image-size", click.IntRange(8), "Side length to resize image files to."),
)
image_options = combine_options(source_options, label_options)
column_options = combine_options(
    setting_option("--text-column", str, "Name of the text column, if not 'text' or 'sentence'."),
    setting_option("--label-column", str, "Name of the label column, if not 'label' or 'class'."),
)
training_options = combine_options(
    setting_option(
        "--rule",
        click.Choice(list(RULES)),
        "If omitted: the checkpoint's, or prioritized with --keep or --expected-noise.",
    ),
    setting_option("--keep", click.FloatRange(0, 1, min_open=True), "For prioritized and uniform."),
    setting_option(
        "--expected-noise", FRACTION, "For prioritized: the fraction of labels known to be wrong."
    ),
    setting_option("--beta", click.FloatRange(0), "For sb and stale-sb."),
    setting_option("--refresh-every", POSITIVE_INT, "For stale-sb."),
    setting_option("--presample", click.FloatRange(1), "For katharopoulos."),
    setting_option(
        "--skip", str, "A block to skip in predictor epochs. Repeatable.", multiple=True
    ),
    setting_option("--depth-schedule", click.Choice(["shallow_first", "alternate", "gradual"])),
    setting_option("--depth-share", FRACTION, "Fraction of predictor epochs."),
    setting_option("--width", POSITIVE_INT, "Width of the model's narrowest layer."),
    setting_option("--loss", click.Choice(list(LOSSES))),
    setting_option("--label-smoothing", FRACTION),
    setting_option("--epochs", POSITIVE_FLOAT, "May be fractional."),
    setting_option("--batch-size", click.IntRange(2)),
    setting_option("--optimizer", click.Choice(["sgd", "adamw"])),
    setting_option("--lr", POSITIVE_FLOAT, "The peak learning rate."),
    setting_option("--lr-schedule", click.Choice(list(LR_SCHEDULES))),
    setting_option("--weight-decay", click.FloatRange(0)),
    setting_option("--seed", click.IntRange(0)),
    setting_option("--device", str, "'auto' picks CUDA when present."),
    setting_option("--amp/--no-amp", bool, "Mixed precision. By default on where it is faster."),
    setting_option("--workers", click.IntRange(0)),
    click.option(
        "--checkpoint", type=FILE_PATH, help="Saved each epoch, and resumed if it exists."
    ),
    click.option(
        "--results", type=FILE_PATH, help="JSON Lines file; one line is appended per epoch."
    ),
    click.option("--report", type=FILE_PATH, help="Output path of the HTML report."),
)


def print_result(error: float, seconds: float, prefix: str = "") -> None:
    click.echo(f"{prefix}{error:.2f}% error after {seconds:.1f} s")


def build_image_settings(**options: Any) -> Settings:
    if options["data"] and options["dataset"] == "synthetic":
        options["dataset"] = "folder"
    return Settings(**options)


@contextmanager
def convert_input_errors() -> Iterator[None]:
    """Convert errors from invalid files and options to a ClickException, without a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error


def resolve_rule(settings: Settings, state: Checkpoint | None) -> Settings:
    """Without --rule, use the checkpoint's rule, or the one that the other options configure."""
    context = click.get_current_context()

    def is_given(name: str) -> bool:
        return context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE

    if is_given("rule"):
        return settings
    if state:
        return replace(settings, rule=state["settings"]["rule"])
    if is_given("keep") or is_given("expected_noise"):
        return replace(settings, rule="prioritized")
    return settings


def run_training(
    settings: Settings, checkpoint: Path | None, results: Path | None, report: Path | None
) -> None:
    with convert_input_errors():
        if report and settings.rule == "plain":
            raise InputError(
                "--rule plain records no losses to report on. Use --rule uniform --keep 1."
            )
        state = read_checkpoint(checkpoint) if checkpoint and checkpoint.exists() else None
        settings = resolve_rule(settings, state)
        if state:
            settings = restore_settings(settings, state)
        run = TrainingRun(build_task(settings), settings)
        for path in filter(None, (checkpoint, results, report)):
            path.parent.mkdir(parents=True, exist_ok=True)
        if state:
            run.load_checkpoint(state)
            click.echo(f"Resuming after epoch {run.epoch}.")
            # The process may have been killed between saving and appending the epoch's line.
            if results and not has_result(results, run):
                append_result(results, run.compute_result())
    while not run.is_finished:
        run.train_epoch(progress_bar=True)
        result = run.compute_result()
        print_result(result["error"], run.seconds, f"epoch {run.epoch}: ")
        if checkpoint:
            run.save_checkpoint(checkpoint)
        if results:
            append_result(results, result)
    if report:
        write_report(run, report)


def append_result(path: Path, result: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def has_result(path: Path, run: TrainingRun) -> bool:
    """Whether `path` has the line of the run's last epoch, identified by its exact wall time."""
    return path.exists() and f'"seconds": {run.seconds},' in path.read_text()


def write_report(run: TrainingRun, path: Path) -> None:
    (inputs, labels), names = run.task.data.train, run.task.data.classes
    sbloader.report(run.loader, path, show=inputs.__getitem__, labels=labels, classes=names)
