"""Peer methods that the library does not ship, implemented from their definitions."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from examples.selection import BaselineLoader
from examples.settings import Settings
from sbloader import Choice, Prioritized, Rule, SelectiveLoader


class InfoBatch(BaselineLoader):
    """InfoBatch (Qin et al., arXiv 2303.04947). Its epochs vary in length, so it is not a Rule.

    Each epoch drops at random half of the examples whose last loss is below the mean, and
    weights the other half by 2. The last eighth of the epochs, rounded up, use all the data.
    """

    def __init__(self, loader: Any, epochs: float, seed: int) -> None:
        super().__init__(loader)
        self.epochs, self.epoch = epochs, 0
        self.rng = np.random.default_rng(seed)
        self.losses = np.ones(len(loader.dataset), np.float32)
        self.pending: list[tuple[NDArray[np.int64], Tensor]] = []
        self._plan_epoch()

    def _plan_epoch(self) -> None:
        for indices, losses in self.pending:
            self.losses[indices] = losses.numpy(force=True)
        self.pending = []
        is_easy = (self.losses < self.losses.mean()) & (self.epoch < int(self.epochs * 7 / 8))
        self.epoch_weights = np.where(is_easy, np.float32(2), np.float32(1))
        dropped = self.rng.permutation(np.flatnonzero(is_easy))[: is_easy.sum() // 2]
        order = self.rng.permutation(np.delete(np.arange(len(is_easy)), dropped))
        size = self.loader.batch_size
        self.batches = order[: len(order) // size * size].reshape(-1, size)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for indices in self.batches:
            yield indices, self.loader.collate_fn(self.loader.dataset.__getitems__(indices))
        self.epoch += 1
        self._plan_epoch()

    def record(self, indices: Any, losses: Tensor) -> Tensor:
        self.pending.append((indices, losses.detach()))
        return (losses * self.weights(indices, like=losses)).mean()

    def weights(self, indices: Any, like: Tensor) -> Tensor:
        weights = torch.from_numpy(self.epoch_weights[indices])
        weights = weights.pin_memory() if like.is_cuda else weights
        return weights.to(like.device, non_blocking=True)


class OrderDP(Rule):
    """Samples 80% of the data uniformly, and trains on the 37.5% of it with the highest losses."""

    keep = 0.8 * 0.375

    def choose(self, scores: Any, keep: float, state: Any) -> Choice:
        epoch = state or 0
        sample = np.random.default_rng(epoch).permutation(len(scores))[: round(0.8 * len(scores))]
        counts = np.zeros(len(scores))
        counts[sample[np.argsort(-scores[sample])[: max(round(keep * len(scores)), 1)]]] = 1
        return Choice(counts, state=epoch + 1)


class ShuffledScores(Prioritized):
    """A control: Prioritized's counts and weights, assigned to random examples."""

    def choose(self, scores: Any, keep: float, state: Any) -> Choice:
        epoch = state or 0
        shuffled = np.random.default_rng(epoch).permutation(scores)
        return super().choose(shuffled, keep, None)._replace(state=epoch + 1)


PEER_LOADERS: dict[str, Callable[[DataLoader[Any], Settings], Any]] = {
    "InfoBatch": lambda loader, settings: InfoBatch(loader, settings.epochs, settings.seed),
    "OrderDP": lambda loader, settings: SelectiveLoader(loader, OrderDP(), seed=settings.seed),
    "shuffled scores": lambda loader, settings: SelectiveLoader(
        loader, ShuffledScores(), seed=settings.seed
    ),
}
