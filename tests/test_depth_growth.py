"""DepthScheduler.grow against the paper's two algorithms, run literally."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from examples.image_models import BasicBlock
from sbloader import DepthScheduler


def build_resnet(blocks):
    layer1 = nn.Sequential(*(BasicBlock(4, 4, 1) for _ in range(blocks)))
    for block in layer1:
        nn.init.ones_(block.branch[2].weight)
    layers = OrderedDict(conv1=nn.Conv2d(3, 4, 3, padding=1), bn1=nn.BatchNorm2d(4), layer1=layer1)
    layers |= {"layer2": BasicBlock(4, 8, 2), "flat": nn.Flatten(), "fc": nn.Linear(32, 5)}
    return nn.Sequential(layers)


def build_scheduler(predictor, **options):
    defaults = {"input": ["conv1", "bn1"], "block": "layer1.0", "copies": 3, "epochs": 6}
    return DepthScheduler.grow(predictor, **defaults | options)


def train_epoch(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def build_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.01)


def test_it_equals_two_separate_models_that_copy_their_blocks():
    batches = [(torch.randn(8, 3, 4, 4).double(), torch.randint(5, (8,))) for _ in range(3)]
    predictor = build_resnet(2)
    scheduler = build_scheduler(copy.deepcopy(predictor))

    # Algorithm 1: the corrector is a copy with K more of the lowest block above the input block.
    corrector = copy.deepcopy(predictor.double())
    added = [copy.deepcopy(predictor.layer1[0]) for _ in range(3)]
    corrector.layer1 = nn.Sequential(*added, *corrector.layer1)
    lower = [*predictor.layer1, predictor.layer2, predictor.fc]
    upper = [*corrector.layer1[3:], corrector.layer2, corrector.fc]
    # Algorithm 2: train one for an epoch, copy blocks 2 to L across, and swap.
    for _ in range(3):
        for model, sources, targets in ((predictor, lower, upper), (corrector, upper, lower)):
            train_epoch(model, build_sgd(model), batches)
            for source, target in zip(sources, targets, strict=True):
                target.load_state_dict(source.state_dict())

    optimizer = build_sgd(scheduler.model.double())  # converting must not break the sharing
    for epoch in range(6):
        scheduler.set_epoch(epoch)
        train_epoch(scheduler.model, optimizer, batches)
    for actual, expected in ((scheduler.corrector, corrector), (scheduler.predictor, predictor)):
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_corrector_is_an_ordinary_deeper_model_and_eval_runs_the_active_model():
    predictor, x = build_resnet(2), torch.randn(2, 3, 4, 4)
    scheduler = build_scheduler(predictor)
    scheduler.set_epoch(0)
    assert len(predictor.layer1) == 2
    assert torch.equal(scheduler.model(x), predictor(x))
    deeper = build_resnet(5)
    deeper.load_state_dict(scheduler.corrector.state_dict())
    assert torch.equal(scheduler.model.eval()(x), predictor(x))
    assert torch.equal(copy.deepcopy(scheduler.model)(x), deeper.eval()(x))
    scheduler.set_epoch(1)
    assert torch.equal(scheduler.model(x), deeper(x))
    assert b"sbloader" not in pickle.dumps(scheduler.detach())


def test_a_block_outside_a_numbered_container_grows_too():
    predictor = nn.Sequential(OrderedDict(first=nn.Linear(3, 4), middle=nn.Linear(4, 4)))
    scheduler = build_scheduler(predictor, input=predictor.first, block=predictor.middle, copies=2)
    x = torch.randn(2, 3)
    assert torch.equal(scheduler.corrector(x), predictor.middle(predictor.middle(predictor(x))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": "layer2"}, "'layer2' changes the shape"),
        ({"block": "bn1"}, "above the input block"),
        ({"input": ["conv"]}, "no block named 'conv'"),
        ({"copies": 0}, "copies must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        build_scheduler(build_resnet(1), **options)
