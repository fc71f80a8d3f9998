"""Argument checks, with errors that name the cause and the fix."""

from numbers import Integral, Real

import numpy as np

from sbloader._arrays import Indices, to_numpy


def check_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_number(name: str, value: object, minimum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least {minimum}, got {value!r}.")


def check_keep(value: object, name: str = "keep") -> None:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(
            f"{name} must be in (0, 1], got {value!r}. It is the fraction of the data in an "
            f"epoch: {name}=0.5 trains on half."
        )


def parse_indices(indices: object) -> Indices:
    """Return an int64 copy of a batch's indices."""
    array = to_numpy(indices)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        raise ValueError(
            f"indices must be a non-empty 1-D array of integers, got {array.dtype} of shape "
            f"{array.shape}. Pass the indices that came with the batch: record(indices, losses)."
        )
    return array.astype(np.int64)


def check_index_range(name: str, indices: Indices, dataset_size: int) -> None:
    lowest, highest = indices.min(), indices.max()
    if lowest < 0 or highest >= dataset_size:
        raise IndexError(
            f"{name}: {lowest if lowest < 0 else highest} is out of range for a dataset of "
            f"{dataset_size} examples. Use indices into the loader's own dataset."
        )


def check_per_example_shape(name: str, shape: tuple[int, ...], example_count: int) -> None:
    if shape == (example_count,):
        return
    if not shape:
        hint = (
            'Compute the loss with reduction="none" and do not average it. With class weights, '
            "divide the result by loader.compute_mean(indices, weight[targets])."
        )
    elif len(shape) > 1 and shape[0] == example_count:
        hint = (
            'Keep reduction="none" and reduce every dimension but the first: '
            "losses.flatten(1).mean(1) if every element counts, or, with ignore_index or "
            "padding, losses.flatten(1).sum(1) / loader.compute_mean(indices, "
            "mask.flatten(1).sum(1)), where mask is (targets != ignore_index), multiplied by "
            "each target's class weight if there are any."
        )
    else:
        hint = (
            'Use reduction="none", and sum per-token or per-box losses within each example. '
            "The collate function must not drop or add examples."
        )
    raise ValueError(
        f"{name} must hold one value per example, shape ({example_count},), but has shape "
        f"{shape}. {hint}"
    )
