"""Selects one batch from a pool of loaded batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sbloader._arrays import Floats, Indices
from sbloader._epoch import Epoch, RandomStream
from sbloader._rules import Choice, PoolRule, apply_rule
from sbloader._sampling import sample_systematic
from sbloader._selection.pending_batches import SelectedBatch
from sbloader._selection.scorer import Scorer
from sbloader._source import Source

type Pool[Batch] = list[tuple[Indices, Batch]]


@dataclass(frozen=True)
class PoolSampler[Batch]:
    source: Source[Batch]
    rule: PoolRule
    scorer: Scorer[Batch]

    def select_batch(
        self, pool: Pool[Batch], rule_state: Any, epoch: Epoch, step: int
    ) -> tuple[SelectedBatch, Batch]:
        """Score the pool and select rows of it, or one whole batch of a custom batch sampler."""
        rng = epoch.create_rng(RandomStream.SELECTING, step, epoch.shards.world.rank)
        rule, score, batch_size = self.rule, self.scorer.score_on_host, epoch.layout.batch_size
        lengths = [len(indices) for indices, _ in pool]
        is_filtering = rule.filters(rule_state)
        if epoch.layout.has_fixed_batches:
            scores = np.array([score(*item).mean() for item in pool])
            choice = apply_rule(rule, scores, 1 / len(pool), rule_state)
            if not is_filtering:
                choice = Choice(np.ones(len(pool)), None, choice.state)
            (number,) = sample_systematic(choice.counts, 1, rng)
            (indices, batch), rows = pool[number], np.full(lengths[number], number)
        elif not is_filtering and batch_size in lengths:
            indices, batch = pool[rng.choice(np.flatnonzero(np.equal(lengths, batch_size)))]
            rule_state = apply_rule(rule, score(indices, batch), 1, rule_state).state
            return SelectedBatch(epoch.index, step, indices, rule_state=rule_state), batch
        else:
            choice = Choice(np.ones(sum(lengths)), None, rule_state)
            if is_filtering:
                scores = np.concatenate([score(*item) for item in pool])
                choice = apply_rule(rule, scores, batch_size / len(scores), rule_state)
            rows = np.sort(sample_systematic(choice.counts, batch_size, rng))
            indices = np.concatenate([indices for indices, _ in pool])[rows]
            batch = self.source.take_rows([batch for _, batch in pool], lengths, rows)
        weights, is_weighted = _get_weights(choice, rows), choice.weights is not None
        return SelectedBatch(epoch.index, step, indices, weights, is_weighted, choice.state), batch


def _get_weights(choice: Choice, rows: Indices) -> Floats:
    """Return the rule's weights, or without any the inverse sampling probabilities."""
    if choice.weights is None:
        return (choice.counts.mean() / choice.counts[rows]).astype(np.float32)
    return choice.weights[rows].astype(np.float32)
