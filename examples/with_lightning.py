"""Trains an MLP on four regions of the plane with Lightning. Needs sbloader[lightning].

Run it with `python with_lightning.py`.
"""

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sbloader import SelectiveLoader
from sbloader.integrations.lightning import SelectionCallback

EPOCHS = 12


def generate_points(count: int) -> tuple[Tensor, Tensor]:
    points = torch.randn(count, 2)
    return points, (points.prod(1) > 0) + 2 * (points.norm(dim=1) > 1.2)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
        )

    def training_step(self, batch: tuple[Tensor, tuple[Tensor, Tensor]]) -> Tensor:
        indices, (points, labels) = batch
        losses = F.cross_entropy(self.mlp(points), labels, reduction="none")
        loader = self.trainer.train_dataloader
        assert isinstance(loader, SelectiveLoader)
        return loader.record(indices, losses)  # the importance-weighted mean

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def main() -> None:
    lightning.seed_everything(0)
    model = Classifier()
    dataset = TensorDataset(*generate_points(6400))
    loader = SelectiveLoader(DataLoader(dataset, 128, shuffle=True))
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        devices=1,
        callbacks=[SelectionCallback()],
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, loader)

    points, labels = generate_points(10_000)
    error = (model.mlp(points).argmax(1) != labels).float().mean()
    fraction = loader.stats()["examples_trained"] / (EPOCHS * len(dataset))
    print(f"{error:.2%} error after training on {fraction:.0%} of the baseline's examples")


if __name__ == "__main__":
    main()
