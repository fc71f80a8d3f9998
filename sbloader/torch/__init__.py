"""The parts of sbloader that need torch."""

from sbloader.torch._depth.scheduler import DepthScheduler
from sbloader.torch._depth.wrappers import unwrap_model
from sbloader.torch._loader import SelectiveLoader
from sbloader.torch._resolution import ResolutionScheduler
from sbloader.torch._scoring import eval_mode, logit_gradient_norm

__all__ = [
    "DepthScheduler",
    "ResolutionScheduler",
    "SelectiveLoader",
    "eval_mode",
    "logit_gradient_norm",
    "unwrap_model",
]
