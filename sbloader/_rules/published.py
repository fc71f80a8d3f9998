"""Rules from the literature."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sbloader._arrays import Floats
from sbloader._rules.base import Choice, PoolRule, Rule
from sbloader._sampling import compute_inclusion_probabilities, subsample_scores
from sbloader._validation import check_integer, check_number

_LOSS_HISTORY_LENGTH = 1024
_TAU_DECAY = 0.9


@dataclass
class _PercentileRule(Rule):
    """Trains on an example with probability `percentile(loss) ** beta`, without weights."""

    beta: float = 2

    def __post_init__(self) -> None:
        check_number("beta", self.beta, 0)
        self.keep = 1 / (self.beta + 1)

    def _compute_counts(self, scores: Floats, reference_scores: Floats, keep: float) -> Floats:
        # Mid-ranks, so that tied losses count each other half.
        reference = np.sort(reference_scores)
        ranks = reference.searchsorted(scores, "left") + reference.searchsorted(scores, "right")
        priorities = (ranks / max(int(ranks.max()), 1)) ** self.beta
        return compute_inclusion_probabilities(priorities, keep)


@dataclass
class SelectiveBackprop(_PercentileRule, PoolRule):
    """Selective-Backprop (Jiang et al., arXiv 1910.00762).

    Runs every example forward and trains on it with probability `percentile ** beta`, the
    percentile being that of its loss among the last 1,024. Keeps `1 / (beta + 1)`.
    """

    needs_records = False

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        history = scores if state is None else np.concatenate([state, scores])
        history = history[-max(_LOSS_HISTORY_LENGTH, len(scores)) :]
        return Choice(self._compute_counts(scores, history, keep), state=history)


@dataclass
class StaleSB(_PercentileRule):
    """Selective-Backprop on stored losses (same paper).

    Training steps update the losses, and so does a forward pass over all the data every
    `refresh_every` epochs. Percentiles are taken among at most 4,096 of the stored losses.
    """

    refresh_every: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("refresh_every", self.refresh_every, 1)

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        return Choice(self._compute_counts(scores, subsample_scores(scores), keep))


@dataclass
class Katharopoulos(PoolRule):
    """Importance sampling from a pool (Katharopoulos and Fleuret, arXiv 1803.00942).

    Normalizes the scores of B = presample * b examples to g, samples b of them by g and weights
    each by `1 / (B g)`. It does so only while a moving average of `tau = sqrt(B sum(g ** 2))`
    exceeds `(B + 3 b) / (3 b)`, the point at which the lower variance pays for the scoring.
    The paper's score is `logit_gradient_norm`. Negative scores are shifted up to zero.
    """

    presample: float = 3

    def __post_init__(self) -> None:
        check_number("presample", self.presample, 1)
        self.keep = 1 / self.presample

    def filters(self, state: Any) -> bool:
        return state is not None and state > (self.presample + 3) / 3

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        norms = scores.astype(np.float64) - min(float(scores.min()), 0)
        counts = norms / norms.mean() + 1e-12 if norms.any() else np.ones_like(norms)  # B g
        tau = float(np.sqrt(np.mean(counts**2)))
        average = tau if state is None else _TAU_DECAY * state + (1 - _TAU_DECAY) * tau
        return Choice(counts, 1 / counts, average)
