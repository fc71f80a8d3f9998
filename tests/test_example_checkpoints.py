"""Resuming the trainers: stored checkpoints, changed data and interrupted saves."""

import json
import shutil

import pytest
import torch

from examples import cli, train_images, train_text
from examples.image_files import read_images
from examples.text_files import read_texts
from tests.helpers import ROOT, invoke_command

PLANNED_RULES = ROOT / "tests/stored"
TEXT_OPTIONS = [
    "--data",
    "reviews.csv",
    "--width",
    "8",
    "--length",
    "12",
    "--batch-size",
    "8",
    "--lr",
    "0.02",
]
OUTPUT_OPTIONS = ["--checkpoint", "run.pt", "--results", "run.jsonl"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_texts.cache_clear()
    shutil.copy(PLANNED_RULES / "reviews.csv", tmp_path)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_text_trainer(status=0):
    return invoke_command(train_text, *TEXT_OPTIONS, *OUTPUT_OPTIONS, status=status)


@pytest.mark.parametrize(
    ("name", "trainer", "options", "epochs"),
    [
        ("image", train_images, ["--width", 2, "--imbalance", 100, "--epochs", 5], 5),
        ("text", train_text, TEXT_OPTIONS, 6),
    ],
)
def test_a_checkpoint_of_0_1_0_resumes_with_the_same_command(
    tmp_path, name, trainer, options, epochs
):
    shutil.copy(PLANNED_RULES / f"{name}-trainer-v1.pt", "run.pt")
    shutil.copy(PLANNED_RULES / f"{name}-trainer-v1.jsonl", "run.jsonl")
    assert "Resuming after epoch 3" in invoke_command(trainer, *options, *OUTPUT_OPTIONS)
    results = read_results(tmp_path / "run.jsonl")
    assert [result["epoch"] for result in results] == list(range(1, epochs + 1))
    assert results[-1]["test_loss"] < results[2]["test_loss"]
    assert f"Resuming after epoch {epochs}" in invoke_command(trainer, *options, *OUTPUT_OPTIONS)


def test_a_text_checkpoint_of_0_1_0_keeps_its_token_ids(tmp_path):
    shutil.copy(PLANNED_RULES / "text-trainer-v1.pt", "run.pt")
    run_text_trainer()
    restored = read_results(tmp_path / "run.jsonl")[0]
    stored = read_results(PLANNED_RULES / "text-trainer-v1.jsonl")[-1]
    assert restored["test_loss"] == pytest.approx(stored["test_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "edit_rows",
    [sorted, lambda rows: rows[:-1], lambda rows: [row.replace("the", "a") for row in rows]],
    ids=["reordered", "removed", "edited"],
)
def test_resuming_on_changed_rows_raises(tmp_path, edit_rows):
    run_text_trainer()
    header, *rows = (tmp_path / "reviews.csv").read_text().splitlines()
    (tmp_path / "reviews.csv").write_text("\n".join([header, *edit_rows(rows)]))
    read_texts.cache_clear()
    assert "Restore the original data" in run_text_trainer(status=1)


def test_resuming_on_swapped_images_raises(tmp_path, image_directory):
    shutil.copytree(image_directory, "images")
    options = ["--data", "images", "--epochs", 1, "--width", 2, *OUTPUT_OPTIONS]
    invoke_command(train_images, *options)
    (tmp_path / "images/dark/0.png").rename("images/dark/last.png")
    read_images.cache_clear()
    assert "reordered" in invoke_command(train_images, *options, status=1)


@pytest.mark.parametrize("size", [0, 1, 100, 5000, -10])
def test_a_truncated_checkpoint_raises(tmp_path, size):
    (tmp_path / "run.pt").write_bytes((PLANNED_RULES / "text-trainer-v1.pt").read_bytes()[:size])
    assert "empty, truncated or not a checkpoint" in run_text_trainer(status=1)


@pytest.mark.parametrize("epoch", [1, 3, 6])
@pytest.mark.parametrize(("module", "function"), [(torch, "save"), (cli, "append_result")])
def test_an_interrupted_save_leaves_one_result_per_epoch(
    tmp_path, monkeypatch, module, function, epoch
):
    original, calls = getattr(module, function), []

    def interrupt(*arguments):
        calls.append(arguments)
        if len(calls) == epoch:
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module, function, interrupt)
        run_text_trainer(status=1)
    run_text_trainer()
    assert [result["epoch"] for result in read_results(tmp_path / "run.jsonl")] == [*range(1, 7)]
