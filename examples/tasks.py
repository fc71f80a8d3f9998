"""Builds the data, loader and model that a run's settings describe."""

import torch

from examples.batches import (
    ArrayDataset,
    AugmentedImages,
    DeviceImages,
    build_dataloader,
    collate_texts,
    identity_collate,
    resolve_device,
)
from examples.image_files import read_images
from examples.image_models import build_image_model
from examples.settings import Settings
from examples.synthetic import SYNTHETIC_DATASETS
from examples.task import Split, Task, prepare_data
from examples.text_files import read_texts
from examples.text_models import PADDING, PretrainedClassifier, TextTransformer, Vocabulary

_UNFLIPPED_DATASETS = (*SYNTHETIC_DATASETS, "mnist", "svhn")


def build_task(settings: Settings) -> Task:
    torch.manual_seed(settings.seed)
    return _build_text_task(settings) if settings.dataset == "text" else _build_image_task(settings)


def _build_image_task(settings: Settings) -> Task:
    data = prepare_data(read_images(settings.dataset, settings.data, settings.image_size), settings)
    flip = settings.dataset not in _UNFLIPPED_DATASETS if settings.flip is None else settings.flip
    if settings.beton:
        from examples.beton import build_beton_loader

        loader = build_beton_loader(data.train, settings, flip)
    elif (device := resolve_device(settings)).type == "cuda" and not settings.workers:
        loader = build_dataloader(DeviceImages(data.train, settings.shift, flip, device), settings)
    else:
        loader = build_dataloader(AugmentedImages(data.train, settings.shift, flip), settings)
    shape, class_count = data.train.inputs.shape[1:], len(data.classes)
    model = build_image_model(
        settings.model, shape, class_count, settings.width, settings.stem_stride
    )
    return Task(data, model, loader, torch.tensor)


def _build_text_task(settings: Settings) -> Task:
    data = read_texts(settings.data or "", settings.text_column, settings.label_column)
    data = prepare_data(data, settings)
    model: torch.nn.Module
    if settings.model == "transformer":
        vocabulary = Vocabulary(data.train.inputs, settings.length, settings.tokenizer_version)
        width, encode = settings.width or 32, vocabulary.encode
        model = TextTransformer(len(vocabulary), settings.length, len(data.classes), width)
    else:
        model = PretrainedClassifier(settings.model, settings.length, len(data.classes))
        encode = model.encode
    tokens = Split(encode(data.train.inputs), data.train.labels)
    # These rules join rows of several batches, which therefore need one width.
    collate = identity_collate if settings.rule in ("sb", "katharopoulos") else collate_texts
    loader = build_dataloader(ArrayDataset(tokens), settings, collate)
    lengths = (tokens.inputs != PADDING).sum(1)
    return Task(data, model, loader, lambda texts: torch.from_numpy(encode(texts)), lengths)
