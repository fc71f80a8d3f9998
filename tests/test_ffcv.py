import threading

import numpy as np
import pytest
from ffcv import DatasetWriter, Loader
from ffcv.fields import IntField, NDArrayField
from ffcv.loader import OrderOption

from sbloader import Prioritized, SelectiveBackprop
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    train_first_pass,
    wrap_loader,
)


def write_beton(path):
    fields = {"row": NDArrayField(np.dtype("int64"), (3,)), "number": IntField()}
    rows = [(np.full(3, n), n) for n in range(240)]
    DatasetWriter(str(path), fields, num_workers=1).from_indexed_dataset(rows)
    return path


def create_ffcv_loader(path, order=OrderOption.RANDOM, **options):
    return Loader(str(path), 8, num_workers=1, order=order, batches_ahead=1, **options)


def wrap_ffcv_loader(loader, rule=None, **options):
    return wrap_loader(loader, rule, lambda batch: compute_losses(batch[1][:, 0]), **options)


@pytest.fixture(scope="module")
def beton(tmp_path_factory):
    return write_beton(tmp_path_factory.mktemp("ffcv") / "numbers.beton")


@pytest.fixture(scope="module")
def shuffled_loader(beton):
    return create_ffcv_loader(beton)


@parametrize_rules(ALL_RULES)
def test_selection_matches_a_dataloader_and_rows_match_their_indices(shuffled_loader, rule):
    loader, reference_loader = wrap_ffcv_loader(shuffled_loader, rule), create_loader(rule)
    for _ in range(6):
        batches = []
        for indices, (rows, numbers) in loader:
            assert rows[:, 2].tolist() == numbers[:, 0].tolist() == indices.tolist()
            loader.record(indices, compute_losses(indices))
            batches.append(indices.tolist())
        assert batches == train_epoch(reference_loader)
    assert len(flatten(batches)) < 240
    assert sorted(flatten(numbers[:, 0].tolist() for _, numbers in shuffled_loader)) == list(
        range(240)
    )


def observe_decoding(loader, monkeypatch, watch):
    """Call `watch(indices)` before each batch is decoded."""
    (first, outputs), *rest = loader.code[0]

    def stage(**arguments):
        watch(arguments["batch_indices"].tolist())
        return first(**arguments)

    monkeypatch.setattr(loader, "code", ([(stage, outputs), *rest], loader.code[1]))
    return loader


def test_unchosen_examples_are_never_decoded(shuffled_loader, monkeypatch):
    decoded = []
    loader = wrap_ffcv_loader(observe_decoding(shuffled_loader, monkeypatch, decoded.append))
    assert flatten(train_epoch(loader) for _ in range(4)) == decoded


def test_error_in_ffcvs_thread_reaches_the_loop(shuffled_loader, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        train_epoch(
            wrap_ffcv_loader(observe_decoding(shuffled_loader, monkeypatch, lambda _: 1 / 0))
        )


@parametrize_rules([Prioritized(), SelectiveBackprop()])
def test_break_leaves_no_thread_and_resume_is_exact(shuffled_loader, rule):
    threads = set(threading.enumerate())
    first, second, reference_loader = (
        wrap_ffcv_loader(shuffled_loader, rule),
        wrap_ffcv_loader(shuffled_loader, rule),
        create_loader(rule),
    )
    train_first_pass(first), train_first_pass(reference_loader)
    start = train_epoch(first, steps=2)
    assert set(threading.enumerate()) <= threads
    second.load_state_dict(first.state_dict())
    assert start + train_epoch(second) == train_epoch(reference_loader)


@pytest.mark.parametrize("order", [OrderOption.SEQUENTIAL, OrderOption.QUASI_RANDOM])
def test_subsets_and_orders_are_kept(beton, order):
    members = list(range(1, 192, 2))
    loader = wrap_ffcv_loader(create_ffcv_loader(beton, order, indices=members, os_cache=False))
    assert sorted(flatten(train_first_pass(loader))) == members
    later = flatten(numbers[:, 0].tolist() for _, (_, numbers) in loader)
    assert set(later) < set(members)
    assert (later == sorted(later)) == (order == OrderOption.SEQUENTIAL)


def test_out_of_range_index_raises(beton):
    with pytest.raises(IndexError, match="out of range"):
        wrap_ffcv_loader(create_ffcv_loader(beton, indices=[0, 10**9] * 8))


def test_default_rule_emits_the_short_last_batch(beton):
    loader = wrap_ffcv_loader(
        create_ffcv_loader(beton, indices=range(21), drop_last=False), ADAPTIVE
    )
    assert [len(numbers) for _, (_, numbers) in loader] == [8, 8, 5]
