"""The interface of a rule, and the random control."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sbloader._arrays import Floats
from sbloader._validation import check_keep


class Choice(NamedTuple):
    """The result of `Rule.choose`."""

    counts: Floats
    """Each example's expected count. Only the proportions matter: sampling normalizes them."""
    weights: Floats | None = None
    """Each example's loss weight; None for 1."""
    state: Any = None
    """Passed to the next call, and checkpointed: numbers, strings, lists, dicts, numpy arrays."""


class Rule(ABC):
    """A rule that plans each epoch from stored losses. Subclass it and implement `choose`."""

    keep: float = 0.5
    """An epoch's steps, as a fraction of the wrapped loader's."""
    memory: float = 0.0
    """Each epoch, score = memory * score + (1 - memory) * last loss."""
    refresh_every: int | None = None
    """Epochs between passes of `score` over all the data; None for never."""
    needs_records: bool = True
    """Whether iterating repeatedly without `record` is an error."""

    @abstractmethod
    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        """`scores` is finite and read-only; `keep` is the fraction of them about to be sampled;
        `state` is None at first."""

    def choose_batch_size(self, batch_size: int, variance_reduction: float) -> int:
        """Return the next epoch's batch size, given the wrapped loader's and the variance
        reduction measured in the last epoch. With `keep=1` and an unchanged batch size, the
        epoch is the baseline's and `choose` is not called."""
        return batch_size


class PoolRule(Rule):
    """A rule that scores a pool of `1 / keep` loaded batches and selects one batch from it."""

    def filters(self, state: Any) -> bool:
        """If false, a random batch of the pool is scored, to update the state, and emitted."""
        return True


@dataclass
class Uniform(Rule):
    """The random control: every example is equally likely."""

    keep: float = 0.5
    needs_records = False

    def __post_init__(self) -> None:
        check_keep(self.keep)

    def choose(self, scores: Floats, keep: float, state: Any) -> Choice:
        return Choice(np.ones_like(scores))


def apply_rule(rule: Rule, scores: Floats, keep: float, state: Any) -> Choice:
    """Call `rule.choose`, and validate its result."""
    scores = scores.view()
    scores.flags.writeable = False
    choice = rule.choose(scores, min(keep, 1.0), state)
    name = type(rule).__name__
    if not isinstance(choice, Choice):
        raise TypeError(f"{name}.choose must return Choice(counts, weights), got {type(choice)}.")
    counts = np.asarray(choice.counts)
    weights = None if choice.weights is None else np.asarray(choice.weights)
    for field, values in (("counts", counts), ("weights", weights)):
        if values is not None and not (
            values.shape == scores.shape and values.min() >= 0 and 0 < values.max() < np.inf
        ):
            raise ValueError(
                f"{name}.choose must return {field} with one finite, non-negative value for "
                f"each of the {len(scores)} scores, not all zero."
            )
    return Choice(counts, weights, choice.state)


def get_rule_attributes(rule: Rule) -> dict[str, str | float]:
    """Return the rule's public scalar instance attributes, sorted by name."""
    return {
        name: value if isinstance(value, str | int) else float(value)
        for name, value in sorted(vars(rule).items())
        if isinstance(value, str | int | float | np.number) and not name.startswith("_")
    }


def describe_rule(rule: Rule) -> str:
    """Return the rule's name and attributes, which identify it in states and across ranks."""
    attributes = [
        f"{name}={value!r}" if isinstance(value, str) else f"{name}={value:g}"
        for name, value in get_rule_attributes(rule).items()
    ]
    return f"{type(rule).__name__}({', '.join(attributes)})"
