"""The dataset and the sampler may change between epochs, and between a save and a load."""

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from sbloader import Prioritized, Uniform
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    IndexDataset,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    train_weighted_epoch,
    wrap_loader,
)


@parametrize_rules(ALL_RULES)
def test_appended_examples_are_trained_on(rule):
    loader = create_loader(rule)
    for _ in range(4):
        train_epoch(loader)
    losses, loader.dataset.size = loader.losses, 480
    assert loader.stats()["coverage"] == 0.5
    assert len(loader) == round(rule.keep * 60)
    np.testing.assert_equal(loader.losses, np.append(losses, [np.nan] * 240))
    for _ in range(2):
        assert len(train_epoch(loader)) == len(loader)
    assert loader.stats()["coverage"] == 1


@parametrize_rules([ADAPTIVE, Prioritized()])
@pytest.mark.parametrize("added_count", [100, 4000, 12_000])
def test_appended_examples_weigh_as_much_as_the_others(rule, added_count):
    loader = create_loader(rule, size=4000, batch_size=100)
    for _ in range(4):
        train_epoch(loader)
    loader.dataset.size += added_count
    indices, weights = (np.concatenate(c) for c in zip(*train_weighted_epoch(loader), strict=True))
    totals = np.bincount(indices, weights, minlength=len(loader.dataset))
    assert totals[4000:].mean() == pytest.approx(totals[:4000].mean(), rel=0.1)


def test_persistent_workers_see_appended_examples():
    values = list(range(16))
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    loader = wrap_loader(DataLoader(values, 4, **options), Uniform(1))
    train_epoch(loader)
    values += range(16, 32)
    assert sorted(flatten(batch.tolist() for _, batch in loader)) == values


def test_a_shrunken_dataset_raises_until_it_is_restored():
    loader, reference = create_loader(), create_loader()
    assert train_epoch(loader) == train_epoch(reference)
    loader.dataset.size = 200
    with pytest.raises(ValueError, match="shrank from 240 to 200"):
        train_epoch(loader)
    loader.dataset.size = 240
    assert train_epoch(loader) == train_epoch(reference)


def test_a_state_saved_after_the_dataset_grew_loads_into_the_larger_dataset():
    first, second = create_loader(), create_loader()
    train_epoch(first)
    first.dataset.size = second.dataset.size = 320
    second.load_state_dict(first.state_dict())
    assert train_epoch(second) == train_epoch(first)


SAMPLERS = {
    "subset": (data.SubsetRandomSampler, lambda s, members: setattr(s, "indices", members)),
    "list": (list, lambda sampler, members: sampler.__setitem__(slice(None), members)),
    "weighted": (
        lambda members: data.WeightedRandomSampler(np.isin(range(240), members) * 1.0, 120),
        lambda s, members: setattr(s, "weights", torch.tensor(np.isin(range(240), members) * 1.0)),
    ),
}
EVEN, ODD = list(range(0, 240, 2)), list(range(1, 240, 2))


@parametrize_rules(ALL_RULES)
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("peeks", [False, True])
def test_replaced_members_are_followed(rule, name, peeks):
    create_sampler, replace_members = SAMPLERS[name]
    sampler = create_sampler(EVEN)
    loader = wrap_loader(DataLoader(IndexDataset(240), 4, sampler=sampler), rule)
    for _ in range(4):
        train_epoch(loader)
    if peeks:
        next(iter(loader))
    replace_members(sampler, ODD)
    assert set(flatten(train_epoch(loader))) <= set(ODD)
    assert loader.epoch == 5


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_restored_plan_is_not_used_with_other_members(name):
    first, second = (
        wrap_loader(DataLoader(range(240), 4, sampler=SAMPLERS[name][0](members)))
        for members in (EVEN, ODD)
    )
    train_epoch(first, steps=3)
    second.load_state_dict(first.state_dict())
    assert set(flatten(train_epoch(second))) <= set(ODD)


def test_a_replaced_sampler_and_batch_size_are_followed():
    loader = create_loader(Uniform(1))
    train_epoch(loader)
    loader.loader.batch_sampler.sampler = range(30)
    loader.loader.batch_sampler.batch_size = 10
    assert train_epoch(loader) == np.arange(30).reshape(3, 10).tolist()


class Curriculum(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 40 * (self.epoch + 1)

    def __iter__(self):
        return iter(range(len(self)))


def create_curriculum_loader(rule):
    return wrap_loader(DataLoader(range(400), 10, sampler=Curriculum()), rule)


@parametrize_rules(ALL_RULES)
def test_a_widening_sampler_is_followed_and_resumes(rule):
    first, second, reference = (create_curriculum_loader(rule) for _ in range(3))
    for epoch in range(6):
        assert len(train_epoch(first)) == round(rule.keep * 4 * (epoch + 1))
        train_epoch(reference)
    batches = train_epoch(first, steps=2)
    second.load_state_dict(first.state_dict())
    assert batches + train_epoch(second) == train_epoch(reference)


@pytest.mark.parametrize("target", ["loader", "sampler"])
def test_the_users_epoch_numbers_reach_the_sampler(target):
    loader = create_curriculum_loader(Uniform(1))
    for epoch in (5, 6, 2):
        (loader if target == "loader" else loader.loader.sampler).set_epoch(epoch)
        assert len(loader) == len(train_epoch(loader)) == 4 * (epoch + 1)


def test_epoch_numbers_continue_from_the_last_set_epoch():
    loader = create_curriculum_loader(Uniform(1))
    next(iter(loader))
    loader.set_epoch(5)
    assert [len(train_epoch(loader)) for _ in range(2)] == [24, 28]


def test_set_epoch_reaches_a_map_style_dataset():
    class EpochDataset(IndexDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

    loader = wrap_loader(DataLoader(EpochDataset(8), 2))
    loader.sampler.set_epoch(7)
    train_epoch(loader, compute_losses)
    assert loader.dataset.epoch == 7
