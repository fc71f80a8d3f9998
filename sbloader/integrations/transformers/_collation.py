"""Wraps the Trainer's collator, so that a batch keeps track of its examples."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sbloader.integrations.transformers._layout import BatchLayout

type Inputs = dict[str, Any]


class _Example:
    """An example that is opaque to SelectiveLoader, which so moves it between batches whole."""

    def __init__(self, features: object) -> None:
        self.features = features


class Collator:
    """The `collate_fn` of the wrapped DataLoader. `unpack_batch` reads its batches."""

    def __init__(self, collate: Callable[[list[Any]], Inputs]) -> None:
        self.collate = collate
        self.is_deferred = False
        """Whether `unpack_batch` collates. A pool rule forms a batch from the examples of several,
        which only the collator can pad or concatenate correctly."""

    def __call__(self, examples: list[Any]) -> Inputs | list[_Example]:
        if self.is_deferred:
            return [_Example(features) for features in examples]
        return self._collate_examples(examples)

    def unpack_batch(self, batch: Inputs | list[_Example]) -> tuple[Inputs, BatchLayout]:
        """Return the model's inputs and their layout."""
        if isinstance(batch, list):
            batch = self._collate_examples([example.features for example in batch])
        inputs, lengths = batch["inputs"], batch["lengths"]
        return inputs, BatchLayout(len(lengths), _find_token_owners(inputs, lengths))

    def _collate_examples(self, examples: list[Any]) -> Inputs:
        # "lengths" has one row per example even where the inputs have one row in all.
        lengths = torch.tensor([_count_input_ids(features) for features in examples])
        return {"lengths": lengths, "inputs": self.collate(examples)}


def _count_input_ids(features: object) -> int:
    return len(features.get("input_ids", ())) if isinstance(features, Mapping) else 0


def _find_token_owners(inputs: Inputs, lengths: Tensor) -> Tensor | None:
    """Return the example at each position of a padding-free batch; None for a padded one."""
    input_ids = inputs.get("input_ids")
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        return None
    if len(input_ids) != 1 or len(lengths) == 1:
        return None
    padding = input_ids.shape[1] - int(lengths.sum())
    if padding < 0 or not lengths.any():
        raise ValueError(
            f"The collator concatenated {len(lengths)} examples into one row of "
            f"{input_ids.shape[1]} tokens, but their 'input_ids' hold {int(lengths.sum())}, so the "
            "boundaries between them are unknown. Tokenize and truncate in the dataset."
        )
    owners = torch.arange(len(lengths)).repeat_interleave(lengths)
    return torch.cat([owners, owners[-1:].expand(padding)])
