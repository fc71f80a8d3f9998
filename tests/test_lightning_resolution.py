import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from sbloader import SelectiveLoader
from sbloader.integrations.lightning import ResolutionCallback, SelectionCallback
from tests.test_lightning import create_trainer

IMAGES = torch.zeros(2, 3, 32, 32)


class ImageModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.unused = torch.nn.Conv2d(3, 1, 1), torch.nn.Identity()
        self.training_sides, self.validation_sides = [], []

    def training_step(self, batch):
        indices, images = batch
        output = self.net(images)
        self.training_sides.append(output.shape[-1])
        return self.trainer.train_dataloader.record(indices, output.mean((1, 2, 3)))

    def validation_step(self, images):
        self.validation_sides.append(self.net(images).shape[-1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(name, **options):
    module = ImageModule()
    trainer = create_trainer(SelectionCallback(), ResolutionCallback(name), **options)
    trainer.fit(module, SelectiveLoader(DataLoader(IMAGES, 2)), DataLoader(IMAGES, 2))
    return module


def test_training_inputs_follow_the_schedule_and_validation_is_at_full_size():
    module = fit("net")
    assert module.training_sides == [16, 16, 24, 24, 32, 32]
    assert module.validation_sides == [32] * 6
    assert not module.net._forward_pre_hooks


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unused", {}, "did not call the submodule 'unused'"),
        ("net", {"max_steps": 3}, "no max_steps"),
    ],
)
def test_invalid_configurations_raise(name, options, message):
    with pytest.raises(ValueError, match=message):
        fit(name, **options)
