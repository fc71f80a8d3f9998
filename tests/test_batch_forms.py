"""Batches of every usual structure keep their form, and each row stays with its index."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from sbloader import Prioritized, SelectiveBackprop
from tests.helpers import IndexDataset, Stream, compute_losses, parametrize_rules, wrap_loader

Pair = namedtuple("Pair", "x name")


@dataclass
class Record:
    x: torch.Tensor
    names: list


def create_boxes(n):
    return torch.full((n % 3 + 1, 4), n)


def create_default_collate(example):
    return lambda numbers: default_collate([example(n) for n in numbers])


# Each collates a list of numbers, so it also gives the batch expected for some indices.
FORMS = {
    "tensor": torch.tensor,
    "array": np.array,
    "tuple": create_default_collate(lambda n: (torch.full((2,), n), n, f"text {n}")),
    "named tuple": create_default_collate(lambda n: Pair(n, str(n))),
    "dict": create_default_collate(
        lambda n: {"x": n, "deep": {"name": str(n), "views": [n, -n, 2 * n]}}
    ),
    "dataclass": lambda ns: Record(torch.tensor(ns), [str(n) for n in ns]),
    "strings": lambda ns: [str(n) for n in ns],
    "ragged": lambda ns: (torch.tensor(ns), [create_boxes(n) for n in ns]),
    "detection": lambda ns: tuple(
        zip(*[(create_boxes(n), {"boxes": create_boxes(n)}) for n in ns], strict=True)
    ),
    "list of dicts": lambda ns: [{"id": n, "boxes": create_boxes(n)} for n in ns],
    "constant": lambda ns: {"x": torch.tensor(ns), "task": "same", "mask": None},
}


def create_random_score(batch_size):
    return lambda batch: torch.rand(batch_size)


@parametrize_rules([Prioritized(), SelectiveBackprop()])
@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("form", FORMS)
def test_batch_structure_is_preserved(rule, form, batch_size):
    baseline_loader = DataLoader(IndexDataset(48), batch_size, shuffle=True, collate_fn=FORMS[form])
    loader = wrap_loader(baseline_loader, rule, create_random_score(batch_size))
    for _ in range(5):
        for indices, batch in loader:
            assert repr(batch) == repr(FORMS[form](indices.tolist()))
            loader.record(indices, compute_losses(indices))


@pytest.mark.parametrize("form", FORMS)
def test_stream_batch_structure_is_preserved(form):
    baseline_loader = DataLoader(Stream(range(48)), 4, collate_fn=FORMS[form])
    items = list(wrap_loader(baseline_loader, SelectiveBackprop(), create_random_score(4)))
    assert len(items) == 4
    assert [repr(batch) for _, batch in items] == [repr(FORMS[form](i.tolist())) for i, _ in items]


def test_list_field_of_batch_length_is_not_split_as_examples():
    examples = [{"views": [n, n + 100, n + 200]} for n in range(36)]
    for indices, batch in wrap_loader(
        DataLoader(Stream(examples), 3), SelectiveBackprop(), create_random_score(3)
    ):
        assert torch.equal(torch.stack(batch["views"]), indices + torch.tensor([[0], [100], [200]]))


def collate_padded(numbers):
    return pad_sequence([torch.full((n + 1,), n) for n in numbers], batch_first=True)


def test_padded_batches_are_merged():
    def merge(batches):
        return pad_sequence([row for batch in batches for row in batch], batch_first=True)

    baseline_loader = DataLoader(Stream(range(48)), 4, collate_fn=collate_padded)
    for indices, batch in wrap_loader(
        baseline_loader, SelectiveBackprop(), create_random_score(4), merge=merge
    ):
        assert torch.equal(batch[:, 0], indices)


@pytest.mark.parametrize(
    ("collate", "hint"),
    [
        (collate_padded, "merge="),
        (
            lambda ns: (torch.tensor(ns), torch.cat([create_boxes(n) for n in ns])),
            "first dimension",
        ),
        (lambda ns: (torch.tensor(ns), float(sum(ns))), "one value per example"),
        (lambda ns: (torch.tensor(ns), [torch.ones(4)] * 4), "Stack it"),
    ],
)
def test_unsplittable_batches_raise_on_the_first_batch(collate, hint):
    loader = wrap_loader(
        DataLoader(IndexDataset(48), 4, collate_fn=collate),
        SelectiveBackprop(),
        create_random_score(4),
    )
    with pytest.raises(ValueError, match=hint):
        next(iter(loader))
