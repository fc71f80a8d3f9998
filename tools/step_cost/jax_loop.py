"""A JAX loop, which needs no torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import optax

from examples.with_jax import generate_points, initialize_params, train_step
from sbloader import Prioritized, SelectiveSampler
from tools.step_cost.pairing import Timer, build_loop_timer


class _ShuffledBatches:
    def __init__(self, size: int) -> None:
        self.size, self.rng = size, np.random.default_rng(0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rng.permutation(self.size)[: self.size // 128 * 128].reshape(-1, 128))


def build_jax_timers(size: int, blocking: bool = False) -> Iterator[tuple[Timer, Timer]]:
    """With `blocking`, each step waits for its result, as a loop that prints its loss does."""
    (x, y), ones = generate_points(size, 0), np.ones(128, np.float32)
    optimizer, params = optax.sgd(0.01), initialize_params(1024)
    state = optimizer.init(params)
    sampler = SelectiveSampler(size, 128, Prioritized(1))

    def train(indices: Any, weights: Any) -> Any:
        nonlocal params, state
        batch = x[indices], y[indices]
        params, state, losses = train_step(optimizer, params, state, batch, weights)
        return losses.block_until_ready() if blocking else losses

    def synchronize() -> None:
        params[0][0].block_until_ready()

    yield (
        build_loop_timer(
            _ShuffledBatches(size), lambda indices: train(indices, ones), finish=synchronize
        ),
        build_loop_timer(
            sampler, lambda i: sampler.record(i, train(i, sampler.weights(i))), finish=synchronize
        ),
    )
