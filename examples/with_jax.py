"""Trains an MLP on four regions of the plane with JAX. Needs sbloader, jax and optax; not torch.

Run it with `python with_jax.py`.
"""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sbloader import SelectiveSampler

EPOCHS = 12
Params = list[tuple[jax.Array, jax.Array]]


def generate_points(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return points, (points.prod(1) > 0) + 2 * (np.hypot(*points.T) > 1.2)


def initialize_params(width: int) -> Params:
    initialize = jax.nn.initializers.he_normal()
    shapes = enumerate(pairwise([2, width, width, 4]))
    return [
        (initialize(jax.random.key(seed), shape), jnp.zeros(shape[1])) for seed, shape in shapes
    ]


def compute_logits(params: Params, x: ArrayLike) -> jax.Array:
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


# Compiled once for each batch size, of which the default rule uses at most five.
@jax.jit(static_argnums=0)
def train_step(
    optimizer: optax.GradientTransformation,
    params: Params,
    optimizer_state: optax.OptState,
    batch: tuple[ArrayLike, ArrayLike],
    weights: ArrayLike,
) -> tuple[Params, optax.OptState, jax.Array]:
    def compute_loss(params: Params) -> tuple[jax.Array, jax.Array]:
        logits = compute_logits(params, batch[0])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return (losses * weights).mean(), losses  # the importance weights keep it unbiased

    gradients, losses = jax.grad(compute_loss, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state, losses


def main() -> None:
    points, labels = generate_points(6400, seed=0)
    sampler = SelectiveSampler(len(points), batch_size=128)
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, EPOCHS * len(sampler)))
    params = initialize_params(64)
    optimizer_state = optimizer.init(params)
    for _ in range(EPOCHS):
        for indices in sampler:
            batch, weights = (points[indices], labels[indices]), sampler.weights(indices)
            params, optimizer_state, losses = train_step(
                optimizer, params, optimizer_state, batch, weights
            )
            sampler.record(indices, losses)  # outside jit, on concrete arrays

    fraction = sampler.stats()["examples_trained"] / (EPOCHS * len(points))
    points, labels = generate_points(10_000, seed=1)
    error = np.mean(compute_logits(params, points).argmax(1) != labels)
    print(f"{error:.2%} error after training on {fraction:.0%} of the baseline's examples")


if __name__ == "__main__":
    main()
