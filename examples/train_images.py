"""python -m examples.train_images --dataset fashion-mnist"""

from pathlib import Path
from typing import Any

import click

from examples import cli


@click.command()
@cli.image_options
@cli.setting_option(
    "--model",
    str,
    "mlp, cnn, cnn-small, cnn-shallow, cnn-pooled, resnetD (D even, from 8), wrn-D-K.",
)
@cli.setting_option("--stem-stride", cli.POSITIVE_INT, "2 makes a ResNet about four times cheaper.")
@cli.setting_option(
    "--grow", click.IntRange(0), "Alternate a ResNet with one this many blocks deeper."
)
@cli.setting_option(
    "--shift", click.IntRange(0), "Translate training images by up to this many pixels."
)
@cli.setting_option("--flip/--no-flip", bool, "Mirror training images. By default, all but digits.")
@cli.setting_option("--beton", click.Path(exists=True), "Load through ffcv; see tools.write_beton.")
@cli.setting_option("--mixup", click.FloatRange(0), "Alpha of mixup's beta distribution.")
@cli.setting_option(
    "--resolution-scales",
    click.FloatRange(0, 1, min_open=True),
    "The image scale of an early stage of training. Repeatable: 0.5, then 0.75.",
    multiple=True,
)
@cli.setting_option("--full-resolution-fraction", cli.FRACTION, "Of the epochs, at the end.")
@cli.training_options
def main(
    checkpoint: Path | None, results: Path | None, report: Path | None, **options: Any
) -> None:
    """Train an image classifier, with or without selection."""
    cli.run_training(cli.build_image_settings(**options), checkpoint, results, report)


if __name__ == "__main__":
    main()
