"""Sampling primitives that every rule shares."""

import numpy as np

from sbloader._arrays import Floats, Indices

_BLOCK_SIZE = 1 << 14  # a block's temporary arrays stay in the CPU cache
_SUBSAMPLE_SIZE = 4096


def sample_systematic(counts: Floats, sample_count: int, rng: np.random.Generator) -> Indices:
    """Return `sample_count` positions, each as often as its count once scaled to that sum.

    The counts partition an interval, and each of `sample_count` evenly spaced points selects the
    position that it falls in. A position with scaled count 1.3 occurs once or twice, and twice
    with probability 0.3. Each block is permuted first, so that a periodic dataset (alternating
    classes, say) cannot alias with the points. The result is grouped by block, not shuffled.
    """
    if not sample_count:
        return np.empty(0, np.int64)
    starts = range(0, len(counts), _BLOCK_SIZE)
    sums = np.cumsum([counts[s : s + _BLOCK_SIZE].sum(dtype=np.float64) for s in starts])
    scale = sample_count / sums[-1]
    edges = np.append(0.0, sums * scale) + rng.random()
    offsets = np.minimum(edges.astype(np.int64), sample_count)
    offsets[-1] = sample_count
    permutation = rng.permutation(min(_BLOCK_SIZE, len(counts)))
    positions = np.empty(sample_count, np.int64)
    for start, edge, first, last in zip(starts, edges, offsets, offsets[1:], strict=False):
        block = counts[start : start + _BLOCK_SIZE]
        if len(block) < len(permutation):
            permutation = permutation[permutation < len(block)]
        # Fixed point, because numpy's cumsum is many times faster on integers than on floats.
        bits = 60 - int(last - first + 1).bit_length()
        widths = np.empty(len(block), np.int64)
        factor = np.float64(scale * 2.0**bits)
        np.multiply(block.take(permutation, mode="clip"), factor, out=widths, casting="unsafe")
        widths[0] += int((edge - first) * 2.0**bits)
        points_passed = widths.cumsum(out=widths)
        points_passed >>= bits
        selected = np.bincount(points_passed, minlength=last - first)[: last - first].cumsum()
        np.add(permutation.take(selected, mode="clip"), start, out=positions[first:last])
    return positions


def sample_uniform(
    positions: Indices, sample_count: int, is_ordered: bool, rng: np.random.Generator
) -> Indices:
    """Return `sample_count` of `positions`, each once before any twice. May permute the input."""
    if sample_count < len(positions):
        equal_counts = np.broadcast_to(np.float32(1), len(positions))
        positions = positions[sample_systematic(equal_counts, sample_count, rng)]
    if is_ordered:
        positions = np.sort(positions)
    else:
        rng.shuffle(positions)
    return positions if sample_count == len(positions) else np.resize(positions, sample_count)


def compute_inclusion_probabilities(priorities: Floats, mean: float) -> Floats:
    """Return `min(c * priorities, 1)`, with c such that the result averages `mean`."""
    expected_count = mean * len(priorities)
    positive_count = int(np.count_nonzero(priorities))
    if expected_count >= positive_count:
        remainder = (expected_count - positive_count) / max(len(priorities) - positive_count, 1)
        return np.where(priorities > 0, np.float32(1), np.float32(min(remainder, 1)))
    result = priorities * float(expected_count / priorities.sum(dtype=np.float64))
    saturated_count = 0
    while (count := int(np.count_nonzero(result >= 1))) > saturated_count:
        saturated_count = count
        np.minimum(result, 1, out=result)
        unsaturated_sum = float(result.sum(dtype=np.float64)) - saturated_count
        if unsaturated_sum > 0:
            result *= max((expected_count - saturated_count) / unsaturated_sum, 1)
    return np.minimum(result, 1, out=result)


def subsample_scores(scores: Floats) -> Floats:
    """Return at most 4,096 scores, from fixed pseudorandom positions."""
    if len(scores) <= _SUBSAMPLE_SIZE:
        return scores
    return scores[np.random.default_rng(0).integers(len(scores), size=_SUBSAMPLE_SIZE)]


def impute_scores(scores: Floats) -> Floats:
    """Replace NaN and inf by the winsorized mean of the other scores."""
    is_finite = np.isfinite(scores)
    if is_finite.all():
        return scores
    sample = subsample_scores(scores[is_finite]).astype(np.float64)
    if not len(sample):
        return np.zeros_like(scores)
    lowest = np.quantile(sample, 0.01, method="higher")
    highest = np.quantile(sample, 0.99, method="lower")
    mean = sample.clip(lowest, highest).mean() if lowest <= highest else sample.mean()
    return np.where(is_finite, scores, scores.dtype.type(mean))
