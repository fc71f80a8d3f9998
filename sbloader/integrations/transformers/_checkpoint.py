"""The loader's state in a Trainer's checkpoint directory."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from sbloader.torch import SelectiveLoader


def _get_state_path(directory: str, rank: int) -> Path:
    return Path(directory) / (f"selection_{rank}.pt" if rank else "selection.pt")


def save_state(loader: SelectiveLoader[Any], args: TrainingArguments, directory: str) -> None:
    """Write the state. Collective: all ranks must call it."""
    loader.sync()
    # Ranks share a dataset's state, but over a stream each has a rule state of its own.
    if args.should_save or loader.dataset_size is None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        rank = 0 if args.should_save else args.process_index
        torch.save(loader.state_dict(), _get_state_path(directory, rank))


def load_state(loader: SelectiveLoader[Any], args: TrainingArguments, directory: str) -> None:
    paths = (_get_state_path(directory, rank) for rank in (args.process_index, 0))
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise ValueError(
            f"{directory} has no selection.pt: it was saved by another Trainer, or with "
            "save_only_model. Load its weights with from_pretrained and start a new run."
        )
    loader.load_state_dict(torch.load(path))
    if args.ignore_data_skip:
        loader.end_epoch()
