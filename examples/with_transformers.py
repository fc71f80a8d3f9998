"""Fine-tune a text classifier with the Hugging Face Trainer.

pip install "sbloader[transformers]" click datasets
python with_transformers.py --data sst2/
"""

import csv
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import transformers
from datasets import Dataset

from sbloader import Adaptive, Prioritized
from sbloader.integrations.transformers import SelectiveTrainer

RULES = {"adaptive": Adaptive(), "prioritized": Prioritized(keep=0.5)}


def read_sentences(path: Path, tokenizer: Any) -> Dataset:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokens = tokenizer([row["sentence"] for row in rows], truncation=True)
    return Dataset.from_dict({**tokens, "label": [int(row["label"]) for row in rows]})


@click.command()
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="A directory with train.tsv and dev.tsv, with the columns sentence and label (0, 1, ...).",
)
@click.option("--model", "model_name", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--rule", type=click.Choice([*RULES, "stock"]), default="adaptive")
@click.option("--epochs", default=4)
@click.option("--learning-rate", default=1e-4)
@click.option("--limit", type=click.IntRange(1), help="Train on this many examples at most.")
@click.option("--group-by-length", is_flag=True, help="Batch sentences of similar length.")
def main(
    data: Path,
    model_name: str,
    rule: str,
    epochs: int,
    learning_rate: float,
    limit: int | None,
    group_by_length: bool,
) -> None:
    """Fine-tune a text classifier, with selection or with the stock Trainer."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    train, validation = (read_sentences(data / f"{n}.tsv", tokenizer) for n in ("train", "dev"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name, num_labels=max(train["label"]) + 1
    )
    train = train.shuffle(seed=0).take(min(limit or len(train), len(train)))

    with TemporaryDirectory() as output_directory:
        args = transformers.TrainingArguments(
            output_directory,
            per_device_train_batch_size=64,
            num_train_epochs=epochs,
            learning_rate=learning_rate,
            warmup_steps=0.1,
            train_sampling_strategy="group_by_length" if group_by_length else "random",
            logging_strategy="epoch",
            save_strategy="no",
        )
        options: dict[str, Any] = {"train_dataset": train, "processing_class": tokenizer}
        if rule == "stock":
            trainer = transformers.Trainer(model, args, **options)
        else:
            trainer = SelectiveTrainer(model, args, **options, rule=RULES[rule])

        wall_start, cpu_start = time.perf_counter(), time.process_time()
        trainer.train()
        wall_time, cpu_time = time.perf_counter() - wall_start, time.process_time() - cpu_start
        logits, labels, _ = trainer.predict(validation)

    accuracy = np.mean(np.argmax(logits, axis=1) == labels)
    click.echo(f"accuracy {accuracy:.4f}, wall time {wall_time:.1f} s, CPU time {cpu_time:.1f} s")


if __name__ == "__main__":
    main()
