import csv
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

from sbloader import Prioritized, SelectiveBackprop, SelectiveLoader, is_state
from sbloader.integrations.lightning import DepthCallback, SelectionCallback
from tests.helpers import (
    ADAPTIVE,
    ALL_RULES,
    ROOT,
    IndexDataset,
    SizedStream,
    Stream,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    train_epoch,
    wrap_loader,
)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        self.batches, self.validation_count, self.is_full_depth = [], 0, {}

    def training_step(self, batch):
        indices, numbers = batch
        self.batches.append(numbers.tolist())
        output = self.net(numbers[:, None] / 240)[:, 0]
        losses = compute_losses(numbers) + (output - output.detach())
        return self.trainer.train_dataloader.record(indices, losses)

    def on_before_optimizer_step(self, optimizer):
        self.is_full_depth[self.current_epoch] = self.net[1].weight.grad is not None

    def validation_step(self, batch):
        self.validation_count += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.5)


def create_trainer(*callbacks, **options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"max_epochs": 6, "accelerator": "cpu", "num_sanity_val_steps": 0}
    defaults["enable_checkpointing"] = any(isinstance(c, ModelCheckpoint) for c in callbacks)
    return lightning.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(loader, *callbacks, ckpt_path=None, module=None, **options):
    module = module or Module()
    trainer = create_trainer(SelectionCallback(), *callbacks, **options)
    trainer.fit(module, loader, DataLoader(IndexDataset(1)), ckpt_path=ckpt_path)
    return module


def create_small_loader(rule=ADAPTIVE):
    """Ten steps an epoch, the last one short; smaller batches from the third epoch on."""
    return create_loader(rule, size=78)


@parametrize_rules(ALL_RULES)
def test_fit_selects_as_a_hand_written_loop_does_and_validates_every_epoch(rule):
    module, reference_loader = (
        fit(create_loader(rule), accumulate_grad_batches=4),
        create_loader(rule),
    )
    assert module.batches == flatten(train_epoch(reference_loader) for _ in range(6))
    assert module.validation_count == 6


@parametrize_rules([Prioritized(), SelectiveBackprop()])
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 34}, {}),
        ({"every_n_train_steps": 30}, {}),
        ({"every_n_train_steps": 13}, {"accumulate_grad_batches": 3}),
        ({"every_n_epochs": 4}, {}),
        ({"every_n_epochs": 4, "save_on_train_epoch_end": False}, {}),
        ({"every_n_epochs": 4}, {"limit_train_batches": 9}),
    ],
    ids=["mid-epoch", "last batch", "accumulating", "epoch end", "validation end", "short epochs"],
)
def test_resume_is_exact_with_selection_and_depth(tmp_path, rule, saving, options):
    def run(*callbacks, **more):
        depth = DepthCallback(["net.1"], schedule="alternate")
        return fit(create_loader(rule), depth, *callbacks, **options, **more)

    uninterrupted = run(ModelCheckpoint(tmp_path, "{step:03d}", save_top_k=-1, **saving))
    resumed = run(ckpt_path=min(tmp_path.iterdir()))
    assert 0 < len(resumed.batches) < len(uninterrupted.batches)
    assert resumed.batches == uninterrupted.batches[-len(resumed.batches) :]
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert list(uninterrupted.is_full_depth.values()) == [False, True] * 3
    assert "forward" not in vars(uninterrupted.net[1])


LOADER_FACTORIES = {
    "dataset": create_small_loader,
    "sized stream": lambda: SelectiveLoader(DataLoader(SizedStream(range(78)), 8)),
    "stream": lambda: SelectiveLoader(DataLoader(Stream(range(78)), 8)),
}
parametrize_loaders = pytest.mark.parametrize(
    "create", LOADER_FACTORIES.values(), ids=LOADER_FACTORIES
)


@parametrize_loaders
@pytest.mark.parametrize("is_saved_after_fit", [False, True])
def test_runs_stopped_by_max_steps_continue_exactly(tmp_path, create, is_saved_after_fit):
    path, batches = None, []
    for max_steps in (13, 16, 20, 33, 42):
        saving = ModelCheckpoint(tmp_path, str(max_steps), save_on_train_epoch_end=True)
        module = fit(create(), saving, ckpt_path=path, max_steps=max_steps, max_epochs=-1)
        batches, path = batches + module.batches, tmp_path / f"{max_steps}.ckpt"
        if is_saved_after_fit:
            module.trainer.save_checkpoint(path)
    assert batches == fit(create(), max_steps=42).batches


@parametrize_loaders
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward"])
@pytest.mark.parametrize("step", [20, 24])
def test_the_step_that_raised_is_repeated(tmp_path, create, hook, step):
    def raise_at_step(trainer, *_):
        if trainer.global_step == step:
            raise MemoryError

    saving = ModelCheckpoint(tmp_path, "failed", save_on_exception=True, every_n_epochs=0)
    with pytest.raises(MemoryError):
        fit(create(), LambdaCallback(**{hook: raise_at_step}), saving)
    resumed = fit(create(), ckpt_path=tmp_path / "failed.ckpt", max_epochs=3)
    expected = fit(create(), max_epochs=3).batches[step:]
    assert (resumed.batches, resumed.validation_count) == (expected, 1)


@parametrize_loaders
@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 7}])
def test_resume_after_should_stop_starts_the_next_epoch(tmp_path, create, options):
    def stop_at_step(trainer, *_):
        trainer.should_stop = trainer.global_step == 12

    stopping = LambdaCallback(on_train_batch_end=stop_at_step)
    fit(create(), stopping, ModelCheckpoint(tmp_path, "last"), **options)
    resumed = fit(loader := create(), ckpt_path=tmp_path / "last.ckpt", max_epochs=3, **options)
    assert len(resumed.batches) == options.get("limit_train_batches", 10)
    assert loader.stats()["examples_trained"] > 80 + len(flatten(resumed.batches))


@parametrize_loaders
@pytest.mark.parametrize("step", [14, 20])
def test_resume_after_skipped_batches(tmp_path, create, step):
    class SkippingModule(Module):
        def training_step(self, batch):
            if self.trainer.fit_loop.total_batch_idx % 10 not in (2, 3, 9):
                return super().training_step(batch)

    def save_at_step(trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == step:
            trainer.save_checkpoint(tmp_path / "step.ckpt")
            expected.batches.clear()

    expected = SkippingModule()
    fit(create(), LambdaCallback(on_train_batch_end=save_at_step), module=expected, max_epochs=4)
    resumed = fit(create(), module=SkippingModule(), ckpt_path=tmp_path / "step.ckpt", max_epochs=4)
    assert resumed.batches == expected.batches != []


def test_a_state_of_the_old_default_rule_sets_the_length_before_lightning_reads_it(tmp_path):
    class EstimatingModule(Module):
        def configure_optimizers(self):
            self.estimated_step_count = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    stored = torch.load(ROOT / "tests/stored/loader-states-v1-1-rank.pt")["shuffled Prioritized"]
    (remaining, *_), path = stored["following_epochs"][0], tmp_path / "old.ckpt"
    saving = ModelCheckpoint(tmp_path, "old", every_n_train_steps=5 * 15 - len(remaining))
    fit(create_loader(), saving, max_epochs=5)
    checkpoint = torch.load(path)
    states = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert is_state(states.pop())
    states.append(stored["state"])
    del checkpoint["sbloader_epoch"]
    torch.save(checkpoint, path)
    loader = SelectiveLoader(DataLoader(IndexDataset(240), 8, shuffle=True))
    resumed = fit(loader, module=EstimatingModule(), ckpt_path=path)
    assert resumed.batches[:-15] == [indices for indices, _ in remaining]
    assert (resumed.estimated_step_count, resumed.validation_count) == (6 * 15, 2)


class LoadingModule(Module):
    """Builds a new loader whenever Lightning asks for one."""

    def __init__(self, dataset=None):
        super().__init__()
        self.batch_size, self.dataset = 8, dataset

    def train_dataloader(self):
        dataset = self.dataset or IndexDataset(78)
        return wrap_loader(DataLoader(dataset, self.batch_size, shuffle=True), ADAPTIVE)

    def val_dataloader(self):
        return DataLoader(IndexDataset(1))


@parametrize_loaders
@pytest.mark.parametrize("is_callback", [False, True])
def test_lr_find_leaves_no_trace(tmp_path, create, is_callback):
    module, loader = Module(), create()
    callbacks = [LambdaCallback(on_train_start=lambda *_: module.batches.clear())]
    if is_callback:
        callbacks.append(LearningRateFinder(num_training_steps=23, update_attr=False))
    trainer = create_trainer(SelectionCallback(), *callbacks, default_root_dir=tmp_path)
    if not is_callback:
        Tuner(trainer).lr_find(module, loader, num_training=23, update_attr=False)
        assert len(module.batches) > 1
    trainer.fit(module, loader)
    assert module.batches == fit(create()).batches
    assert loader.stats()["examples_trained"] == len(flatten(module.batches))


@pytest.mark.parametrize("is_callback", [False, True])
def test_scale_batch_size_leaves_no_trace(tmp_path, is_callback):
    module, options = LoadingModule(IndexDataset(78)), {"init_val": 2, "max_trials": 3}
    callbacks = [LambdaCallback(on_train_start=lambda *_: module.batches.clear())]
    callbacks += [BatchSizeFinder(**options)] if is_callback else []
    trainer = create_trainer(SelectionCallback(), *callbacks, default_root_dir=tmp_path)
    if not is_callback:
        Tuner(trainer).scale_batch_size(module, **options)
    trainer.fit(module)
    assert module.batches == fit(create_small_loader()).batches


def test_reloaded_loaders_continue_and_resume(tmp_path):
    options, dataset = {"reload_dataloaders_every_n_epochs": 1}, IndexDataset(78)
    saving = ModelCheckpoint(tmp_path, "step", every_n_train_steps=34)
    reloaded = fit(None, saving, module=LoadingModule(dataset), **options)
    assert reloaded.batches == fit(create_small_loader()).batches
    assert len(reloaded.batches[-1]) < 8
    resumed = fit(None, module=LoadingModule(dataset), ckpt_path=tmp_path / "step.ckpt", **options)
    assert resumed.batches == reloaded.batches[34:]


def test_a_second_fit_of_the_same_trainer_continues_with_the_table():
    module, trainer = LoadingModule(IndexDataset(78)), create_trainer(SelectionCallback())
    for trainer.fit_loop.max_epochs in (3, 6):
        trainer.fit(module)
    assert module.batches == fit(create_small_loader()).batches


def test_a_reloaded_dataset_does_not_inherit_losses():
    with pytest.warns(UserWarning, match="another dataset object"):
        module = fit(None, module=LoadingModule(), reload_dataloaders_every_n_epochs=1)
    assert sorted(flatten(module.batches[-10:])) == list(range(78))
    assert module.batches[-10:] != module.batches[:10]


@parametrize_loaders
def test_overfit_batches_repeats_the_first_batches(create):
    assert fit(create(), overfit_batches=2).batches == [list(range(8)), list(range(8, 16))] * 6


def test_a_combined_loader_trains():
    class CombinedModule(Module):
        def training_step(self, batch):
            indices, numbers = batch["selective"]
            self.batches.append(numbers.tolist())
            losses = compute_losses(numbers) + 0 * self.net(numbers[:, None] / 1)[:, 0]
            return self.trainer.train_dataloader["selective"].record(indices, losses)

    loaders = {"selective": create_small_loader(), "other": DataLoader(range(100))}
    combined = fit(CombinedLoader(loaders, "min_size"), module=CombinedModule())
    assert combined.batches == fit(create_small_loader()).batches


@pytest.mark.parametrize(
    ("options", "step_count"),
    [({"fast_dev_run": True}, 1), ({"max_steps": 2}, 2), ({"max_epochs": 1}, 10)],
)
def test_short_runs_need_no_setting(options, step_count):
    loader = SelectiveLoader(DataLoader(IndexDataset(78), 8, shuffle=True))
    assert len(fit(loader, **options).batches) == step_count


def test_a_missing_callback_warns_and_raises_before_the_table_is_lost(tmp_path):
    with pytest.warns(UserWarning, match="SelectionCallback"):
        trainer = create_trainer(ModelCheckpoint(tmp_path, "last"), max_epochs=2)
        trainer.fit(Module(), create_small_loader())
    with pytest.raises(RuntimeError, match="SelectionCallback"):
        create_trainer().fit(Module(), create_small_loader(), ckpt_path=tmp_path / "last.ckpt")
    resumed = fit(create_small_loader(), ckpt_path=tmp_path / "last.ckpt")
    assert resumed.batches == fit(create_small_loader()).batches[20:]


@pytest.mark.parametrize(
    ("schedule", "phases", "expectation"),
    [
        ("alternate", "pcpcc", nullcontext()),
        ("shallow_first", "ppccc", pytest.warns(UserWarning, match="swa_epoch_start=4")),
    ],
)
def test_weight_averaging_does_not_shift_the_depth_schedule(schedule, phases, expectation):
    module, depth, seen = Module(), DepthCallback("net.1", schedule=schedule), []
    module.net.append(nn.BatchNorm1d(1))
    observer = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(depth.scheduler.phase[0]))
    loader = create_small_loader()
    with expectation:
        fit(loader, StochasticWeightAveraging(0.01), depth, observer, module=module, max_epochs=4)
    assert "".join(seen) == phases
    assert len(train_epoch(loader)) == 10  # although the last epoch ran no backward passes


def test_each_epochs_stats_reach_the_logger(tmp_path):
    logger, loader = CSVLogger(tmp_path), create_small_loader()
    fit(loader, logger=logger, max_epochs=4, limit_train_batches=9)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for name in ("epoch", "train_loss", "variance_reduction", "batch_size"):
        logged = [float(row[f"selection/{name}"]) for row in rows]
        assert logged == pytest.approx([summary[name] for summary in loader.history])
    assert len(rows) == 4


@parametrize_loaders
def test_indices_are_not_moved_to_the_device(create):
    class CheckingModule(Module):
        def training_step(self, batch):
            assert isinstance(batch[0], np.ndarray)
            return super().training_step(batch)

    assert len(fit(create(), module=CheckingModule(), max_epochs=2).batches) == 20


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fit(create_loader(), max_epochs=1), "only 50% of the data"),
        (lambda: fit(create_loader(), max_steps=3), "only 10% of the data"),
        (lambda: fit(DataLoader(IndexDataset(8))), "found 0"),
        (lambda: fit(create_loader(), DepthCallback("net.1"), max_steps=50), "no max_steps"),
    ],
)
def test_unsupported_configurations_raise(run, message):
    with pytest.raises(ValueError, match=message):
        run()
