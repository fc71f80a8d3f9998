"""Hugging Face's trainers. Each round is a new run, timed between its steps in CPU time."""

from functools import partial
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import datasets
import numpy as np
import tokenizers
import transformers
import trl
from torch.utils.data import StackDataset

from sbloader import Prioritized
from sbloader.integrations.transformers import SelectiveTrainerMixin
from tools.step_cost.loops import TimerPairs

_STEP_COUNT, _WARM_UP_STEP_COUNT = 25, 4
_LENGTH = 32
_SIZES: Any = {"vocab_size": 1000, "hidden_size": 32, "intermediate_size": 64}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": _LENGTH}
_ARGUMENTS = {"num_train_epochs": _STEP_COUNT, "save_strategy": "no", "logging_strategy": "no"}
_ARGUMENTS |= {"disable_tqdm": True, "use_cpu": True}


class _TimestampCallback(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.timestamps.append(process_time())
        control.should_training_stop = len(self.timestamps) == _STEP_COUNT


def _pair_timers(stock_class: Any, build_model: Any, build_args: Any, **options: Any) -> TimerPairs:
    def time_steps(trainer_class: Any) -> float:
        callback = _TimestampCallback()
        with TemporaryDirectory() as directory:
            args = build_args(directory, **_ARGUMENTS)
            transformers.set_seed(0)
            trainer = trainer_class(build_model(), args, callbacks=[callback], **options)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return float(np.diff(callback.timestamps[_WARM_UP_STEP_COUNT:]).mean())

    selective_class = type("Selective", (SelectiveTrainerMixin, stock_class), {})
    selective = partial(selective_class, rule=Prioritized(1))
    yield partial(time_steps, stock_class), partial(time_steps, selective)


def build_trainer_timers(size: int) -> TimerPairs:
    rng = np.random.default_rng(0)
    columns: Any = {"input_ids": rng.integers(1, 1000, (size, _LENGTH))}
    columns["attention_mask"] = np.ones((size, _LENGTH), bool)
    columns["labels"] = rng.integers(2, size=size)
    dropout: Any = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**_SIZES, **dropout)
    return _pair_timers(
        transformers.Trainer,
        partial(transformers.BertForSequenceClassification, config),
        partial(transformers.TrainingArguments, per_device_train_batch_size=128),
        train_dataset=StackDataset(**columns),
    )


def build_sft_timers(size: int, width: int = 32) -> TimerPairs:
    tokens = np.random.default_rng(0).integers(1, 1000, (size, _LENGTH))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    options: Any = {"bf16": False, "gradient_checkpointing": False}
    options |= {"activation_checkpointing": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    sizes = _SIZES | {"hidden_size": width, "intermediate_size": 2 * width}
    return _pair_timers(
        trl.SFTTrainer,
        partial(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes)),
        partial(trl.SFTConfig, per_device_train_batch_size=16, **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": tokens}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="[PAD]"
        ),
    )
