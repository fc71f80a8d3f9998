"""Shows an example of a tokenized dataset in the report."""

from collections.abc import Mapping
from typing import Any

import torch


def decode_example(dataset: Any, tokenizer: Any, index: int) -> object:
    """Return the text of the example at `index`, or the example itself if it has no tokens."""
    example = dataset[index]
    if not isinstance(example, Mapping) or "input_ids" not in example:
        return example
    sequences = example["input_ids"]
    if len(sequences) == 0 or torch.as_tensor(sequences[0]).ndim == 0:
        sequences = [sequences]  # only multiple choice has several
    return "\n".join(tokenizer.decode(ids, skip_special_tokens=True) for ids in sequences)
