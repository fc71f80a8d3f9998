"""Follows each example's part of a loss through the scalar arithmetic after its reductions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sbloader.integrations.transformers._graph import is_independent_of_batch

# Operations are named without underscores, so `a + b`, `a += b` and `a.add_(b)` are all listed.
_SIGNS = {
    **dict.fromkeys(("add", "iadd", "radd"), (1, 1)),
    **dict.fromkeys(("sub", "isub", "subtract"), (1, -1)),
    "rsub": (-1, 1),
}
_PRODUCTS = {"mul", "imul", "rmul", "multiply"}
_QUOTIENTS = {"div", "idiv", "divide", "truediv", "itruediv", "true_divide"}
_COPIES = {
    *("bfloat16", "clone", "contiguous", "cpu", "cuda", "double", "flatten", "float", "half"),
    *("reshape", "squeeze", "to", "type", "type_as", "unsqueeze", "view", "view_as"),
}


@dataclass(frozen=True, eq=False)
class Term:
    """One reduction of the batch to a scalar."""

    sums: Tensor
    """Each example's unweighted sum."""
    row_count: int
    """The first dimension of the tensor that was reduced."""
    is_mean: bool
    divisors: Tensor | None
    """For a mean over class labels, each example's part of the divisor."""


class Decomposition(NamedTuple):
    """A tensor as a weighted sum over examples, plus a part that does not depend on the batch."""

    parts: Tensor
    """Each example's unweighted part: the tensor's shape, and a last dimension of examples."""
    terms: tuple[Term, ...]


def decompose_result(
    name: str,
    operands: Sequence[Any],
    decompositions: Sequence[Decomposition | None],
    result: Tensor,
) -> Decomposition | None:
    """Return the decomposition of `result`, or None if operation `name` is not linear.

    `decompositions` holds those of the `operands`, at least one of which has one.
    """
    known = [item for item in decompositions if item is not None]
    parts, terms = known[0].parts, tuple(term for item in known for term in item.terms)
    shape = (*result.shape, parts.shape[-1])
    if name in _COPIES and decompositions[0] is not None:
        return Decomposition(parts.reshape(shape), terms)
    others = [item for item, d in zip(operands, decompositions, strict=True) if d is None]
    if not all(is_independent_of_batch(item) for item in others if isinstance(item, Tensor)):
        return None
    if name in ("neg", "negative"):
        parts = -parts
    elif name in ("sum", "mean") and result.numel() == 1:
        parts = getattr(parts.reshape(-1, shape[-1]), name)(0).reshape(shape)
    elif name == "stack" and parts.ndim == 1:
        zeros = torch.zeros_like(parts)
        parts = torch.stack([zeros if item is None else item.parts for item in decompositions])
    elif len(operands) != 2:
        return None
    elif name in _SIGNS:
        signed = zip(_SIGNS[name], decompositions, strict=True)
        first, *rest = (sign * d.parts.to(parts.device) for sign, d in signed if d is not None)
        parts = sum(rest, first)
    elif name in _PRODUCTS and others:
        parts = parts * _align_factor(others[0], parts)
    elif name in _QUOTIENTS and decompositions[1] is None:
        parts = parts / _align_factor(others[0], parts)
    else:
        return None
    return Decomposition(parts, terms) if parts.shape == shape else None


def _align_factor(factor: Tensor | float, parts: Tensor) -> Tensor | float:
    if not isinstance(factor, Tensor) or (factor.is_cpu and not factor.ndim):
        return factor
    return factor.to(parts.device)[..., None]
