"""The recipes under selection. tests/test_docs.py runs them where the weights are 1."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from torch.utils.data import DataLoader

from sbloader import SelectiveLoader
from tests.helpers import ROOT, train_epoch
from tests.test_docs import find_examples

SETUP, *RECIPES = find_examples(ROOT / "docs/recipes.md")


def create_selecting_loader(dataset, is_hard):
    loader = SelectiveLoader(DataLoader(dataset, 64, shuffle=True))
    for _ in range(3):
        train_epoch(loader, lambda indices: 5.0 * is_hard[indices])
    return loader


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes")


@pytest.fixture(scope="module")
def namespace(directory):
    """The page's names after all recipes have run on loaders whose batches have shrunk."""
    namespace = {}
    torch.manual_seed(0)
    exec(SETUP, namespace)
    dataset = namespace["dataset"]
    namespace["create_loader"] = lambda: create_selecting_loader(dataset, dataset.tensors[1] == 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for code in RECIPES:
            exec(code, namespace)
    return namespace


def test_recipes_run_with_smaller_batches_and_log_to_tensorboard(namespace, directory):
    events = EventAccumulator(str(directory / "runs/selective")).Reload()
    assert events.Scalars("selection/batch_size")[0].value == 32
    for name in ("train_accuracy", "selection/train_loss", "selection/variance_reduction"):
        assert [event.step for event in events.Scalars(name)] == [0, 1, 2]


def test_class_weights_keep_the_stock_loss_on_average(namespace):
    (recipe,) = (code for code in RECIPES if "class_weights" in code)
    (x, y), losses = namespace["dataset"].tensors, []
    names = namespace | {"check_equal": lambda _, __, loss, ___: losses.append(loss.item())}
    for _ in range(5):
        exec(recipe, names)
    logits = namespace["model"](x.to(namespace["device"])).cpu()
    expected = F.cross_entropy(logits, y, names["class_weights"].cpu())
    assert np.mean(losses) == pytest.approx(expected.item(), rel=0.07)


def test_the_mixed_loss_is_unbiased_and_one_weight_would_not_be(namespace):
    """Here the loss of an image is high if its partner is one of the hard examples."""
    is_hard, estimates = torch.arange(6400) % 10 == 0, []
    loader = create_selecting_loader(range(6400), is_hard)
    for indices, _ in loader:
        partners, y = torch.arange(len(indices)).roll(1), torch.zeros(len(indices), dtype=int)
        logits = torch.stack([torch.zeros(len(y)), 60.0 * is_hard[indices][partners] - 30], 1)
        loss = namespace["compute_mixed_loss"](loader, indices, logits, y, partners, 0.5)
        single = (F.cross_entropy(logits, y, reduction="none") * loader.weights(indices)).mean()
        estimates.append((loss.item(), single.item()))
    mixed, single = np.mean(estimates, 0)
    assert mixed == pytest.approx(30 / 10, rel=0.1)
    assert single > 2 * 30 / 10


def test_the_line_in_the_error_for_a_detectors_loss_dict_works(namespace):
    model, loader = namespace["detector"], SelectiveLoader(DataLoader(range(4), 4))
    indices, _ = next(iter(loader))
    images, targets = zip(*namespace["examples"][:4], strict=True)
    with pytest.raises(TypeError, match="averages over the batch") as error:
        loader.record(indices, loss_dict := model(images, targets))
    line = str(error.value).split("at a time, ")[1].removesuffix(".")
    losses = eval(line, {"torch": torch, "model": model, "images": images, "targets": targets})
    torch.testing.assert_close(loader.record(indices, losses), sum(loss_dict.values()))
