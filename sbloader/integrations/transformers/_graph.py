"""Questions about a loss that its autograd graph answers."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from sbloader.integrations.transformers._layout import BatchLayout

type Edge = tuple[Node, int]

# The operations of weight penalties. Any network applies some other operation to its inputs.
_PENALTY_OPERATIONS = frozenset(
    f"{name}Backward{overload}"
    for name in (
        *("Abs", "Add", "Cat", "Clone", "Div", "Exp", "LinalgVectorNorm", "Log", "MseLoss", "Mul"),
        *("Neg", "Norm", "Permute", "Pow", "Reciprocal", "Rsub", "Select", "Slice", "Sqrt"),
        *("Stack", "Sub", "T", "ToCopy", "Transpose", "UnsafeView", "View"),
    )
    for overload in (0, 1)
) | {"MeanBackward0", "SumBackward0"}


def get_edge(tensor: Tensor) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _walk_graph(tensor: Tensor, boundary: Collection[Edge] = ()) -> Iterator[Edge]:
    """Yield the edge of `tensor` and those that it depends on, without going past `boundary`."""
    stack = [get_edge(tensor)]
    visited = set(stack)
    while stack:
        yield (edge := stack.pop())
        if edge not in boundary:
            inputs = {(node, n) for node, n in edge[0].next_functions if node is not None} - visited
            visited |= inputs
            stack += inputs


def is_independent_of_batch(tensor: Tensor) -> bool:
    """Whether `tensor` has no gradient, or is computed from parameters alone, as a penalty is."""
    return not tensor.requires_grad or all(_is_penalty(node) for node, _ in _walk_graph(tensor))


def _is_penalty(node: Any) -> bool:
    if not node.next_functions:
        return isinstance(getattr(node, "variable", None), nn.Parameter)
    if node.name() == "MmBackward0":  # of two parameters, as in an orthogonality penalty
        return all(operand is not None for operand, _ in node.next_functions)
    return node.name() in _PENALTY_OPERATIONS


class CoupledExamplesError(Exception):
    """The loss of one example depends on the activations of another."""


def check_examples_are_separate(
    sums: Tensor,
    row_count: int,
    layout: BatchLayout,
    activations: Collection[Edge],
    nonlinear_results: Collection[Edge],
) -> bool:
    """Raise CoupledExamplesError unless `sums[i]` depends on example i's activations only.

    Backpropagates the sums of every other example as far as the nearest `activations`, whose
    other rows must get no gradient. Returns False if this batch cannot tell.

    Args:
        sums: One reduction's sum for each example.
        row_count: The first dimension of the tensor that was reduced.
        layout: The layout of the batch.
        activations: Outputs of the network, with the examples in their first dimension.
        nonlinear_results: Tensors that were computed from a reduction of the whole batch.
    """
    edges = list(_walk_graph(sums, activations))
    if any(edge in nonlinear_results for edge in edges):
        raise CoupledExamplesError
    if layout.example_count == 1:
        return False
    inputs = [GradientEdge(*edge) for edge in edges if edge in activations]
    if not inputs:
        return True
    has_gradient = False
    # DDP passes all outputs through one node, so the walk also finds activations that are unused.
    gradients = torch.autograd.grad(sums[::2].sum(), inputs, retain_graph=True, allow_unused=True)
    for gradient in (gradient for gradient in gradients if gradient is not None):
        norms = _sum_magnitudes(gradient, row_count, layout)
        if all((candidate[1::2] > 0).any() for candidate in norms):
            raise CoupledExamplesError
        has_gradient |= bool((norms[0] > 0).any())
    return has_gradient


def _sum_magnitudes(gradient: Tensor, row_count: int, layout: BatchLayout) -> list[Tensor]:
    """Return the L1 norm of each example's gradient, for each order that its rows may have."""
    magnitudes, count = gradient.abs(), layout.example_count
    norms = layout.sum_by_example(magnitudes)
    if norms is None:
        return []
    if layout.token_owners is not None or len(gradient) == count:
        return [norms]
    # Several rows per example are adjacent (multiple choice) or concatenated (pairs). The rows of
    # the loss are then ambiguous too, unless it has exactly one per example.
    concatenated = magnitudes.reshape(len(gradient) // count, count, -1).sum((0, 2))
    return [norms, concatenated] if row_count == count else []
