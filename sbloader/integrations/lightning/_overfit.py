"""The loader for `Trainer(overfit_batches=...)`, which trains on the same batches every epoch."""

from typing import Any

from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import DataLoader, SequentialSampler

from sbloader.torch import SelectiveLoader


class OverfitLoader(SelectiveLoader[Any]):
    """Yields the dataset in order, in which the default rule selects nothing."""

    def __init__(self, loader: SelectiveLoader[Any]) -> None:
        inner, is_stream = loader.loader, loader.dataset_size is None
        if not is_stream:
            if not isinstance(inner, DataLoader):
                raise ValueError(
                    f"overfit_batches cannot turn off the shuffling of a {type(inner).__name__}. "
                    "Wrap a DataLoader, or use limit_train_batches with a loader in a fixed order."
                )
            inner = _update_dataloader(inner, SequentialSampler(loader.dataset))
        super().__init__(inner, seed=0, shard=not is_stream)

    @property
    def sampler(self) -> Any:
        """With any other sampler, Lightning would try to rebuild this loader as a DataLoader."""
        return SequentialSampler(range(self.dataset_size or 0))
