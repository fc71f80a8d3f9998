import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from examples.batches import ArrayDataset, identity_collate
from examples.settings import Settings
from examples.task import Split
from sbloader import Prioritized, SelectiveSampler
from tests.helpers import ROOT, flatten, invoke_command, train_epoch
from tools import batch_size_cost, planning_cost, report_check, variance_check
from tools.benchmark import __main__ as benchmark
from tools.benchmark import clock, jobs, presets, runner
from tools.benchmark.peers import InfoBatch, OrderDP, ShuffledScores
from tools.benchmark.results import append_row, load_results
from tools.benchmark.tables import find_worse_metrics
from tools.step_cost import __main__ as step_cost


def test_a_metric_is_worse_only_beyond_the_combined_spread():
    metrics = ("error", "test_loss", "worst_class_error")
    baseline = pd.DataFrame(dict.fromkeys(metrics, (8.9, 9.1)))
    assert find_worse_metrics(baseline, baseline + np.array([0.19, 0.21, -5])) == ["test_loss"]


def test_infobatch_follows_its_definition():
    dataset = ArrayDataset(Split(np.arange(400), np.zeros(400, int)))
    loader, epochs = InfoBatch(DataLoader(dataset, 10, collate_fn=identity_collate), 8, 0), []
    for _ in range(8):
        weights = {}
        for indices, (numbers, _) in loader:
            losses = (numbers >= 300).float().requires_grad_()
            loader.record(indices, losses).backward()
            weights |= dict(zip(numbers.tolist(), (losses.grad * 10).round().tolist(), strict=True))
        epochs.append(weights)
    assert epochs[0] == epochs[7] == dict.fromkeys(range(400), 1)
    for weights in epochs[1:7]:
        assert [weights[n] for n in sorted(weights)] == [2] * 150 + [1] * 100
    assert epochs[1] != epochs[2]


def test_orderdp_trains_on_the_highest_losses_of_a_new_sample_each_epoch():
    sampler = SelectiveSampler(1000, 10, OrderDP())
    *_, first, second = (set(flatten(train_epoch(sampler, np.sqrt))) for _ in range(6))
    assert len(first) == len(second) == 300
    assert min(first) == pytest.approx(625, abs=25)
    assert len(first & second) == pytest.approx(240, abs=20)


def test_shuffled_scores_keep_the_counts_and_lose_the_ranking():
    scores = np.arange(1000.0) ** 2
    counts, expected = (
        r.choose(scores, 0.5, None).counts for r in (ShuffledScores(), Prioritized())
    )
    assert np.sort(counts) == pytest.approx(expected)
    assert abs(np.corrcoef(counts, scores)[0, 1]) < 0.1


@pytest.mark.parametrize("name", presets.PRESET_NAMES)
def test_the_baseline_is_tuned_at_least_as_much_and_nothing_on_the_test_split(name):
    preset = presets.build_preset(name, Path("data"))
    trials = jobs.build_tuning_jobs(preset)
    assert all(job.settings.validation for job in trials)
    rows = {job.key: {"error": job.settings.lr, "test_loss": 1} for job in trials}
    tests = list(jobs.build_test_jobs(preset, rows))
    assert len({job.key for job in tests}) == len(tests) > 0
    for workload in preset.workloads:
        counts = Counter(job.method for job in trials if job.workload == workload.name)
        assert counts["plain"] == max(counts.values(), default=0)
        rates = {job.settings.lr for job in tests if job.workload == workload.name}
        assert rates == {min(workload.rates, default=workload.settings.lr)}


def test_the_rate_follows_the_number_of_steps():
    epochs = {presets.BASELINE: (1, 2, 4), presets.PRIORITIZED: (4,)}
    preset = presets.Preset([presets.Workload("w", Settings(), epochs, (0.1, 0.4), seed_count=1)])
    rows = {
        job.key: {"error": abs(job.settings.lr * job.settings.epochs - 0.4), "test_loss": 1}
        for job in jobs.build_tuning_jobs(preset)
    }
    assert [job.settings.lr for job in jobs.build_test_jobs(preset, rows)] == [0.4, 0.2, 0.1, 0.2]


def test_a_changed_rule_changes_its_keys_but_not_the_baselines(tmp_path, monkeypatch):
    rule_file = tmp_path / "sbloader/_rules/adaptive.py"
    rule_file.parent.mkdir(parents=True)
    hash_files, keys = jobs.hash_source_files.__wrapped__, []
    monkeypatch.setattr(jobs, "hash_source_files", lambda patterns: hash_files(patterns, tmp_path))
    for source in ("before", "after"):
        rule_file.write_text(source)
        keys.append(
            [jobs.Job("test", "w", m, Settings(), Settings()).key for m in ("plain", "Adaptive")]
        )
    assert [before == after for before, after in zip(*keys, strict=True)] == [True, False]


def test_results_keep_the_latest_configuration_at_the_median_machine_speed(tmp_path):
    columns = ("workload", "configuration", "seconds", "plain_steps")
    runs = [("a", "old", 1, 1), ("a", "new", 10, 10), ("a", "new", 40, 20), ("a", "new", 90, 10)]
    for seed, run in enumerate([*runs, ("b", "old", 5, 50)]):
        common = {"stage": "test", "method": "m", "epochs": 1, "label_noise": 0}
        row = dict(zip(columns, run, strict=True), key=str(seed), seed=seed, **common)
        append_row(tmp_path / "results.jsonl", row)
    assert load_results(tmp_path / "results.jsonl")["seconds"].tolist() == [20, 40, 20, 5]


def test_one_command_runs_on_users_data_and_resumes(text_table, tmp_path):
    command = ["--data", text_table, "--budgets", 1, 1.5, 2, "--out", tmp_path, "--processes", 1]
    output = invoke_command(benchmark, *command)
    results = tmp_path / "results.jsonl"
    *complete, last = results.read_text().splitlines()
    assert len(complete) + 1 == 5 * 3 + (4 * 3 + 2) * 3
    assert "| your data | Adaptive | 2 |" in output
    assert (tmp_path / "speed.png").exists()
    results.write_text("\n".join([*complete, last[:30]]))  # killed while writing
    invoke_command(benchmark, *command)
    resumed = results.read_text().splitlines()
    assert resumed[:-2] == complete
    assert json.loads(resumed[-1])["error"] == json.loads(last)["error"]


@pytest.mark.parametrize("changes", [{}, {"resolution_scales": (0.5,), "mixup": 0.2}])
def test_a_shared_schedule_job_gives_its_curve_and_difficulty_profile(image_directory, changes):
    settings = benchmark.build_own_settings(image_directory, None, None)
    settings = replace(settings, batch_size=64, epochs=2, width=4, **changes)
    row = runner.run_job(jobs.Job("talk", "talk", "Adaptive", settings, settings))
    torch.set_flush_denormal(False)
    assert row["curve"][-1]["error"] == row["error"]
    assert 100 - 100 * np.mean(row["accuracy"]) == pytest.approx(row["error"], abs=0.01)


def test_a_job_with_grouping_runs_with_batches_that_may_shrink(text_table):
    settings = benchmark.build_own_settings(text_table, None, None)
    settings = replace(settings, batch_size=64, epochs=1, group_by_length=True)
    row = runner.run_job(jobs.Job("test", "text", "Adaptive", settings, settings))
    torch.set_flush_denormal(False)
    assert 0.5 < row["passes"] <= 1


@pytest.mark.parametrize(
    "published", sorted((ROOT / "docs/results").iterdir()), ids=lambda p: p.name
)
def test_the_published_tables_come_from_the_stored_results(tmp_path, published):
    """The results in `peers` and `depth` were written by release 0.1.0."""
    (tmp_path / "results.jsonl").write_bytes((published / "results.jsonl").read_bytes())
    invoke_command(benchmark, "--preset", published.name, "--no-run", "--out", tmp_path)
    assert (tmp_path / "README.md").read_text() == (published / "README.md").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in published.iterdir()}


def test_the_other_benchmarks_run(image_directory, text_table):
    output = invoke_command(report_check, "--data", image_directory, "--seeds", 1, "--size", 100)
    assert "A report on 100 examples takes" in output
    assert "| 10,000 | Adaptive, loader |" in invoke_command(planning_cost, "--size", 10_000)
    output = invoke_command(step_cost, "torch", "depth", "--size", 256, "--rounds", 2)
    assert [line.split()[1] for line in output.splitlines()[2:]] == ["torch", "depth"]
    output = invoke_command(batch_size_cost, "--model", "cnn-shallow", "--batch-size", 2)
    assert "| resolution 0.5 |" in output
    options = ["--data", image_directory, "--image-size", 8, "--text", text_table]
    assert "| language model | 8 |" in invoke_command(variance_check, *options)


def test_the_clock_counts_reference_steps_whatever_the_machines_speed(monkeypatch):
    now, step_seconds = [0.0], [1.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])

    def advance_time(step_count=1):
        now[0] += step_count * step_seconds[0]

    timer = clock.Clock(advance_time)
    for step_seconds[0] in (1.0, 3.0):
        for _ in range(60):
            advance_time(0.5)
            timer.count_step()
    assert (timer.reference_steps, timer.seconds) == (60, 120)


def test_the_manual_quotes_the_published_speedups():
    sections = (ROOT / "docs/results/full/README.md").read_text().split("\n\n")
    assert (
        sections[sections.index("## Speed-up at equal error") + 1]
        in (ROOT / "docs/benchmarks.md").read_text()
    )
