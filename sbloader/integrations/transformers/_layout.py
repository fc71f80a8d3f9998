"""Maps the rows of a tensor to the examples of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

IGNORE_INDEX = -100


@dataclass(frozen=True)
class BatchLayout:
    """Which example each row belongs to: its "owner", from 0 to `example_count - 1`.

    In a padded batch, the examples divide the first dimension into equal blocks, which covers
    both `[examples, ...]` and `[examples * tokens, ...]`. In a padding-free batch they are
    concatenated in one row, and `token_owners` holds the owner of each position.
    """

    example_count: int
    token_owners: Tensor | None = None

    def find_owners(self, shape: Sequence[int], device: torch.device) -> Tensor | None:
        """Return the owner of each element of a tensor of `shape`, or None if it has none."""
        if (token_owners := self._match_tokens(shape)) is not None:
            owners = token_owners.to(device)
        elif self._has_equal_blocks(shape):
            owners = torch.arange(self.example_count, device=device)
        else:
            return None
        return owners[:, None].expand(-1, prod(shape) // len(owners)).reshape(shape)

    def sum_by_example(self, values: Tensor, owners: Tensor | None = None) -> Tensor | None:
        """Return each example's sum of `values`, or None if the shape does not fit the batch.

        `owners` gives the owner of each row, for rows that were selected from the batch.
        """
        dtype = torch.promote_types(values.dtype, torch.float32)
        if owners is None and (owners := self._match_tokens(values.shape)) is None:
            if not self._has_equal_blocks(values.shape):
                return None
            if values.shape == (self.example_count,):
                return values.to(dtype)
            return values.reshape(self.example_count, -1).sum(1, dtype=dtype)
        row_sums = values.reshape(len(owners), -1 if len(owners) else 0).sum(1, dtype=dtype)
        return row_sums.new_zeros(self.example_count).index_add(
            0, owners.to(values.device), row_sums
        )

    def count_labels(self, labels: object, is_causal: bool) -> Tensor | None:
        """Return each example's number of labelled tokens, or None if `labels` has no tokens."""
        if not isinstance(labels, Tensor) or labels.ndim < 2:
            return None
        return self.sum_by_example((labels[..., 1:] if is_causal else labels) != IGNORE_INDEX)

    def _match_tokens(self, shape: Sequence[int]) -> Tensor | None:
        """The owners of a padding-free row, from which a causal loss may drop the last token."""
        if self.token_owners is None or not shape:
            return None
        length = shape[1] if len(shape) > 1 and shape[0] == 1 else shape[0]
        return self.token_owners[:length] if 0 <= len(self.token_owners) - length <= 1 else None

    def _has_equal_blocks(self, shape: Sequence[int]) -> bool:
        if 0 in shape:
            return False
        row_count = shape[0] if shape else 1
        if self.token_owners is not None:
            return row_count == self.example_count
        return row_count % self.example_count == 0
