"""The run of epochs, and the methods that SelectiveSampler and SelectiveLoader share."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple, cast

from sbloader._arrays import Floats, Indices, copy_to_device_of, to_array
from sbloader._checkpoint import decode_state, encode_state, read_field
from sbloader._components import Components, check_state_matches, restore_rule
from sbloader._distributed import ShardOptions, check_ranks_agree
from sbloader._epoch import Cursor, Epoch
from sbloader._losses.table import LossTable
from sbloader._planning.length_grouping import parse_lengths
from sbloader._recorder import Recorder
from sbloader._rules import Adaptive, Rule, describe_rule
from sbloader._source import IndexedSource, Source
from sbloader._step_count import StepCounter
from sbloader._validation import (
    check_integer,
    check_per_example_shape,
    parse_indices,
)


class _SyncHeader(NamedTuple):
    configuration: dict[str, object]
    seed: int
    cursor: Cursor
    rule_state: Any


class _SeekTarget(NamedTuple):
    step: int
    label: int | None


class Selector[Batch]:
    """Owns the cursor: decides when an epoch ends, and where a restored one resumes."""

    def __init__(
        self,
        source: Source[Batch],
        rule: Rule | None,
        score: Callable[[Batch], object] | None,
        seed: int,
        lengths: object,
    ) -> None:
        self._lengths = None if lengths is None else parse_lengths(lengths, source.get_layout())
        self._source, self._score, self._has_default_rule = source, score, rule is None
        self._seed = check_integer("seed", seed, 0)
        self._step_counter = StepCounter()
        self._next_label: int | None = None
        self._seek_target: _SeekTarget | None = None
        self._reset(self._build_components(Adaptive() if rule is None else rule), Cursor())
        self._resize_table()
        self.show_example: Callable[[int], object] | None = None
        """Maps a dataset index to what `report` displays, in place of `dataset[index]`."""

    def _build_components(self, rule: Rule) -> Components[Batch]:
        return Components.build(self._source, rule, self._score, self._lengths)

    def _reset(self, components: Components[Batch], cursor: Cursor) -> None:
        self._components, self._cursor = components, cursor
        self._active_iterator: object | None = None
        self._recorder = Recorder(self._source, components, has_started=cursor.epoch >= 0)
        self._unrecorded_pass_count = 0

    def _get_shard_options(self) -> ShardOptions:
        return ShardOptions()

    def _resize_table(self) -> None:
        self._components.store.table.resize(self.dataset_size or 0)

    # Dimensions and position

    @property
    def rule(self) -> Rule:
        return self._components.rule

    @property
    def dataset_size(self) -> int | None:
        """The number of examples; None for a stream."""
        return self._source.get_layout().dataset_size

    @property
    def step_count(self) -> int | None:
        """The batches in an epoch, on this rank; None for a stream without a length."""
        layout, shards = self._source.get_layout(), self._get_shard_options()
        return self._step_counter.count_steps(layout, shards, self.rule.keep)

    def __len__(self) -> int:
        step_count = self.step_count
        if step_count is None:
            raise TypeError("This stream has no length. Give its dataset a __len__ to get one.")
        return step_count

    def __bool__(self) -> bool:
        return True  # otherwise Python would call __len__, which raises for some streams

    @property
    def has_rank_local_table(self) -> bool:
        """Whether each rank has a table, and so a state, of its own."""
        return self.dataset_size is not None and self._get_shard_options().has_rank_local_data

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator runs, which is where a restored loop resumes."""
        return self._cursor.next_epoch

    @property
    def step(self) -> int:
        """The step after the last recorded one, in the epoch that was started last."""
        return self._cursor.step

    def set_epoch(self, epoch: int) -> None:
        """Optional. Forward `epoch` to the dataset and the sampler, and reshuffle by it.

        After `load_state_dict`, a number other than the interrupted epoch's ends that epoch.
        """
        self._next_label = int(epoch)
        self._source.set_epoch(self._next_label, is_explicit=True)
        if self._next_label != self._cursor.label:
            self._cursor.finish_if_started()

    def end_epoch(self) -> None:
        """Skip the rest of a partly recorded epoch, here and in a state saved from now on."""
        self._cursor.finish_if_started()
        self._seek_target = None

    def seek(self, step: int, epoch: int | None = None) -> None:
        """Start the next iterator at `step`, for frameworks that count the steps themselves.

        `epoch` overrides `set_epoch`. If it is the number of the epoch that was started last,
        that epoch continues even if it had ended. Only `end_epoch` cancels the call.
        """
        self._seek_target = _SeekTarget(check_integer("step", step, 0), epoch)

    def check_run_length(self, epochs: float) -> None:
        """Raise if a run of `epochs` would cover less data than the baseline's first epoch."""
        keep = self.rule.keep
        if self.dataset_size is not None and keep < 1 and epochs * keep < 1 - 1e-9:
            raise ValueError(
                f"This run would see only {epochs * keep:.0%} of the data, and select nothing: an "
                f"epoch holds keep={keep:.3g} of it, and selection starts after one pass. Train "
                f"for more than {1 / keep:.3g} epochs, or use the default rule."
            )

    # Iteration

    def _iterate_epoch(self) -> Iterator[tuple[Indices, Batch]]:
        """Nothing happens before the first `next`, because frameworks discard iterators."""
        clock, token = perf_counter(), object()
        epoch = self._start_or_resume_epoch()
        cursor, statistics, selected = self._cursor, self._components.statistics, None
        needs_records = self.rule.needs_records and epoch.layout.dataset_size is not None
        self._active_iterator = token
        try:
            with closing(self._components.selection.iterate_batches(epoch, cursor.step)) as batches:
                for selected, batch in batches:
                    self._recorder.register_batch(selected)
                    # Some loops never exhaust the iterator. Reading one batch is only a peek.
                    if not needs_records and 1 < selected.step + 1 == cursor.step_count:
                        cursor.is_exhausted = True
                    previous_clock, clock = clock, perf_counter()
                    statistics.add_seconds("seconds_total", clock - previous_clock)
                    yield selected.indices.copy(), batch
                    if self._active_iterator is not token:
                        raise RuntimeError(
                            "A newer iterator or load_state_dict has replaced this epoch. Use one "
                            "iterator at a time; to inspect a batch mid-epoch, use the wrapped "
                            "loader."
                        )
        finally:
            if self._active_iterator is token:
                self._active_iterator = None
        if selected is not None:
            cursor.step_count = cursor.step_count or selected.step + 1
            if not cursor.has_records and not needs_records:
                cursor.is_exhausted = True
                self._components.selection.mark_consumed(selected)
        cursor.is_finished = cursor.has_records or not needs_records or selected is None
        with statistics.measure_time("seconds_planning"):
            self._flush_if_unshared()
        statistics.add_seconds("seconds_total", perf_counter() - clock)
        self._unrecorded_pass_count += not cursor.is_finished
        if self._unrecorded_pass_count > 1:
            self._unrecorded_pass_count = 0
            raise RuntimeError(
                f"Two passes ended with nothing recorded, and {describe_rule(self.rule)} needs the "
                "losses. In each step, call loss = loader.record(indices, losses)."
            )

    def _start_or_resume_epoch(self) -> Epoch:
        """Resume a restored epoch, repeat one that was only inspected, or plan a new one."""
        self._recorder.check_last_epoch()
        self.sync()
        cursor, selection = self._cursor, self._components.selection
        target, self._seek_target = self._seek_target, None
        if target is not None and target.label is not None:
            self.set_epoch(target.label)
            if target.label == cursor.label and cursor.epoch >= 0:
                cursor.reopen()
        is_new = cursor.next_epoch > cursor.epoch
        label = cursor.label + is_new if self._next_label is None else self._next_label
        self._source.set_epoch(label, is_explicit=False)
        self._resize_table()
        layout, shards = self._source.get_layout(), self._get_shard_options()
        layout.check_not_empty()
        self._step_counter.synchronize(layout, shards)
        epoch = Epoch(cursor.next_epoch, label, self._seed, self.step_count, layout, shards)
        needs_plan = is_new or label != cursor.label
        needs_plan = needs_plan or not (cursor.matches(epoch) and selection.can_resume())
        if shards.has_rank_local_data:  # planning is collective
            needs_plan = any(shards.world.gather(needs_plan))
        if needs_plan:
            if is_new and not cursor.has_records and cursor.is_exhausted:
                selection.mark_unrecorded_epoch()
            selection.start_epoch(epoch)
            self._cursor = Cursor(
                epoch=epoch.index,
                label=label,
                step_count=epoch.step_count,
                step_limit=cursor.step if is_new and cursor.step != cursor.step_count else None,
                rank_count=shards.data_parallel_group.size,
                loader_batch_size=layout.batch_size,
                is_finished=False,
            )
        if target is not None:
            self._cursor.step = min(target.step, epoch.step_count or target.step)
        self._next_label = None
        self._recorder.start_iterator(epoch.index, layout)
        return epoch

    # Recording

    def record[Losses](self, indices: object, losses: Losses) -> Losses:
        """Store one loss per example, and return the weighted mean to backpropagate.

        Never waits for the device. A NaN or inf stays in the result, and out of the table.
        """
        start, components, cursor = perf_counter(), self._components, self._cursor
        batch_indices, values = parse_indices(indices), to_array(losses)
        check_per_example_shape("losses", tuple(values.shape), len(batch_indices))
        loss, batch = self._recorder.record_losses(batch_indices, values)
        if batch is not None and batch.epoch == cursor.epoch:
            cursor.has_records, self._unrecorded_pass_count = True, 0
            if batch.step >= cursor.step:
                cursor.step = batch.step + 1
                cursor.is_finished = cursor.step == cursor.step_count
                components.selection.mark_consumed(batch)
        if components.store.buffer.can_drain_chunks:
            self._flush_if_unshared()
        components.statistics.add_seconds("seconds_recording", perf_counter() - start)
        return cast(Losses, loss)

    def weights(self, indices: object, like: object = None, *, per_token: bool = False) -> Any:
        """Return the loss weights that `record` applies to this batch, for a custom reduction.

        They are float32: a tensor on the device of `like` (by default `indices`) if that is a
        tensor, otherwise a numpy array. With `lengths=`, pass `per_token=True` if the loss is
        divided by the batch's token count: tokens of short batches would count more otherwise.
        """
        batch_indices = parse_indices(indices)
        weights = self._recorder.read_loss_weights(batch_indices)
        if per_token:
            weights = weights * self._components.selection.compute_length_ratio(batch_indices)
        return copy_to_device_of(weights, indices if like is None else like)

    def has_unit_weights(self, indices: object) -> bool:
        """Return whether every loss weight of this batch is 1, without touching a device."""
        return self._recorder.has_unit_weights(parse_indices(indices))

    def compute_mean[Values](self, indices: object, values: Values) -> Values:
        """Return the mean of a per-example metric, corrected for the selection's bias.

        The result is on the device of `values`. Never waits for the device.
        """
        batch_indices, array = parse_indices(indices), to_array(values)
        check_per_example_shape("values", tuple(array.shape), len(batch_indices))
        weights = self._recorder.get_metric_weights(batch_indices)
        # Multiplying by 1.0 converts booleans and integers, which have no mean in torch.
        factors = 1.0 if weights is None else copy_to_device_of(weights, array)
        return cast(Values, (array * factors).mean())

    def get_metric_weights(self, indices: object) -> Floats | None:
        """Return the weights that `compute_mean` applies, whose mean is 1; None if all are 1.

        Unlike the loss weights, they also correct for a rule that does not weight the loss.
        """
        return self._recorder.get_metric_weights(parse_indices(indices))

    # Results

    def _flush_if_unshared(self) -> None:
        if self._get_shard_options().table_group.size == 1:
            self._components.store.flush()

    def _update_table(self) -> None:
        self._components.store.flush_sample_counts()
        self._flush_if_unshared()
        self._resize_table()

    def get_table(self) -> LossTable:
        """Return the loss table, as current as it can be without communication. Read-only."""
        self._update_table()
        return self._components.store.table

    @property
    def losses(self) -> Floats:
        """A copy of the last finite loss recorded for each dataset index; NaN where unseen.

        With several ranks, as of the last `sync()` or start of an epoch. Empty for a stream.
        """
        return self.get_table().last_losses.copy()

    def _is_epoch_summarized(self) -> bool:
        """Return whether the last epoch has ended, and all its losses are in the statistics."""
        cursor, buffer = self._cursor, self._components.store.buffer
        has_ended = cursor.is_finished or (cursor.has_records and self._active_iterator is None)
        if has_ended and buffer.is_on_host:
            self._flush_if_unshared()
        return has_ended and buffer.is_empty

    def stats(self) -> dict[str, float]:
        """Return the statistics as a flat dict. Neither waits for a device nor communicates."""
        statistics, store = self._components.statistics, self._components.store
        layout = self._source.get_layout()
        stats = {
            "epoch": self.epoch if self._active_iterator is None else self._cursor.epoch,
            "batch_size": statistics.get_batch_size() or layout.batch_size,
            **statistics.get_last_summary(self._is_epoch_summarized()),
            **statistics.get_totals(),
        }
        if layout.dataset_size:
            store.flush_sample_counts()
            stats["coverage"] = store.table.seen_count / layout.dataset_size
        return stats

    @property
    def history(self) -> list[dict[str, float]]:
        """`epoch`, `train_loss`, `variance_reduction` and `batch_size` of the finished epochs.

        Beyond 256 epochs, it is thinned evenly.
        """
        return self._components.statistics.get_history(self._is_epoch_summarized())

    # Synchronization and checkpoints

    def sync(self) -> None:
        """Write every rank's records to the table. Collective: all ranks must call it."""
        shards, components, cursor = self._get_shard_options(), self._components, self._cursor
        group = shards.table_group
        with components.statistics.measure_time("seconds_planning"):
            configuration = self._describe_configuration() if group.size > 1 else {}
            rule_state = components.selection.get_rule_state()
            headers = components.store.exchange(
                group,
                _SyncHeader(configuration, self._seed, replace(cursor), rule_state),
                lambda headers: check_ranks_agree([header.configuration for header in headers]),
            )
            self._seed = headers[0].seed
            if shards.data_parallel_group.size > group.size:
                self._seed = shards.data_parallel_group.broadcast(self._seed)
        components.selection.set_rule_states_by_rank([header.rule_state for header in headers])
        cursor.step = max(header.cursor.step for header in headers)
        cursor.has_records = any(header.cursor.has_records for header in headers)
        cursor.is_finished = any(header.cursor.is_finished for header in headers)
        cursor.is_exhausted = any(header.cursor.is_exhausted for header in headers)

    def _describe_configuration(self) -> dict[str, object]:
        layout = self._source.get_layout()
        sampler = cast(IndexedSource[Batch], self._source).get_candidate_sampler()
        return {
            "dataset sizes": layout.dataset_size,
            "batch sizes": layout.batch_size,
            "samplers": (layout.count_batches(), sampler.compute_checksum()),
            "rules": describe_rule(self.rule),
            "epochs": self._cursor.epoch,
        }

    def _get_table_owner(self) -> int | None:
        return self._get_shard_options().world.rank if self.has_rank_local_table else None

    def state_dict(self) -> dict[str, Any]:
        """Return everything needed to resume after the last recorded batch. Never communicates."""
        cursor, world_size = self._cursor, self._get_shard_options().table_group.size
        if world_size > 1 and not self._components.store.buffer.is_empty:
            raise RuntimeError(
                f"state_dict() requires synchronized losses (world_size={world_size}), but "
                "record() was called after the last sync(). Call loader.sync() on every rank "
                "first; in Lightning, add the SelectionCallback."
            )
        self._update_table()
        # A loop that leaves two epochs at the same step limits their length on purpose.
        is_limited = self._active_iterator is None and 0 < cursor.step == cursor.step_limit
        is_unrecorded = cursor.is_exhausted and not cursor.has_records
        cursor = replace(cursor, is_finished=cursor.is_finished or is_limited or is_unrecorded)
        return encode_state(
            {
                "dataset_size": self.dataset_size,
                "unsharded_rank": self._get_table_owner(),
                "seed": self._seed,
                "progress": cursor.state_dict(),
                **self._components.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state, on every rank. If this raises, nothing has changed."""
        try:
            state = decode_state(state)
            check_state_matches("dataset size", state["dataset_size"], self.dataset_size)
            check_state_matches("unsharded rank", state["unsharded_rank"], self._get_table_owner())
            rule = restore_rule(state) if self._has_default_rule else self.rule
            components = self._build_components(rule)
            table_group = self._get_shard_options().table_group
            components.load_state_dict(state, self.dataset_size or 0, table_group)
            cursor, seed = Cursor.from_state_dict(state["progress"]), read_field(state, "seed", int)
        except (LookupError, TypeError, AttributeError, SyntaxError, ZeroDivisionError) as error:
            raise ValueError(
                f"The state is incomplete or corrupt ({type(error).__name__}: {error}). Pass the "
                "unmodified result of state_dict()."
            ) from error
        self._seed = seed
        self._reset(components, cursor)
        if self._next_label is not None:
            self.set_epoch(self._next_label)
