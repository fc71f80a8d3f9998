"""Selects rows from batches of any common structure."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from sbloader._arrays import Indices, copy_to_device_of

_WORKAROUND_HINT = "or use a rule on stored losses, such as the default, which never splits batches"

type Merge = Callable[[list[Any]], Any]


class BatchIndexer:
    """Traverses tensors, arrays, tuples, lists, mappings and dataclasses down to their examples."""

    def __init__(self, is_default_collate: bool, merge: Merge | None) -> None:
        self._is_default_collate, self._merge = is_default_collate, merge
        self._is_example_list_by_path: dict[str, bool] = {}

    def count_rows(self, batch: Any, expected: int) -> int:
        """Return the number of examples in a batch from a loader of batch size `expected`."""
        if _is_array(batch):
            return len(batch)
        if _is_sequence(batch) and not any(map(_is_container, batch)):
            return len(batch)
        children = _get_children(batch)
        counts = {self.count_rows(child, expected) for child in children if _is_container(child)}
        if _is_sequence(batch) and not self._is_default_collate and len(counts) != 1:
            return len(batch)  # ragged examples
        # A ragged field may have any length, so a tensor field takes precedence.
        arrays = [len(child) for child in children if _is_array(child)]
        return arrays[0] if arrays else expected if expected in counts else min(counts, default=0)

    def take_rows[Batch](self, batches: list[Batch], lengths: list[int], rows: Indices) -> Batch:
        """Return `rows` of the concatenation of `batches`, which hold `lengths` examples."""
        if self._merge is not None:
            batches, lengths = [self._merge(batches)], [sum(lengths)]
        return cast(Batch, self._take_field(batches, lengths, rows, "batch"))

    def _take_field(self, parts: list[Any], lengths: list[int], rows: Indices, path: str) -> Any:
        first = parts[0]
        if _is_array(first):
            return _take_array(parts, lengths, rows, path)
        if _is_sequence(first) and self._is_example_list(parts, lengths, path):
            examples = [example for part in parts for example in part]
            return type(first)(examples[row] for row in rows)
        if not _is_container(first):
            if not all(np.isscalar(part) or part is None for part in parts) or len(set(parts)) > 1:
                raise ValueError(
                    f"{path} ({type(first).__name__}) belongs to a whole batch, so rows of several "
                    f"batches cannot share it. Make it one value per example, {_WORKAROUND_HINT}."
                )
            return first
        keys = _get_keys(first)
        if any(len(_get_keys(part)) != len(keys) for part in parts):
            raise _create_shape_error(path, [len(_get_keys(part)) for part in parts])
        taken = {
            key: self._take_field(
                [_get_child(part, key) for part in parts], lengths, rows, f"{path}[{key!r}]"
            )
            for key in keys
        }
        return _rebuild_container(first, taken)

    def _is_example_list(self, parts: list[Any], lengths: list[int], path: str) -> bool:
        """Return whether a list holds one item per example (ragged targets), not per field."""
        if hasattr(parts[0], "_fields") or [len(part) for part in parts] != lengths:
            return False
        if path not in self._is_example_list_by_path:
            has_batched_items = all(
                _has_row_count(item, len(part)) for part in parts for item in part
            )
            if self._is_default_collate:
                self._is_example_list_by_path[path] = isinstance(parts[0][0], str | bytes)
            elif has_batched_items and path != "batch" and lengths[0] > 1:
                raise ValueError(
                    f"{path} is a list of {lengths[0]} items with {lengths[0]} rows each, so "
                    f"either could be the examples. Stack it into one tensor, {_WORKAROUND_HINT}."
                )
            else:
                self._is_example_list_by_path[path] = not (has_batched_items and path == "batch")
        return self._is_example_list_by_path[path]


def _take_array(parts: list[Any], lengths: list[int], rows: Indices, path: str) -> Any:
    if [len(part) for part in parts] != lengths:
        raise ValueError(
            f"{path} has {[len(part) for part in parts]} rows in batches of {lengths} examples. "
            f"Make its first dimension the examples, {_WORKAROUND_HINT}."
        )
    first = parts[0]
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        raise _create_shape_error(path, [tuple(part.shape) for part in parts])
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)[rows]
    taken = torch.cat(parts)[copy_to_device_of(rows, first)]
    return taken.pin_memory() if first.is_cpu and first.is_pinned() else taken


def _create_shape_error(path: str, shapes: list[Any]) -> ValueError:
    return ValueError(
        f"{path} differs in shape between batches: {shapes}. Pass merge=, a function that pads a "
        f"list of batches and joins them into one, {_WORKAROUND_HINT}."
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_container(value: Any) -> bool:
    return _is_array(value) or isinstance(value, list | tuple | Mapping) or is_dataclass(value)


def _has_row_count(value: Any, count: int) -> bool:
    """Return whether `value` could be a field of a batch of `count` examples."""
    if _is_array(value) or (_is_sequence(value) and len(value) == count):
        return len(value) == count
    return _is_container(value) and all(
        _has_row_count(child, count) for child in _get_children(value)
    )


def _get_keys(value: Any) -> list[Any]:
    if is_dataclass(value) and not isinstance(value, Mapping):
        return [field.name for field in fields(value)]
    return list(value if isinstance(value, Mapping) else range(len(value)))


def _get_child(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, list | tuple | Mapping) else getattr(value, key)


def _get_children(value: Any) -> list[Any]:
    return [_get_child(value, key) for key in _get_keys(value)] if _is_container(value) else []


def _rebuild_container(template: Any, children: dict[Any, Any]) -> Any:
    if isinstance(template, MutableMapping):
        result = copy(template)
        result.update(children)
        return result
    if isinstance(template, Mapping):
        return children
    if hasattr(template, "_fields"):
        return type(template)(*children.values())
    return (
        type(template)(children.values())
        if _is_sequence(template)
        else replace(template, **children)
    )
