import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler

from sbloader import (
    Adaptive,
    Katharopoulos,
    Prioritized,
    Rule,
    SelectiveBackprop,
    SelectiveLoader,
    SelectiveSampler,
    StaleSB,
    Uniform,
)
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    IndexDataset,
    SizedStream,
    Stream,
    compute_losses,
    create_loader,
    get_state_without_timers,
    parametrize_rules,
    round_trip_state,
    train_epoch,
    train_weighted_epoch,
    wrap_loader,
)


def iterate_steps(loader, epochs=6):
    """Each step's indices and loss. The losses drift, so a lost record would show."""
    for number in range(loader.epoch, epochs):
        for item in loader:
            indices = torch.as_tensor(item if isinstance(loader, SelectiveSampler) else item[0])
            losses = compute_losses(indices) + (indices * (number + 1) + indices[0]) % 3
            yield indices.tolist(), loader.record(indices, losses).item()


def check_resume(make, stop):
    uninterrupted = make()
    expected = list(iterate_steps(uninterrupted))
    assert len(expected) == 6 * len(uninterrupted)
    first, second = make(), make()
    before = [step for _, step in zip(range(stop), iterate_steps(first), strict=False)]
    second.load_state_dict(round_trip_state(first.state_dict()))
    assert before + list(iterate_steps(second)) == expected
    np.testing.assert_equal(second.losses, uninterrupted.losses)
    for key in ("examples_trained", "coverage", "train_loss", "variance_reduction", "batch_size"):
        assert second.stats()[key] == pytest.approx(uninterrupted.stats()[key], rel=1e-6)
    assert second.history == [pytest.approx(summary) for summary in uninterrupted.history]


@given(st.sampled_from(ALL_RULES), st.integers(0, 60), st.integers(50, 70))
def test_sampler_resumes_exactly_at_any_step(rule, stop, size):
    check_resume(lambda: SelectiveSampler(size, 5, rule, score=compute_losses), stop)


@parametrize_rules(ALL_RULES)
@pytest.mark.parametrize("stop", [43, 30, 100], ids=["mid-epoch", "boundary", "late"])
def test_loader_with_workers_resumes_exactly(rule, stop):
    check_resume(lambda: create_loader(rule, num_workers=2, persistent_workers=True), stop)


@parametrize_rules(ALL_RULES)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "sampler": WeightedRandomSampler(range(1, 97), 96)},
        {"batch_sampler": [list(range(n, n + 2 + n % 3)) for n in range(0, 92, 4)]},
    ],
    ids=["weighted", "batch sampler"],
)
def test_other_samplers_resume_exactly(rule, options):
    check_resume(lambda: wrap_loader(DataLoader(IndexDataset(96), **options), rule), 35)


def test_custom_sampler_order_is_checkpointed():
    def make(order):
        return wrap_loader(DataLoader(IndexDataset(40), 4, sampler=order))

    first, second = make(list(range(40))), make(list(range(39, -1, -1)))
    train_epoch(first, steps=2)
    second.load_state_dict(first.state_dict())
    assert train_epoch(second) == train_epoch(make(list(range(40))))[2:]


@parametrize_rules()
def test_resume_follows_the_last_recorded_batch_not_the_last_fetched(rule):
    first, second = create_loader(rule), create_loader(rule, seed=5)
    for _ in range(4):
        train_epoch(first)
    fetched = [indices for indices, _ in first]
    first.record(fetched[0], compute_losses(fetched[0]))
    for half in fetched[2].chunk(2):  # the one between was skipped
        first.record(half, compute_losses(half))
    second.load_state_dict(round_trip_state(first.state_dict()))
    next(iter(second))
    assert train_epoch(second) == [indices.tolist() for indices in fetched[3:]]


def test_set_epoch_distinguishes_a_break_from_an_interruption():
    first, same, later = create_loader(), create_loader(), create_loader()
    first.set_epoch(1)
    train_epoch(first, steps=3)
    for loader, number in ((same, 1), (later, 2)):
        loader.load_state_dict(first.state_dict())
        loader.set_epoch(number)
    assert len(train_epoch(same)) == len(same) - 3
    assert train_epoch(later) == train_epoch(first)


def test_largest_seed_round_trips():
    check_resume(lambda: create_loader(seed=2**64 - 1), 20)


@pytest.mark.parametrize("sampler", [None, WeightedRandomSampler([1.0] * 40, 40), list(range(40))])
def test_loader_can_be_sent_to_a_spawned_process(sampler):
    loader = SelectiveLoader(DataLoader(IndexDataset(40), 4, sampler=sampler))
    assert train_epoch(pickle.loads(pickle.dumps(loader))) == train_epoch(loader)


def test_state_is_a_snapshot_that_loads_twice():
    loader = create_loader()
    train_epoch(loader, steps=4)
    state = loader.state_dict()
    runs = []
    for _ in range(2):
        loader.load_state_dict(state)
        runs.append(list(iterate_steps(loader)))
    assert runs[0] == runs[1] != []


def test_another_batch_size_keeps_the_table_and_replans_the_epoch():
    first, second = create_loader(), create_loader(batch_size=12)
    seen = train_epoch(first, steps=5)
    second.load_state_dict(first.state_dict())
    batches = train_epoch(second)
    assert [len(batch) for batch in batches] == [12] * 10
    assert not set(np.ravel(seen)) & set(np.ravel(batches))


@parametrize_rules([ADAPTIVE, SelectiveBackprop(), Katharopoulos()])
@pytest.mark.parametrize("stream_class", [Stream, SizedStream])
@pytest.mark.parametrize("steps", [4, None], ids=["mid-epoch", "boundary"])
def test_stream_resumes_after_the_last_recorded_batch(rule, stream_class, steps):
    first, second, reference = (
        wrap_loader(DataLoader(stream_class(range(99)), 3), rule) for _ in range(3)
    )
    batches = train_weighted_epoch(first, steps=steps)
    second.load_state_dict(round_trip_state(first.state_dict()))
    for _ in range(second.epoch, 2):
        batches += train_weighted_epoch(second)
    assert batches == train_weighted_epoch(reference) + train_weighted_epoch(reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: create_loader(size=100).state_dict(), "size 100.* 240"),
        (lambda _: create_loader(StaleSB()).state_dict(), "StaleSB.*Prioritized"),
        (lambda _: create_loader(Prioritized(0.25)).state_dict(), "keep=0.25.*keep=0.5"),
        (lambda state: state | {"version": 3}, "version 3.*version 2"),
        (lambda state: {"loader": state}, "not an sbloader state"),
    ],
)
def test_mismatched_state_raises_with_both_values_and_changes_nothing(change, message):
    loader = create_loader()
    train_epoch(loader)
    before = get_state_without_timers(loader)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(change(loader.state_dict()))
    assert get_state_without_timers(loader) == before


def test_equal_settings_written_differently_are_the_same_rule():
    first, second = create_loader(Uniform(1)), create_loader(Uniform(1.0))
    train_epoch(first)
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1


def test_a_loop_that_limits_its_epochs_resumes_in_the_next_epoch():
    first, second = create_loader(), create_loader()
    for _ in range(3):
        train_epoch(first, steps=4)
    second.load_state_dict(first.state_dict())
    assert second.epoch == first.epoch == 3
    assert train_epoch(second, steps=4) == train_epoch(first, steps=4)
    train_epoch(first, steps=3)  # an interruption
    second.load_state_dict(first.state_dict())
    assert (second.epoch, second.step) == (4, 3)


def test_end_epoch_is_checkpointed():
    first, second = create_loader(), create_loader()
    train_epoch(first, steps=4)
    first.end_epoch()
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1
    assert train_epoch(second) == train_epoch(first)


def test_an_epoch_whose_last_batch_was_skipped_is_finished():
    first, second = create_loader(), create_loader()
    for step, (indices, _) in enumerate(first, 1):
        if step < len(first):
            first.record(indices, compute_losses(indices))
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1
    assert train_epoch(second) == train_epoch(first)


def iterate_key_paths(state, prefix=()):
    for key, value in state.items():
        yield *prefix, key
        if isinstance(value, dict):
            yield from iterate_key_paths(value, (*prefix, key))


@pytest.mark.parametrize("replacement", ["missing", ("corrupt",)])
def test_any_missing_or_corrupt_field_raises_and_changes_nothing(replacement):
    source, loader = create_loader(), create_loader()
    for _ in range(3):
        train_epoch(source)
    train_epoch(loader)
    before, paths = get_state_without_timers(loader), list(iterate_key_paths(source.state_dict()))
    assert len(paths) > 30
    # Only a loader without a rule reads the attributes, and a rule's state can be anything.
    for *parents, key in [p for p in paths if p[-1] not in ("rule_attributes", "rule_states")]:
        state = parent = source.state_dict()
        for name in parents:
            parent = parent[name]
        parent[key] = replacement
        if replacement == "missing":
            del parent[key]
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(state)
        assert get_state_without_timers(loader) == before


@pytest.mark.parametrize("attribute", ["keep", "memory"])
def test_a_rules_class_attributes_must_match_the_state(attribute):
    def create_rule(value):
        return type("Custom", (Rule,), {attribute: value, "choose": Uniform.choose})()

    state = create_loader(create_rule(0.5)).state_dict()
    with pytest.raises(ValueError, match=f"{attribute}=0.5.*{attribute}=0.25"):
        create_loader(create_rule(0.25)).load_state_dict(state)
    with pytest.raises(ValueError, match="not built in"):
        SelectiveLoader(DataLoader(range(240), 8)).load_state_dict(state)


@parametrize_rules([Prioritized(1 / 3, noise=0.1), Adaptive(0.5, 2), StaleSB(1, 2)])
def test_a_loader_without_a_rule_takes_the_states(rule):
    first, second = (SelectiveSampler(240, 8, r, score=compute_losses) for r in (rule, None))
    train_epoch(first, steps=3)
    second.load_state_dict(round_trip_state(first.state_dict()))
    assert (second.rule, len(second)) == (rule, len(first))


@parametrize_rules(ALL_RULES)
def test_distributed_checkpoint_loads_into_a_new_loader(rule, tmp_path):
    first, second = create_loader(rule), create_loader(rule, seed=1)
    for steps in (None, None, None, None, 2):
        train_epoch(first, steps=steps)
    assert list(iterate_key_paths(first.state_dict())) == list(
        iterate_key_paths(second.state_dict())
    )
    dcp.save({"loader": first}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"loader": second}, checkpoint_id=tmp_path, no_dist=True)
    first.load_state_dict(first.state_dict())
    assert list(iterate_steps(second)) == list(iterate_steps(first)) != []


def test_saving_a_large_state_needs_less_than_20_bytes_an_example(tmp_path):
    size = 1_000_000
    first, second = (SelectiveSampler(size, 10_000, Prioritized()) for _ in range(2))
    for steps in (None, None, 2):
        train_epoch(first, steps=steps)
    first.sync()
    tracemalloc.start()
    torch.save(first.state_dict(), tmp_path / "state.pt")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * size
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    np.testing.assert_equal(second.losses, first.losses)
    assert len(train_epoch(second)) == len(second) - 2


@parametrize_rules(ALL_RULES)
@pytest.mark.parametrize("step", [0, 3, 8, 1000])
def test_seek_continues_an_ended_epoch_at_any_step(rule, step):
    reference, interrupted, resumed = create_loader(rule), create_loader(rule), create_loader(rule)
    expected = train_epoch(reference)
    train_epoch(interrupted, steps=5)
    interrupted.end_epoch()
    resumed.seek(step, epoch=0)
    resumed.load_state_dict(interrupted.state_dict())
    resumed.set_epoch(1)
    assert [indices.tolist() for indices, _ in resumed] == expected[step:]


def test_seek_skips_the_first_steps_of_one_new_epoch_unless_cancelled():
    reference, loader = create_loader(), create_loader()
    assert train_epoch(loader) == train_epoch(reference)
    loader.seek(4)
    assert train_epoch(loader) == train_epoch(reference)[4:]
    assert len(train_epoch(loader)) == len(loader)
    loader.seek(4)
    loader.end_epoch()
    assert len(train_epoch(loader)) == len(loader)


def test_a_checkpoint_at_the_step_of_an_earlier_break_resumes_mid_epoch():
    first, second = create_loader(), create_loader()
    train_epoch(first, steps=2)
    for _, (indices, _) in zip(range(2), iterator := iter(first), strict=False):
        first.record(indices, compute_losses(indices))
    second.load_state_dict(first.state_dict())
    assert train_epoch(second) == [indices.tolist() for indices, _ in iterator]


def test_a_replanned_epoch_has_one_entry_in_the_history():
    first, second = create_loader(), create_loader(batch_size=12)
    train_epoch(first, steps=5)
    second.load_state_dict(first.state_dict())
    train_epoch(second)
    assert [(entry["epoch"], entry["batch_size"]) for entry in second.history] == [(0, 12)]
