"""The training loop that every example and benchmark runs."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from examples.batches import resolve_device
from examples.checkpoints import FORMAT_VERSION, Checkpoint, compute_fingerprint, write_checkpoint
from examples.selection import wrap_loader
from examples.settings import InputError, Settings
from examples.task import Split, Task
from sbloader import DepthScheduler, ResolutionScheduler, logit_gradient_norm

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": lambda outputs, labels: F.cross_entropy(outputs, labels, reduction="none"),
    "squared": lambda outputs, labels: (
        (outputs - F.one_hot(labels, outputs.shape[1])).square().sum(1)
    ),
    "absolute": lambda outputs, labels: (
        (outputs - F.one_hot(labels, outputs.shape[1])).abs().sum(1)
    ),
}
# The fraction of the peak learning rate, as a function of the run's progress from 0 to 1.
LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "triangle": lambda progress: min(progress / 0.2, (1 - progress) / 0.8),
    "steps": lambda progress: (
        min(progress / 0.02, 1) * 0.2 ** sum(progress > milestone for milestone in (0.3, 0.6, 0.8))
    ),
}


def build_optimizer(model: torch.nn.Module, settings: Settings) -> torch.optim.Optimizer:
    options: Any = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), **options)
    # Not fused: fused SGD cannot start momentum for blocks that are first trained mid-run.
    options |= {"fused": None, "foreach": True}
    return torch.optim.SGD(model.parameters(), momentum=0.9, nesterov=True, **options)


def build_depth_schedulers(model: torch.nn.Module, settings: Settings) -> list[DepthScheduler]:
    options: Any = {"epochs": math.ceil(settings.epochs), "share": settings.depth_share}
    if settings.grow and (settings.skip or settings.depth_schedule == "gradual"):
        raise InputError("--grow adds blocks; it excludes --skip and --depth-schedule gradual.")
    if settings.depth_schedule == "gradual":  # the blocks join one by one, in the given order
        shares = np.linspace(0, options.pop("share"), len(settings.skip) + 1)[1:]
        return [
            DepthScheduler(model, block, share=share, **options)
            for block, share in zip(settings.skip, shares, strict=True)
        ]
    if settings.depth_schedule:
        options["schedule"] = settings.depth_schedule
    if settings.grow:
        options |= {"input": "stem", "block": "layer1.0", "copies": settings.grow}
        return [DepthScheduler.grow(model, **options)]
    return [DepthScheduler(model, settings.skip, **options)] if settings.skip else []


def build_resolution_scheduler(settings: Settings) -> ResolutionScheduler | None:
    if not settings.resolution_scales:
        return None
    return ResolutionScheduler(
        epochs=math.ceil(settings.epochs),
        scales=settings.resolution_scales,
        full_fraction=settings.full_resolution_fraction,
    )


class TrainingRun:
    """One model's training. `loader` replaces the one that `settings.rule` names."""

    def __init__(self, task: Task, settings: Settings, loader: Any = None) -> None:
        if settings.label_smoothing and settings.loss != "cross-entropy":
            raise InputError("--label-smoothing applies only to --loss cross-entropy.")
        self.task, self.settings = task, settings
        self.device = resolve_device(settings)
        on_gpu = self.device.type == "cuda"
        # On a CPU, mixed precision is faster only for convolutions, with bfloat16 instructions.
        is_amp_faster = on_gpu or (
            settings.dataset != "text" and torch.cpu._is_avx512_bf16_supported()
        )
        self.amp = is_amp_faster if settings.amp is None else settings.amp
        # bfloat16 needs no loss scaling, whose overflow check waits for the GPU in every step.
        needs_scaling = on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.amp_dtype = torch.float16 if needs_scaling else torch.bfloat16
        self.scaler = torch.amp.GradScaler(enabled=self.amp and needs_scaling)
        self.resolution = build_resolution_scheduler(settings)
        self.depth_schedulers = build_depth_schedulers(task.model, settings)
        self.model = (self.depth_schedulers[0] if settings.grow else task).model.to(self.device)
        self.optimizer = build_optimizer(self.model, settings)
        self.loader = loader or wrap_loader(task, settings, self.model, self._compute_scores)
        self.epoch = 0
        self.seconds = 0.0

    def _forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.amp_dtype, enabled=self.amp):
            return self.model(inputs.to(self.device, non_blocking=True)).float()

    def _prepare_batch(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        if self.resolution:
            inputs = self.resolution.resize_images(inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return inputs, labels

    def _compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if smoothing := self.settings.label_smoothing:
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return LOSSES[self.settings.loss](logits, labels)

    def _record_loss(self, indices: Any, batch: Any) -> Tensor:
        inputs, labels = self._prepare_batch(batch)
        if not (alpha := self.settings.mixup):
            return self.loader.record(indices, self._compute_losses(self._forward(inputs), labels))
        # As in the manual's recipe. Each example's partner is the one before it.
        fraction = torch.distributions.Beta(alpha, alpha).sample().item()
        logits = self._forward(inputs.roll(1, 0).float().lerp(inputs.float(), fraction))
        own = fraction * self._compute_losses(logits, labels)
        other = (1 - fraction) * self._compute_losses(logits, labels.roll(1))
        self.loader.record(indices, (own + other.roll(-1)).detach())
        weights = self.loader.weights(indices, like=logits)
        return ((own + other) * weights * weights.roll(1)).mean()

    def _compute_scores(self, model: torch.nn.Module, batch: Any) -> Tensor:
        by_gradient = (self.settings.rule, self.settings.loss) == ("katharopoulos", "cross-entropy")
        score = logit_gradient_norm if by_gradient else self._compute_losses
        inputs, labels = self._prepare_batch(batch)
        return score(self._forward(inputs), labels)

    @property
    def is_finished(self) -> bool:
        return self.epoch >= self.settings.epochs

    def train_epoch(self, progress_bar: bool = False) -> None:
        """Train one epoch. `seconds` includes planning, loading, scoring and training."""
        settings, loader, optimizer = self.settings, self.loader, self.optimizer
        start = perf_counter()
        self.model.train()
        for scheduler in self.depth_schedulers:
            scheduler.set_epoch(self.epoch)
        if self.resolution:
            self.resolution.set_epoch(self.epoch)
        step_count = len(loader)
        batches = (
            tqdm(loader, f"epoch {self.epoch + 1}", step_count, leave=False)
            if progress_bar
            else loader
        )
        for step, (indices, batch) in enumerate(batches):
            progress = (self.epoch + (step + 0.5) / step_count) / settings.epochs
            if progress > 1:
                break
            optimizer.param_groups[0]["lr"] = settings.lr * LR_SCHEDULES[settings.lr_schedule](
                progress
            )
            self.train_step(indices, batch)
        self.synchronize_device()
        self.epoch += 1
        self.seconds += perf_counter() - start

    def train_step(self, indices: Any, batch: Any) -> None:
        loss = self._record_loss(indices, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def synchronize_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def train(self) -> dict[str, Any]:
        while not self.is_finished:
            self.train_epoch()
        return self.compute_result()

    @torch.no_grad()
    def compute_logits(self, split: Split) -> Tensor:
        self.model.eval()
        starts = range(0, len(split.labels), 250)
        batches = (self.task.encode(split.inputs[start : start + 250]) for start in starts)
        return torch.cat([self._forward(batch) for batch in batches]).cpu()

    def evaluate(self, split: Split) -> dict[str, float]:
        """Return the error rates in percent, the mean of the loss function, and the rarest
        training class's mean predicted probability over its true frequency."""
        outputs, labels = self.compute_logits(split), torch.tensor(split.labels)
        is_misclassified = (outputs.argmax(1) != labels).numpy()
        class_errors = [
            is_misclassified[split.labels == label].mean() for label in np.unique(split.labels)
        ]
        rarest = int(np.bincount(self.task.data.train.labels).argmin())
        rare_probability = float(outputs.softmax(1)[:, rarest].mean())
        return {
            "rare_class_rate": rare_probability / max(float(np.mean(split.labels == rarest)), 1e-9),
            "error": 100 * float(is_misclassified.mean()),
            "worst_class_error": 100 * float(max(class_errors)),
            "test_loss": float(LOSSES[self.settings.loss](outputs, labels).mean()),
        }

    def compute_result(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "epoch": self.epoch,
            "seconds": self.seconds,
            **self.evaluate(self.task.data.test),
            "stats": self.loader.stats(),
        }

    @cached_property
    def _data_fingerprint(self) -> str:
        return compute_fingerprint(self.task.data.train, self.settings)

    def _get_stateful_components(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "optimizer", "scaler", "loader")}

    def save_checkpoint(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self._get_stateful_components().items()}
        state["settings"] = asdict(self.settings)
        state["clock"] = [self.epoch, self.seconds]
        state["random"] = torch.get_rng_state()
        state["data_fingerprint"] = self._data_fingerprint
        write_checkpoint(state, path)

    def load_checkpoint(self, state: Checkpoint) -> None:
        hint = "Restore the original data, or pass another --checkpoint."
        if state.get("data_fingerprint", self._data_fingerprint) != self._data_fingerprint:
            raise InputError(
                "The training examples were edited, added, removed or reordered after the "
                f"checkpoint was saved. {hint}"
            )
        try:
            for name, part in self._get_stateful_components().items():
                if state[name]:
                    part.load_state_dict(state[name])
        except RuntimeError as error:  # without a fingerprint, changed data shows only in shapes
            raise InputError(f"The checkpoint does not fit the data: {error} {hint}") from error
        self.epoch, self.seconds = state["clock"]
        torch.set_rng_state(state["random"])
