"""The Trainer on two ranks, for torchrun. Each rank writes a file if its assertions pass."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.utils import gather_object

from sbloader import Katharopoulos, Prioritized, SelectiveBackprop
from tests.helpers import flatten
from tests.transformers_jobs import (
    JOBS,
    assert_matches_stock,
    build_trainer,
    compute_single_examples,
    run_weighted,
    watch_examples,
)

directory = Path(sys.argv[1])
DDP = {"ddp_backend": "gloo"}


def check_parity():
    for name in ("sequence", "sft-lora", "sft-stream", "stream"):
        job = JOBS[name]
        if name == "stream":  # the stock Trainer concatenates the ranks' batches to dispatch them
            job = replace(job, build_example=lambda tokens: JOBS["llama"].build_example(tokens[:3]))
        assert_matches_stock(directory / name, job, size=32, **DDP)


def check_weighted_gradient():
    """Tokens are counted over both ranks, whose gradients DDP averages."""
    job = JOBS["llama"]
    trainer = run_weighted(directory, job, ddp_find_unused_parameters=True, **DDP)
    indices = flatten(gather_object([trainer.observer.indices[-1]]))
    weights = torch.cat(gather_object([trainer.observer.weights[-1]]))
    losses, gradients, counts = compute_single_examples(directory, job)
    expected = (weights * counts[indices]) @ gradients[indices] / counts[indices].sum()
    torch.testing.assert_close(trainer.observer.gradients[-1], expected, rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(torch.from_numpy(trainer.selective_loader.losses), losses)


def check_resume(name, rule, step, **options):
    def train(checkpoint=None):
        saving = {"save_strategy": "steps", "save_steps": step}
        trainer = build_trainer(directory, JOBS[name], rule, size=48, **saving, **DDP, **options)
        seen = watch_examples(trainer)
        trainer.train(checkpoint)
        dist.barrier()
        return seen, trainer.selective_loader.losses.tolist()

    (reference, table), (resumed, resumed_table) = train(), train(f"{directory}/checkpoint-{step}")
    assert resumed == reference[step:] != []
    assert gather_object([resumed_table]) == [table, table]
    return gather_object([reference])


check_parity()
check_weighted_gradient()
for name, rule in (("sequence", Prioritized()), ("sft", Katharopoulos())):
    first, second = check_resume(name, rule, 7, num_train_epochs=5)
    assert sorted(flatten(first[:6] + second[:6])) == list(range(48))
for name in ("stream", "sft-stream"):
    first, second = check_resume(name, SelectiveBackprop(1), 2)
    assert set(flatten(first[:3])).isdisjoint(flatten(second[:3]))
(directory / f"passed-{dist.get_rank()}").touch()
dist.destroy_process_group()
