"""python -m examples.train_text --data reviews.csv"""

from pathlib import Path
from typing import Any

import click

from examples import cli
from examples.settings import TEXT_DEFAULTS, Settings


@click.command(context_settings={"default_map": TEXT_DEFAULTS})
@click.option(
    "--data",
    type=click.Path(exists=True),
    required=True,
    help="A CSV or TSV file of text and labels, or a directory with train and dev (or test) files.",
)
@cli.column_options
@cli.setting_option("--length", cli.POSITIVE_INT, "Maximum number of tokens per text.")
@click.option("--model", default="transformer", help="Or the name of a pretrained encoder.")
@cli.setting_option("--group-by-length", bool, "Batch texts of similar length.", is_flag=True)
@cli.label_options
@cli.training_options
def main(
    checkpoint: Path | None, results: Path | None, report: Path | None, **options: Any
) -> None:
    """Train a transformer to classify text, with or without selection."""
    cli.run_training(Settings(dataset="text", **options), checkpoint, results, report)


if __name__ == "__main__":
    main()
