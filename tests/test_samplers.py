"""The wrapped loader's sampler yields the candidates, and the rule chooses among them."""

from itertools import count, cycle

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from sbloader import Katharopoulos, Prioritized, StaleSB, Uniform
from tests.helpers import (
    RULES,
    IndexDataset,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    train_first_pass,
    train_weighted_epoch,
    wrap_loader,
)


def compute_equal_losses(indices):
    return torch.ones(len(indices))


@pytest.mark.parametrize(
    "dataset",
    [
        data.Subset(IndexDataset(10), [7, 3, 9]),
        data.ConcatDataset([IndexDataset(3), IndexDataset(4)]),
    ],
    ids=["subset", "concat"],
)
def test_indices_refer_to_the_loaders_dataset(dataset):
    loader = wrap_loader(DataLoader(dataset, 1, shuffle=True), Uniform(1))
    for indices, batch in loader:
        loader.record(indices, batch.float())
    assert loader.losses.tolist() == [dataset[n] for n in range(len(dataset))]


@parametrize_rules()
@pytest.mark.parametrize("kind", [data.SubsetRandomSampler, list])
def test_subset_is_covered_first_and_only_its_members_are_loaded(rule, kind):
    members = list(range(239, 0, -2))
    loader = wrap_loader(DataLoader(IndexDataset(240), 4, sampler=kind(members)), rule)
    assert sorted(flatten(train_first_pass(loader))) == sorted(members)
    for _ in range(3):
        train_epoch(loader)
    assert set(loader.dataset.loaded) == set(members)
    assert np.isnan(loader.losses[::2]).all()


@pytest.mark.parametrize(
    ("rule", "min_hard_fraction"), [(rule, 0.05 if rule == Uniform() else 0.15) for rule in RULES]
)
def test_sequential_order_is_preserved(rule, min_hard_fraction):
    loader = wrap_loader(DataLoader(IndexDataset(960), 32), rule)
    for _ in range(5):
        order = flatten(train_epoch(loader))
        assert order == sorted(order)
    assert np.mean(np.array(order) % 10 == 0) > min_hard_fraction


def test_weights_replace_repeats_in_a_fixed_order():
    loader, total_weights = wrap_loader(DataLoader(IndexDataset(200), 20)), np.zeros(200)
    train_first_pass(loader)
    for _ in range(200):
        chosen, weights = map(np.ravel, zip(*train_weighted_epoch(loader), strict=True))
        assert len(set(chosen)) == 100
        total_weights[chosen] += weights / 200
    assert [total_weights[::10].mean(), total_weights[1::2].mean()] == pytest.approx(
        [0.5, 0.5], abs=0.02
    )


def test_keep_one_gives_a_sequential_loaders_own_batches():
    baseline_loader = DataLoader(IndexDataset(22), 4, drop_last=True)
    assert train_epoch(wrap_loader(baseline_loader, Uniform(1))) == [
        batch.tolist() for batch in baseline_loader
    ]


class Undersampler(data.Sampler):
    """All of the 300 rare examples, and as many of the others."""

    def __len__(self):
        return 600

    def __iter__(self):
        chosen = torch.cat([torch.arange(300), 300 + torch.randperm(2700)[:300]])
        return iter(chosen[torch.randperm(600)])


@parametrize_rules()
@pytest.mark.parametrize("kind", ["weighted", "custom"])
def test_balancing_sampler_keeps_its_balance_from_the_first_epoch(rule, kind):
    weights = [9.0] * 300 + [1.0] * 2700
    sampler = data.WeightedRandomSampler(weights, 3000) if kind == "weighted" else Undersampler()
    loader = wrap_loader(
        DataLoader(IndexDataset(3000), 20, sampler=sampler), rule, compute_equal_losses
    )
    for _ in range(5):
        rare = [
            index for index in flatten(train_epoch(loader, compute_equal_losses)) if index < 300
        ]
        assert len(rare) / (20 * len(loader)) == pytest.approx(0.5, abs=0.09)


@pytest.mark.parametrize(
    "sampler",
    [
        data.RandomSampler(range(100), num_samples=40),
        data.RandomSampler(range(100), replacement=True, num_samples=40),
        data.WeightedRandomSampler([1.0] * 50 + [0.0] * 50, 40, replacement=False),
    ],
)
def test_stock_samplers_keep_their_length_and_use_a_private_generator(sampler):
    before = torch.get_rng_state()
    loader = wrap_loader(DataLoader(IndexDataset(100), 4, sampler=sampler), Uniform(1))
    first, second = flatten(train_epoch(loader)), flatten(train_epoch(loader))
    assert len(first) == 40
    assert (len(set(first)) < 40) == sampler.replacement
    assert set(first) != set(second)
    assert (max(first) < 50) == hasattr(sampler, "weights")
    assert torch.equal(torch.get_rng_state(), before)


class Buckets:
    """Batches of unequal size, each from one of three buckets. It has no length."""

    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        rng = np.random.default_rng(self.epochs[-1:])
        batches = [
            batch.tolist()
            for bucket, size in enumerate([4, 8, 10])
            for batch in (rng.permutation(120) + 120 * bucket).reshape(-1, size)
        ]
        return (batches[n] for n in rng.permutation(len(batches)))


@pytest.mark.parametrize(
    ("rule", "min_ratio"),
    [(r, 0.5 if isinstance(r, Uniform | Katharopoulos) else 1.5) for r in RULES],
)
def test_no_batch_mixes_buckets(rule, min_ratio):
    def loss(indices):
        return (indices >= 240) * 9.0 + 0.01

    buckets, chosen = Buckets(), []
    loader = wrap_loader(DataLoader(IndexDataset(360), batch_sampler=buckets), rule, loss)
    for _ in range(9):
        batches = train_epoch(loader, loss)
        assert len(batches) == len(loader) == round(rule.keep * 57)
        assert all(batch in list(buckets) for batch in batches)
        chosen += batches
    assert buckets.epochs == list(range(9))
    assert np.mean([batch[0] >= 240 for batch in chosen[-60:]]) > min_ratio * 12 / 57


def test_whole_batches_get_one_weight_each():
    loader = wrap_loader(
        DataLoader(IndexDataset(40), batch_sampler=np.arange(40).reshape(10, 4).tolist())
    )
    train_first_pass(loader)
    weights = [loader.weights(batch) for batch in train_epoch(loader)]
    assert all(len(set(batch)) == 1 for batch in weights)
    assert len({batch[0] for batch in weights}) > 1


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        ([0, 1, 2, 99], IndexError, "out of range"),
        (["a", "b"], ValueError, "integer indices"),
        (data.SubsetRandomSampler([-1, 2]), IndexError, "out of range"),
        (data.SubsetRandomSampler([]), ValueError, "empty"),
        (data.DistributedSampler(range(8), 2, 0), ValueError, "shard=False"),
    ],
)
def test_invalid_samplers_raise(sampler, error, message):
    with pytest.raises(error, match=message):
        train_epoch(
            wrap_loader(DataLoader(IndexDataset(8), 2, sampler=sampler), Prioritized()),
            compute_losses,
        )


def subclass(base):
    return type(f"Custom{base.__name__}", (base,), {})


EQUIVALENT_LOADERS = {
    "torchdata": lambda dataset: StatefulDataLoader(dataset, 8, shuffle=True),
    "BatchSampler": lambda dataset: DataLoader(
        dataset, batch_sampler=subclass(data.BatchSampler)(data.RandomSampler(dataset), 8, False)
    ),
    "RandomSampler": lambda dataset: DataLoader(
        dataset, 8, sampler=subclass(data.RandomSampler)(dataset)
    ),
    "SubsetRandomSampler": lambda dataset: DataLoader(
        dataset, 8, sampler=subclass(data.SubsetRandomSampler)(range(240))
    ),
    "DistributedSampler": lambda dataset: DataLoader(
        dataset, 8, sampler=subclass(data.DistributedSampler)(dataset, 1, 0)
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_LOADERS)
def test_classes_that_iterate_as_stock_ones_select_identically(name):
    loader, reference = wrap_loader(EQUIVALENT_LOADERS[name](range(240))), create_loader()
    for _ in range(4):
        assert train_weighted_epoch(loader) == train_weighted_epoch(reference)


def test_a_subclass_that_overrides_iteration_is_iterated():
    class EvenSampler(data.RandomSampler):
        def __iter__(self):
            return (index // 2 * 2 for index in super().__iter__())

    loader = wrap_loader(DataLoader(range(80), 4, sampler=EvenSampler(range(80))))
    assert {index % 2 for _ in range(3) for index in flatten(train_epoch(loader))} == {0}


class DeclaredLength:
    def __init__(self, create_iterator, length):
        self.create_iterator, self.length = create_iterator, length

    def __iter__(self):
        return self.create_iterator()

    def __len__(self):
        return self.length


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": cycle(range(40))},
        {"batch_sampler": cycle([[0, 1]])},
        {"sampler": DeclaredLength(lambda: (n % 40 for n in count()), 40)},
        {"sampler": DeclaredLength(lambda: iter(range(40)), 30)},
        {"sampler": DeclaredLength(lambda: iter(range(20)), 40)},
        {"batch_sampler": DeclaredLength(lambda: iter([[0, 1], [2, 3]]), 40)},
    ],
)
def test_an_infinite_sampler_or_a_wrong_length_raises(options):
    with pytest.raises(ValueError, match="__len__"):
        train_epoch(wrap_loader(DataLoader(range(40), **options)))


def test_a_sampler_without_a_length_loses_no_pass_to_counting():
    class Advancing:
        offset = 0

        def __iter__(self):
            self.offset += 10
            return iter(range(self.offset - 10, self.offset))

    loader = wrap_loader(DataLoader(range(40), 5, sampler=Advancing()), Uniform(1))
    assert len(loader) == 2
    assert flatten(flatten(train_epoch(loader) for _ in range(4))) == list(range(40))


def test_examples_repeated_by_a_batch_sampler_keep_their_total_weight():
    """Half of every batch is drawn from ten examples, and the last fifth of the rest is hard."""
    batches = [
        [*range(10 + 5 * k, 15 + 5 * k), *((5 * k + j) % 10 for j in range(5))] for k in range(100)
    ]
    loader, repeated_weights = wrap_loader(DataLoader(range(510), batch_sampler=batches)), []
    for _ in range(40):
        for indices, weights in train_weighted_epoch(loader, lambda i: (i >= 410) * 3.0):
            repeated_weights.append(np.sum(weights, where=np.less(indices, 10)) / 10)
    assert np.mean(repeated_weights[100:]) == pytest.approx(0.5, abs=0.03)


def test_a_refresh_scores_a_repeated_candidate_once():
    sampler = data.WeightedRandomSampler([1.0] * 8 + [0.0] * 92, 400)
    loader = wrap_loader(DataLoader(range(100), 8, sampler=sampler), StaleSB())
    for _ in range(2):
        train_epoch(loader)
    assert loader.stats()["examples_scored"] == 8 + 8  # the first batch validates the function


def test_a_custom_batch_comes_first_only_if_half_of_it_is_unseen():
    batches = np.arange(80).reshape(20, 4)
    loader = wrap_loader(DataLoader(range(80), batch_sampler=batches.tolist()), Uniform(0.25))
    seen = np.append(batches[:5, :2], batches[5:, :3])
    loader.record(seen, np.ones(len(seen)))
    assert train_epoch(loader) == batches[:5].tolist()
