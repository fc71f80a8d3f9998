"""A classification task, of images or of text, and the transformations of its training data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from examples.settings import InputError, Settings


class Split(NamedTuple):
    inputs: NDArray[Any]
    labels: NDArray[np.int64]

    def select_rows(self, rows: NDArray[Any]) -> "Split":
        return Split(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True)
class DataSplits:
    train: Split
    test: Split
    classes: list[str]


@dataclass(frozen=True)
class Task:
    data: DataSplits
    model: nn.Module
    loader: Any
    """The unwrapped, shuffled loader of `(inputs, labels)` batches."""
    encode: Callable[[NDArray[Any]], Any]
    """Converts rows of a split's inputs to the model's input."""
    lengths: NDArray[np.int64] | None = None
    """Each training text's number of tokens."""


def split_holdout(split: Split, fraction: float) -> tuple[Split, Split]:
    """Return the remaining examples, and a fixed random `fraction` of the examples."""
    order = np.random.default_rng(0).permutation(len(split.labels))
    count = max(round(fraction * len(order)), 1)
    return split.select_rows(np.sort(order[count:])), split.select_rows(np.sort(order[:count]))


def prepare_data(data: DataSplits, settings: Settings) -> DataSplits:
    """Apply `validation`, `max_examples`, `imbalance` and `label_noise`, to training data only."""
    if len(data.classes) < 2:
        raise InputError(f"The data has only the class {data.classes}. It needs two or more.")
    train, test = split_holdout(data.train, 0.1) if settings.validation else (data.train, data.test)
    rng = np.random.default_rng(1)
    class_count = len(data.classes)
    if settings.max_examples:
        train = train.select_rows(
            np.sort(rng.permutation(len(train.labels))[: settings.max_examples])
        )
    if settings.imbalance > 1:
        keep_probability = settings.imbalance ** -(train.labels / (class_count - 1))
        train = train.select_rows(rng.random(len(keep_probability)) < keep_probability)
    if settings.label_noise:
        labels = train.labels.copy()
        rows = rng.permutation(len(labels))[: round(settings.label_noise * len(labels))]
        labels[rows] = rng.integers(class_count, size=len(rows))
        train = Split(train.inputs, labels)
    if len(train.labels) < settings.batch_size:
        raise InputError(
            f"There are {len(train.labels)} training examples, fewer than one batch of "
            f"{settings.batch_size}. Lower --batch-size."
        )
    return replace(data, train=train, test=test)
