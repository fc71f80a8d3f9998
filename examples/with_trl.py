"""Fine-tune a language model on questions and answers with TRL's SFTTrainer and LoRA.

pip install "sbloader[transformers]" click peft trl
python with_trl.py --data gsm8k/
"""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from sbloader import Adaptive, Prioritized
from sbloader.integrations.transformers import SelectiveTrainerMixin

RULES = {"adaptive": Adaptive(min_batch_size=2), "prioritized": Prioritized(keep=0.5)}


class SelectiveSFTTrainer(SelectiveTrainerMixin, SFTTrainer):
    """SFTTrainer with selection. It takes `rule=` in addition."""


def read_problems(path: Path, limit: int | None) -> Dataset:
    """Return prompts and completions, for which SFTTrainer's loss covers the completion only."""
    rows = map(json.loads, path.read_text(encoding="utf-8").strip().split("\n")[:limit])
    return Dataset.from_list(
        [
            {"prompt": row["question"] + "\nAnswer:", "completion": " " + row["answer"]}
            for row in rows
        ]
    )


@click.command()
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="A directory with train.jsonl and test.jsonl, whose fields are question and answer.",
)
@click.option("--model", "model_name", default="distilbert/distilgpt2")
@click.option("--rule", type=click.Choice([*RULES, "stock"]), default="adaptive")
@click.option("--epochs", default=4)
@click.option("--learning-rate", default=1e-3)
@click.option("--limit", type=click.IntRange(1), help="Read this many problems of each file.")
def main(
    data: Path, model_name: str, rule: str, epochs: int, learning_rate: float, limit: int | None
) -> None:
    """Fine-tune a language model, with selection or with the stock SFTTrainer."""
    with TemporaryDirectory() as output_directory:
        args = SFTConfig(
            output_directory,
            per_device_train_batch_size=4,
            num_train_epochs=epochs,
            learning_rate=learning_rate,
            bf16=torch.cuda.is_available(),
            activation_checkpointing=False,
            gradient_checkpointing=False,
            logging_strategy="epoch",
            save_strategy="no",
        )
        options: dict[str, Any] = {
            "train_dataset": read_problems(data / "train.jsonl", limit),
            "eval_dataset": read_problems(data / "test.jsonl", limit),
            "peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        }
        if rule == "stock":
            trainer = SFTTrainer(model_name, args, **options)
        else:
            trainer = SelectiveSFTTrainer(model_name, args, **options, rule=RULES[rule])

        wall_start, cpu_start = time.perf_counter(), time.process_time()
        trainer.train()
        wall_time, cpu_time = time.perf_counter() - wall_start, time.process_time() - cpu_start
        metrics = trainer.evaluate()

    loss, accuracy = metrics["eval_loss"], metrics["eval_mean_token_accuracy"]
    click.echo(
        f"loss {loss:.4f}, token accuracy {accuracy:.4f}, "
        f"wall time {wall_time:.1f} s, CPU time {cpu_time:.1f} s"
    )


if __name__ == "__main__":
    main()
