"""Reads image datasets into uint8 arrays of shape [examples, height, width, channels]."""

import logging
import os
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torchvision import datasets

from examples.settings import InputError
from examples.split_names import find_split, parse_split_name
from examples.synthetic import SYNTHETIC_DATASETS
from examples.task import DataSplits, Split, split_holdout

DATASETS = (*SYNTHETIC_DATASETS, "mnist", "fashion-mnist", "cifar10", "cifar100", "svhn", "folder")
MAX_PIXEL_BYTES = 8 * 2**30  # a directory's images are all held in memory

_SUFFIXES = (*datasets.folder.IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic")

ImageLabels = dict[Path, str]


@lru_cache(maxsize=2)
def read_images(dataset: str, path: str | None, size: int) -> DataSplits:
    """Read a dataset. A named one is downloaded into `path` unless it is there in any format."""
    if dataset in SYNTHETIC_DATASETS:
        return SYNTHETIC_DATASETS[dataset]()
    root = Path(path or f"data/{dataset}")
    if dataset == "folder" or find_split(root.glob("*/"), "train"):
        return _read_directory(root, size)
    if dataset in ("mnist", "fashion-mnist"):
        dataset_class = datasets.MNIST if dataset == "mnist" else datasets.FashionMNIST
        if not (root / "train-images-idx3-ubyte.gz").exists():
            root = Path(dataset_class(root, download=True).raw_folder)
        return DataSplits(
            _read_idx(root, "train"), _read_idx(root, "t10k"), list(dataset_class.classes)
        )
    if dataset == "svhn":
        parts = [datasets.SVHN(root, name, download=True) for name in ("train", "extra", "test")]
        train, extra, test = (Split(p.data.transpose(0, 2, 3, 1), p.labels) for p in parts)
        train_and_extra = Split(*map(np.concatenate, zip(train, extra, strict=True)))
        return DataSplits(train_and_extra, test, list("0123456789"))
    dataset_class = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100
    parts = [dataset_class(root, train, download=True) for train in (True, False)]
    train, test = (Split(part.data, np.array(part.targets)) for part in parts)
    return DataSplits(train, test, parts[0].classes)


def _read_idx(root: Path, prefix: str) -> Split:
    with TemporaryDirectory() as directory:
        images, labels = (
            datasets.utils.extract_archive(root / f"{prefix}-{name}-ubyte.gz", directory)
            for name in ("images-idx3", "labels-idx1")
        )
        pixels = datasets.mnist.read_image_file(images).numpy()[..., None]
        return Split(pixels, datasets.mnist.read_label_file(labels).numpy())


def _read_directory(root: Path, size: int) -> DataSplits:
    train, test = _split_images(root)
    classes = sorted(set(train.values()))
    if unknown := sorted(set(test.values()) - set(classes)):
        raise InputError(
            f"{root} has test classes without training images: {unknown}. Rename them."
        )
    if (byte_count := (len(train) + len(test)) * size * size * 3) > MAX_PIXEL_BYTES:
        raise InputError(
            f"These images would take {byte_count / 2**30:.1f} GiB of memory; the limit is "
            f"{MAX_PIXEL_BYTES // 2**30}. Lower --image-size, or use fewer images."
        )

    def decode_split(images: ImageLabels) -> Split:
        decoded = (_decode_image(path, size) for path in images)
        pixels = np.fromiter(decoded, np.dtype((np.uint8, (size, size, 3))), len(images))
        return Split(pixels, np.searchsorted(classes, list(images.values())))

    if test:
        return DataSplits(decode_split(train), decode_split(test), classes)
    return DataSplits(*split_holdout(decode_split(train), 0.2), classes)


def _split_images(root: Path) -> tuple[ImageLabels, ImageLabels]:
    """Return the training and test images with their classes. The latter may be empty."""
    images = _list_images(root)
    # Each top-level directory's images, labelled by subdirectory as if it were a split.
    nested: dict[Path, ImageLabels] = {root / name: {} for name in set(images.values())}
    depth = len(root.parts) + 1
    for path, name in images.items():
        if len(parts := path.parts) > depth + 1:
            nested[root / name][path] = parts[depth]
    train = find_split([path for path in nested if len(set(nested[path].values())) > 1], "train")
    if not train:
        if len({parse_split_name(path.name) for path in nested} - {None}) > 1:
            raise InputError(
                f"The directories in {root} are named like splits, but no training split has a "
                "directory for each class. Use the layout train/CLASS/image.png."
            )
        return images, {}
    labelled = [path for path in nested if nested[path]]
    held_out = (find_split(labelled, split) for split in ("test", "val", "dev", "eval", "holdout"))
    test = next(filter(None, held_out), None)
    if unused := sorted(path.name for path in nested if path not in (train, test)):
        if not test and len(labelled) > 1:
            raise InputError(
                f"{train} could be the training split, or a class like {unused}. Name the test "
                f"split `test`, pass --data {train}, or rename the class."
            )
        logging.warning("Not using the images in %s.", ", ".join(unused))
    return nested[train], nested[test] if test else {}


def _list_images(root: Path) -> ImageLabels:
    """Return each image's top-level directory. Hidden files and archive metadata are ignored."""

    def is_image(path: str) -> bool:
        relative_path = path.removeprefix(str(root))
        is_hidden = f"{os.sep}." in relative_path or "__MACOSX" in relative_path
        return path.lower().endswith(_SUFFIXES) and not is_hidden

    if any(root.glob("*/")):
        listing = datasets.ImageFolder(root, is_valid_file=is_image, allow_empty=True)
        if samples := sorted(listing.samples, key=lambda sample: sample[0].split(os.sep)):
            return {Path(path): listing.classes[label] for path, label in samples}
    raise InputError(f"Found no images in {root}. Put them in a directory for each class.")


def _decode_image(path: Path, size: int) -> NDArray[np.uint8]:
    """Apply the EXIF orientation, composite on white, then resize and crop to a square."""
    try:
        with Image.open(path) as file:
            file.draft(None, (4 * size, 4 * size))  # decodes a large JPEG at a reduced scale
            ImageOps.exif_transpose(file, in_place=True)
            image = _scale_to_8_bits(file) if file.mode.startswith(("I", "F")) else file
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            image = image.convert("RGB")
            return np.asarray(
                image if image.size == (size, size) else ImageOps.fit(image, (size, size))
            )
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit and floating-point pixels, which `Image.convert` would clip."""
    pixels = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        pixels = pixels >> 8
    elif not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ValueError(f"its values span {pixels.min()} to {pixels.max()}, not 0-1 or 0-255")
    elif image.mode == "F" and pixels.max() <= 1:
        pixels = (pixels * 255).round()
    return Image.fromarray(pixels.astype(np.uint8))
