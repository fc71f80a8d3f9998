"""Importance sampling on losses, shared by `Adaptive`, `Prioritized` and the statistics."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sbloader._arrays import Floats
from sbloader._rules.base import Choice
from sbloader._sampling import subsample_scores

UNIFORM_FRACTION = 0.3
"""The count of the easiest example. It bounds the weights and revisits stale losses."""
MAX_COUNT = 4.0
"""The count of the hardest example. It bounds how far a batch's composition, and so BatchNorm's
statistics, can differ from the data's."""
SCORE_MEMORY = 0.3

_FLOOR_QUANTILE = 0.01
_SCALE_ITERATIONS = 8


@dataclass(frozen=True)
class ImportanceCurve:
    """Maps a loss to an estimate of its gradient norm, and to a relative sampling frequency.

    Sampling in proportion to the norm minimizes the gradient's variance.
    """

    floor: float
    """The estimated minimum of the loss."""
    scale: float
    """The count per unit of gradient norm, such that counts average 1."""

    @classmethod
    def fit(cls, scores: Floats) -> Self:
        """Fit to quantiles and capped counts, on which no single score has much effect."""
        sample = subsample_scores(scores).astype(np.float64)
        sample = np.sort(sample[np.isfinite(sample)])
        if not len(sample):
            return cls(0.0, 0.0)
        # Losses accumulate at their minimum once examples are learned. If they do not, as in a
        # language model, the minimum lies below the lowest scores by at least their spread.
        lowest, quartile = sample[int(_FLOOR_QUANTILE * len(sample))], sample[len(sample) // 4]
        floor = float(lowest - (quartile - lowest))
        norms = cls(floor, 0.0).estimate_norms(sample)
        if not norms.any():  # any example above the floor is too rare to be in the sample
            return cls(floor, 1e15)
        # Water-filling: the counts below MAX_COUNT share what the capped ones leave.
        budget, cap = (1 - UNIFORM_FRACTION) * len(norms), MAX_COUNT - UNIFORM_FRACTION
        scale = budget / float(norms.sum())
        for _ in range(_SCALE_ITERATIONS):
            is_capped = norms * scale >= cap
            if uncapped_sum := float(norms[~is_capped].sum()):
                scale = (budget - cap * int(is_capped.sum())) / uncapped_sum
        return cls(floor, min(scale, 1e30))

    def estimate_norms(self, losses: Floats) -> Floats:
        """Return the gradient norms up to a factor: the excess over the floor, to the power 5/8.

        The true power is 1/2 for a squared loss, and approaches 1 for a small cross-entropy.
        """
        norms = losses - self.floor
        np.sqrt(np.maximum(norms, 0, out=norms), out=norms)
        root = np.sqrt(norms)  # square roots are vectorized, and np.power is not without AVX-512
        norms *= np.sqrt(root, out=root)
        return norms

    def compute_counts(self, scores: Floats) -> Floats:
        counts = self.estimate_norms(scores)
        with np.errstate(over="ignore"):
            counts *= self.scale
        counts += UNIFORM_FRACTION
        return np.minimum(counts, MAX_COUNT, out=counts)


def sample_by_importance(scores: Floats) -> Choice:
    """Return counts that follow the gradient norm, with the weights that remove their bias."""
    counts = ImportanceCurve.fit(scores).compute_counts(scores)
    return Choice(counts, counts.mean() / counts)
