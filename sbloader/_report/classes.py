"""Per-class statistics, and whether the losses can reveal label errors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sbloader._arrays import Floats, Indices, is_tensor, to_numpy

_MAX_SAMPLE_SIZE = 100_000  # examples from which medians are estimated
_MIN_CLASS_SIZE = 10  # a smaller class is compared with the median of all examples
_MIN_OUTLIER_RATIO = 2.5  # a likely label error's loss over its class's median loss


class Labels(NamedTuple):
    values: list[object]
    """The distinct labels."""
    codes: Indices
    """Each example's position in `values`."""


class ClassFractions(NamedTuple):
    label: object
    of_dataset: float
    of_training: float


def encode_labels(labels: object, dataset_size: int) -> Labels:
    # As a numpy array of strings, every label would take the memory of the longest.
    is_text = isinstance(labels, list) and labels and isinstance(labels[0], str)
    array = (
        to_numpy(labels) if is_tensor(labels) else np.asarray(labels, object if is_text else None)
    )
    if array.shape != (dataset_size,):
        raise ValueError(
            f"labels must hold one label for each of the {dataset_size} examples, but has shape "
            f"{array.shape}. Order them by the index of the loader's own dataset."
        )
    if array.dtype.kind in "biuf":
        unique, codes = np.unique(array, return_inverse=True)
        return Labels(unique.tolist(), codes)
    items = array.tolist()
    positions = {label: position for position, label in enumerate(dict.fromkeys(items))}
    return Labels(list(positions), np.fromiter(map(positions.get, items), np.int64, len(items)))


def compute_class_fractions(labels: Labels, sample_counts: Indices) -> list[ClassFractions]:
    """Return each class's fraction of the dataset and of training, the most oversampled first."""
    of_dataset = np.bincount(labels.codes) / len(labels.codes)
    of_training = np.bincount(labels.codes, sample_counts) / max(int(sample_counts.sum()), 1)
    order = np.argsort(-of_training / of_dataset, kind="stable")
    return [ClassFractions(labels.values[n], of_dataset[n], of_training[n]) for n in order]


def filter_label_errors(
    suspects: Indices,
    losses: Floats,
    labels: Labels | None,
    history: Sequence[Mapping[str, float]],
) -> Indices:
    """Return the suspects whose loss is an outlier in their class; none for a model at chance."""
    sample = np.flatnonzero(~np.isnan(losses))
    top_count = max(len(sample) // 100, 1)
    if len(sample) > _MAX_SAMPLE_SIZE:
        sample = np.random.default_rng(0).choice(sample, _MAX_SAMPLE_SIZE)
    sample_losses = losses[sample].astype(np.float64)
    medians = np.full(len(suspects), np.median(sample_losses))
    sample_codes = None
    if labels is not None:
        sample_codes, suspect_codes = labels.codes[sample], labels.codes[suspects]
        for code in np.unique(suspect_codes):
            if len(class_losses := sample_losses[sample_codes == code]) >= _MIN_CLASS_SIZE:
                medians[suspect_codes == code] = np.median(class_losses)
    is_outlier = losses[suspects] - medians > (_MIN_OUTLIER_RATIO - 1) * np.abs(medians)
    # At chance, an example's loss depends on little but its class.
    if is_outlier[:top_count].mean() < 0.5 or _has_not_learned(
        sample_losses, sample_codes, history
    ):
        return suspects[:0]
    return suspects[is_outlier]


def _has_not_learned(
    losses: Floats, codes: Indices | None, history: Sequence[Mapping[str, float]]
) -> bool:
    """Return whether the training loss never fell, and the model did not start out fitted."""
    if len(history) < 2 or history[-1]["train_loss"] < 0.95 * history[0]["train_loss"]:
        return False
    if codes is not None:
        # Predicting the class frequencies has this cross-entropy.
        entropy = -np.log(np.bincount(codes)[codes] / len(codes)).mean()
        if losses.mean() < 0.9 * entropy:
            return False
    return bool(np.median(losses) > 0.25 * losses.mean())
