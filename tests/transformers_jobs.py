"""Tiny training jobs for the stock Trainer classes, and for the same classes with selection."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import datasets
import huggingface_hub
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl
from torch.nn import functional as F
from transformers import Seq2SeqTrainer, Trainer

from sbloader import Choice, Rule
from sbloader.integrations.transformers import SelectiveTrainerMixin

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()

WORDS = ["[PAD]", "[EOS]", *(f"w{number}" for number in range(2, 60))]
CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5])
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3, "eos_token_id": 1, "bos_token_id": 1}


def build_tokenizer():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[PAD]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", eos_token="[EOS]"
    )


TOKENIZER = build_tokenizer()


def build_bert(head, **options):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(intermediate_size=8, **dropout, **SIZES, **options)
    return getattr(transformers, f"BertFor{head}")(config)


def build_llama(model_class=transformers.LlamaForCausalLM, **options):
    return model_class(transformers.LlamaConfig(intermediate_size=8, **SIZES | options))


def build_gpt2():
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**dropout, **SIZES))


def build_t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=len(WORDS), dropout_rate=0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def build_lora():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(build_llama(), config)


def build_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(build_llama(), config)


class PenalizedForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **kwargs):
        output = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if self.training:
            output["loss"] = output.loss + output.logits.square().mean()
        return output


class PlainClassifier(torch.nn.Module):
    """No transformers model inside, and a tuple as the output."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(len(WORDS), 8), torch.nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head((self.embedding(input_ids) * attention_mask[..., None]).sum(1))
        return F.cross_entropy(logits, labels), logits


class ClassWeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        _, outputs = super().compute_loss(model, inputs, return_outputs=True)
        loss = F.cross_entropy(outputs.logits, inputs["labels"], weight=CLASS_WEIGHTS)
        return (loss, outputs) if return_outputs else loss


def compute_focal_loss(outputs, labels, num_items_in_batch):
    """Selects the labelled positions with a mask, so its rows are not blocks of equal size."""
    is_labelled = labels[:, 1:] != -100
    logits, targets = outputs.logits[:, :-1][is_labelled], labels[:, 1:][is_labelled]
    losses = F.cross_entropy(logits, targets, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / num_items_in_batch


def generate_tokens(index):
    """Sequences of 3 to 9 tokens. The first token is `index + 2`."""
    return [index + 2] + [index * k % 57 + 2 for k in range(2, index % 7 + 4)]


def label_with(get_labels):
    return lambda tokens: {"input_ids": tokens, "labels": get_labels(tokens)}


def split_prompt(tokens):
    words = [WORDS[token] for token in tokens]
    return {"prompt": " ".join(words[:2]) + " ", "completion": " ".join(words[2:]) + " "}


def count_predicted_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def count_tokens(batch):
    return (batch["labels"] != -100).sum()


@dataclass(frozen=True)
class Job:
    build_model: Callable
    build_example: Callable
    collator: Callable | None = field(default_factory=lambda: PAD_INPUTS)
    get_divisor: Callable = lambda batch: 1
    """What a batch of one example adds to the divisor of the loss."""
    trainer_class: type = Trainer
    arguments: dict = field(default_factory=dict)
    loss_function: Callable | None = None
    is_stream: bool = False


PAD_INPUTS = transformers.DataCollatorWithPadding(TOKENIZER)
PAD_LABELS = transformers.DataCollatorForSeq2Seq(TOKENIZER)
build_classifier = partial(build_bert, "SequenceClassification", num_labels=3)
SEQUENCE = Job(build_classifier, label_with(lambda tokens: tokens[0] % 3))
CAUSAL = Job(build_llama, label_with(list), PAD_LABELS, count_predicted_tokens)
SFT = Job(build_llama, split_prompt, None, count_predicted_tokens, trl.SFTTrainer)
JOBS = {
    "sequence": SEQUENCE,
    "regression": Job(
        partial(build_classifier, num_labels=1), label_with(lambda tokens: tokens[0] / 9)
    ),
    "multi-label": Job(build_classifier, label_with(lambda tokens: [t % 2.0 for t in tokens[:3]])),
    "class-weights": replace(
        SEQUENCE,
        trainer_class=ClassWeightedTrainer,
        get_divisor=lambda batch: CLASS_WEIGHTS[batch["labels"]].sum(),
    ),
    "plain-module": replace(SEQUENCE, build_model=PlainClassifier),
    "token": Job(
        partial(build_bert, "TokenClassification", num_labels=3),
        label_with(lambda tokens: [token % 3 for token in tokens]),
        PAD_LABELS,
        count_tokens,
    ),
    "extractive-qa": Job(
        partial(build_bert, "QuestionAnswering"),
        lambda tokens: (
            {"input_ids": tokens[:3], "start_positions": tokens[0] % 2}
            | {"end_positions": 1 + tokens[1] % 2}
        ),
    ),
    "multiple-choice": Job(
        partial(build_bert, "MultipleChoice"),
        lambda tokens: {"input_ids": [tokens, tokens[::-1]], "labels": tokens[0] % 2},
        transformers.DataCollatorForMultipleChoice(TOKENIZER),
    ),
    "gpt2": replace(CAUSAL, build_model=build_gpt2, get_divisor=count_tokens),
    "llama": CAUSAL,
    "label-smoothing": replace(CAUSAL, arguments={"label_smoothing_factor": 0.1}),
    "loss-function": replace(CAUSAL, loss_function=compute_focal_loss),
    "training-only-term": Job(
        partial(build_llama, PenalizedForCausalLM), lambda t: label_with(list)(t[:3]), PAD_LABELS
    ),
    "prompt-tuning": replace(CAUSAL, build_model=build_prompt_tuning),
    "padding-free": replace(CAUSAL, collator=transformers.DataCollatorWithFlattening()),
    "seq2seq": Job(
        build_t5, label_with(lambda t: t[:0:-1]), PAD_LABELS, count_tokens, Seq2SeqTrainer
    ),
    "stream": replace(CAUSAL, is_stream=True),
    "sft": SFT,
    "sft-lora": replace(SFT, build_model=build_lora, arguments={"activation_checkpointing": True}),
    "sft-prompt-tuning": replace(SFT, build_model=build_prompt_tuning),
    "sft-packing": replace(SFT, arguments={"packing": True, "max_length": 12}),
    "sft-padding-free": replace(SFT, arguments={"padding_free": True, "max_length": None}),
    "sft-packing-padding-free": replace(
        SFT, arguments={"packing": True, "max_length": 12, "padding_free": True}
    ),
    "sft-loss-function": replace(SFT, loss_function=compute_focal_loss),
    "sft-stream": replace(SFT, is_stream=True),
}


class FixedWeights(Rule):
    """From the third epoch on, a random half of the examples, with weights from 0.25 to 2."""

    def choose(self, scores, keep, state):
        return Choice(np.ones_like(scores), 2.0 ** (np.arange(len(scores)) % 4 - 2))


class Observer(transformers.TrainerCallback):
    """Collects each optimizer step's gradient, and each recorded batch's indices and weights."""

    def __init__(self):
        self.gradients, self.indices, self.weights = [], [], []

    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        if loader := getattr(train_dataloader, "loader", None):
            loader.record = partial(self.observe_record, loader)

    def observe_record(self, loader, indices, losses):
        self.indices.append(indices.tolist())
        self.weights.append(loader.weights(indices))
        return type(loader).record(loader, indices, losses)

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append(get_gradient(model))


def get_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def add_selection(trainer_class):
    if issubclass(trainer_class, SelectiveTrainerMixin):
        return trainer_class
    return type(f"Selective{trainer_class.__name__}", (SelectiveTrainerMixin, trainer_class), {})


def build_trainer(directory, job, rule=None, is_stock=False, size=22, dataset=None, **options):
    """Return a trainer with an `observer`. The default batch size does not divide `size`."""
    if dataset is None:
        examples = [job.build_example(generate_tokens(index)) for index in range(size)]
        dataset = datasets.Dataset.from_list(examples)
        dataset = dataset.to_iterable_dataset(2) if job.is_stream else dataset
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 1}
    defaults |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    defaults |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0}
    defaults |= {"activation_checkpointing": False, "max_steps": 6 if job.is_stream else -1}
    arguments_class = transformers.TrainingArguments
    if issubclass(job.trainer_class, trl.SFTTrainer):
        arguments_class = partial(trl.SFTConfig, gradient_checkpointing=False)
    elif issubclass(job.trainer_class, Seq2SeqTrainer):
        arguments_class = transformers.Seq2SeqTrainingArguments
    trainer_class = job.trainer_class
    if not is_stock:
        trainer_class = partial(add_selection(trainer_class), rule=rule)
    torch.manual_seed(0)
    trainer = trainer_class(
        model=job.build_model(),
        args=arguments_class(str(directory), **defaults | job.arguments | options),
        data_collator=job.collator,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=TOKENIZER,
        compute_loss_func=job.loss_function,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.observer = Observer()
    trainer.add_callback(trainer.observer)
    return trainer


def run_trainer(*args, checkpoint=None, **kwargs):
    trainer = build_trainer(*args, **kwargs)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def run_weighted(directory, job, **options):
    """Run two epochs with weights of 1 and two with others, without changing the model."""
    options = {"size": 16, "learning_rate": 0, "num_train_epochs": 4} | options
    trainer = run_trainer(directory, job, FixedWeights(), **options)
    assert torch.cat(trainer.observer.weights).std() > 0.2
    return trainer


def watch_examples(trainer):
    """Return a list that receives each training batch's examples, read from their first tokens."""
    batches = []

    def watch(module, args, kwargs):
        if module.training:
            batches.append((kwargs["input_ids"][:, 0] - 2).tolist())

    trainer.model.register_forward_pre_hook(watch, with_kwargs=True)
    return batches


def get_logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_matches_stock(directory, job, rule=None, **options):
    """Compare the losses, gradients, optimizer steps and resume of two sequential epochs."""
    options = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2} | options
    stock = run_trainer(directory, job, is_stock=True, **options)
    selective = run_trainer(directory, job, rule, save_strategy="steps", save_steps=2, **options)
    selective.accelerator.wait_for_everyone()
    resumed = run_trainer(directory, job, rule, checkpoint=directory / "checkpoint-2", **options)
    assert stock.state.global_step == selective.state.global_step == resumed.state.global_step > 2
    assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)
    assert_close(selective.observer.gradients, stock.observer.gradients)
    assert_close(resumed.observer.gradients, stock.observer.gradients[2:])
    for trainer in (selective, resumed):
        for key in ("loss", "learning_rate", "mean_token_accuracy"):
            assert_close(get_logged(trainer, key), get_logged(stock, key))
        assert_close(trainer.model.state_dict(), stock.model.state_dict())


def compute_single_examples(directory, job, size=16):
    """Return the loss, gradient and divisor of each example alone, under the stock trainer."""
    stock = build_trainer(directory, job, is_stock=True, size=size)
    dataloader, results = stock.get_train_dataloader(), []
    for example in dataloader.dataset:
        batch = dataloader.collate_fn([example])
        divisor = torch.as_tensor(job.get_divisor(batch)).float()
        stock.model.train().zero_grad()
        _, item_count = stock.get_batch_samples(iter([batch]), 1, stock.args.device)
        loss = stock.compute_loss(stock.model, dict(batch), num_items_in_batch=item_count)
        loss.backward()
        results.append((loss.detach(), get_gradient(stock.model), divisor))
    return [torch.stack(column) for column in zip(*results, strict=True)]
