"""Importance sampling with fewer steps of full batches."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sbloader._arrays import Floats
from sbloader._rules.base import Choice, Rule
from sbloader._rules.importance import SCORE_MEMORY, sample_by_importance
from sbloader._sampling import subsample_scores
from sbloader._validation import check_keep

_NOISY_LABEL_WEIGHT = 0.1


@dataclass
class Prioritized(Rule):
    """Importance sampling on the training losses, for `keep` of the wrapped loader's steps.

    The gradient is unbiased, and its variance is lower than the baseline's by
    `stats()["variance_reduction"]`, so a `keep` down to the inverse of that ratio is safe.

    Args:
        keep: An epoch's steps, as a fraction of the wrapped loader's.
        noise: The fraction of labels known to be wrong. That fraction of the highest losses is
            rarely sampled and has a tenth of the weight. This biases the objective: leave it at 0
            for clean data, where it would suppress hard examples and rare classes.
    """

    keep: float = 0.5
    noise: float = field(default=0.0, kw_only=True)
    memory = SCORE_MEMORY

    def __post_init__(self) -> None:
        check_keep(self.keep)
        if not 0 <= self.noise < 1:
            raise ValueError(f"noise is a fraction of the labels, in [0, 1); got {self.noise!r}.")

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        if not self.noise:
            return sample_by_importance(scores)
        lowest, threshold = np.quantile(subsample_scores(scores), [0, 1 - self.noise])
        is_noisy = scores > threshold
        counts, weights, _ = sample_by_importance(np.where(is_noisy, np.float32(lowest), scores))
        factors = np.where(is_noisy, np.float32(_NOISY_LABEL_WEIGHT), np.float32(1))
        return Choice(counts, weights * factors / factors.mean())
