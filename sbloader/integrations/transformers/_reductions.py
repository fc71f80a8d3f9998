"""Rewrites a call that reduces to a scalar as `elements.sum() / divisor`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

type TorchFunction = Callable[..., Any]

_SUMS = {torch.sum, Tensor.sum}
_MEANS = {torch.mean, Tensor.mean}
_CLASS_LOSSES = {F.cross_entropy, F.nll_loss}
# With `weight=`, the mean of these has a divisor that is not the number of elements.
_REGRESSION_LOSSES = {F.huber_loss, F.l1_loss, F.mse_loss}
_OTHER_LOSSES = {
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.ctc_loss,
    F.gaussian_nll_loss,
    F.hinge_embedding_loss,
    F.kl_div,
    F.margin_ranking_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
}
REDUCTIONS = frozenset().union(_SUMS, _MEANS, _CLASS_LOSSES, _REGRESSION_LOSSES, _OTHER_LOSSES)


class Reduction(NamedTuple):
    elements: Tensor
    divisor: Tensor | int | None
    """None for a sum."""
    target_weights: Tensor | None = None
    """For a mean over class labels, each element's part of the divisor."""


def expand_reduction(
    function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Reduction | None:
    """Return the unreduced form of a call to one of `REDUCTIONS`; None unless it gives a scalar."""
    if function in _SUMS or function in _MEANS:
        return _expand_sum_or_mean(function in _MEANS, *args, **kwargs)
    reduction = kwargs.get("reduction")
    has_legacy_options = any(kwargs.get(key) is not None for key in ("size_average", "reduce"))
    has_other_divisor = function in _REGRESSION_LOSSES and kwargs.get("weight") is not None
    if reduction not in ("sum", "mean", "batchmean") or has_legacy_options or has_other_divisor:
        return None
    elements = function(*args, **kwargs | {"reduction": "none"})
    if reduction == "sum":
        return Reduction(elements, None)
    if reduction == "batchmean":
        return Reduction(elements, len(args[0]))
    if function is F.ctc_loss:
        elements = elements / torch.as_tensor(args[3]).to(elements.device).clamp(min=1)
    if function in _CLASS_LOSSES and not args[1].is_floating_point():
        targets = args[1]
        target_weights = targets != kwargs["ignore_index"]
        if kwargs["weight"] is not None:
            target_weights = kwargs["weight"][targets * target_weights] * target_weights
        return Reduction(elements, target_weights.sum(), target_weights)
    return Reduction(elements, elements.numel())


def _expand_sum_or_mean(
    is_mean: bool, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> Reduction | None:
    dim = options.pop("axis", dim)
    dimension_count = input.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    dtype = options.pop("dtype", None)
    if not input.ndim or dimension_count != input.ndim or keepdim or options:
        return None
    return Reduction(
        input if dtype is None else input.to(dtype), input.numel() if is_mean else None
    )
