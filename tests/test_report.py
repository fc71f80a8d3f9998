import base64
import io
import random
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pytest
import torch
from matplotlib.axes import Axes
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from sbloader import (
    Adaptive,
    Prioritized,
    SelectiveBackprop,
    SelectiveSampler,
    Uniform,
    likely_label_errors,
    report,
)
from sbloader.integrations.transformers import SelectiveTrainer
from tests.helpers import (
    IndexDataset,
    Stream,
    create_loader,
    get_state_without_timers,
    train_epoch,
    wrap_loader,
)
from tests.transformers_jobs import TOKENIZER, build_classifier


class ReportParser(HTMLParser):
    """A report's tags, and each section's text, indices and images."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.section = set(), [], None
        self.text, self.indices, self.images = {}, {}, {}
        self.curves = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[key] for key in ("src", "href") if key in attributes]
        self.section = attributes.get("id", self.section)
        if tag == "img" and self.section == "curves":
            self.curves.append(attributes["alt"])
        if tag == "figure":
            self.indices.setdefault(self.section, []).append(int(attributes["data-index"]))
        if tag == "img" and attributes["src"].startswith("data:image/png"):
            image = Image.open(io.BytesIO(base64.b64decode(attributes["src"].split(",")[1])))
            self.images.setdefault(self.section, []).append(np.asarray(image))

    def handle_data(self, data):
        if data.strip():
            self.text.setdefault(self.section, []).append(data.strip())


@pytest.fixture
def write_report(tmp_path):
    def write_report(loader, **options):
        report(loader, tmp_path / "report.html", **options)
        return ReportParser(tmp_path / "report.html")

    return write_report


def create_sampler(losses):
    sampler = SelectiveSampler(len(losses), 2)
    sampler.record(np.arange(len(losses)), np.array(losses, float))
    return sampler


class ImageDataset(IndexDataset):
    def __getitem__(self, index):
        super().__getitem__(index)
        noise = torch.rand(()) + np.random.rand() + random.random()
        return torch.full((3, 8, 8), index / 255) + 0 * noise, index % 3


def test_galleries_load_only_what_they_show_and_change_nothing(write_report):
    loader = wrap_loader(DataLoader(ImageDataset(100), 10, shuffle=True), Adaptive())
    for divisor in (5, 10):
        train_epoch(loader, lambda indices, divisor=divisor: (indices / divisor) ** 4)
    loader.dataset.loaded.clear()

    def get_states():
        random_states = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        return get_state_without_timers(loader), random_states

    before = get_states()
    page = write_report(loader, count=3, classes=["cat", "dog", "owl"])
    assert get_states() == before
    assert page.indices == {"suspects": [99, 98, 97], "hardest": [96, 95, 94], "easiest": [0, 1, 2]}
    assert sorted(loader.dataset.loaded) == [0, 1, 2, 94, 95, 96, 97, 98, 99]
    assert [image[0, 0].tolist() for image in page.images["hardest"]][1] == [95] * 3
    assert page.text["hardest"][6:9] == ["owl", "#95", "loss 8.15e+03"]
    assert all(link.startswith("data:") for link in page.links)


def test_text_and_labels_are_escaped(write_report):
    sentence, label = "<script>alert(1)</script> & $x$ {{ 7 * 7 }} é", '"><script>x</script>'
    page = write_report(create_sampler([1, 2]), show=lambda _: sentence, labels=[label, "b"])
    assert "script" not in page.tags
    assert {sentence, label} <= set(page.text["hardest"])
    assert label in page.text["classes"]


@pytest.mark.parametrize(
    ("example", "pixel"),
    [
        (np.full((5, 6), 7, np.uint8), 7),
        (torch.full((1, 5, 6), 1.0).bfloat16(), 255),
        (np.linspace(-2, 2, 90).reshape(5, 6, 3), [0, 3, 6]),
        ({"image": Image.new("L", (6, 5), 9), "label": torch.tensor(1)}, [9, 9, 9, 255]),
    ],
)
def test_images_of_each_kind_are_shown(write_report, example, pixel):
    image = write_report(create_sampler([1]), show=lambda _: example).images["hardest"][0]
    assert (image.shape[:2], image[0, 0].tolist()) == ((5, 6), pixel)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_class_fractions(write_report, container):
    sampler = create_sampler([1, 1, 1, 1])
    sampler.record([3, 3, 3, 3], [1, 1, 1, 1])
    text = write_report(sampler, labels=container([0, 0, 0, 1]), classes=["common", "rare"]).text[
        "classes"
    ]
    assert text[-6:] == ["rare", "25.0%", "62.5%", "common", "75.0%", "37.5%"]


def test_galleries_show_only_recorded_examples(write_report):
    loader = create_loader(Uniform(0.25))
    seen = np.ravel(train_epoch(loader, steps=5))
    page = write_report(loader, count=100)
    assert sorted(page.indices["easiest"]) == sorted(seen)


@pytest.mark.parametrize("losses", [[0, 0], [-5, -1e30], [1e20, 1e20], [np.nan, 3]])
def test_report_accepts_extreme_losses(write_report, losses):
    assert write_report(create_sampler(losses)).indices["hardest"][0] == np.nanargmax(losses)


def compute_skewed_losses(indices):
    return 0.001 + 5.0 * (np.asarray(indices) % 10 == 0)


def compute_equal_losses(indices):
    return np.ones(len(indices))


def train_sampler(rule, loss, epochs, batch_size=128):
    sampler = SelectiveSampler(2560, batch_size, rule, score=loss)
    for _ in range(epochs):
        train_epoch(sampler, loss)
    return sampler


@pytest.mark.parametrize(
    ("rule", "loss", "epochs", "headline", "saved", "phrase"),
    [
        (Uniform(0.5), compute_skewed_losses, 8, "No gain", "0.0%", "Try the default rule"),
        (Uniform(0.5), compute_equal_losses, 8, "No gain", "0.0%", "training for less time"),
        (Prioritized(1), compute_skewed_losses, 4, "No gain", "0.0%", "is a control"),
        (Prioritized(0.5), compute_equal_losses, 8, "No gain", "0.0%", "too similar"),
        (Adaptive(), compute_equal_losses, 4, "No gain", "0.0%", "too similar"),
        (Adaptive(), compute_skewed_losses, 2, "No gain yet", "0.0%", "more epochs"),
        (Adaptive(min_batch_size=128), compute_skewed_losses, 4, "No gain yet", "0.0%", "keep=0."),
        # Two epochs of the baseline, and four of half its examples.
        (Adaptive(0.5), compute_skewed_losses, 6, "Selection helped", "33.3%", "1.50x as many"),
        # The two epochs of the first pass gain 1x, and the other two 2x.
        (Prioritized(0.5), compute_skewed_losses, 4, "Selection helped", "33.3%", "1.50x as many"),
        (SelectiveBackprop(1), compute_skewed_losses, 2, "Gain unknown", "unknown", "skipped 50%"),
    ],
)
def test_the_report_opens_with_its_verdict(
    write_report, rule, loss, epochs, headline, saved, phrase
):
    page = write_report(train_sampler(rule, loss, epochs))
    assert list(page.text)[:2] == [None, "verdict"]
    _, actual_headline, summary, actual_saved, *_ = page.text["verdict"]
    assert (actual_headline, actual_saved) == (headline, saved)
    assert phrase in summary


def test_skipping_more_than_the_variance_reduction_is_not_counted_as_saved(write_report):
    sampler = train_sampler(Prioritized(0.1), compute_skewed_losses, 40)
    _, _, summary, saved, _, reduction, *_ = write_report(sampler).text["verdict"]
    assert reduction == f"{sampler.stats()['variance_reduction']:.2f}x"
    assert 50 < float(saved[:-1]) < 100 - 100 / float(reduction[:-1]) < 90
    assert "raise it" in summary


def test_curves_plot_the_history_and_survive_a_checkpoint(write_report, monkeypatch):
    trained, restored = (
        train_sampler(Adaptive(0.5), compute_skewed_losses, 4),
        SelectiveSampler(2560, 128),
    )
    restored.load_state_dict(trained.state_dict())
    lines, plot = [], Axes.plot
    monkeypatch.setattr(Axes, "plot", lambda *args, **kw: lines.append(plot(*args, **kw)[0]))
    page = write_report(restored)
    assert page.curves == ["Training loss (unbiased)", "Variance reduction", "Batch size"]
    losses, reductions, batch_sizes = (line.get_ydata() for line in lines)
    assert losses == pytest.approx([0.501] * 4, rel=0.05)
    assert reductions[0] == 1 < 2 < reductions[-1]
    assert list(batch_sizes) == [128, 128, 64, 64]
    assert write_report(create_sampler([1, 2])).curves == []


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ((torch.tensor([0.123456, 52000.0, -3]), torch.tensor(0.1)), ["0.1235, 52000, -3", "0.1"]),
        ({"age": 41, "bmi": np.float32(22.1), "label": 1}, ["age: 41\nbmi: 22.1", "1"]),
        ([1.5, 2, 3], ["1.5, 2, 3", "#0"]),
        (("a" * 500, "spam"), ["a" * 400 + "…", "spam"]),
    ],
)
def test_numbers_and_text_are_formatted(write_report, example, expected):
    assert (
        write_report(create_sampler([1]), show=lambda _: example).text["hardest"][2:4] == expected
    )


def test_show_example_is_the_default_and_keeps_the_datasets_label(write_report):
    loader = wrap_loader(DataLoader([{"input_ids": 7, "labels": 1}] * 2, 2))
    train_epoch(loader, compute_equal_losses)
    loader.show_example = lambda index: "decoded"
    assert write_report(loader, classes="ab").text["hardest"][2:4] == ["decoded", "b"]
    assert write_report(loader, show=lambda index: "explicit").text["hardest"][2] == "explicit"


def test_a_trainer_run_shows_decoded_text(write_report, tmp_path):
    rows = [{**TOKENIZER(f"w{2 + label} w9"), "label": label} for label in (0, 1)] * 4
    arguments = TrainingArguments(tmp_path, num_train_epochs=1, save_strategy="no", use_cpu=True)
    model = build_classifier(num_labels=2)
    trainer = SelectiveTrainer(model, arguments, train_dataset=rows, processing_class=TOKENIZER)
    trainer.train()
    text = write_report(trainer.selective_loader, classes=["neg", "pos"]).text["hardest"]
    assert {("w2 w9", "neg"), ("w3 w9", "pos")} <= set(pairwise(text))


def train_classifier(inputs, labels, learning_rate=0.02, epochs=8):
    model, sampler = torch.nn.Linear(2, int(labels.max()) + 1), SelectiveSampler(len(labels), 50)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for _ in range(epochs):
        for indices in sampler:
            optimizer.zero_grad()
            losses = F.cross_entropy(model(inputs[indices]), labels[indices], reduction="none")
            sampler.record(indices, losses).backward()
            optimizer.step()
    return sampler


@pytest.mark.parametrize("has_labels", [True, False])
def test_flipped_labels_are_listed_once(write_report, has_labels):
    inputs = torch.randn(1000, 2) + torch.tensor([3.0, -3.0]).repeat(500)[:, None]
    labels = torch.arange(1000) % 2
    labels[:100] = 1 - labels[:100]
    sampler = train_classifier(inputs, labels)
    assert np.mean(likely_label_errors(sampler, 100) < 100) >= 0.95
    assert sorted(likely_label_errors(sampler)) == list(range(1000))
    indices = write_report(sampler, labels=labels if has_labels else None).indices
    assert max(indices["suspects"]) < 100
    assert len({*indices["suspects"], *indices["hardest"]}) == 40


@pytest.mark.parametrize(
    ("class_weights", "learning_rate", "epochs", "has_labels"),
    [
        ([1, 1], 0.1, 4, False),
        ([1] * 10, 0.1, 1, False),
        ([1] * 10, 0.1, 4, True),
        ([30, 1], 0.1, 8, True),
        ([1, 1], 0, 3, False),
        ([1, 1], 0, 3, True),
    ],
)
def test_no_label_errors_are_listed_at_chance(
    write_report, class_weights, learning_rate, epochs, has_labels
):
    labels = torch.multinomial(torch.tensor(class_weights, dtype=float), 1000, replacement=True)
    inputs = torch.randn(1000, 2) * (1 if learning_rate else 3)
    sampler = train_classifier(inputs, labels, learning_rate, epochs)
    page = write_report(sampler, labels=labels if has_labels else None)
    assert "suspects" not in page.indices
    assert "at chance" in page.text["suspects"][1]
    assert page.indices["hardest"][0] == sampler.losses.argmax()


def test_a_persistent_loss_ranks_above_a_new_or_an_old_spike():
    sampler = SelectiveSampler(4, 2)
    for losses in ([5, 0, 90, 0], [5, 6, 0.1, 0]):
        train_epoch(sampler, np.array(losses).__getitem__)
    assert likely_label_errors(sampler, 2).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (SelectiveSampler(4, 2), {}, "No loss has been recorded"),
        (wrap_loader(DataLoader(Stream([1]), 1), SelectiveBackprop()), {}, "stream"),
        (create_sampler([1, 2]), {"labels": [0]}, "each of the 2 examples"),
    ],
)
def test_invalid_input_writes_no_file(tmp_path, loader, options, message):
    with pytest.raises(ValueError, match=message):
        report(loader, tmp_path / "report.html", **options)
    assert not list(tmp_path.iterdir())
