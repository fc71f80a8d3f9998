"""With keep=1, each integration trains exactly as its framework does with a stock loader."""

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from sbloader import Adaptive, Prioritized, SelectiveLoader, Uniform
from sbloader.integrations.accelerate import AcceleratedLoader
from sbloader.integrations.fabric import FabricLoader
from sbloader.integrations.lightning import SelectionCallback
from tests.helpers import parametrize_rules, train_epoch
from tests.test_lightning import create_trainer

EPOCHS, ACCUMULATION = 4, 2
SAVED_STEP = 12  # batches before the checkpoint: the second of the third epoch's five
SAVED_UPDATE = 7


class Job(lightning.LightningModule):
    """Five batches an epoch on each rank, in a fixed order. `rule=None` is the stock job."""

    def __init__(self, rule, size):
        super().__init__()
        torch.manual_seed(0)
        self.dataloader = DataLoader(TensorDataset(torch.randn(size, 4), torch.arange(size) % 3), 8)
        self.net, self.rule = nn.Linear(4, 3), rule
        self.losses, self.gradients = [], []

    def create_sharded_loader(self):
        if not dist.is_initialized():
            return self.dataloader
        dataset = self.dataloader.dataset
        return DataLoader(dataset, 8, sampler=DistributedSampler(dataset, shuffle=False))

    def create_optimizer(self):
        optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        optimizer.register_step_post_hook(
            lambda *_: self.gradients.append(self.net.weight.grad.clone())
        )
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def compute_loss(self, model, loader, batch):
        if self.rule is None:
            loss = F.cross_entropy(model(batch[0]), batch[1])
        else:
            indices, (x, y) = batch
            loss = loader.record(indices, F.cross_entropy(model(x), y, reduction="none"))
        self.losses.append(loss.detach().clone())
        if dist.is_initialized():  # a step's examples are the same, but not their ranks
            dist.all_reduce(self.losses[-1])
        return loss

    def training_step(self, batch):
        return self.compute_loss(self.net, self.trainer.train_dataloader, batch)

    def configure_optimizers(self):
        optimizer, scheduler = self.create_optimizer()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def iterate_steps(loader, is_resumed, save):
    """Yield each batch, and whether it completes an accumulation window."""
    first_epoch, first_step = divmod(SAVED_STEP if is_resumed else 0, len(loader))
    for epoch in range(first_epoch, EPOCHS):
        for step, batch in enumerate(loader, first_step + 1):
            yield batch, step % ACCUMULATION == 0 or step == len(loader)
            if epoch * len(loader) + step == SAVED_STEP:
                save()
        first_step = 0


def train_loop(job, model, state, backward, is_resumed, save):
    for batch, is_update in iterate_steps(state["loader"], is_resumed, save):
        backward(job.compute_loss(model, state["loader"], batch) / ACCUMULATION)
        if is_update:
            state["optimizer"].step()
            state["scheduler"].step()
            state["optimizer"].zero_grad()


def run_torch(job, directory, is_resumed):
    model, loader, path = job.net, job.create_sharded_loader(), directory / "state.pt"
    if dist.is_initialized():
        model, path = (
            nn.parallel.DistributedDataParallel(model),
            directory / f"{dist.get_rank()}.pt",
        )
    optimizer, scheduler = job.create_optimizer()
    loader = SelectiveLoader(loader, job.rule) if job.rule else loader
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}

    def save():
        if job.rule:
            loader.sync()
            torch.save({name: part.state_dict() for name, part in state.items()}, path)

    if is_resumed:
        for name, saved in torch.load(path).items():
            state[name].load_state_dict(saved)
    train_loop(job, model, state, torch.Tensor.backward, is_resumed, save)


def run_fabric(job, directory, is_resumed, **options):
    fabric, path = Fabric(accelerator="cpu", **options), directory / "fabric.ckpt"
    fabric.launch()
    optimizer, scheduler = job.create_optimizer()
    model, optimizer = fabric.setup(job.net, optimizer)
    loader = fabric.setup_dataloaders(job.dataloader)
    loader = FabricLoader(fabric, loader, job.rule) if job.rule else loader
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    if is_resumed:
        fabric.load(path, state)
    train_loop(job, model, state, fabric.backward, is_resumed, lambda: fabric.save(path, state))


def run_accelerate(job, directory, is_resumed, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION, **options)
    model, optimizer, scheduler, loader = accelerator.prepare(
        job.net, *job.create_optimizer(), job.dataloader
    )
    loader = AcceleratedLoader(accelerator, loader, job.rule) if job.rule else loader
    path = directory / "accelerate"
    if is_resumed:
        accelerator.load_state(path)
    for batch, _ in iterate_steps(loader, is_resumed, lambda: accelerator.save_state(path)):
        with accelerator.accumulate(model):
            accelerator.backward(job.compute_loss(model, loader, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def run_lightning(job, directory, is_resumed, **options):
    name = "resumed" if is_resumed else "selective" if job.rule else "stock"
    callbacks = [ModelCheckpoint(directory, name, every_n_train_steps=SAVED_UPDATE, save_top_k=-1)]
    loader = job.create_sharded_loader()
    if job.rule:
        loader, callbacks = SelectiveLoader(loader, job.rule), [*callbacks, SelectionCallback()]
    options |= {"max_epochs": EPOCHS, "accumulate_grad_batches": ACCUMULATION}
    path = directory / "selective.ckpt" if is_resumed else None
    create_trainer(*callbacks, **options).fit(job, loader, ckpt_path=path)


def check_equivalence(run, rule, directory, size=37):
    stock, selective, resumed = Job(None, size), Job(rule, size), Job(rule, size)
    run(stock, directory, is_resumed=False)
    run(selective, directory, is_resumed=False)
    if dist.is_initialized():
        dist.barrier()  # rank 0 has written the checkpoint
    run(resumed, directory, is_resumed=True)
    assert (len(stock.losses), len(stock.gradients)) == (EPOCHS * 5, EPOCHS * 3)
    for job, step, update in ((selective, 0, 0), (resumed, SAVED_STEP, SAVED_UPDATE)):
        torch.testing.assert_close(job.losses, stock.losses[step:])
        torch.testing.assert_close(job.gradients, stock.gradients[update:])
        torch.testing.assert_close(job.net.weight, stock.net.weight)


@parametrize_rules([Adaptive(), Prioritized(1), Uniform(1)])
@pytest.mark.parametrize("run", [run_torch, run_lightning, run_fabric, run_accelerate])
def test_losses_gradients_updates_and_resume_equal_the_stock_ones(tmp_path, run, rule):
    check_equivalence(run, rule, tmp_path)


def test_fabric_logs_each_epochs_stats(tmp_path):
    logger = CSVLogger(tmp_path)
    loader = FabricLoader(Fabric(accelerator="cpu", loggers=logger), DataLoader(range(40), 8))
    for _ in range(2):
        train_epoch(loader)
    for name in ("epoch", "train_loss", "variance_reduction", "batch_size"):
        logged = [row[f"selection/{name}"] for row in logger.experiment.metrics]
        assert logged == [summary[name] for summary in loader.history]
