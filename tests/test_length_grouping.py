"""`lengths=` batches the selected examples with others of similar length."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from sbloader import SelectiveBackprop, SelectiveSampler
from tests.helpers import (
    ADAPTIVE,
    PLANNED_RULES,
    IndexDataset,
    Stream,
    compute_losses,
    flatten,
    parametrize_rules,
    train_epoch,
    train_weighted_epoch,
    wrap_loader,
)
from tests.test_resume import check_resume

SIZE = 4803
LENGTHS = np.random.default_rng(0).geometric(0.05, SIZE)


def create_sampler(rule=None, lengths=LENGTHS):
    return SelectiveSampler(SIZE, 16, rule, score=compute_losses, lengths=lengths)


@parametrize_rules([ADAPTIVE, *PLANNED_RULES])
def test_grouping_changes_only_which_selected_examples_share_a_batch(rule):
    grouped, ungrouped = create_sampler(rule), create_sampler(rule, None)
    for _ in range(5):
        batches, expected = train_weighted_epoch(grouped), train_weighted_epoch(ungrouped)
        pairs = [
            Counter(flatten(zip(*b, strict=True) for b in each)) for each in (batches, expected)
        ]
        assert pairs[0] == pairs[1]
        assert [len(indices) for indices, _ in batches] == [len(indices) for indices, _ in expected]
        longest = np.array([LENGTHS[indices].max() for indices, _ in batches])
        assert longest.mean() < 1.15 * np.mean([LENGTHS[indices].mean() for indices, _ in batches])
        assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.3


@parametrize_rules([ADAPTIVE, *PLANNED_RULES])
def test_grouped_batches_resume_exactly(rule):
    check_resume(
        lambda: SelectiveSampler(99, 4, rule, score=compute_losses, lengths=LENGTHS[:99]), 35
    )


def test_per_token_weights_make_every_token_count_equally():
    sampler, token_weights = create_sampler(), []
    for indices in sampler:
        assert (sampler.weights(indices) == 1).all()
        token_weights.append(sampler.weights(indices, per_token=True)[0] / LENGTHS[indices].sum())
    assert token_weights[:-1] == pytest.approx([1 / (16 * LENGTHS.mean())] * 300, rel=1e-5)


@pytest.mark.parametrize("convert", [list, torch.tensor, np.asarray])
def test_a_sequential_loader_is_grouped_with_lengths_of_any_container(convert):
    loader = wrap_loader(DataLoader(range(64), 8), ADAPTIVE, lengths=convert(np.arange(64) % 8))
    assert [len({index % 8 for index in batch}) for batch in train_epoch(loader)] == [1] * 8


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (DataLoader(range(4)), {"lengths": [1, 2, 3]}, "each of the 4 examples"),
        (DataLoader(range(4)), {"lengths": [1.5] * 4}, "integer.*float64"),
        (DataLoader(range(4)), {"lengths": [[1]] * 4}, r"shape \(4, 1\)"),
        (DataLoader(range(4)), {"lengths": [1, -1, 1, 1]}, "non-negative"),
        (DataLoader(range(4)), {"lengths": len}, "object"),
        (DataLoader(range(4)), {"lengths": [1] * 4, "rule": SelectiveBackprop()}, "stored losses"),
        (DataLoader(range(4), batch_sampler=[[0, 1]]), {"lengths": [1] * 4}, "batch_sampler"),
        (DataLoader(Stream(range(4))), {"lengths": [1] * 4}, "stream"),
    ],
)
def test_invalid_lengths_raise_at_construction(loader, options, message):
    with pytest.raises(ValueError, match=message):
        wrap_loader(loader, **options)


def test_a_dataset_that_outgrows_its_lengths_raises():
    loader = wrap_loader(DataLoader(IndexDataset(8), 2), lengths=[1] * 8)
    loader.dataset.size = 10
    with pytest.raises(ValueError, match="grew to 10"):
        train_epoch(loader)
