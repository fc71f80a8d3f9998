"""The trainers' checkpoint files, and the check that a checkpoint belongs to a run."""

import os
import pickle
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

from examples.settings import InputError, Settings
from examples.task import Split

FORMAT_VERSION = 1  # of checkpoints and result lines
_MACHINE_SETTINGS = ("device", "workers", "amp")  # may change when a run resumes

Checkpoint = dict[str, Any]


def write_checkpoint(state: Checkpoint, path: Path) -> None:
    """Replace `path` atomically, so that an interrupted save keeps the previous checkpoint."""
    temporary_path = path.with_name(path.name + ".partial")
    with temporary_path.open("wb") as file:
        torch.save(state | {"version": FORMAT_VERSION}, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def read_checkpoint(path: Path) -> Checkpoint:
    hint = "Delete it to restart training, or pass another --checkpoint."
    try:
        state = torch.load(path, map_location="cpu")
    except (EOFError, LookupError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(
            f"Cannot read {path} ({path.stat().st_size} bytes, {type(error).__name__}): it is "
            f"empty, truncated or not a checkpoint. {hint}"
        ) from error
    if not isinstance(state, dict) or state.get("version") != FORMAT_VERSION:
        raise InputError(f"{path} is not a checkpoint of this trainer. {hint}")
    return state


def restore_settings(settings: Settings, state: Checkpoint) -> Settings:
    """Return the settings to resume `state` with. Raise if an option differs from the saved one."""
    settings = replace(settings, tokenizer_version=state["settings"].get("tokenizer_version", 1))
    for name, saved in state["settings"].items():
        current = getattr(settings, name)
        if saved != current and name not in _MACHINE_SETTINGS:
            raise InputError(
                f"The checkpoint was saved with {name} {saved!r}, not {current!r}. Use the same "
                "options, or another --checkpoint."
            )
    return settings


def compute_fingerprint(split: Split, settings: Settings) -> str:
    """Return a hash of the examples in order: the loader's state refers to them by index."""
    digest = sha256(split.labels.astype("<i8"))
    if settings.dataset == "text":
        digest.update("\0".join(split.inputs).encode())
    elif not settings.dataset.startswith("synthetic"):  # whose pixels depend on the CPU's rounding
        digest.update(np.ascontiguousarray(split.inputs))
    return digest.hexdigest()
