"""Forward passes that only score."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sbloader._rules import PoolRule, Rule


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode without gradients, then restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Parents come first, so a child that differs from its parent is set after it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
            # FSDP2 keeps gathered parameters for a backward pass. An update would not reach them.
            if reshard := getattr(type(module), "reshard", None):
                reshard(module)
        if not torch.compiler.is_compiling():
            # An enclosing autocast would reuse these gradient-free casts of the weights.
            torch.clear_autocast_cache()


def check_sharded_scoring(model: nn.Module, rule: Rule, has_shared_plan: bool) -> None:
    """Raise if ranks could run different numbers of forward passes, each of which communicates."""
    is_pool_rule = isinstance(rule, PoolRule)
    if rule.keep == 1 or not (is_pool_rule or rule.refresh_every):
        return
    decides_per_rank = isinstance(rule, PoolRule) and type(rule).filters is not PoolRule.filters
    if has_shared_plan and not decides_per_rank:
        return
    if any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
        raise ValueError(
            f"Under FSDP all ranks must run equally many forward passes, but {type(rule).__name__}"
            f"{'' if decides_per_rank else ' with a stream or shard=False'} scores a different "
            "number of batches on each. Use the default rule, which runs none of its own."
        )


def logit_gradient_norm(logits: Tensor, targets: Tensor) -> Tensor:
    """Return Katharopoulos's score for cross-entropy: the norm of softmax minus one-hot.

    `logits` is `[examples, classes]`; `targets` holds class indices or class probabilities.
    """
    probabilities = logits.float().softmax(1)
    if not targets.is_floating_point():
        targets = torch.zeros_like(probabilities).scatter_(1, targets[:, None].long(), 1.0)
    return torch.linalg.vector_norm(probabilities - targets, dim=1)
