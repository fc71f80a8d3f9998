"""A SelectiveLoader behind the interface that the Trainer's loop expects."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor

from sbloader import PoolRule
from sbloader.integrations.transformers._collation import Collator, Inputs
from sbloader.integrations.transformers._layout import BatchLayout
from sbloader.torch import SelectiveLoader

_LABEL_SAMPLE_SIZE = 512


@dataclass
class PendingBatch:
    """A batch that the Trainer has fetched, and whose training step has not ended."""

    indices: Tensor
    layout: BatchLayout
    weights: Tensor | None
    """On the training device; None for 1."""
    metric_weights: Tensor | None
    """The same, except under a rule that does not weight the loss."""
    is_recorded: bool = False


class TrainBatches:
    """Yields the model's inputs only. Their indices and weights wait in `pending`, oldest first."""

    def __init__(
        self,
        loader: SelectiveLoader[Any],
        collator: Collator,
        accelerator: Accelerator,
        is_length_grouped: bool,
    ) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self.is_length_grouped = is_length_grouped
        self.pending: deque[PendingBatch] = deque()
        self._collator = collator
        self._device, self._non_blocking = accelerator.device, accelerator.non_blocking

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        self.pending.clear()
        self._collator.is_deferred = isinstance(self.loader.rule, PoolRule)
        for indices, batch in self.loader:
            inputs, layout = self._collator.unpack_batch(batch)
            if layout.token_owners is not None:
                token_owners = layout.token_owners.to(self._device, non_blocking=True)
                layout = BatchLayout(layout.example_count, token_owners)
            self.pending.append(PendingBatch(indices, layout, *self._get_weights(indices)))
            yield send_to_device(inputs, self._device, non_blocking=self._non_blocking)

    def _get_weights(self, indices: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return a batch's loss weights and metric weights."""
        if self.loader.has_unit_weights(indices):
            array = self.loader.get_metric_weights(indices)
            if array is None:
                return None, None
            return None, torch.from_numpy(array).to(self._device, non_blocking=True)
        weights = self.loader.weights(indices, like=torch.empty(0, device=self._device))
        return weights, weights

    def set_epoch(self, epoch: int) -> None:
        # Without a length, the Trainer counts epochs from 0 again when it resumes.
        self.loader.set_epoch(self.loader.epoch if self.loader.step_count is None else epoch)

    def estimate_label_count(self, is_causal: bool) -> float | None:
        """Return the mean number of labelled tokens per example; None if labels have no tokens."""
        size, counts = len(self.dataset), []
        generator = torch.Generator().manual_seed(0)
        with torch.random.fork_rng(devices=[]):  # a collator may mask tokens at random
            torch.default_generator.manual_seed(0)
            for index in torch.randperm(size, generator=generator)[:_LABEL_SAMPLE_SIZE].tolist():
                labels = self._collator.collate([self.dataset[index]]).get("labels")
                count = BatchLayout(1).count_labels(labels, is_causal)
                if count is None:
                    return None
                counts.append(count)
        return torch.cat(counts).mean().item() or None
