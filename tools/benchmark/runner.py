"""Runs training jobs, one single-threaded process a core, appending each result as it finishes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import cache, lru_cache
from math import ceil
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from examples.settings import Settings
from examples.tasks import build_task
from examples.training import TrainingRun
from sbloader import Adaptive
from tools.benchmark.clock import Clock
from tools.benchmark.jobs import Job, Row
from tools.benchmark.peers import PEER_LOADERS
from tools.benchmark.results import append_row

_DIFFICULTY_BIN_COUNT = 20


def _create_run(settings: Settings, method: str = "") -> TrainingRun:
    task = build_task(settings)
    loader = PEER_LOADERS[method](task.loader, settings) if method in PEER_LOADERS else None
    return TrainingRun(task, settings, loader)


@cache
def _warm_up(settings: Settings, may_shrink_batches: bool) -> None:
    """The first step on each input shape selects kernels, which no method should pay for."""
    run = _create_run(replace(settings, group_by_length=False))  # no loader that checks indices
    indices, batch = next(iter(run.loader))
    ratios = np.linspace(1, 4, 31) if may_shrink_batches else [1]
    for epoch in range(ceil(settings.epochs)) if run.resolution else [0]:
        if run.resolution:
            run.resolution.set_epoch(epoch)
        for size in {Adaptive().choose_batch_size(settings.batch_size, r) for r in ratios}:
            for _ in range(2):
                run.train_step(indices, [tensor[:size] for tensor in batch])


@lru_cache(1)
def _build_reference_step(settings: Settings) -> Callable[[], None] | None:
    """Return a function that does the same work at each call; None on a GPU."""
    run = _create_run(replace(settings, rule="plain", lr=0))
    if run.device.type != "cpu":
        return None
    first_batch = next(iter(run.loader))

    def run_reference_step() -> None:
        with torch.random.fork_rng(devices=[]):
            run.train_step(*first_batch)

    for _ in range(3):
        run_reference_step()
    return run_reference_step


def _compute_confidence(run: TrainingRun) -> tuple[NDArray[np.float32], NDArray[np.bool]]:
    """Return each test example's probability of its own class, and whether that is the highest."""
    test = run.task.data.test
    probabilities = run.compute_logits(test).softmax(1).numpy()
    own = probabilities[np.arange(len(probabilities)), test.labels]
    return own, probabilities.argmax(1) == test.labels


@cache
def _rank_by_difficulty(settings: Settings) -> NDArray[np.intp]:
    """Rank by a separate baseline run: ranking by a compared run would count against it."""
    run = _create_run(settings)
    run.train()
    return np.argsort(_compute_confidence(run)[0])


def run_job(job: Job) -> Row:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the tiny gradients of fitted examples would slow a CPU
    torch.backends.cudnn.benchmark = True
    settings = job.settings
    _warm_up(
        replace(settings, rule="plain", epochs=10, lr=1e-3, seed=0), settings.rule == "adaptive"
    )
    reference_step = _build_reference_step(job.reference_settings)
    run, clock, curve = _create_run(settings, job.method), Clock(reference_step), []
    run.optimizer.register_step_post_hook(clock.count_step)

    def get_times() -> dict[str, float]:
        return {"seconds": round(clock.seconds, 3), "plain_steps": round(clock.reference_steps, 3)}

    while not run.is_finished:
        clock.start_interval()
        run.train_epoch()
        clock.end_interval()
        if job.stage == "talk":
            curve.append({"error": round(run.compute_result()["error"], 4), **get_times()})
    data, stats = run.task.data, run.loader.stats()
    training_sample = data.train.select_rows(np.arange(0, len(data.train.labels), 10))
    test = data.test
    if settings.validation and settings.max_examples:  # evaluation must not outlast the training
        test = test.select_rows(np.arange(min(settings.max_examples, len(test.labels))))
    figures = run.evaluate(test) | {"train_error": run.evaluate(training_sample)["error"]}
    if stats:
        figures["passes"] = stats["examples_trained"] / len(data.train.labels)
        figures["variance_reduction"] = stats["variance_reduction"]
    row: Row = {
        name: getattr(job, name) for name in ("key", "configuration", "stage", "workload", "method")
    }
    row |= {name: getattr(settings, name) for name in ("epochs", "lr", "seed", "label_noise")}
    row |= {"device": run.device.type} | get_times()
    row |= {name: round(value, 5) for name, value in figures.items()}
    if job.stage == "talk":
        row["curve"] = curve
    if job.stage == "talk" and not settings.label_noise:
        order = _rank_by_difficulty(replace(settings, rule="plain", seed=100))
        for name, values in zip(("confidence", "accuracy"), _compute_confidence(run), strict=True):
            bins = np.array_split(values[order], _DIFFICULTY_BIN_COUNT)
            row[name] = [round(float(each.mean()), 4) for each in bins]
    return row


def run_jobs(stages: Iterable[tuple[str, list[Job]]], path: Path, process_count: int) -> None:
    """Run each stage's jobs before taking the next stage from `stages`."""
    with ProcessPoolExecutor(process_count, get_context("spawn")) as pool:
        for name, jobs in stages:
            futures = [pool.submit(run_job, job) for job in jobs]
            try:
                for future in tqdm(as_completed(futures), name, len(futures)):
                    append_row(path, future.result())
            finally:
                for future in futures:
                    future.cancel()
