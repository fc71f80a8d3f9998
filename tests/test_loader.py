import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from sbloader import (
    Katharopoulos,
    Prioritized,
    SelectiveBackprop,
    SelectiveLoader,
    StaleSB,
    Uniform,
    logit_gradient_norm,
)
from tests.helpers import (
    POOL_RULES,
    IndexDataset,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    train_first_pass,
    wrap_loader,
)


@parametrize_rules()
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "in_order": False}], ids=str)
def test_each_batch_comes_with_its_own_indices(rule, options):
    loader = create_loader(rule, size=245, **options)
    for _ in range(5):
        steps = 0
        for indices, batch in loader:
            assert indices.dtype == torch.int64
            assert torch.equal(indices, batch)
            assert len(batch) == 8
            loader.record(indices, compute_losses(batch))
            steps += 1
        assert steps == len(loader) == round(rule.keep * 31)


@parametrize_rules([Prioritized(), Uniform(0.5)])
def test_unchosen_examples_are_never_loaded(rule):
    loader = create_loader(rule)
    assert [flatten(train_epoch(loader)) for _ in range(4)] == np.reshape(
        loader.dataset.loaded, (4, -1)
    ).tolist()


def test_record_returns_the_weighted_mean_with_its_gradient():
    loader = create_loader()
    train_first_pass(loader)
    indices, _ = next(iter(loader))
    losses, weights = compute_losses(indices).requires_grad_(), loader.weights(indices)
    loader.record(indices, losses).backward()
    assert weights.std() > 0
    assert torch.allclose(losses.grad, weights / 8)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_overflow_makes_grad_scaler_skip_the_step(bad):
    loader, weight = create_loader(), nn.Parameter(torch.ones(()))
    train_first_pass(loader)
    before = loader.losses
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight], 0.1)
    indices, _ = next(iter(loader))
    scaler.scale(loader.record(indices, weight * torch.full((8,), bad))).backward()
    scaler.step(optimizer)
    assert weight.item() == 1
    assert (loader.losses == before).all()
    assert len(train_epoch(loader)) == len(loader)


class WithProcess(IndexDataset):
    def __getitem__(self, index):
        return index, os.getpid()


def test_persistent_workers_follow_each_new_plan():
    baseline_loader = DataLoader(
        WithProcess(240), 8, shuffle=True, num_workers=2, persistent_workers=True
    )
    loader, reference_loader, processes = wrap_loader(baseline_loader), create_loader(), set()
    next(iter(loader))
    for _ in range(4):
        batches = []
        for indices, (numbers, pids) in loader:
            loader.record(indices, compute_losses(numbers))
            batches.append(numbers.tolist())
            processes.update(pids.tolist())
        assert batches == train_epoch(reference_loader)
    assert len(processes) == 2
    assert os.getpid() not in processes


class Batched(IndexDataset):
    def __getitems__(self, indices):
        worker_count = torch.utils.data.get_worker_info().num_workers
        return {"through": "getitems", "numbers": indices, "worker_count": worker_count}


def test_loaders_settings_are_kept_and_the_loader_is_unchanged():
    baseline_loader = DataLoader(
        Batched(40), 4, collate_fn=dict, num_workers=1, prefetch_factor=3, timeout=60
    )
    before = dict(vars(baseline_loader))
    loader = wrap_loader(baseline_loader)
    indices, batch = next(iter(loader))
    assert batch.pop("through") == "getitems"
    assert batch == {"numbers": indices.tolist(), "worker_count": 1}
    assert vars(baseline_loader) == before
    assert len(list(baseline_loader)) == 10


def test_dataset_indexed_by_whole_batches():
    data = TensorDataset(torch.arange(64))
    loader = wrap_loader(
        DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 8, False))
    )
    assert [torch.equal(indices, numbers) for indices, (numbers,) in loader] == [True] * 4


@parametrize_rules()
def test_iteration_uses_no_global_random_stream(rule):
    def get_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    loader = create_loader(rule, seed=None)
    before = get_states(), np.random.get_state()[2]
    for _ in range(5):
        train_epoch(loader)
    assert (get_states(), np.random.get_state()[2]) == before


def test_default_seed_follows_manual_seed():
    def train_first_epoch(seed):
        torch.manual_seed(seed)
        return train_epoch(create_loader(seed=None))

    assert train_first_epoch(1) == train_first_epoch(1) != train_first_epoch(2)


class Augmented(IndexDataset):
    def __getitem__(self, index):
        return torch.rand(())


def test_workers_augment_differently_each_epoch():
    loader = wrap_loader(DataLoader(Augmented(8), 4, num_workers=1), Uniform(1))
    first, second = ([batch.tolist() for _, batch in loader] for _ in range(2))
    assert len(first) == 2
    assert first != second


@parametrize_rules()
@pytest.mark.parametrize("calls", [1, 2])
def test_set_epoch_and_peeking_do_not_change_the_batches(rule, calls):
    loader, reference_loader = create_loader(rule), create_loader(rule)
    for number in range(6):
        for _ in range(calls):
            loader.sampler.set_epoch(number)
            iter(loader)
            next(iter(loader))
        assert loader.epoch == number
        assert train_epoch(loader) == train_epoch(reference_loader)


def test_peeking_at_the_only_batch_does_not_end_the_epoch():
    loader = create_loader(size=16)
    assert next(iter(loader))[0].tolist() == train_epoch(loader)[0]


@parametrize_rules()
def test_short_epochs_do_not_replay_the_same_examples(rule):
    loader = create_loader(rule)
    indices = flatten(flatten(train_epoch(loader, steps=2) for _ in range(8)))
    assert len(set(indices)) == len(indices) == 128


def test_replaced_iterator_raises():
    loader = create_loader()
    old = iter(loader)
    next(old)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="one iterator at a time"):
        next(old)


@parametrize_rules([Prioritized(), Katharopoulos()])
def test_weights_follow_batches_recorded_late_in_parts_or_reordered(rule):
    loader = create_loader(rule, size=960, batch_size=32)
    train_first_pass(loader)
    for _ in range(3):
        train_epoch(loader)
    fetched = [(indices, loader.weights(indices)) for indices, _ in loader]
    assert torch.cat([weights for _, weights in fetched]).std() > 0.1
    for indices, weights in fetched[::2]:
        for part in torch.randperm(32).chunk(2):
            assert loader.record(indices[part], torch.ones(16)) == pytest.approx(
                weights[part].mean()
            )


@parametrize_rules([StaleSB(), *POOL_RULES])
def test_scoring_restores_module_modes_and_statistics(rule):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.BatchNorm1d(1).eval())

    def score(model, batch):
        assert not torch.is_grad_enabled()
        assert not any(module.training for module in model.modules())
        return model(batch[:, None].float())[:, 0]

    loader = SelectiveLoader(DataLoader(IndexDataset(60), 5), rule, model=model, score=score)
    for _ in range(4):
        train_epoch(loader)
    assert loader.stats()["examples_scored"] > 0
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model[0].num_batches_tracked == 0


def test_scoring_inside_autocast_keeps_the_gradient():
    model, data = nn.Linear(1, 1), DataLoader(torch.randn(60, 1), 5)
    loader = SelectiveLoader(data, SelectiveBackprop(), model=model, score=lambda m, x: m(x)[:, 0])
    train_first_pass(loader)
    with torch.autocast("cpu"):
        _, batch = next(iter(loader))
        assert model(batch).requires_grad


def test_pool_rules_emit_the_rows_that_they_scored():
    scored = []
    loader = wrap_loader(
        DataLoader(Augmented(60), 5), SelectiveBackprop(), lambda x: scored.extend(x) or x
    )
    train_first_pass(loader)
    assert (
        set() < set(torch.cat([batch for _, batch in loader]).tolist()) < {x.item() for x in scored}
    )


@parametrize_rules([StaleSB(), *POOL_RULES])
def test_scalar_score_raises_on_the_first_batch(rule):
    loader = wrap_loader(
        DataLoader(IndexDataset(60), 5), rule, lambda batch: compute_losses(batch).mean()
    )
    with pytest.raises(ValueError, match=r'score.*reduction="none"'):
        next(iter(loader))
    assert np.isnan(loader.losses).all()


def test_logit_gradient_norm_matches_autograd():
    logits, targets = torch.randn(6, 4, requires_grad=True), torch.randint(4, (6,))
    nn.functional.cross_entropy(logits, targets, reduction="sum").backward()
    for form in (targets, nn.functional.one_hot(targets, 4).float()):
        assert torch.allclose(logit_gradient_norm(logits, form), logits.grad.norm(dim=1))


def test_stats_is_a_flat_dict_that_shows_what_scoring_cost():
    loader = create_loader(SelectiveBackprop())
    train_epoch(loader)
    assert loader.stats()["coverage"] == pytest.approx(1 / 3)
    for _ in range(3):
        train_epoch(loader)
    stats = loader.stats()
    assert all(type(value) in (int, float) for value in stats.values())
    assert (stats["examples_trained"], stats["epoch"], stats["coverage"]) == (320, 4, 1)
    assert stats["examples_loaded"] == len(loader.dataset.loaded) == 480 + 24
    assert stats["examples_scored"] == 240 + 8  # both include a trial at the start
    assert 0 < stats["seconds_scoring"] < stats["seconds_selecting"]


def test_compiled_step_compiles_once():
    graphs = []
    step = torch.compile(
        lambda x: x * 2.0, backend=lambda g, _: graphs.append(g) or g, dynamic=False
    )
    loader = create_loader(size=101)
    for _ in range(4):
        for indices, batch in loader:
            loader.record(indices, step(batch))
    assert len(graphs) == 1


class FixedOutputLoader(DataLoader):
    def __iter__(self):
        return iter([torch.arange(4)] * 5)


def test_loader_that_ignores_its_sampler_raises():
    with pytest.raises(RuntimeError, match="stock DataLoader"):
        next(iter(wrap_loader(FixedOutputLoader(IndexDataset(20), 4))))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SelectiveLoader([1, 2]), TypeError, "SelectiveSampler"),
        (lambda: SelectiveLoader(DataLoader(IndexDataset(0))), ValueError, "empty"),
        (
            lambda: wrap_loader(DataLoader(IndexDataset(3), 4, drop_last=True)),
            ValueError,
            "drop_last",
        ),
        (lambda: wrap_loader(DataLoader(IndexDataset(8), None)), ValueError, "batch_size"),
        (
            lambda: SelectiveLoader(DataLoader(IndexDataset(8)), StaleSB()),
            ValueError,
            "Pass score=",
        ),
        (
            lambda: SelectiveLoader(DataLoader(IndexDataset(8)), score=print),
            ValueError,
            "Pass model=",
        ),
    ],
)
def test_invalid_arguments_raise(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_launched_job_without_a_process_group_raises(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    loader = create_loader()
    assert len(loader) == 5
    with pytest.raises(RuntimeError, match="init_process_group"):
        train_epoch(loader)


def test_a_new_loader_in_each_epoch_reshuffles():
    loaders = (SelectiveLoader(DataLoader(range(100), 10, shuffle=True)) for _ in range(5))
    assert len({tuple(flatten(train_epoch(loader))) for loader in loaders}) == 5


def test_set_epoch_reshuffles_new_loaders_with_one_seed():
    def train_new_loader(epoch):
        loader = create_loader()
        loader.set_epoch(epoch)
        return train_epoch(loader)

    assert train_new_loader(3) == train_new_loader(3) != train_new_loader(4)


@pytest.mark.parametrize("owner", ["loader", "sampler"])
def test_default_seed_comes_from_the_loaders_generator(owner):
    def train_new_loader(generator):
        sampler = RandomSampler(range(100), generator=generator)
        options = (
            {"generator": generator, "shuffle": True} if owner == "loader" else {"sampler": sampler}
        )
        return train_epoch(SelectiveLoader(DataLoader(range(100), 10, **options)))

    global_state, shared = torch.get_rng_state(), torch.Generator().manual_seed(1)
    first, second = train_new_loader(shared), train_new_loader(shared)
    assert train_new_loader(torch.Generator().manual_seed(1)) == first != second
    assert torch.equal(torch.get_rng_state(), global_state)


def test_settings_assigned_between_epochs_apply():
    loader = create_loader()
    train_epoch(loader)
    loader.loader.collate_fn = tuple
    indices, batch = next(iter(loader))
    assert batch == tuple(indices.tolist())
