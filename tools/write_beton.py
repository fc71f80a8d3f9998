"""python -m tools.write_beton train.beton --dataset cifar10"""

from pathlib import Path
from typing import Any

import click

from examples import cli
from examples.beton import write_beton
from examples.image_files import read_images
from examples.task import prepare_data


@click.command()
@click.argument("path", type=cli.FILE_PATH)
@cli.image_options
def main(path: Path, **options: Any) -> None:
    """Write a dataset's training images to PATH, for `examples.train_images --beton PATH`."""
    if path.exists():
        raise click.ClickException(f"{path} exists. Remove it, or choose another path.")
    settings = cli.build_image_settings(batch_size=1, **options)
    with cli.convert_input_errors():
        data = read_images(settings.dataset, settings.data, settings.image_size)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_beton(prepare_data(data, settings).train, path)


if __name__ == "__main__":
    main()
