"""Selection from stored losses: the whole epoch is decided before its first step."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from types import NoneType
from typing import Any

from sbloader._arrays import Floats, Indices
from sbloader._checkpoint import read_field
from sbloader._distributed import ProcessGroup
from sbloader._epoch import Epoch, RandomStream
from sbloader._losses.store import LossStore
from sbloader._planning.candidates import Candidates
from sbloader._planning.length_grouping import estimate_mean_length, group_by_length
from sbloader._planning.plan import Plan
from sbloader._planning.planner import Planner
from sbloader._rules import Rule
from sbloader._rules.importance import ImportanceCurve
from sbloader._selection.base import Selection
from sbloader._selection.pending_batches import SelectedBatch
from sbloader._selection.scorer import Scorer
from sbloader._source import IndexBatches, IndexedSource
from sbloader._statistics import EpochSettings, Statistics


class PlannedSelection[Batch](Selection[Batch]):
    def __init__(
        self,
        source: IndexedSource[Batch],
        rule: Rule,
        scorer: Scorer[Batch] | None,
        store: LossStore,
        statistics: Statistics,
        lengths: Indices | None = None,
    ) -> None:
        super().__init__()
        self._lengths, self._mean_length = lengths, 0.0
        self._source, self._rule, self._store, self._statistics = source, rule, store, statistics
        self._scorer = scorer if rule.keep < 1 else None
        self._plan: Plan | None = None
        self._last_refresh_epoch: int | None = None

    def start_epoch(self, epoch: Epoch) -> None:
        assert epoch.step_count is not None
        table, group = self._store.table, epoch.shards.data_parallel_group
        rng = epoch.create_rng(RandomStream.PLANNING)
        with self._statistics.measure_time("seconds_planning"):
            output = self._source.get_candidate_sampler().sample_candidates(rng, group)
            if self._lengths is not None:
                if len(self._lengths) != len(table):
                    raise ValueError(
                        f"The dataset grew to {len(table)} examples, but lengths= has "
                        f"{len(self._lengths)}. Build a new loader and load this one's state."
                    )
                output = output._replace(is_ordered=False)
            candidates = Candidates(output, table)
        self._refresh_losses_if_due(epoch, candidates)
        with self._statistics.measure_time("seconds_planning"):
            scores = table.compute_scores()
            planner = Planner(self._rule, candidates, epoch.step_count, group.size, rng)
            plan, batch_size, rule_state = self._make_plan(planner, scores, epoch)
            members = slice(None) if output.indices is None else output.indices
            curve = ImportanceCurve.fit(scores[members])
        if self._scorer and epoch.index == 0:
            batches = plan.get_rank_batches(group.rank, group.size)
            with self._statistics.measure_time("seconds_scoring"):
                self._validate_on_first_batches(epoch, batches)
        table.commit_scores(scores)
        if rule_state is not self._rule_state:  # every rank computed the same one
            self._rule_state, self._rule_states_by_rank = rule_state, []
        self._set_plan(plan)
        if epoch.layout.has_fixed_batches:
            batch_size = round(len(plan.batches.order) / len(plan.batches))
        settings = EpochSettings(epoch.index, batch_size, curve, plan.is_weighted)
        self._statistics.start_epoch(settings)

    def _make_plan(self, planner: Planner, scores: Floats, epoch: Epoch) -> tuple[Plan, int, Any]:
        """Return the plan, its batch size and the rule's next state."""
        loader_batch_size = epoch.layout.batch_size
        measured = self._statistics.get_last_summary(is_epoch_finished=True)
        batch_size = planner.choose_batch_size(loader_batch_size, measured["variance_reduction"])
        if epoch.shards.has_rank_local_data:  # each rank measured its own variance reduction
            sizes = epoch.shards.world.gather((loader_batch_size, batch_size))
            batch_size = max(size for original, size in sizes if original == loader_batch_size)
        if self._rule.keep == 1 and batch_size == loader_batch_size:
            plan, rule_state = planner.plan_baseline(batch_size), self._rule_state
        else:
            has_selected = self._rule.keep == 1 or bool(self._plan and self._plan.has_selected)
            plan, rule_state = planner.plan_selection(
                scores, self._rule_state, batch_size, has_selected
            )
        if self._lengths is not None:
            step_size = batch_size * planner.rank_count
            batches = group_by_length(plan.batches, self._lengths, step_size, planner.rng)
            plan = replace(plan, batches=batches)
        return plan, batch_size, rule_state

    def _set_plan(self, plan: Plan | None) -> None:
        self._plan = plan
        if plan is not None and self._lengths is not None:
            self._mean_length = estimate_mean_length(plan.batches, self._lengths, plan.is_weighted)

    def compute_length_ratio(self, indices: Indices) -> float:
        if self._lengths is None or not self._mean_length:
            return 1.0
        return float(self._lengths[indices].mean()) / self._mean_length

    def _load_for_scoring(
        self, epoch: Epoch, batches: IndexBatches
    ) -> Generator[Batch, None, None]:
        seed = epoch.derive_seed(RandomStream.SCORING, epoch.shards.world.rank)
        self._statistics.add_count("examples_loaded", sum(map(len, batches)))
        return self._source.load_batches(batches, seed)

    def _validate_on_first_batches(self, epoch: Epoch, batches: IndexBatches) -> None:
        """Call `score` now, so that a mistake in it does not surface only after the first pass."""
        assert self._scorer is not None
        for indices, batch in zip(
            batches, self._load_for_scoring(epoch, batches[:1]), strict=False
        ):
            self._scorer.score_on_device(indices, batch)

    def _refresh_losses_if_due(self, epoch: Epoch, candidates: Candidates) -> None:
        """Score all candidates once most of an epoch is selected, and then periodically."""
        scorer, interval, last_epoch = (
            self._scorer,
            self._rule.refresh_every,
            self._last_refresh_epoch,
        )
        if not (scorer and interval and epoch.index and epoch.step_count):
            return
        group, batch_size = epoch.shards.data_parallel_group, epoch.layout.batch_size
        if 2 * len(candidates.unseen_positions) >= epoch.step_count * group.size * batch_size:
            return
        if last_epoch is not None and epoch.index - last_epoch < interval:
            return
        batches = candidates.build_scoring_batches(batch_size, group.size)[group.rank :: group.size]
        with (
            self._statistics.measure_time("seconds_scoring"),
            closing(self._load_for_scoring(epoch, batches)) as loaded,
        ):
            pairs = zip(batches, loaded, strict=True)
            scored = ((indices, scorer.score_on_device(indices, batch)) for indices, batch in pairs)
            self._store.refresh_losses(scored, epoch.shards.table_group)
        self._last_refresh_epoch = epoch.index

    def iterate_batches(
        self, epoch: Epoch, first_step: int
    ) -> Generator[tuple[SelectedBatch, Batch], None, None]:
        assert self._plan is not None
        plan, group = self._plan, epoch.shards.data_parallel_group
        batches = plan.get_rank_batches(group.rank, group.size, first_step)
        seed = epoch.derive_seed(RandomStream.LOADING, epoch.shards.world.rank)
        with closing(self._source.load_batches(batches, seed)) as loaded:
            for position, (indices, batch) in enumerate(zip(batches, loaded, strict=True)):
                self._statistics.add_count("examples_loaded", len(indices))
                step, weights = first_step + position, batches.get_weights(position)
                yield SelectedBatch(epoch.index, step, indices, weights, plan.is_weighted), batch

    def can_resume(self) -> bool:
        sampler = self._source.get_candidate_sampler()
        return self._plan is not None and sampler.can_yield(self._plan.batches.order)

    def mark_unrecorded_epoch(self) -> None:
        if self._plan is not None:
            self._store.table.increment_sample_counts(self._plan.batches.order)

    def state_dict(self) -> dict[str, object]:
        plan = self._plan and self._plan.state_dict()
        return super().state_dict() | {"plan": [plan], "refreshed": self._last_refresh_epoch}

    def load_state_dict(self, state: Mapping[str, Any], group: ProcessGroup) -> None:
        super().load_state_dict(state, group)
        (plan,) = state["plan"]
        self._set_plan(plan and Plan.from_state_dict(plan, len(self._store.table)))
        self._last_refresh_epoch = read_field(state, "refreshed", (int, NoneType))
