"""The loss is the stock Trainer's, with each example's gradient scaled by its weight."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers import Trainer

from sbloader import Katharopoulos, Prioritized, SelectiveBackprop, logit_gradient_norm
from sbloader.integrations.transformers import SelectiveTrainer
from tests.transformers_jobs import (
    CAUSAL,
    JOBS,
    SEQUENCE,
    SFT,
    SIZES,
    ClassWeightedTrainer,
    FixedWeights,
    assert_matches_stock,
    build_trainer,
    compute_single_examples,
    get_logged,
    run_trainer,
    run_weighted,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
MAP_STYLE_JOBS = [name for name, job in JOBS.items() if not job.is_stream]


@pytest.mark.parametrize("name", JOBS)
def test_keep_one_matches_the_stock_trainer(tmp_path, name):
    assert_matches_stock(tmp_path, JOBS[name])


@pytest.mark.parametrize("name", ["sequence", "extractive-qa", "llama", "sft"])
def test_keep_one_matches_the_stock_trainer_in_mixed_precision(tmp_path, name):
    options = {"bf16": True, "gradient_accumulation_steps": 1, "size": 9, "num_train_epochs": 1}
    assert_matches_stock(tmp_path, JOBS[name], Prioritized(1), **options)


def assert_gradients_are_weighted(directory, job, **options):
    """Compare each weighted step with the gradients of its examples, computed one at a time."""
    trainer = run_weighted(directory, job, **options)
    losses, gradients, divisors = compute_single_examples(directory, job)
    observer = trainer.observer
    for indices, weights, gradient in zip(
        observer.indices, observer.weights, observer.gradients, strict=True
    ):
        expected = (weights * divisors[indices]) @ gradients[indices] / divisors[indices].sum()
        torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=2e-5)
    return trainer, losses.numpy()


@pytest.mark.parametrize("name", MAP_STYLE_JOBS)
def test_weights_scale_each_examples_gradient(tmp_path, name):
    trainer, losses = assert_gradients_are_weighted(tmp_path, JOBS[name])
    # An example's loss includes its class's weight. GPT-2's divisor counts unpredicted tokens.
    if name not in ("class-weights", "gpt2"):
        assert trainer.selective_loader.losses == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "token", "sft", "sequence"])
def test_length_grouping_gives_every_token_the_same_weight(tmp_path, name):
    options = {"train_sampling_strategy": "group_by_length"}
    observer = run_weighted(tmp_path, JOBS[name], **options).observer
    _, gradients, counts = compute_single_examples(tmp_path, JOBS[name])
    for indices, weights, gradient in zip(
        observer.indices, observer.weights, observer.gradients, strict=True
    ):
        expected = (weights * counts[indices]) @ gradients[indices] / (4 * counts.mean())
        torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=2e-5)
    lengths = torch.tensor(observer.indices).view(4, 8) % 7
    for first, second in (epoch.view(2, 4) for epoch in lengths):
        assert first.max() <= second.min() or second.max() <= first.min()


def test_the_backbone_of_a_compiled_model_is_compiled_once_and_weights_apply(tmp_path):
    counters = torch._dynamo.utils.counters
    call_count = counters["stats"]["calls_captured"]
    job = replace(SEQUENCE, build_example=lambda tokens: SEQUENCE.build_example(tokens[:3]))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_gradients_are_weighted(tmp_path, job, torch_compile_backend="aot_eager")
    assert counters["stats"]["calls_captured"] > call_count + 40


def test_the_check_does_not_restore_offloaded_activations_twice(tmp_path):
    """TRL's offloader needs CUDA. Like it, these hooks release a tensor when it is restored."""
    trainer = build_trainer(tmp_path, SFT, max_steps=1)
    trainer.args.activation_offloading = True
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved.detach()], list.pop)
    trainer.maybe_activation_offload_context = hooks
    trainer.train()
    expected = run_trainer(tmp_path, SFT, max_steps=1).observer.gradients
    torch.testing.assert_close(trainer.observer.gradients, expected)


def test_a_subclass_of_the_selective_trainer_may_override_compute_loss(tmp_path):
    class Derived(SelectiveTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            _, outputs = super().compute_loss(model, inputs, return_outputs=True)
            return 2 * F.cross_entropy(outputs.logits, inputs["labels"])

    doubled = run_weighted(tmp_path, replace(SEQUENCE, trainer_class=Derived))
    expected = [2 * g for g in run_weighted(tmp_path, SEQUENCE).observer.gradients]
    torch.testing.assert_close(doubled.observer.gradients, expected)


def test_class_weights_keep_their_optimum_under_selection(tmp_path):
    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.tensor([0.0, 0.0, -20.0]))

        def forward(self, input_ids, labels, attention_mask=None):
            logits = self.bias.expand(len(input_ids), 3)
            loss = F.cross_entropy(logits, labels)
            return transformers.modeling_outputs.SequenceClassifierOutput(loss, logits)

    dataset = [{"input_ids": [2], "labels": int(index % 10 == 0)} for index in range(640)]
    job = replace(SEQUENCE, build_model=Constant, trainer_class=ClassWeightedTrainer)
    options = {"per_device_train_batch_size": 64, "num_train_epochs": 20, "learning_rate": 0.5}
    trainer = run_trainer(tmp_path, job, Prioritized(), dataset=dataset, **options)
    assert trainer.model.bias.softmax(0)[1].item() == pytest.approx(0.25, abs=0.015)
    expected_loss = -(0.25 * torch.tensor(0.25).log() + 0.75 * torch.tensor(0.75).log())
    assert sum(get_logged(trainer)[-40:]) / 40 == pytest.approx(expected_loss.item(), rel=0.03)


def build_loss_job(compute):
    """A classifier whose loss is `compute(trainer, model, inputs)`."""

    class CustomTrainer(Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return compute(self, model, inputs)

    return replace(SEQUENCE, trainer_class=CustomTrainer)


def compute_class_losses(model, inputs):
    return F.cross_entropy(model(**inputs).logits, inputs["labels"], reduction="none")


def add_weight_penalty(trainer, model, inputs):
    loss = model(**inputs).loss
    for parameter in model.parameters():
        loss += 0.01 * parameter.pow(2).sum()
    return loss


def distill(trainer, model, inputs):
    outputs = model(**inputs)
    with torch.no_grad():
        teacher = model(**inputs).logits.flip(1).softmax(1)
    divergence = F.kl_div(outputs.logits.log_softmax(1), teacher, reduction="batchmean")
    return torch.stack([0.3 * outputs.loss, divergence / 2]).mean()


def penalize_hidden_state(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss - (1 - outputs.hidden_states[0][:, 0].abs().mean()) * 0.1 + 0.1


def gather_log_probabilities(trainer, model, inputs):
    log_probabilities = model(**inputs).logits.log_softmax(1)
    return -log_probabilities[torch.arange(len(log_probabilities)), inputs["labels"]].mean(0)


@pytest.mark.parametrize("compute", [distill, penalize_hidden_state, gather_log_probabilities])
def test_custom_sums_over_examples_are_weighted(tmp_path, compute):
    trainer, losses = assert_gradients_are_weighted(tmp_path, build_loss_job(compute))
    assert trainer.selective_loader.losses == pytest.approx(losses, rel=1e-4)


def test_a_penalty_on_the_parameters_is_not_weighted(tmp_path):
    penalized = run_weighted(tmp_path, build_loss_job(add_weight_penalty))
    penalty = 0.02 * torch.cat([p.detach().flatten() for p in penalized.model.parameters()])
    expected = [g + penalty for g in run_weighted(tmp_path, SEQUENCE).observer.gradients]
    torch.testing.assert_close(penalized.observer.gradients, expected)


def contrast_examples(trainer, model, inputs):
    logits = model(**inputs).logits
    return F.cross_entropy(logits @ logits.T, torch.arange(len(logits)))


def concatenate_two_passes(trainer, model, inputs):
    return model(**{key: torch.cat([value, value]) for key, value in inputs.items()}).loss


def normalize_by_sum(trainer, model, inputs):
    losses = compute_class_losses(model, inputs)
    return (losses * losses / losses.sum()).sum()


def loop_over_examples(trainer, model, inputs):
    logits = model(**inputs).logits
    losses = torch.zeros(len(logits))
    for index, row in enumerate(logits):
        losses[index] = row.repeat(len(logits)).square().mean()
    return losses.mean()


UNWEIGHTABLE_LOSSES = {
    "loop": loop_over_examples,
    "in-batch-negatives": contrast_examples,
    "concatenated-passes": concatenate_two_passes,
    "nested-sum": normalize_by_sum,
    "square-root": lambda trainer, model, inputs: model(**inputs).loss.sqrt(),
    "in-place-clamp": lambda trainer, model, inputs: model(**inputs).loss.clamp_(max=9),
    "product": lambda trainer, model, inputs: model(**inputs).loss * model(**inputs).loss,
    "maximum": lambda trainer, model, inputs: compute_class_losses(model, inputs).max(),
    "sorted": lambda trainer, model, inputs: compute_class_losses(model, inputs).sort()[0].mean(),
    "transposed": lambda trainer, model, inputs: model(**inputs).logits.T[:2].flatten().mean(),
    "added-norm": lambda trainer, model, inputs: (o := model(**inputs)).loss + o.logits.norm(),
}


@pytest.mark.parametrize("name", UNWEIGHTABLE_LOSSES)
def test_an_unweightable_loss_raises_on_the_first_batch(tmp_path, name):
    trainer = build_trainer(tmp_path, build_loss_job(UNWEIGHTABLE_LOSSES[name]))
    with pytest.raises(ValueError, match="Override compute_example_losses"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert not any(module._forward_hooks for module in trainer.model.modules())
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("name", ["loop", "nested-sum"])
def test_a_batch_of_one_example_is_not_weighted_twice(tmp_path, name):
    with pytest.raises(ValueError, match="Override compute_example_losses"):
        job = build_loss_job(UNWEIGHTABLE_LOSSES[name])
        run_trainer(tmp_path, job, per_device_train_batch_size=1)


def test_a_loss_that_changes_later_is_checked_again(tmp_path):
    def compute(trainer, model, inputs):
        is_late = trainer.state.global_step >= 3
        return contrast_examples(trainer, model, inputs) if is_late else model(**inputs).loss

    trainer = build_trainer(tmp_path, build_loss_job(compute))
    with pytest.raises(ValueError, match="combines the outputs of different examples"):
        trainer.train()
    assert trainer.state.global_step == 3


@pytest.mark.parametrize("job", [CAUSAL, SFT], ids=["trainer", "sft"])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_load_balancing_loss_raises(tmp_path, job, batch_size):
    def build_mixtral():
        options = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
        config = transformers.MixtralConfig(intermediate_size=8, **options, **SIZES)
        return transformers.MixtralForCausalLM(config)

    job = replace(job, build_model=build_mixtral)
    with pytest.raises(ValueError, match=r"compute_example_losses.*mixture of experts"):
        run_trainer(tmp_path, job, per_device_train_batch_size=batch_size)


class SquaredLossTrainer(SelectiveTrainer):
    def compute_example_losses(self, model, inputs):
        return super().compute_example_losses(model, inputs) ** 2


def test_compute_example_losses_defines_training_evaluation_and_the_table(tmp_path):
    job = replace(CAUSAL, trainer_class=SquaredLossTrainer)
    trainer = run_weighted(tmp_path, job, gradient_accumulation_steps=2)
    losses, gradients, _ = compute_single_examples(tmp_path, CAUSAL)
    indices = trainer.observer.indices[-2] + trainer.observer.indices[-1]
    weights = torch.cat(trainer.observer.weights[-2:])
    expected = (weights * 2 * losses[indices]) @ gradients[indices] / 8
    torch.testing.assert_close(trainer.observer.gradients[-1], expected, rtol=1e-3, atol=1e-5)
    assert trainer.selective_loader.losses == pytest.approx((losses**2).numpy(), rel=1e-4)
    prediction = trainer.predict(trainer.eval_dataset)
    assert prediction.metrics["test_loss"] == pytest.approx((losses**2).mean().item(), rel=1e-4)
    assert prediction.predictions.shape == (16, 9, SIZES["vocab_size"])


def test_compute_example_losses_must_return_one_loss_per_example(tmp_path):
    class MeanTrainer(SelectiveTrainer):
        def compute_example_losses(self, model, inputs):
            return model(**inputs).loss

    with pytest.raises(ValueError, match=r"shape \(4,\), one loss per example, but returned \(\)"):
        run_trainer(tmp_path, replace(SEQUENCE, trainer_class=MeanTrainer))


def test_a_custom_training_step_is_weighted_if_it_calls_compute_loss(tmp_path):
    class TwoPassTrainer(SelectiveTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(2):
                (loss := self.compute_loss(model.train(), inputs) / 2).backward()
            return 2 * loss.detach()

    class BypassingTrainer(SelectiveTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    trainer = run_weighted(tmp_path, replace(SEQUENCE, trainer_class=TwoPassTrainer))
    expected = run_weighted(tmp_path, SEQUENCE).observer.gradients
    torch.testing.assert_close(trainer.observer.gradients, expected)
    with pytest.raises(ValueError, match="training_step did not call"):
        run_trainer(tmp_path, replace(SEQUENCE, trainer_class=BypassingTrainer))


def collect_scores(trainer):
    """Train, and return the scores that the rule was given."""
    scores, choose = [], trainer.rule.choose
    trainer.rule.choose = lambda pool, *args: scores.extend(pool) or choose(pool, *args)
    trainer.train()
    return torch.tensor(scores)


@pytest.mark.parametrize(
    "name",
    [
        *("multiple-choice", "extractive-qa", "loss-function", "padding-free", "seq2seq"),
        *("plain-module", "sft-lora", "sft-packing-padding-free", "sft-stream"),
    ],
)
def test_a_pool_rule_scores_each_example_by_its_own_loss(tmp_path, name):
    job, options = JOBS[name], {"size": 16, "learning_rate": 0, "num_train_epochs": 5}
    trainer = build_trainer(tmp_path, job, SelectiveBackprop(1), **options)
    scores = collect_scores(trainer)
    losses, _, _ = compute_single_examples(tmp_path, replace(job, is_stream=False))
    assert len(scores) >= 16
    assert (scores[:, None] - losses).abs().amin(1).max() < 1e-4


def test_scoring_stays_out_of_trls_evaluation_metrics(tmp_path):
    trainer = run_trainer(tmp_path, SFT, SelectiveBackprop(1), learning_rate=0, num_train_epochs=4)
    stock = build_trainer(tmp_path, SFT, is_stock=True)
    assert trainer.selective_loader.stats()["examples_scored"] > 22
    assert trainer.evaluate()["eval_entropy"] == pytest.approx(stock.evaluate()["eval_entropy"])


def test_katharopoulos_scores_a_classifier_by_its_logit_gradient_norm(tmp_path):
    trainer = build_trainer(
        tmp_path, SEQUENCE, Katharopoulos(2), learning_rate=0, num_train_epochs=4
    )
    scores = collect_scores(trainer)
    batch = SEQUENCE.collator(list(trainer.train_dataset))
    expected = logit_gradient_norm(trainer.model(**batch).logits, batch["labels"])
    assert (scores[:, None] - expected).abs().amin(1).max() < 1e-5


@pytest.mark.parametrize("job", [CAUSAL, SFT], ids=["trainer", "sft"])
def test_peak_memory_is_that_of_the_stock_trainer(tmp_path, job):
    def measure_peak_bytes(**options):
        trainer = build_trainer(tmp_path, job, size=16, per_device_train_batch_size=8, **options)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.train()
        events = profile.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return torch.tensor([size for _, size in changes]).cumsum(0).max()

    model_options = {"vocab_size": 30_000, "hidden_size": 4}
    job = replace(job, build_model=lambda: CAUSAL.build_model(**model_options))
    stock_bytes = measure_peak_bytes(is_stock=True)
    assert stock_bytes > 2e6
    assert measure_peak_bytes(rule=FixedWeights(), num_train_epochs=3) < 1.05 * stock_bytes
