"""python -m tools.planning_cost"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import click
import numpy as np
from torch.utils.data import DataLoader

from sbloader import Adaptive, Prioritized, Rule, SelectiveLoader, SelectiveSampler
from tools.markdown import format_table

BATCH_SIZE = 1024


def measure_seconds(action: Callable[[], object]) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start


def measure_plans(selector: Any, size: int, epoch_count: int) -> list[str]:
    """Time each plan, from `iter` to the first batch, beside a shuffle of the indices."""
    rng, indices = np.random.default_rng(0), np.arange(size)
    losses = rng.standard_exponential(size, np.float32) ** 2  # gives the largest reduced batch
    ratios, plan_seconds = [], []
    for _ in range(epoch_count):
        shuffle_seconds = measure_seconds(partial(rng.shuffle, indices))
        plan_seconds.append(measure_seconds(lambda: next(iter(selector))))
        ratios.append(plan_seconds[-1] / shuffle_seconds)
        for item in selector:  # repeats the plan
            batch_indices = np.asarray(item[0] if isinstance(item, tuple) else item)
            selector.record(batch_indices, losses[batch_indices])
    stats = selector.stats()
    return [
        f"{max(ratios[:2]):.2f}",
        f"{np.median(ratios[2:]):.2f}",
        f"{np.median(plan_seconds[2:]):.3g}",
        f"{1e9 * stats['seconds_recording'] / stats['examples_trained']:.0f}",
    ]


class EmptyExamples:
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def create_loader(size: int, rule: Rule) -> SelectiveLoader[int]:
    dataset: Any = EmptyExamples(size)
    return SelectiveLoader(DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=len), rule)


def create_grouping_sampler(size: int) -> SelectiveSampler:
    return SelectiveSampler(
        size, BATCH_SIZE, lengths=np.random.default_rng(0).integers(512, size=size)
    )


SELECTORS: dict[str, Callable[[int], object]] = {
    "Adaptive, loader": partial(create_loader, rule=Adaptive()),
    "Prioritized, sampler": lambda size: SelectiveSampler(size, BATCH_SIZE, Prioritized()),
    "Adaptive with lengths, sampler": create_grouping_sampler,
}


@click.command()
@click.option("--size", "sizes", type=int, multiple=True, default=(10**6, 10**7, 10**8))
def main(sizes: tuple[int, ...]) -> None:
    """Time planning against one numpy shuffle of the dataset's indices."""
    rows = [
        [f"{size:,}", name, *measure_plans(create(size), size, 7 if size <= 10**7 else 4)]
        for size in sizes
        for name, create in SELECTORS.items()
    ]
    header = ["examples", "selector", "first two plans (shuffles)", "later plans (shuffles)"]
    click.echo(format_table([*header, "seconds", "ns to record a loss"], rows))


if __name__ == "__main__":
    main()
