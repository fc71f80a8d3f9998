import datasets
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.state import GradientState
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from sbloader import Prioritized, SelectiveLoader
from sbloader.integrations.accelerate import AcceleratedLoader
from tests.helpers import (
    ADAPTIVE,
    ROOT,
    SizedStream,
    Stream,
    compute_losses,
    create_loader,
    train_epoch,
)


def create_dataloader(size=78):
    return DataLoader(range(size), 8, shuffle=True)


@pytest.mark.parametrize(
    "create",
    [
        lambda accelerator: AcceleratedLoader(accelerator, create_dataloader(), ADAPTIVE),
        lambda accelerator: AcceleratedLoader(accelerator, DataLoader(Stream(range(78)), 8)),
        lambda accelerator: AcceleratedLoader(accelerator, DataLoader(SizedStream(range(78)), 8)),
        lambda _: SelectiveLoader(create_dataloader(160), Prioritized()),
    ],
)
def test_accumulation_ends_with_each_epoch(create):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    loader = create(accelerator)
    for first_step, expected in ((0, [3, 7, 9]), (0, [3, 7, 9]), (4, [7, 9])):
        loader.seek(first_step)
        optimizer_steps = []
        for step, (indices, _) in enumerate(loader, first_step):
            with accelerator.accumulate():
                loader.record(indices, compute_losses(indices))
                optimizer_steps += [step] * accelerator.sync_gradients
        assert optimizer_steps == expected
    next(iter(loader))
    assert not GradientState().in_dataloader


@pytest.mark.parametrize("is_restored", [False, True])
def test_skip_first_batches_counts_from_the_start_of_the_epoch(tmp_path, is_restored):
    accelerator, reference = Accelerator(cpu=True), create_loader(ADAPTIVE, 78)
    prepared = accelerator.prepare(create_dataloader())
    loader = AcceleratedLoader(accelerator, prepared, ADAPTIVE, seed=0)
    if is_restored:
        train_epoch(loader, steps=4)
        accelerator.save_state(tmp_path)
        train_epoch(loader)
        accelerator.load_state(tmp_path)
    assert train_epoch(accelerator.skip_first_batches(loader, 4)) == train_epoch(reference)[4:]
    assert len(train_epoch(loader)) == 10
    assert len(list(accelerator.skip_first_batches(prepared, 4))) == 6


def test_the_line_in_the_error_of_the_skip_function_works():
    loader = create_loader()
    with pytest.raises(AttributeError, match=r"loader\.seek\(step\)"):
        skip_first_batches(loader, 4)
    loader.seek(4)
    assert train_epoch(loader) == train_epoch(create_loader())[4:]


def test_a_checkpoint_of_the_old_default_rule_resumes(tmp_path):
    stored = torch.load(ROOT / "tests/stored/loader-states-v1-1-rank.pt")["shuffled Prioritized"]
    accelerator = Accelerator(cpu=True)
    loader = AcceleratedLoader(accelerator, create_dataloader(240))
    accelerator.save_state(tmp_path)
    torch.save(stored["state"], tmp_path / "custom_checkpoint_0.pkl")
    accelerator.load_state(tmp_path)
    assert train_epoch(loader) == [indices for indices, _ in stored["following_epochs"][0][0]]
    assert len(loader) == len(train_epoch(loader)) == 15


def test_a_stream_is_reshuffled_as_by_a_prepared_loader():
    def read_epochs(wrap):
        stream = datasets.Dataset.from_dict({"n": range(32)}).to_iterable_dataset(4).shuffle(seed=0)
        accelerator = Accelerator(cpu=True)
        loader = wrap(accelerator, accelerator.prepare(DataLoader(stream, 8)))
        return [list(loader) for _ in range(2)]

    expected = [[b["n"].tolist() for b in epoch] for epoch in read_epochs(lambda _, loader: loader)]
    epochs = [[b["n"].tolist() for _, b in epoch] for epoch in read_epochs(AcceleratedLoader)]
    assert epochs == expected
    assert epochs[0] != epochs[1]


def test_each_epochs_stats_reach_the_trackers(tmp_path):
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    loader = AcceleratedLoader(accelerator, create_dataloader(), ADAPTIVE)
    for _ in range(4):
        train_epoch(loader)
    accelerator.end_training()
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    for name in ("train_loss", "variance_reduction", "batch_size"):
        logged = {event.step: event.value for event in events.Scalars(f"selection/{name}")}
        assert logged == pytest.approx({entry["epoch"]: entry[name] for entry in loader.history})
