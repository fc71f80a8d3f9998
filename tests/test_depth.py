"""DepthScheduler with `skip=`, on small models of our own."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from sbloader import DepthScheduler, SelectiveLoader
from sbloader.torch._depth.optimizer_state import _ZERO_INITIALIZED
from sbloader.torch._depth.phases import build_phases
from tests.helpers import round_trip_state


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return x + self.norm(self.linear(x)).relu()


def build_model(*blocks):
    return nn.Sequential(nn.Linear(3, 4), *(blocks or (Block(), Block(), Block())), nn.Linear(4, 1))


def enter_predictor_phase(model, skip="2", **options):
    scheduler = DepthScheduler(model, skip, epochs=2, **options)
    scheduler.set_epoch(0)
    return scheduler


def format_phases(*arguments):
    return "".join(phase[0] for phase in build_phases(*arguments))


X = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


def test_schedules():
    assert format_phases(6, "alternate", 0.5) == "pcpcpc"
    assert format_phases(5, "alternate", 0.5) == "cpcpc"
    assert format_phases(8, "alternate", 0.75) == "pppcpppc"
    assert format_phases(5, "shallow_first", 0.6) == "pppcc"
    assert format_phases(1, "shallow_first", 0.9) == "c"


@given(st.integers(1, 200), st.sampled_from(["alternate", "shallow_first"]), st.floats(0, 0.999))
def test_every_schedule_has_its_fraction_and_ends_on_the_corrector(epochs, schedule, share):
    order = format_phases(epochs, schedule, share)
    assert (len(order), order[-1]) == (epochs, "c")
    assert abs(order.count("p") - share * epochs) < 1


def test_the_predictor_is_the_model_without_the_blocks_in_both_modes():
    model = build_model()
    full_depth = copy.deepcopy(model)
    pointers = [parameter.data_ptr() for parameter in model.parameters()]
    scheduler = enter_predictor_phase(model, [model[1], "3"])
    assert scheduler.phase == "predictor"
    assert torch.equal(model.eval()(X), full_depth.eval()[::2](X))
    assert torch.equal(model.train()(X), full_depth.train()[::2](X))
    assert list(model.state_dict()) == list(full_depth.state_dict())
    scheduler.set_epoch(1)
    assert scheduler.phase == "corrector"
    assert torch.equal(model(X), full_depth(X))
    assert [parameter.data_ptr() for parameter in model.parameters()] == pointers


def test_a_frozen_block_is_skipped_too_and_slices_name_blocks():
    model = build_model()
    model[2].eval()
    enter_predictor_phase(model, model[1:3])
    assert torch.equal(model(X), model[3:](model[0](X)))
    assert not model[2].training


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize(
    "factory",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p, 0.1),
        lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.1, fused=True),
    ],
    ids=["momentum", "adamw", "fused adam"],
)
def test_skipped_blocks_are_not_updated(factory, to_none):
    model = build_model()
    optimizer = factory(model.parameters())
    scheduler = DepthScheduler(model, ["2"], epochs=4, schedule="alternate")
    for epoch in range(4):
        scheduler.set_epoch(epoch)
        before = copy.deepcopy(model.state_dict())
        for _ in range(2):
            optimizer.zero_grad(to_none)
            with torch.autocast("cpu"):
                model(X).square().mean().backward()
            optimizer.step()
        unchanged_keys = {
            key for key, value in model.state_dict().items() if torch.equal(value, before[key])
        }
        assert unchanged_keys == {key for key in before if key.startswith("2.") and epoch % 2 == 0}


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        *[(optimizer_class, {"weight_decay": 0.1}) for optimizer_class in _ZERO_INITIALIZED],
        (torch.optim.AdamW, {"amsgrad": True, "fused": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.NAdam, {}),
    ],
)
def test_initializing_optimizer_state_changes_no_update(optimizer_class, options):
    model = build_model()
    reference = copy.deepcopy(model)

    def train(model, select_model):
        weights = [item for item in model.named_parameters() if item[1].ndim == 2]
        optimizer = optimizer_class(weights, lr=0.01, **options)
        for epoch in (0, 0, 1, 1):
            optimizer.zero_grad()
            select_model(epoch)(X).square().mean().backward()
            optimizer.step()

    train(reference, lambda epoch: reference if epoch else reference[:2] + reference[3:])
    scheduler = DepthScheduler(model, "2", epochs=2)
    train(model, lambda epoch: scheduler.set_epoch(epoch) or model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_a_scheduler_in_a_predictor_epoch_does_not_keep_the_model_alive():
    block = weakref.ref(enter_predictor_phase(build_model()).model[2])
    gc.collect()
    assert block() is None


def test_validation_can_precede_training_with_nested_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    reference = copy.deepcopy(model)
    del reference.layers[1]
    enter_predictor_phase(model, "layers.1")
    inputs = {"src": torch.randn(2, 3, 4), "src_key_padding_mask": torch.ones(2, 3).triu(2).bool()}
    with torch.inference_mode():
        assert torch.equal(model(**inputs), reference(**inputs))


def test_the_result_is_an_ordinary_module():
    model = build_model()
    scheduler = enter_predictor_phase(model)
    model(X)
    average = copy.deepcopy(model)  # as EMA and SWA factory, in mid-training
    assert b"sbloader" not in pickle.dumps(model)
    with pytest.warns(UserWarning, match=r"before the first corrector epoch \(1\)"):
        assert scheduler.detach() is model
    assert b"sbloader" not in pickle.dumps(model)
    with torch.no_grad():
        expected = model(X)
        model[2].linear.weight.zero_()
    assert torch.equal(average(X), expected)
    with pytest.raises(RuntimeError, match="detached"):
        scheduler.set_epoch(0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    model = build_model()
    reference = copy.deepcopy(model)
    enter_predictor_phase(model)
    model[4](checkpoint(model[1:4], model[0](X), use_reentrant=reentrant)).sum().backward()
    del reference[2]
    reference(X).sum().backward()
    assert torch.allclose(model[1].linear.weight.grad, reference[1].linear.weight.grad)
    assert model[2].linear.weight.grad is None


class AttentionBlock(nn.Module):
    """Needs two arguments, so it cannot be probed at construction."""

    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(4, width)

    def forward(self, hidden, bias):
        return self.linear(hidden) + bias.sum(), bias, None, hidden.softmax(1)


class AttentionModel(nn.Module):
    def __init__(self, width=4, use_attention=False):
        super().__init__()
        self.layers = nn.ModuleList([AttentionBlock(), AttentionBlock(width)])
        self.use_attention = use_attention

    def forward(self, x):
        bias = torch.ones(4)
        for layer in self.layers:
            x, bias, _, attention = layer(hidden=x, bias=bias)
        return x * attention if self.use_attention else x + bias.sum()


def test_tuples_pass_through():
    model, x = AttentionModel(), torch.randn(5, 4)
    enter_predictor_phase(model, "layers.1")
    assert torch.equal(model(x), model.layers[0].linear(x) + 4 + 4)


def test_using_an_output_that_a_skipped_block_did_not_compute_raises():
    model = AttentionModel(use_attention=True)
    enter_predictor_phase(model, "layers.1")
    with pytest.raises(ValueError, match=r"extra output of block 'layers\.1'"):
        model(torch.randn(5, 4))


@pytest.mark.parametrize(
    ("factory", "skip", "x"),
    [(build_model, "2", X), (AttentionModel, "layers.1", torch.ones(5, 4))],
)
def test_torch_compile_builds_one_graph_per_phase(factory, skip, x):
    torch.compiler.reset()
    graphs, model = [], factory()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    scheduler = DepthScheduler(compiled, skip, epochs=6, schedule="alternate")
    outputs = []
    for epoch in range(6):
        scheduler.set_epoch(epoch)
        for _ in range(2):
            outputs.append(compiled(x))
            assert torch.allclose(outputs[-1], model(x))
    assert not torch.allclose(outputs[0], outputs[-1])
    assert len(graphs) == 2


def test_it_resumes_together_with_a_selective_loader():
    def train(stop, state=None):
        torch.manual_seed(0)
        model = build_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader = SelectiveLoader(DataLoader(TensorDataset(X, X.sum(1)), 4, shuffle=True))
        scheduler = DepthScheduler(model, ["2"], epochs=6, schedule="alternate")
        parts = model, optimizer, loader
        for part, saved in zip(parts, state or [], strict=False):
            part.load_state_dict(saved)
        for epoch in range(loader.epoch, stop):
            scheduler.set_epoch(epoch)
            for indices, (x, y) in loader:
                optimizer.zero_grad()
                loader.record(indices, (model(x)[:, 0] - y).square()).backward()
                optimizer.step()
        return round_trip_state([part.state_dict() for part in parts])

    torch.testing.assert_close(train(6, train(3))[0], train(6)[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("skip", "options", "message"),
    [
        (["2", "0"], {}, r"'0' changes the shape.*keeps the shape"),
        (["2", "1.lineer"], {}, r"no block named '1\.lineer'.*'1\.linear'"),
        ([Block()], {}, "Block is not in the model"),
        ([], {}, "at least one"),
        ("", {}, "no block named"),
        ("2", {"epochs": 0}, "epochs must be"),
        ("2", {"share": 1}, "share must be"),
        ("2", {"schedule": "paper"}, "alternate"),
    ],
)
def test_invalid_arguments_raise_and_leave_the_model_unchanged(skip, options, message):
    model = build_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        DepthScheduler(model, skip, **{"epochs": 4} | options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(m.training and "forward" not in vars(m) for m in model.modules())


def test_a_shape_change_that_the_probe_misses_raises_on_the_first_batch():
    model = AttentionModel(width=7)
    enter_predictor_phase(model, "layers.1")
    with pytest.raises(ValueError, match=r"'layers\.1' changes the shape"):
        model(torch.randn(5, 4))


def test_a_lazy_block_is_not_initialized_by_the_probe():
    model = build_model(Block(), nn.Sequential(nn.LazyLinear(4)))
    enter_predictor_phase(model).set_epoch(1)
    assert model(X).shape == (16, 1)


def test_a_block_used_twice_or_by_two_schedulers_raises():
    block = Block()
    with pytest.raises(ValueError, match="several names"):
        enter_predictor_phase(build_model(block, block))
    model = build_model()
    enter_predictor_phase(model)
    with pytest.raises(RuntimeError, match="detach"):
        enter_predictor_phase(model)


@pytest.mark.parametrize("epoch", [-1, 2, 0.5])
def test_an_epoch_out_of_range_changes_nothing(epoch):
    scheduler = enter_predictor_phase(build_model())
    with pytest.raises(ValueError, match="from 0 to 1"):
        scheduler.set_epoch(epoch)
    assert scheduler.phase == "predictor"
