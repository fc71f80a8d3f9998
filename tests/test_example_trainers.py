import json
import re
from functools import partial

import numpy as np
import pytest
import torch

from examples import demo, train_images, train_text
from examples.batches import AugmentedImages, DeviceImages
from examples.image_models import build_image_model
from examples.selection import RULES
from examples.settings import Settings
from examples.synthetic import generate_synthetic_data
from examples.task import Split, prepare_data
from examples.text_models import Vocabulary
from examples.training import TrainingRun, build_depth_schedulers
from tests.helpers import invoke_command
from tools import write_beton

SMALL_RUN = ["--image-size", 16, "--batch-size", 16, "--width", 4, "--lr", 0.05, "--device", "cpu"]


def parse_last_error(output):
    return float(re.findall(r"([\d.]+)% error", output)[-1])


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("rule", RULES)
def test_the_image_trainer_learns_with_every_rule(image_directory, tmp_path, rule):
    results = tmp_path / "new/results.jsonl"
    invoke_command(
        train_images, "--data", image_directory, *SMALL_RUN, "--rule", rule, "--results", results
    )
    rows = read_results(results)
    assert [row["epoch"] for row in rows] == list(range(1, 13))
    assert (rows[-1]["version"], rows[-1]["settings"]["rule"]) == (1, rule)
    assert rows[-1]["error"] < 10


@pytest.mark.parametrize(
    "options",
    [
        ["--rule", "plain"],
        ["--skip", "block1", "--rule", "sb"],
        ["--model", "resnet8", "--grow", 1],
    ],
)
def test_an_interrupted_run_resumes_exactly(image_directory, tmp_path, monkeypatch, options):
    def train(name, *extra_options, status=0):
        common = [
            "--data",
            image_directory,
            *SMALL_RUN,
            "--epochs",
            6,
            "--checkpoint",
            tmp_path / name,
        ]
        return invoke_command(train_images, *common, *options, *extra_options, status=status)

    def interrupt_after_epoch_4(run, path, save=TrainingRun.save_checkpoint):
        save(run, path)
        if run.epoch == 4:
            raise KeyboardInterrupt

    train("uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(TrainingRun, "save_checkpoint", interrupt_after_epoch_4)
        train("interrupted", status=1)
    assert "seed 0, not 1" in train("interrupted", "--seed", 1, status=1)
    assert "Resuming after epoch 4" in train("interrupted")
    uninterrupted, interrupted = (
        torch.load(tmp_path / name)["model"] for name in ("uninterrupted", "interrupted")
    )
    torch.testing.assert_close(interrupted, uninterrupted, rtol=0, atol=0)


def test_the_trainers_write_reports(image_directory, text_table, tmp_path):
    page = tmp_path / "report.html"
    invoke_command(
        train_images, "--data", image_directory, *SMALL_RUN, "--epochs", 3, "--report", page
    )
    assert "<b>bright</b>" in page.read_text()
    assert (
        parse_last_error(
            invoke_command(train_text, "--data", text_table, "--batch-size", 16, "--report", page)
        )
        == 0
    )
    assert "is good</blockquote>" in page.read_text()


def test_the_text_trainer_learns_text_without_spaces(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    code_points = ord("一") + rng.integers(50, size=(400, 6)) + 40 * labels[:, None]
    rows = [f"{''.join(map(chr, x))},{y}" for x, y in zip(code_points, labels, strict=True)]
    (tmp_path / "chinese.csv").write_text("\n".join(["text,label", *rows]))
    output = invoke_command(train_text, "--data", tmp_path / "chinese.csv", "--batch-size", 16)
    assert parse_last_error(output) < 10


def test_the_vocabulary_truncates_pads_and_never_gives_an_empty_row():
    vocabulary = Vocabulary(["b a, अच्छा", "A B अच्छा once"], 3)
    texts = np.array(["a b अच्छा b", "Once", " "], dtype=object)
    assert vocabulary.encode(texts).tolist() == [[3, 2, 4], [1, 0, 0], [1, 0, 0]]


def test_training_through_ffcv(image_directory, tmp_path):
    beton, data = tmp_path / "train.beton", ["--data", image_directory]
    invoke_command(write_beton, beton, *data, "--image-size", 16)
    assert "exists" in invoke_command(write_beton, beton, *data, status=1)
    assert parse_last_error(invoke_command(train_images, *data, *SMALL_RUN, "--beton", beton)) < 10
    resized = ["--beton", beton, "--model", "cnn-pooled", "--resolution-scales", 0.5]
    assert parse_last_error(invoke_command(train_images, *data, *SMALL_RUN, *resized)) < 10
    noisy = invoke_command(
        train_images, *data, *SMALL_RUN, "--beton", beton, "--label-noise", 0.5, status=1
    )
    assert "other examples or labels" in noisy


def test_the_demo_prints_its_three_rows():
    rows = re.findall(
        r"^(.+?) +([\d.]+)% +[\d.]+$", invoke_command(demo, "--epochs", 1), re.MULTILINE
    )
    assert [name.split()[0] for name, _ in rows] == [
        "Baseline",
        "Adaptive",
        "Baseline,",
    ]
    assert all(float(error) < 50 for _, error in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "resnet9"], "Unknown model"),
        (["--skip", "down1"], "changes the shape"),
        (["--batch-size", 500], "Lower --batch-size"),
        (["--rule", "plain", "--report", "x.html"], "--rule uniform"),
    ],
)
def test_invalid_options_print_an_error_message(image_directory, options, message):
    assert message in invoke_command(
        train_images, "--data", image_directory, *SMALL_RUN, *options, status=1
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("resnet20", 272_474), ("resnet18", 11_173_962), ("wrn-16-4", 2_748_890)],
)
def test_models_have_the_reference_parameter_counts(name, parameters):
    model = build_image_model(name, (32, 32, 3), 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model(torch.zeros(2, 32, 32, 3, dtype=torch.uint8)).shape == (2, 10)


@pytest.mark.parametrize("dataset_class", [AugmentedImages, partial(DeviceImages, device="cpu")])
def test_augmentation_gives_every_shift_and_mirror_and_nothing_else(dataset_class):
    image = np.arange(1, 49, dtype=np.uint8).reshape(4, 4, 3)
    batch, _ = dataset_class(Split(image[None], np.zeros(1, int)), 1, True).__getitems__([0] * 400)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    views = [
        v[y : y + 4, x : x + 4] for v in (padded, padded[:, ::-1]) for y, x in np.ndindex(3, 3)
    ]
    assert {view.numpy().tobytes() for view in batch} == {view.tobytes() for view in views}


def test_noise_and_imbalance_change_only_the_training_data():
    data = generate_synthetic_data(5000, 100)
    noisy = prepare_data(data, Settings(label_noise=0.2))
    assert np.mean(noisy.train.labels != data.train.labels) == pytest.approx(0.18, abs=0.01)
    assert noisy.test is data.test
    imbalanced = prepare_data(data, Settings(imbalance=10, validation=True))
    counts = np.bincount(imbalanced.train.labels)
    assert counts[0] / counts[9] == pytest.approx(10, rel=0.3)
    assert len(imbalanced.test.labels) == 500


def test_gradual_growth_adds_the_blocks_one_by_one():
    blocks = ("layer1.1", "layer2.1", "layer3.1")
    settings = Settings(skip=blocks, depth_schedule="gradual", depth_share=0.6, epochs=10)
    schedulers = build_depth_schedulers(build_image_model("resnet14", (8, 8, 3), 2), settings)
    assert [scheduler.phases.index("corrector") for scheduler in schedulers] == [2, 4, 6]
