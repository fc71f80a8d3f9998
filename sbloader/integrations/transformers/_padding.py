"""Merges batches that were padded to different lengths."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from sbloader.integrations.transformers._layout import IGNORE_INDEX


def merge_padded(batches: list[Mapping[str, Tensor]], pad_token_id: int) -> dict[str, Tensor]:
    """Join tokenised batches into one: `merge=partial(merge_padded, pad_token_id=...)`.

    Pads on the right, which leaves every token at the position where it was scored.
    """
    fill = {"input_ids": pad_token_id, "labels": IGNORE_INDEX}
    if len({batch["input_ids"].shape[1] for batch in batches if "input_ids" in batch}) > 1:
        batches = [{"attention_mask": torch.ones_like(b["input_ids"]), **b} for b in batches]
    merged = {}
    for key in batches[0]:
        parts = [batch[key] for batch in batches]
        if parts[0].ndim == 2:
            width = max(part.shape[1] for part in parts)
            parts = [F.pad(p, (0, width - p.shape[1]), value=fill.get(key, 0)) for p in parts]
        merged[key] = torch.cat(parts)
    return merged
