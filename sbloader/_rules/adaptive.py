"""Importance sampling with the baseline's steps and smaller batches."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from sbloader._arrays import Floats
from sbloader._rules.base import Choice, Rule
from sbloader._rules.importance import SCORE_MEMORY, sample_by_importance
from sbloader._validation import check_integer, check_keep

# A smaller batch holds min_keep ** exponent of the wrapped loader's. There are few, so that
# torch.compile and cuDNN see few shapes. The two smallest are far apart, so they are used from
# 1 / tolerance of their ratio: a batch that is much too large makes a fitted model overfit.
_TOLERANCE_BY_EXPONENT = {1: 1.15, 0.7: 1.15, 0.4: 1, 0.25: 1}
_BATCH_SIZE_MULTIPLE = 8  # for tensor cores and SIMD


@dataclass
class Adaptive(Rule):
    """The default rule: importance sampling, with a batch that keeps the baseline's noise.

    Each epoch measures the ratio R by which importance sampling lowers the gradient's second
    moment, and the next epoch divides the batch size by about R. The step count and the noise
    per step stay the baseline's, so no hyperparameter needs retuning. Until R allows a smaller
    batch, and always in the first two epochs, an epoch is the baseline's.

    Args:
        min_keep: The smallest batch, as a fraction of the wrapped loader's.
        min_batch_size: The smallest batch on one rank, in examples.
    """

    min_keep: float = 0.25
    min_batch_size: int = 32
    keep = 1.0
    memory = SCORE_MEMORY

    def __post_init__(self) -> None:
        check_keep(self.min_keep, "min_keep")
        check_integer("min_batch_size", self.min_batch_size, 1)

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        return sample_by_importance(scores)

    def choose_batch_size(self, batch_size: int, variance_reduction: float) -> int:
        minimum = max(ceil(self.min_keep * batch_size), self.min_batch_size)
        multiple = _BATCH_SIZE_MULTIPLE if batch_size >= 8 * _BATCH_SIZE_MULTIPLE else 1
        for exponent, tolerance in _TOLERANCE_BY_EXPONENT.items():
            size = max(multiple * round(batch_size * self.min_keep**exponent / multiple), minimum)
            if batch_size % 2 == 0:
                size += size % 2  # code that pairs examples, such as timm's Mixup, relies on it
            if size < batch_size <= size * variance_reduction * tolerance:
                return size
        return batch_size
