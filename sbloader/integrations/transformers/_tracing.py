"""Runs any loss function with a weight on each example, and finds each example's loss.

The loss function itself runs: nothing here knows a formula. A `TorchFunctionMode` observes it,
and replaces each differentiable reduction of the batch, `elements.sum() / divisor`, by
`(weights * elements).sum() / divisor`. With weights of 1 that is the same loss. With other weights
it scales each example's gradient, provided that the loss is linear in these reductions (checked on
every batch) and that no element depends on another example (checked whenever the loss runs a new
sequence of operations). The mode is off inside the backbone, where most operations are.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from sbloader.integrations.transformers._graph import (
    CoupledExamplesError,
    Edge,
    check_examples_are_separate,
    get_edge,
    is_independent_of_batch,
)
from sbloader.integrations.transformers._layout import BatchLayout
from sbloader.integrations.transformers._reductions import (
    REDUCTIONS,
    TorchFunction,
    expand_reduction,
)
from sbloader.integrations.transformers._terms import Decomposition, Term, decompose_result

_LAYERS = frozenset({F.linear, F.conv1d, F.conv2d, F.conv3d, F.embedding})
_ROW_SELECTIONS = frozenset({Tensor.__getitem__, Tensor.masked_select, torch.masked_select})
_OVERRIDE_HINT = (
    "Override compute_example_losses(model, inputs) to return one loss per example, as a tensor "
    "of shape (batch size,). For the load-balancing loss of a mixture of experts, you can instead "
    "set output_router_logits=False in the model's config and router_aux_loss_coef=0 in SFTConfig."
)


class Weighting(NamedTuple):
    weights: Tensor | None = None
    """One per example; None for 1."""
    token_mean_scale: Tensor | None = None
    """A factor for every mean over labelled tokens; None for 1."""


class LossTracer:
    """Traces the losses of one model, and remembers which sequences of operations it checked.

    Args:
        model: The model, whose backbones are not traced.
        is_offloaded: Whether saved activations are offloaded. They can be restored only once, so
            those outside the backbones, which the check also reads, then stay on the device.
    """

    def __init__(self, model: nn.Module, is_offloaded: bool = False) -> None:
        self.model = model
        self._backbones = [module for module in model.modules() if _is_backbone(module)]
        self._is_offloaded = is_offloaded
        self._checked_traces: set[int] = set()

    def trace_loss[T](
        self, compute_loss: Callable[[], T], layout: BatchLayout, weighting: Weighting
    ) -> tuple[T, Decomposition]:
        """Return the weighted result of `compute_loss`, a loss or `(loss, outputs)`, and its parts.

        Raises:
            ValueError: If the loss is not a sum of one loss per example.
        """
        is_training = torch.is_grad_enabled()
        mode = _WeightingMode(layout, weighting, is_training, self._is_offloaded)
        with ExitStack() as stack:
            for backbone in self._backbones:
                stack.enter_context(backbone.register_forward_pre_hook(mode.enter_backbone))
                stack.enter_context(backbone.register_forward_hook(mode.exit_backbone))
            # Also when scoring: requires_grad tells a loss from a divisor such as mask.sum().
            stack.enter_context(torch.enable_grad())
            stack.callback(mode.suspend)
            mode.resume()
            result = compute_loss()
        loss = result[0] if isinstance(result, tuple) else result
        decomposition = mode.get_decomposition(loss)
        if decomposition is None or decomposition.parts.numel() != layout.example_count:
            raise ValueError(
                f"The loss cannot be weighted by example: {mode.failure}. {_OVERRIDE_HINT}"
            )
        parts = decomposition.parts.flatten()
        if is_training:
            self._check_terms(mode, decomposition.terms, layout)
        return result, Decomposition(parts if is_training else parts.detach(), decomposition.terms)

    def _check_terms(
        self, mode: "_WeightingMode", terms: tuple[Term, ...], layout: BatchLayout
    ) -> None:
        key = hash((*mode.operations, *map(mode.terms.index, terms)))
        if key in self._checked_traces:
            return
        try:
            results = [
                check_examples_are_separate(
                    term.sums, term.row_count, layout, mode.activations, mode.nonlinear_results
                )
                for term in terms
            ]
        except CoupledExamplesError:
            raise ValueError(
                "The loss cannot be weighted by example: it combines the outputs of different "
                "examples, as in-batch negatives and batch statistics do, or it reduces a tensor "
                f"whose rows are not in the order of the batch. {_OVERRIDE_HINT}"
            ) from None
        if all(results):
            self._checked_traces.add(key)


class _WeightingMode(TorchFunctionMode):
    """The state of one call of a loss function."""

    def __init__(
        self, layout: BatchLayout, weighting: Weighting, is_training: bool, is_offloaded: bool
    ) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self.activations: set[Edge] = set()
        self.nonlinear_results: set[Edge] = set()
        self.operations: list[object] = []
        self.failure = (
            "it is not computed by sum(), mean() or a loss of torch.nn.functional from a tensor "
            f"with rows for each of the batch's {layout.example_count} examples"
        )
        self._layout, self._weighting = layout, weighting
        self._is_training, self._is_offloaded = is_training, is_offloaded
        self._contexts = ExitStack()
        self._was_grad_enabled = True
        # By id. Each entry holds its tensor, so that the id is not reused.
        self._decompositions: dict[int, tuple[Tensor, Decomposition]] = {}
        # The owners of rows that were selected by a mask or by indices, and of their results.
        self._row_owners = WeakIdKeyDictionary()

    def resume(self) -> None:
        self.suspend()
        self._contexts.enter_context(self)
        if self._is_offloaded:
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            self._contexts.enter_context(hooks)

    def suspend(self) -> None:
        self._contexts.close()

    @torch.compiler.disable
    def enter_backbone(self, module: nn.Module, args: object) -> None:
        self.suspend()
        self._was_grad_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(self._was_grad_enabled and self._is_training)

    @torch.compiler.disable
    def exit_backbone(self, module: nn.Module, args: object, outputs: object) -> None:
        torch.set_grad_enabled(self._was_grad_enabled)
        for position, tensor in enumerate(_iterate_float_tensors(outputs)):
            if self._was_grad_enabled and not self._is_training:
                tensor.requires_grad_()
            elif tensor.requires_grad:
                self.activations.add(get_edge(tensor))
            if position == 0 and self._layout.token_owners is None:
                self.operations.append(len(tensor) / self._layout.example_count)
        self.resume()

    def get_decomposition(self, value: object) -> Decomposition | None:
        tensor, decomposition = self._decompositions.get(id(value), (None, None))
        return decomposition if tensor is not None and tensor.requires_grad else None

    @torch.compiler.disable
    def __torch_function__(
        self,
        function: TorchFunction,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        operands = args[0] if function in (torch.stack, torch.cat) and args else args
        is_scalar_arithmetic = any(map(self.get_decomposition, operands))
        result = None
        if function in REDUCTIONS and not is_scalar_arithmetic:
            result = self._reduce_with_weights(function, args, kwargs)
        if result is None:
            result = function(*args, **kwargs)
        if is_scalar_arithmetic and function is Tensor.__setitem__:
            self._follow_arithmetic(function, operands, kwargs, args[0])
        if not isinstance(result, Tensor):
            return result
        if is_scalar_arithmetic:
            self._follow_arithmetic(function, operands, kwargs, result)
        if result.requires_grad:
            self.operations.append(function)
            self._follow_rows(function, args, result)
        return result

    def _reduce_with_weights(
        self, function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Return the weighted reduction, or None for a call that is not one over the batch."""
        if not torch.is_grad_enabled() or not any(getattr(x, "requires_grad", 0) for x in args):
            return None
        reduction = expand_reduction(function, args, kwargs)
        if reduction is None or is_independent_of_batch(reduction.elements):
            return None
        elements, divisor, target_weights = reduction
        owners = self._find_row_owners(args, elements)
        sums = self._layout.sum_by_example(elements, owners)
        if sums is None:
            return None
        weights, token_mean_scale = self._weighting
        result = (sums if weights is None else sums * weights.to(sums.device)).sum()
        parts, divisors = sums, None
        if divisor is not None:
            result, parts = result / divisor, sums / divisor
        if target_weights is not None:
            divisors = self._layout.sum_by_example(target_weights, owners)
            is_token_mean = owners is not None or elements.numel() > len(sums)
            if token_mean_scale is not None and is_token_mean:
                result = result * token_mean_scale.to(result.device)
        result = result.to(elements.dtype)
        term = Term(sums, len(elements) if elements.ndim else 1, divisor is not None, divisors)
        self.terms.append(term)
        self._decompositions[id(result)] = result, Decomposition(parts, (term,))
        return result

    def _follow_arithmetic(
        self, function: TorchFunction, operands: Any, kwargs: dict[str, Any], result: Tensor
    ) -> None:
        name = function.__name__.strip("_")
        decompositions = [self.get_decomposition(operand) for operand in operands]
        decomposition = None
        if kwargs.keys().isdisjoint(("alpha", "other", "rounding_mode")):
            decomposition = decompose_result(name, operands, decompositions, result)
        if decomposition is not None:
            self._decompositions[id(result)] = result, decomposition
        elif result.requires_grad:
            self._decompositions.pop(id(result), None)  # an in-place operation
            self.nonlinear_results.add(get_edge(result))
            self.failure = (
                f"its operation {name!r} is not linear in the examples' losses, or has an operand "
                "that is not a sum or a mean over the examples"
            )

    def _follow_rows(self, function: TorchFunction, args: tuple[Any, ...], result: Tensor) -> None:
        is_layer = function in _LAYERS and len(args) > 1 and isinstance(args[1], nn.Parameter)
        if is_layer and len(result) == self._layout.example_count:
            self.activations.add(get_edge(result))
        owners = self._select_owners(*args[:2]) if function in _ROW_SELECTIONS else None
        if owners is None and self._row_owners and "scatter" not in function.__name__:
            owners = self._find_row_owners(args, result)
        if owners is not None and owners.shape == result.shape[:1]:
            self._row_owners[result] = owners

    def _select_owners(self, source: Tensor, index: object = None) -> Tensor | None:
        """Return the owners of the rows of `source[index]`, if `index` is a mask or indices."""
        index = index[0] if isinstance(index, tuple) and index else index
        if not isinstance(index, Tensor) or not index.ndim or is_independent_of_batch(source):
            return None
        shape = index.shape if index.dtype == torch.bool else source.shape[:1]
        owners = self._find_row_owners((source,), source)
        if owners is None:
            owners = self._layout.find_owners(shape, source.device)
        return owners[index] if owners is not None and owners.shape == shape else None

    def _find_row_owners(self, args: tuple[Any, ...], result: Tensor) -> Tensor | None:
        """Return the owners of the first of `args` with selected rows, if `result` keeps them."""
        for argument in args if self._row_owners and result.ndim else ():
            owners = self._row_owners.get(argument) if isinstance(argument, Tensor) else None
            if owners is not None and len(owners) == len(result):
                return owners
        return None


def _is_backbone(module: nn.Module) -> bool:
    """Whether `module` is an innermost transformers model, and computes no loss."""
    return (
        isinstance(module, PreTrainedModel)
        and sum(isinstance(child, PreTrainedModel) for child in module.modules()) == 1
        and signature(module.forward).parameters.keys().isdisjoint(("labels", "return_loss"))
    )


def _iterate_float_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.ndim:
            yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_float_tensors(item)
