"""Wraps a task's loader in the rule that the settings name."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

import sbloader
from examples.settings import Settings
from examples.task import Task

RULES: dict[str, Callable[[Settings], sbloader.Rule | None]] = {
    "plain": lambda settings: None,
    "adaptive": lambda settings: sbloader.Adaptive(),
    "prioritized": lambda settings: sbloader.Prioritized(
        settings.keep, noise=settings.expected_noise
    ),
    "uniform": lambda settings: sbloader.Uniform(settings.keep),
    "sb": lambda settings: sbloader.SelectiveBackprop(settings.beta),
    "stale-sb": lambda settings: sbloader.StaleSB(settings.beta, settings.refresh_every),
    "katharopoulos": lambda settings: sbloader.Katharopoulos(settings.presample),
}


class BaselineLoader:
    """Gives an unwrapped loader the interface of SelectiveLoader, without selection."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((None, batch) for batch in self.loader)

    def record(self, indices: Any, losses: Tensor) -> Tensor:
        return losses.mean()

    def weights(self, indices: Any, like: Tensor) -> Tensor:
        return like.new_ones(len(like))

    def stats(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """No-op: the shuffle order depends only on torch's global generator."""


def wrap_loader(task: Task, settings: Settings, model: Any, score: Callable[..., Tensor]) -> Any:
    rule, lengths = (
        RULES[settings.rule](settings),
        task.lengths if settings.group_by_length else None,
    )
    if rule is None and lengths is None:
        return BaselineLoader(task.loader)
    rule = rule or sbloader.Uniform(keep=1)
    return sbloader.SelectiveLoader(
        task.loader, rule, model=model, score=score, seed=settings.seed, lengths=lengths
    )
