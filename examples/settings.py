"""Everything that defines a training run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    # Data
    dataset: str = "synthetic"
    data: str | None = None
    image_size: int = 32
    shift: int = 1
    flip: bool | None = None
    beton: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    length: int = 32
    tokenizer_version: int = 2  # not an option: a resumed run takes its checkpoint's
    label_noise: float = 0.0
    imbalance: float = 1.0
    max_examples: int | None = None
    validation: bool = False
    # Model
    model: str = "cnn"
    width: int | None = None
    stem_stride: int = 1
    loss: str = "cross-entropy"
    label_smoothing: float = 0.0
    mixup: float = 0.0
    # Selection
    rule: str = "adaptive"
    keep: float = 0.5
    expected_noise: float = 0.0
    beta: float = 2.0
    refresh_every: int = 3
    presample: float = 3.0
    # Cheaper examples
    group_by_length: bool = False
    resolution_scales: tuple[float, ...] = ()
    full_resolution_fraction: float = 0.3
    # Depth
    skip: tuple[str, ...] = ()
    grow: int = 0
    depth_schedule: str | None = None
    depth_share: float = 0.5
    # Optimization
    epochs: float = 12
    batch_size: int = 128
    optimizer: str = "sgd"
    lr: float = 0.2
    lr_schedule: str = "triangle"
    weight_decay: float = 5e-4
    seed: int = 0
    # Machine
    device: str = "auto"
    amp: bool | None = None
    workers: int = 0


TEXT_DEFAULTS: dict[str, Any] = {"optimizer": "adamw", "lr": 4e-3, "weight_decay": 0.1, "epochs": 6}


class InputError(ValueError):
    """An invalid input file or option. The commands print it without a traceback."""
