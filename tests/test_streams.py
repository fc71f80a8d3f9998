import tracemalloc
from itertools import count, islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from sbloader import SelectiveBackprop, SelectiveLoader
from tests.helpers import (
    ADAPTIVE,
    PLANNED_RULES,
    POOL_RULES,
    SizedStream,
    Stream,
    compute_losses,
    parametrize_rules,
    train_epoch,
    wrap_loader,
)


@parametrize_rules(POOL_RULES)
@pytest.mark.parametrize("kind", [Stream, SizedStream])
def test_pool_rules_select_from_a_stream_and_indices_count_examples(rule, kind):
    loader = wrap_loader(DataLoader(kind(range(1000, 5803)), 16), rule)
    for _ in range(2):
        numbers = []
        for indices, batch in loader:
            assert torch.equal(indices + 1000, batch)
            assert len(batch) == 16
            assert loader.record(indices, compute_losses(batch)).isfinite()
            numbers += batch.tolist()
        assert len(numbers) == 1600
        assert max(numbers) > 5750
        assert sum(number % 10 == 0 for number in numbers) > 400
    assert len(loader.losses) == 0


def test_only_a_sized_stream_has_a_length():
    assert len(wrap_loader(DataLoader(SizedStream(range(90)), 10), SelectiveBackprop())) == 3
    with pytest.raises(TypeError, match="no length"):
        len(wrap_loader(DataLoader(Stream(range(90)), 10), SelectiveBackprop()))


@pytest.mark.parametrize(("beta", "steps"), [(0, 100), (0.5, 67), (1.5, 40)])
def test_step_count_follows_beta(beta, steps):
    assert (
        len(train_epoch(wrap_loader(DataLoader(Stream(range(400)), 4), SelectiveBackprop(beta))))
        == steps
    )


@parametrize_rules(PLANNED_RULES)
def test_stored_loss_rules_raise_on_a_stream(rule):
    with pytest.raises(ValueError, match="SelectiveBackprop or Katharopoulos"):
        wrap_loader(DataLoader(Stream(range(8)), 2), rule)


def test_stream_shorter_than_its_length_is_an_error():
    class OverstatedStream(Stream):
        def __len__(self):
            return 600

    with pytest.raises(RuntimeError, match="__len__"):
        train_epoch(wrap_loader(DataLoader(OverstatedStream(range(100)), 10), SelectiveBackprop()))


def test_stream_too_short_for_one_batch_is_an_error():
    with pytest.raises(RuntimeError, match="batch_size"):
        train_epoch(wrap_loader(DataLoader(Stream(range(3)), 10), SelectiveBackprop()))


class SplitByWorker(Stream):
    def __iter__(self):
        return iter(self.numbers[get_worker_info().id :: 2])


def test_workers_short_batches_still_give_full_ones():
    loader = wrap_loader(
        DataLoader(SplitByWorker(range(110)), 10, num_workers=2), SelectiveBackprop()
    )
    assert [len(batch) for _, batch in loader] == [10] * 4


@parametrize_rules([ADAPTIVE, *POOL_RULES])
def test_memory_is_constant(rule):
    loader = wrap_loader(DataLoader(Stream(count()), 4), rule)
    batches, used = iter(loader), []
    tracemalloc.start()
    # The last 1,024 batches are retained with their step numbers. Python 3.15 preallocates the
    # integers up to 1,024, so the retained size is constant only from step 2,048 on.
    # Both measurements follow a multiple of 256 steps, when the loss buffer is empty.
    for step_count in (2304, 1024):
        for indices, batch in islice(batches, step_count):
            loader.record(indices, compute_losses(batch))
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 30_000


@pytest.mark.parametrize("stream_class", [Stream, SizedStream])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_default_rule_emits_a_streams_own_batches(stream_class, worker_count):
    """With workers this stream is read twice, and so is longer than its __len__."""
    baseline_loader = DataLoader(stream_class(range(45)), 10, num_workers=worker_count)
    loader, batches = SelectiveLoader(baseline_loader), []
    for indices, batch in loader:
        loader.record(indices, batch.float())
        batches.append(batch.tolist())
    assert batches == [batch.tolist() for batch in baseline_loader]
    assert (loader.stats()["train_loss"], loader.stats()["variance_reduction"]) == (22, 1)


def test_set_epoch_reshuffles_a_hugging_face_stream():
    stream = datasets.Dataset.from_dict({"n": range(64)}).to_iterable_dataset(4).shuffle(seed=0)
    baseline_loader = DataLoader(stream, 8)
    loader, orders = SelectiveLoader(baseline_loader), []
    for epoch in (0, 5):
        loader.set_epoch(epoch)
        orders.append([batch["n"].tolist() for _, batch in loader])
        assert stream.epoch == epoch
        assert orders[-1] == [batch["n"].tolist() for batch in baseline_loader]
    assert orders[0] != orders[1]


def test_an_endless_stream_does_not_accumulate_losses_on_a_device():
    class DeviceArray:
        """Like a JAX array: not known to be on the host, so reading it may wait."""

        shape, read_count = (1,), 0

        def mean(self):
            return 0.0

        def __array__(self, dtype=None, copy=None):
            self.read_count += 1
            return np.zeros(1)

    loader, losses = SelectiveLoader(DataLoader(Stream(count()), 1)), DeviceArray()
    for step, (indices, _) in enumerate(islice(loader, 4400)):
        loader.record(indices, losses)
        assert losses.read_count == (17 * 256 if step >= 17 * 256 else 0)
