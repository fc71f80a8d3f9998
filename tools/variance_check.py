"""python -m tools.variance_check --text data/gsm8k/train.jsonl"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

from examples import cli
from examples.settings import Settings
from examples.tasks import build_task
from examples.training import LOSSES, LR_SCHEDULES, build_optimizer
from sbloader import SelectiveSampler
from tools.markdown import format_table

_SAMPLED_EXAMPLE_COUNT = 5000  # in each checked epoch
_CONTEXT_LENGTH = 48
_CHECKED_EPOCHS = (1, 4, 7)


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    dataset: Any
    settings: Settings
    loss: Callable[[Tensor, Tensor], Tensor] = LOSSES["cross-entropy"]


class ByteLanguageModel(nn.Module):
    """Two causal convolutions over byte embeddings."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Conv1d(width, 256, 1)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 4) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).transpose(1, 2)
        for layer in self.layers:
            x = x + F.gelu(layer(F.pad(x, (3, 0))))
        return self.head(x)


class ByteWindows:
    def __init__(self, path: Path) -> None:
        data = np.fromfile(path, np.uint8, count=12_800 * _CONTEXT_LENGTH).astype(np.int64)
        self.windows = torch.from_numpy(data).unfold(0, _CONTEXT_LENGTH, _CONTEXT_LENGTH)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitems__(self, indices: Any) -> tuple[Tensor, Tensor]:
        return self.windows[indices, :-1], self.windows[indices, 1:]


def compute_squared_norms(problem: Problem, inputs: Tensor, targets: Tensor) -> np.ndarray:
    """Return each example's squared gradient norm, with this batch's BatchNorm statistics."""
    model = problem.model
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1
    with torch.no_grad():
        model(inputs)

    def compute_loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return problem.loss(functional_call(model, parameters, x[None]), y[None])[0]

    model.eval()
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    gradients = vmap(grad(compute_loss), (None, 0, 0))(parameters, inputs, targets)
    model.train()
    return torch.stack([g.flatten(1).square().sum(1) for g in gradients.values()]).sum(0).numpy()


def compare_ratios(problem: Problem) -> Iterator[tuple[int, float, float]]:
    """Train with the default rule, and yield epochs with their estimated and true ratios."""
    settings, epoch_count = problem.settings, _CHECKED_EPOCHS[-1] + 1
    sampler = SelectiveSampler(len(problem.dataset), settings.batch_size)
    optimizer = build_optimizer(problem.model, settings)
    for epoch in range(epoch_count):
        scores = np.nan_to_num(sampler.get_table().compute_scores())
        importance_weights = sampler.rule.choose(scores, 1, None).weights
        assert importance_weights is not None
        moments = np.zeros(2)
        for step, indices in enumerate(sampler):
            inputs, targets = problem.dataset.__getitems__(indices)
            interval = max(
                len(sampler) * sampler.stats()["batch_size"] // _SAMPLED_EXAMPLE_COUNT, 1
            )
            if epoch in _CHECKED_EPOCHS and step % interval == 0:
                terms = sampler.weights(indices) * compute_squared_norms(problem, inputs, targets)
                moments += terms.sum(), (terms * importance_weights[indices]).sum()
            progress = (epoch + (step + 0.5) / len(sampler)) / epoch_count
            optimizer.param_groups[0]["lr"] = settings.lr * LR_SCHEDULES["triangle"](progress)
            optimizer.zero_grad()
            sampler.record(indices, problem.loss(problem.model(inputs), targets)).backward()
            optimizer.step()
        if epoch in _CHECKED_EPOCHS:
            yield epoch, sampler.stats()["variance_reduction"], moments[0] / moments[1]


def build_problems(settings: Settings, text: Path) -> Iterator[tuple[str, Problem]]:
    def build_image_problem(settings: Settings, **options: Any) -> Problem:
        task = build_task(settings)
        return Problem(task.model, task.loader.dataset, settings, **options)

    def compute_sequence_losses(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none").mean(1)

    mlp = replace(settings, model="mlp", width=64, optimizer="adamw", lr=3e-3)
    smoothed = partial(F.cross_entropy, reduction="none", label_smoothing=0.1)
    yield "CNN", build_image_problem(replace(settings, model="cnn-small", width=8, lr=0.1))
    yield "MLP", build_image_problem(mlp)
    yield "MLP, label smoothing", build_image_problem(mlp, loss=smoothed)
    model, windows = ByteLanguageModel(), ByteWindows(text)
    yield "language model", Problem(model, windows, replace(mlp, lr=0.01), compute_sequence_losses)


@click.command()
@cli.source_options
@cli.setting_option("--batch-size", click.IntRange(2))
@click.option("--text", type=click.Path(exists=True, path_type=Path), required=True)
def main(text: Path, **options: Any) -> None:
    """Compare stats()["variance_reduction"] with the ratio from per-example gradients."""
    torch.set_num_threads(1)
    rows = [
        [name, str(epoch + 1), f"{estimate:.2f}", f"{truth:.2f}", f"{estimate / truth - 1:+.0%}"]
        for name, problem in build_problems(cli.build_image_settings(device="cpu", **options), text)
        for epoch, estimate, truth in compare_ratios(problem)
    ]
    click.echo(format_table(["model", "epoch", "estimate", "from gradients", "difference"], rows))


if __name__ == "__main__":
    main()
