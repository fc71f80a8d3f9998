"""`record` applies each batch's own weights, and raises on misuse."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from sbloader import Katharopoulos, Prioritized, SelectiveSampler, StaleSB
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    compute_losses,
    create_loader,
    get_state_without_timers,
    parametrize_rules,
    train_epoch,
    wrap_loader,
)

WEIGHTED_RULES = [ADAPTIVE, Prioritized(), Katharopoulos()]


def create_selecting_loader(rule=None):
    loader = create_loader(rule, size=960, batch_size=32)
    for _ in range(5):
        train_epoch(loader)
    return loader


@parametrize_rules(ALL_RULES)
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("steps", [None, 3], ids=["between epochs", "mid-epoch"])
def test_validation_indices_raise_and_change_nothing(rule, shuffle, steps):
    loader = wrap_loader(DataLoader(range(240), 8, shuffle=shuffle), rule)
    for step_count in (None, None, None, steps):
        train_epoch(loader, steps=step_count)
    before = get_state_without_timers(loader)
    for indices in (torch.arange(8), torch.arange(200)):
        with pytest.raises(ValueError, match="validation"):
            loader.record(indices, torch.ones(len(indices)))
    assert get_state_without_timers(loader) == before


@parametrize_rules(WEIGHTED_RULES)
def test_a_batch_recorded_in_the_next_epoch_keeps_its_weights(rule):
    loader = create_selecting_loader(rule)
    *earlier, (late, _) = list(loader)
    expected = loader.weights(late)
    for indices, _ in earlier:
        loader.record(indices, compute_losses(indices) * 9)
    next(iter(loader))
    losses = torch.rand(len(late))
    assert loader.record(late, losses) == pytest.approx((expected * losses).mean())
    assert (loader.epoch, loader.step) == (6, 0)


@parametrize_rules([ADAPTIVE, Prioritized()])
def test_batches_may_be_joined_or_recorded_twice(rule):
    loader = create_selecting_loader(rule)
    iterator = iter(loader)
    batches = [next(iterator)[0] for _ in range(3)]
    weights = torch.cat([loader.weights(indices) for indices in batches])
    losses = torch.rand(len(weights))
    for _ in range(2):
        assert loader.record(torch.cat(batches), losses) == pytest.approx((weights * losses).mean())
    assert loader.step == 3


def test_a_whole_epoch_may_be_fetched_before_it_is_recorded():
    sampler = SelectiveSampler(3000, 2)
    for indices in list(sampler):
        sampler.record(indices, indices / 2)
    assert sampler.losses.tolist() == (np.arange(3000) / 2).tolist()


def test_modifying_the_emitted_indices_does_not_corrupt_the_batch():
    sampler = SelectiveSampler(8, 4)
    indices = next(iter(sampler))
    original, indices[:] = indices.copy(), 0
    sampler.record(original, np.ones(4))
    assert np.flatnonzero(sampler.losses == 1).tolist() == sorted(original)


@parametrize_rules(WEIGHTED_RULES)
def test_backpropagating_the_unweighted_losses_raises(rule):
    loader, parameter = create_selecting_loader(rule), torch.ones((), requires_grad=True)
    indices, _ = next(iter(loader))
    losses = compute_losses(indices) * parameter
    assert not loader.has_unit_weights(indices)
    loader.record(indices, losses)
    with pytest.raises(RuntimeError, match=r"loss = loader\.record"):
        losses.mean().backward()
    assert parameter.grad is None


def test_backpropagating_a_separately_computed_loss_raises_once():
    loader, parameter = create_selecting_loader(), torch.ones((), requires_grad=True)
    for indices, _ in loader:
        loader.record(indices, compute_losses(indices) * parameter)
        (compute_losses(indices) * parameter).mean().backward()
    with pytest.raises(RuntimeError, match="never used the loss"):
        train_epoch(loader)
    assert len(train_epoch(loader)) == len(loader)


@pytest.mark.parametrize(
    ("rule", "reduce"),
    [
        (Prioritized(), lambda loader, i, losses, loss: loss / 4 + 1),
        (Prioritized(), lambda loader, i, losses, loss: (losses * loader.weights(i)).sum()),
        (StaleSB(), lambda loader, i, losses, loss: losses.mean()),
    ],
    ids=["returned loss", "own weighting", "unweighted rule"],
)
def test_correct_reductions_do_not_raise(rule, reduce):
    loader, parameter = create_selecting_loader(rule), torch.ones((), requires_grad=True)
    for _ in range(2):
        for indices, _ in loader:
            losses = compute_losses(indices) * parameter
            reduce(loader, indices, losses, loader.record(indices, losses)).backward()
    assert parameter.grad > 0


@pytest.mark.parametrize("class_weights", [torch.ones(3), torch.tensor([1.0, 5.0, 9.0])])
def test_the_shape_errors_advice_matches_the_stock_loss(class_weights):
    sampler, indices = SelectiveSampler(4, 4), np.arange(4)
    logits, targets = torch.randn(4, 3, 6), torch.randint(3, (4, 6))
    targets[:2, 1:] = -100
    losses = F.cross_entropy(logits, targets, class_weights, reduction="none")
    with pytest.raises(ValueError, match="ignore_index") as error:
        sampler.record(indices, losses)
    advice = "losses.flatten(1).sum(1) / loader.compute_mean(indices, mask.flatten(1).sum(1))"
    assert advice in str(error.value)
    mask = class_weights[targets.clamp(min=0)] * (targets != -100)
    names = {"losses": losses, "mask": mask, "loader": sampler, "indices": indices}
    loss = sampler.record(indices, eval(advice, names))
    assert loss == pytest.approx(F.cross_entropy(logits, targets, class_weights))


def test_a_loss_dict_raises_with_the_reason():
    with pytest.raises(TypeError, match=r"'loss_box'.*averages over the batch"):
        SelectiveSampler(4, 4).record(np.arange(4), {"loss_box": torch.tensor(1.0)})


def test_recording_an_earlier_batch_does_not_move_the_cursor_back():
    loader = create_loader()
    iterator = iter(loader)
    batches = [next(iterator)[0] for _ in range(3)]
    for indices in reversed(batches):
        loader.record(indices, compute_losses(indices))
    assert loader.step == 3
