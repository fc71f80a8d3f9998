"""The Trainer's life cycle with selection: its loader, checkpoints and logs."""

import shutil
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from sbloader import Adaptive, Choice, Prioritized, Rule, SelectiveBackprop, report
from sbloader.integrations.transformers import SelectiveTrainer, merge_padded
from tests.helpers import ROOT, RULES, SizedStream, Stream, flatten, parametrize_rules, run_torchrun
from tests.transformers_jobs import (
    CAUSAL,
    JOBS,
    SEQUENCE,
    SFT,
    build_trainer,
    generate_tokens,
    get_logged,
    run_trainer,
    watch_examples,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
EXAMPLES = [SEQUENCE.build_example(generate_tokens(index)) for index in range(24)]


@pytest.mark.parametrize(
    ("options", "step_count"), [({"num_train_epochs": 1}, 6), ({"max_steps": 2}, 2)]
)
def test_short_runs_work_with_the_default_rule(tmp_path, options, step_count):
    trainer = run_trainer(tmp_path, SEQUENCE, **options)
    indices = flatten(trainer.observer.indices)
    assert trainer.state.global_step == step_count
    assert len(indices) == len(set(indices)) == min(4 * step_count, 22)
    assert get_logged(trainer, "selection/examples_trained")[-1] == len(indices)


@pytest.mark.parametrize("options", [{"num_train_epochs": 1}, {"max_steps": 3}])
def test_a_run_too_short_for_its_rule_raises(tmp_path, options):
    with pytest.raises(ValueError, match="only 50% of the data"):
        run_trainer(tmp_path, SEQUENCE, Prioritized(), size=24, **options)


class ShrinkingRule(Adaptive):
    def choose_batch_size(self, batch_size, variance_reduction):
        return batch_size // 2


def test_samples_per_second_counts_the_shrunken_batches(tmp_path):
    trainer = build_trainer(tmp_path, SEQUENCE, ShrinkingRule(), size=24, num_train_epochs=4)
    metrics = trainer.train().metrics
    example_count = len(flatten(trainer.observer.indices))
    assert trainer.state.global_step == 24
    assert example_count < 4 * 24
    assert round(metrics["train_samples_per_second"] * metrics["train_runtime"]) == example_count


def test_auto_find_batch_size_restarts_with_a_smaller_batch(tmp_path):
    def limit_memory(module, args, kwargs):
        if len(kwargs["input_ids"]) > 4:
            raise RuntimeError("CUDA out of memory.")

    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 5}
    trainer = build_trainer(tmp_path, SEQUENCE, **options)
    trainer.model.register_forward_pre_hook(limit_memory, with_kwargs=True)
    metrics = trainer.train().metrics
    assert trainer.selective_loader.batch_size == 4
    assert round(metrics["train_samples_per_second"] * metrics["train_runtime"]) == 44


def test_get_train_dataloader_does_not_disturb_the_run(tmp_path):
    class Peek(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            dataloader = trainer.get_train_dataloader()
            assert len(dataloader) == 3
            assert len(next(iter(dataloader))["labels"]) == 4

    options = {"size": 24, "num_train_epochs": 3}
    trainer = build_trainer(tmp_path, SEQUENCE, Prioritized(), **options)
    trainer.add_callback(Peek())
    trainer.train()
    trainer.get_train_dataloader()
    reference = run_trainer(tmp_path, SEQUENCE, Prioritized(), **options)
    assert trainer.observer.indices == reference.observer.indices
    assert np.isfinite(trainer.selective_loader.losses).sum() == 24


def test_an_overridden_get_train_dataloader_is_wrapped_or_raises(tmp_path):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 11, collate_fn=self.data_collator)

    class Bypassing(SelectiveTrainer):
        get_train_dataloader = OwnLoader.get_train_dataloader

    trainer = run_trainer(tmp_path, replace(SEQUENCE, trainer_class=OwnLoader))
    assert trainer.observer.indices[1] == list(range(11, 22))
    with pytest.raises(TypeError, match="bypasses selection"):
        run_trainer(tmp_path, replace(SEQUENCE, trainer_class=Bypassing))


def test_a_callback_may_end_an_epoch_between_accumulated_batches(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 1 and len(seen) == 3

    trainer = build_trainer(tmp_path, SEQUENCE, gradient_accumulation_steps=2)
    seen = watch_examples(trainer)
    trainer.add_callback(Interrupt())
    trainer.train()
    assert len(seen) == 9
    assert trainer.observer.indices == seen


@pytest.mark.parametrize(
    ("rule", "step"), [*((rule, 7) for rule in RULES), (Prioritized(), 6)], ids=str
)
def test_every_rule_resumes_exactly_under_accumulation(tmp_path, rule, step):
    options = {"size": 48, "num_train_epochs": 5, "gradient_accumulation_steps": 2}
    saving = {"save_strategy": "steps", "save_steps": step}
    reference = run_trainer(tmp_path, SEQUENCE, rule, **saving, **options)
    resumed = run_trainer(tmp_path, SEQUENCE, checkpoint=tmp_path / f"checkpoint-{step}", **options)
    assert sorted(flatten(reference.observer.indices[:12])) == list(range(48))
    assert resumed.observer.indices == reference.observer.indices[2 * step :] != []
    assert (resumed.selective_loader.losses == reference.selective_loader.losses).all()


def test_a_checkpoint_of_version_0_1_0_resumes_with_its_rule(tmp_path):
    options = {"size": 32, "num_train_epochs": 4, "save_strategy": "steps", "save_steps": 9}
    run_trainer(tmp_path, SEQUENCE, Prioritized(), **options)
    checkpoint = tmp_path / "checkpoint-9"
    shutil.copy(ROOT / "tests/stored/trainer-selection-v1.pt", checkpoint / "selection.pt")
    resumed = run_trainer(tmp_path, SEQUENCE, checkpoint=checkpoint, **options)
    assert resumed.observer.indices[:3] == [[25, 18, 22, 28], [15, 19, 17, 10], [23, 11, 13, 8]]
    assert resumed.observer.weights[0].tolist() == pytest.approx([0.785, 2.246, 0.674, 0.658], 1e-3)
    assert resumed.state.global_step == 16


def test_ignore_data_skip_keeps_the_table_and_starts_a_full_epoch(tmp_path):
    run_trainer(tmp_path, SEQUENCE, max_steps=8, save_strategy="steps", save_steps=8)
    resumed = build_trainer(tmp_path, SEQUENCE, ignore_data_skip=True)
    resumed.train(resume_from_checkpoint=True)
    assert len(resumed.observer.indices) == 4
    assert resumed.selective_loader.step == 4
    assert resumed.selective_loader.stats()["examples_trained"] == 22 + 8 + 16


def test_a_checkpoint_without_a_loader_state_raises(tmp_path):
    run_trainer(tmp_path, SEQUENCE, is_stock=True, max_steps=1, save_strategy="steps")
    with pytest.raises(ValueError, match=r"no selection\.pt"):
        build_trainer(tmp_path, SEQUENCE).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("rule", [None, SelectiveBackprop(1)], ids=["default", "pool"])
@pytest.mark.parametrize("step", [2, 6, 8])
def test_a_shuffled_stream_reshuffles_and_resumes(tmp_path, rule, step):
    def train(checkpoint=None):
        stream = datasets.Dataset.from_list(EXAMPLES).to_iterable_dataset().shuffle(seed=0)
        options = {"dataset": stream, "max_steps": 12, "save_strategy": "steps", "save_steps": step}
        trainer = build_trainer(tmp_path, SEQUENCE, rule, **options)
        seen = watch_examples(trainer)
        trainer.train(checkpoint)
        return seen

    reference = train()
    assert len(reference) == 12
    assert reference[:6] != reference[6:]
    assert train(str(tmp_path / f"checkpoint-{step}")) == reference[step:]


@pytest.mark.parametrize("stream_class", [Stream, SizedStream])
def test_a_stream_gets_the_stock_trainers_epoch_numbers(tmp_path, stream_class):
    class EpochStream(stream_class):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            epochs.append(self.epoch)
            return super().__iter__()

    epochs = []
    run_trainer(tmp_path, SEQUENCE, dataset=EpochStream(EXAMPLES), max_steps=17)
    assert epochs == [0, 1, 2]


def test_a_pool_rule_selects_under_group_by_length(tmp_path):
    options = {"train_sampling_strategy": "group_by_length", "num_train_epochs": 4}
    trainer = run_trainer(tmp_path, CAUSAL, SelectiveBackprop(1), size=48, **options)
    assert trainer.state.global_step == 24
    assert trainer.selective_loader.stats()["examples_scored"] >= 2 * 48


@parametrize_rules([None, Prioritized(), SelectiveBackprop(1)])
def test_batch_rebalance_keeps_the_examples_of_a_step_constant(tmp_path, rule):
    options = {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 3}
    trainer = run_trainer(tmp_path, CAUSAL, rule, size=48, num_train_epochs=4, **options)
    sizes = np.array([len(indices) for indices in trainer.observer.indices])
    assert set(sizes.reshape(-1, 3).sum(1)) == {12}
    assert rule or len(set(sizes)) > 1


def test_workers_collate_the_batches(tmp_path):
    job, workers = JOBS["padding-free"], {"dataloader_multiprocessing_context": "fork"}
    trainer = run_trainer(tmp_path, job, dataloader_num_workers=1, **workers)
    expected = run_trainer(tmp_path, job).observer.gradients
    torch.testing.assert_close(trainer.observer.gradients, expected)


class PreferLongExamples(Rule):
    """Draws the longest of `generate_tokens`' sequences 8 times as often as the others."""

    def __init__(self, is_weighted):
        self.is_weighted = is_weighted

    def choose(self, scores, keep, state):
        counts = np.where(np.arange(len(scores)) % 7 == 6, 8.0, 1.0)
        return Choice(counts, counts.mean() / counts if self.is_weighted else None)


@pytest.mark.parametrize("is_weighted", [True, False])
def test_logged_metrics_are_not_biased_by_selection(tmp_path, is_weighted):
    """The model predicts a constant token, which fills the long examples and no others."""

    def build_constant_model():
        model = SFT.build_model()
        for parameter in model.parameters():
            parameter.data.fill_(1.0)
        model.lm_head.weight.data.zero_()[5] = 0.5
        return model

    examples = [{"input_ids": [5] * 17 if n % 7 == 6 else [6] * 3} for n in range(448)]
    job = replace(SFT, build_model=build_constant_model)
    options = {"dataset": datasets.Dataset.from_list(examples), "learning_rate": 0}
    options |= {"per_device_train_batch_size": 56, "logging_strategy": "epoch"}
    stock = run_trainer(tmp_path, job, is_stock=True, num_train_epochs=1, **options)
    rule = PreferLongExamples(is_weighted)
    trainer = build_trainer(tmp_path, job, rule, num_train_epochs=3, **options)
    reported = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    trainer.add_callback(Reporter())
    trainer.train()
    long_count = sum(index % 7 == 6 for index in flatten(trainer.observer.indices[-4:]))
    assert long_count > 0.5 * 224
    for key in ("loss", "mean_token_accuracy"):
        assert get_logged(trainer, key)[2] == pytest.approx(get_logged(stock, key)[0], rel=0.06)
        assert reported[2][key] == get_logged(trainer, key)[2]
    assert {"selection/train_loss", "selection/batch_size"} <= reported[2].keys()


def test_the_report_shows_decoded_text(tmp_path):
    trainer = run_trainer(tmp_path, SEQUENCE, size=8)
    report(trainer.selective_loader, tmp_path / "report.html")
    assert "w5 w8 w11 w14 w17 w20" in (tmp_path / "report.html").read_text()
    choices = run_trainer(tmp_path, JOBS["multiple-choice"], max_steps=1)
    assert choices.selective_loader.show_example(1) == "w3 w4 w5 w6\nw6 w5 w4 w3"


def test_merging_pads_each_field_with_its_own_value():
    short, long = (
        {"input_ids": torch.full((1, n), 7), "labels": torch.full((1, n), 7)} for n in (1, 2)
    )
    merged = {key: value[0].tolist() for key, value in merge_padded([short, long], 9).items()}
    assert merged == {"input_ids": [7, 9], "labels": [7, -100], "attention_mask": [1, 0]}


def test_two_ranks(tmp_path):
    run_torchrun(2, "tests/scripts/trainer_ranks.py", tmp_path)
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
