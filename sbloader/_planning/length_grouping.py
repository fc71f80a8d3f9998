"""Regroups an epoch's selected examples into batches of similar length."""

from dataclasses import replace

import numpy as np

from sbloader._arrays import Indices, to_numpy
from sbloader._source import IndexBatches, Layout

# Sorting within pools, not over the epoch, varies a batch's members from epoch to epoch.
_STEPS_PER_POOL = 50
_MEAN_SAMPLE_SIZE = 1 << 16


def parse_lengths(lengths: object, layout: Layout) -> Indices:
    """Return a copy of `lengths` in the smallest unsigned dtype, which numpy sorts by radix."""
    if layout.dataset_size is None or layout.has_fixed_batches:
        raise ValueError(
            "lengths= regroups single examples by dataset index, which a stream or a custom "
            "batch_sampler does not allow. Use a map-style dataset and batch_size=."
        )
    array = to_numpy(lengths)
    if array.dtype.kind not in "iu" or array.shape != (layout.dataset_size,) or array.min() < 0:
        raise ValueError(
            f"lengths must hold one non-negative integer for each of the {layout.dataset_size} "
            f"examples of the dataset, got {array.dtype} values of shape {array.shape}."
        )
    return array.astype(np.min_scalar_type(array.max()))


def group_by_length(
    batches: IndexBatches, lengths: Indices, step_size: int, rng: np.random.Generator
) -> IndexBatches:
    """Sort pools of steps by length, then shuffle the steps. A short last step stays last.

    The `step_size` examples of a step are adjacent in the sorted pool, so all ranks get similar
    lengths.
    """
    order, weights = (
        batches.order.copy(),
        None if batches.weights is None else batches.weights.copy(),
    )
    step_count, pool_size = len(order) // step_size, _STEPS_PER_POOL * step_size
    destinations = rng.permutation(step_count)
    for start in range(0, step_count * step_size, pool_size):
        pool = slice(start, min(start + pool_size, step_count * step_size))
        rows = lengths.take(batches.order[pool]).argsort(kind="stable").reshape(-1, step_size)
        steps = destinations[pool.start // step_size : pool.stop // step_size]
        for source, target in ((batches.order, order), (batches.weights, weights)):
            if source is not None and target is not None:
                target[: step_count * step_size].reshape(-1, step_size)[steps] = source[pool][rows]
    return replace(batches, order=order, weights=weights)


def estimate_mean_length(batches: IndexBatches, lengths: Indices, is_weighted: bool) -> float:
    """Return the mean length of an epoch's examples, from a sample in a large epoch."""
    rows: slice | Indices = slice(None)
    if len(batches.order) > _MEAN_SAMPLE_SIZE:
        rows = np.random.default_rng(0).integers(len(batches.order), size=_MEAN_SAMPLE_SIZE)
    weights = (
        batches.weights[rows].astype(float) if is_weighted and batches.weights is not None else None
    )
    return float(np.average(lengths[batches.order[rows]], weights=weights))
