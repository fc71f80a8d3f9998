"""Loaders of timm, Fabric, accelerate, torchdata and WebDataset."""

import numpy as np
import pytest
import torch
import webdataset
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.fabric import Fabric
from PIL import Image
from timm.data import FastCollateMixup
from timm.data import create_loader as create_timm_loader
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import BatchSampler, DataLoader, Dataset, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from sbloader import Prioritized, SelectiveBackprop, SelectiveLoader
from tests.helpers import (
    ADAPTIVE,
    compute_losses,
    create_loader,
    flatten,
    parametrize_rules,
    round_trip_state,
    train_epoch,
    train_weighted_epoch,
    wrap_loader,
)


def create_dataloader(loader_class=DataLoader, **options):
    return loader_class(range(78), 8, shuffle=True, **options)


def prepare(**options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    return accelerator.prepare(create_dataloader())


def create_started_stateful_loader():
    loader = create_dataloader(StatefulDataLoader)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    return loader


EQUIVALENT_LOADERS = {
    "timm multi-epoch": lambda: create_dataloader(MultiEpochsDataLoader),
    "Fabric": lambda: Fabric(accelerator="cpu").setup_dataloaders(create_dataloader()),
    "accelerate": prepare,
    "accelerate dispatcher": lambda: prepare(dispatch_batches=True),
    "accelerate seedable": lambda: prepare(use_seedable_sampler=True),
    "accelerate stateful": lambda: prepare(use_stateful_dataloader=True),
    "torchdata with a position": create_started_stateful_loader,
}


@parametrize_rules([ADAPTIVE, SelectiveBackprop()])
@pytest.mark.parametrize("name", EQUIVALENT_LOADERS)
def test_a_wrapper_selects_as_its_dataloader_does(name, rule):
    loader, reference = wrap_loader(EQUIVALENT_LOADERS[name](), rule), create_loader(rule, 78)
    assert (len(loader), loader.batch_size, loader.dataset) == (len(reference), 8, range(78))
    for _ in range(4):
        assert train_weighted_epoch(loader) == train_weighted_epoch(reference)
    assert all(torch.equal(indices, batch) for indices, batch in loader)


@pytest.mark.parametrize("framework", ["Fabric", "accelerate"])
def test_a_prepared_loader_moves_batches_but_not_indices(framework):
    if framework == "Fabric":
        prepared = Fabric(accelerator="cpu").setup_dataloaders(create_dataloader())
        prepared._device = torch.device("meta")
    else:
        prepared = prepare()
        prepared.device = torch.device("meta")
    indices, batch = next(iter(SelectiveLoader(prepared)))
    assert (indices.device.type, batch.device.type) == ("cpu", "meta")


class GrayImages(Dataset):
    """Image n has the label n, and every pixel has the value n."""

    transform = None

    def __len__(self):
        return 78

    def __getitem__(self, index):
        return self.transform(Image.fromarray(np.full((8, 8, 3), index, np.uint8))), index


def create_image_loader(**options):
    options = {"device": "cpu", "num_workers": 0, "mean": (0,) * 3, "std": (1,) * 3} | options
    return create_timm_loader(GrayImages(), 8, 8, is_training=True, color_jitter=0, **options)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (ADAPTIVE, {}),
        (SelectiveBackprop(), {"sampler_seed": 1}),
        (Prioritized(), {"use_prefetcher": False}),
        (ADAPTIVE, {"use_multi_epochs_loader": True, "num_workers": 1}),
    ],
)
def test_timms_loaders_normalize_the_selected_images(rule, options):
    timm_loader = create_image_loader(**options)
    if "num_workers" in options:
        timm_loader.loader.multiprocessing_context = "fork"  # saves the worker's imports
    loader = wrap_loader(timm_loader, rule, lambda b: compute_losses(b[1]))
    assert (len(loader), loader.batch_size) == (round(9 * rule.keep), 8)
    for _ in range(6):
        for indices, (images, labels) in loader:
            assert torch.equal(labels, indices)
            torch.testing.assert_close(images.mean((1, 2, 3)), indices / 255)
            loader.record(indices, compute_losses(indices))
    assert (torch.tensor(flatten(train_epoch(loader))) % 10 == 0).float().mean() > 0.2


def test_mixing_in_the_collate_function_raises():
    with pytest.raises(ValueError, match="mix in the loop"):
        SelectiveLoader(create_image_loader(collate_fn=FastCollateMixup(num_classes=78)))


@pytest.fixture
def dataset(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "shard.tar")) as writer:
        for number in range(78):
            writer.write({"__key__": str(number), "cls": number})
    return (
        webdataset.WebDataset(str(tmp_path / "shard.tar"), shardshuffle=0).decode().to_tuple("cls")
    )


def collate_numbers(numbers):
    return [default_collate(numbers)]


def create_node():
    return nodes.IterableWrapper(range(78))


PIPELINES = {
    "WebLoader batches": lambda dataset: webdataset.WebLoader(dataset, batch_size=8),
    "dataset batches": lambda dataset: webdataset.WebLoader(dataset.batched(8), batch_size=None),
    "DataLoader": lambda dataset: DataLoader(dataset.batched(batchsize=8), batch_size=None),
    "rebatched": lambda dataset: (
        webdataset.WebLoader(dataset.batched(5), batch_size=None)
        .unbatched()
        .map_tuple(int)
        .batched(8)
        .with_length(10, silent=True)
    ),
    "Batcher": lambda _: nodes.Loader(
        nodes.ParallelMapper(nodes.Batcher(create_node(), 8, False), collate_numbers, 0, prebatch=3)
    ),
    "batch sampler": lambda _: nodes.Loader(
        nodes.Mapper(nodes.SamplerWrapper(BatchSampler(range(78), 8, False)), collate_numbers)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_a_stream(dataset, name):
    pipeline = PIPELINES[name](dataset)
    loader, resumed = SelectiveLoader(pipeline), SelectiveLoader(PIPELINES[name](dataset))
    expected = [numbers.tolist() for (numbers,) in pipeline]
    assert [numbers.tolist() for _, (numbers,) in loader] == expected
    train_epoch(loader, steps=4)
    resumed.load_state_dict(round_trip_state(loader.state_dict()))
    assert [numbers.tolist() for _, (numbers,) in resumed] == expected[4:]
    selective = wrap_loader(pipeline, SelectiveBackprop(), lambda b: compute_losses(b[0]))
    batches = [numbers.tolist() for _, (numbers,) in selective]
    assert [len(batch) for batch in batches] == [8] * 3
    assert {0, 10, 20, 30} <= set(flatten(batches))


@pytest.mark.parametrize(
    "create",
    [
        lambda dataset: dataset,
        lambda dataset: webdataset.WebLoader(dataset, batch_size=8).unbatched(),
        lambda _: nodes.Loader(create_node()),
        lambda _: nodes.Batcher(create_node(), 8),
    ],
)
def test_the_line_in_an_unbatched_pipelines_error_works(dataset, create):
    with pytest.raises(ValueError, match="no batch size") as error:
        SelectiveLoader(create(dataset))
    names = vars(nodes) | {"SelectiveLoader": SelectiveLoader, "WebLoader": webdataset.WebLoader}
    line = str(error.value).split(": ")[-1]
    loader = eval(line, names | {"dataset": dataset, "node": create_node()})
    assert train_epoch(loader)[0] == list(range(64))
