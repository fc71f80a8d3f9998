"""Makes an epoch's plan: a function of the candidates, the scores, the rule and a generator."""

import sys
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from sbloader._arrays import Floats, Indices
from sbloader._planning.candidates import Candidates
from sbloader._planning.plan import Plan
from sbloader._rules import PoolRule, Rule, apply_rule
from sbloader._sampling import (
    compute_inclusion_probabilities,
    impute_scores,
    sample_systematic,
    sample_uniform,
)

# In an epoch that holds every unseen example, the few seen ones that fit stand for all the rest,
# which multiplies their weights. Above this factor the variance would outweigh the bias removed.
_MAX_WEIGHT_INFLATION = 5
# With more of the candidates unseen, the last epoch's variance reduction does not describe them.
_MAX_UNSEEN_FRACTION = 0.1
_HIGH_WORD = 3 if sys.byteorder == "little" else 0  # of an int64's four 16-bit words


class _Sample(NamedTuple):
    positions: Indices
    weights: Floats | None = None
    is_weighted: bool = False


@dataclass(frozen=True)
class Planner:
    rule: Rule
    candidates: Candidates
    step_count: int
    rank_count: int
    rng: np.random.Generator

    def choose_batch_size(self, loader_batch_size: int, variance_reduction: float) -> int:
        """Return the rule's batch size, or the loader's where a smaller one would add noise.

        In a fixed order no example can repeat, and without repeats a smaller batch is always
        noisier. That includes a custom batch sampler's batches.
        """
        candidates = self.candidates
        batch_size = self.rule.choose_batch_size(loader_batch_size, variance_reduction)
        can_shrink = (
            0 < batch_size < loader_batch_size
            and batch_size * self.rank_count * self.step_count < candidates.count
            and not candidates.is_ordered
            and len(candidates.unseen_positions) <= _MAX_UNSEEN_FRACTION * candidates.count
        )
        return batch_size if can_shrink else loader_batch_size

    def plan_baseline(self, batch_size: int) -> Plan:
        """Plan every candidate once, with weight 1 and the baseline's short last batch."""
        count, step_size = self.candidates.count, batch_size * self.rank_count
        sample_count = self.step_count * step_size
        if sample_count - step_size < count < sample_count:
            sample_count = count + -count % self.rank_count
        positions: Indices = np.arange(count)
        if self.candidates.is_ordered and count - step_size < sample_count < count:
            positions = positions[:sample_count]  # as with drop_last
        sample = _Sample(self._sample_uniform(positions, sample_count))
        return self._build_plan(sample, batch_size, has_selected=False)

    def plan_selection(
        self, scores: Floats, rule_state: Any, batch_size: int, has_selected: bool
    ) -> tuple[Plan, Any]:
        """Return the plan and the rule's next state. `scores` is a column of the table."""
        unseen = self.candidates.unseen_positions
        sample_count = self.step_count * self.rank_count * batch_size
        is_first_pass = not has_selected or isinstance(self.rule, PoolRule)
        if is_first_pass and len(unseen) >= min(sample_count, self.candidates.count):
            sample = _Sample(self._sample_uniform(unseen, sample_count))
            return self._build_plan(sample, batch_size, has_selected), rule_state
        if len(unseen) == self.candidates.count:  # the sampler replaced all of its members
            return self.plan_selection(scores, rule_state, batch_size, has_selected=False)
        if isinstance(self.rule, PoolRule):
            return self._plan_pools(batch_size), rule_state
        sample, rule_state = self._sample_by_rule(scores, rule_state, sample_count, is_first_pass)
        return self._build_plan(sample, batch_size, has_selected=True), rule_state

    def _build_plan(self, sample: _Sample, batch_size: int, has_selected: bool) -> Plan:
        positions, weights, is_weighted = sample
        batches = self.candidates.build_batches(positions, weights, batch_size, self.rank_count)
        return Plan(batches, is_weighted, self.step_count, self.step_count, has_selected)

    def _sample_uniform(self, positions: Indices, sample_count: int) -> Indices:
        return sample_uniform(positions, sample_count, self.candidates.is_ordered, self.rng)

    def _plan_pools(self, batch_size: int) -> Plan:
        """Plan the unseen candidates in unfiltered steps, and pools of the others after them."""
        unseen, step_size = self.candidates.unseen_positions, batch_size * self.rank_count
        unfiltered_step_count = ceil(len(unseen) / step_size)
        load_count = round((self.step_count - unfiltered_step_count) / self.rule.keep)
        seen = np.delete(np.arange(self.candidates.count), unseen)
        parts = [
            self._sample_uniform(unseen, len(unseen)),
            self._sample_uniform(seen, unfiltered_step_count * step_size - len(unseen)),
            self._sample_uniform(seen, load_count * step_size),
        ]
        positions = np.concatenate(parts)
        batches = self.candidates.build_batches(positions, None, batch_size, self.rank_count)
        return Plan(batches, False, self.step_count, unfiltered_step_count, has_selected=True)

    def _sample_by_rule(
        self, scores: Floats, rule_state: Any, sample_count: int, is_first_pass: bool
    ) -> tuple[_Sample, Any]:
        """Sample the unseen candidates, and fill the epoch with the rule's choice of the others."""
        candidates, unseen = self.candidates, self.candidates.unseen_positions
        scores = candidates.gather(impute_scores(scores))
        if not len(unseen):
            sample, rule_state = self._sample_seen(scores, rule_state, sample_count)
            return self._arrange(sample), rule_state
        seen = np.delete(np.arange(candidates.count), unseen)
        keep = sample_count / candidates.count
        max_unseen_count = sample_count - ceil(keep * len(seen) / _MAX_WEIGHT_INFLATION)
        unseen_count = len(unseen) if is_first_pass else min(len(unseen), max_unseen_count)
        seen_count = sample_count - unseen_count
        sample, rule_state = self._sample_seen(scores[seen], rule_state, seen_count)
        positions = np.concatenate(
            [self._sample_uniform(unseen, unseen_count), seen[sample.positions]]
        )
        weights = np.ones(sample_count, np.float32)
        if sample.weights is not None:
            weights[unseen_count:] = sample.weights
        if sample.is_weighted and unseen_count <= max_unseen_count:
            # Every candidate, seen or not, gets an expected total weight of `keep`.
            weights[:unseen_count] = keep * len(unseen) / max(unseen_count, 1)
            weights[unseen_count:] *= keep * len(seen) / seen_count
            unseen_count = 0  # shuffle all, so that every batch is unbiased
        sample = _Sample(positions, None if sample.weights is None else weights, sample.is_weighted)
        return self._arrange(sample, unseen_count), rule_state

    def _sample_seen(
        self, scores: Floats, rule_state: Any, sample_count: int
    ) -> tuple[_Sample, Any]:
        """Return positions in `scores`, with each one's weight."""
        keep = sample_count / len(scores)
        counts, weights, rule_state = apply_rule(self.rule, scores, keep, rule_state)
        if self.candidates.is_ordered and counts.max() * keep > counts.mean():
            # Repeats would be adjacent in one batch, so a larger weight replaces them.
            capped = compute_inclusion_probabilities(counts.astype(np.float32), keep)
            if weights is not None:
                ratio = capped.mean() / counts.mean()
                weights = weights * counts / np.maximum(capped, 1e-30) * ratio
            counts = capped
        positions = sample_systematic(counts, sample_count, self.rng)
        if weights is not None:
            return _Sample(
                positions, weights.take(positions, mode="clip"), is_weighted=True
            ), rule_state
        if counts.min() == counts.max():
            return _Sample(positions), rule_state
        return _Sample(positions, counts.mean() / counts.take(positions)), rule_state

    def _arrange(self, sample: _Sample, fixed_count: int = 0) -> _Sample:
        """Restore the sampler's order, or shuffle all but the first `fixed_count` elements."""
        positions, weights = sample.positions.astype(np.int64, copy=False), sample.weights
        if weights is not None:
            limit, stored = np.finfo(np.float16).max, np.empty(len(weights), np.float16)
            weights = np.minimum(weights, np.float32(limit), out=stored, casting="unsafe")
        if self.candidates.is_ordered:
            order = positions.argsort()
            weights = None if weights is None else weights[order]
            return _Sample(positions[order], weights, sample.is_weighted)
        if weights is None:
            self.rng.shuffle(positions[fixed_count:])
            return _Sample(positions)
        # Weights are shuffled in the positions' high bits: a gather would cost half a shuffle.
        high_bits = positions.view(np.float16)[_HIGH_WORD::4]
        high_bits[:] = weights
        self.rng.shuffle(positions[fixed_count:])
        weights[:], high_bits[:] = high_bits, 0
        return _Sample(positions, weights, sample.is_weighted)
