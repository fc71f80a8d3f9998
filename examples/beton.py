"""Writes a task's training images as an ffcv .beton file, and loads it."""

from pathlib import Path
from typing import Any

from ffcv import DatasetWriter, Loader, transforms
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
from ffcv.loader import OrderOption

from examples.settings import InputError, Settings
from examples.task import Split


def write_beton(split: Split, path: Path) -> None:
    images = split.inputs.repeat(3 // split.inputs.shape[3], axis=3)
    writer = DatasetWriter(
        str(path), {"image": RGBImageField(), "label": IntField()}, num_workers=1
    )
    writer.from_indexed_dataset(list(zip(images, split.labels.tolist(), strict=True)))


def build_beton_loader(split: Split, settings: Settings, flip: bool) -> Any:
    image_pipeline = [SimpleRGBImageDecoder()]
    image_pipeline += [transforms.RandomHorizontalFlip()] if flip else []
    image_pipeline += [transforms.RandomTranslate(settings.shift)] if settings.shift else []
    loader = Loader(
        settings.beton,
        settings.batch_size,
        num_workers=max(settings.workers, 1),
        order=OrderOption.RANDOM,
        seed=settings.seed,
        pipelines={
            "image": [*image_pipeline, transforms.ToTensor()],
            "label": [IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)],
        },
    )
    if loader.reader.metadata["f1"].tolist() != split.labels.tolist():
        raise InputError(
            f"{settings.beton} has other examples or labels than the data options select. Write it "
            "with `python -m tools.write_beton` and the same data options."
        )
    return loader
