"""Creates the optimizer state of parameters that have not had a gradient yet.

Optimizers create state lazily, but torch.distributed.checkpoint requires it for every parameter.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

# For these, a state of zeros gives the same updates as no state.
_ZERO_INITIALIZED = (
    optim.Adadelta,
    optim.Adafactor,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.Muon,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)


class OptimizerStateInitializer:
    """Fills in the state for `modules` after each optimizer's next step, until `remove()`.

    The hook is global because DepthScheduler is not given the optimizer. It keeps no module alive.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = WeakSet(modules)
        self._initialized: WeakSet[optim.Optimizer] = WeakSet()
        self._handle = register_optimizer_step_post_hook(self)

    def remove(self) -> None:
        self._handle.remove()

    def __call__(self, optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
        if type(optimizer) not in _ZERO_INITIALIZED or optimizer in self._initialized:
            return
        self._initialized.add(optimizer)
        parameters = {p for module in self._modules for p in module.parameters() if p.requires_grad}
        for group in optimizer.param_groups:
            if group.get("dampening"):  # SGD does not dampen the gradient that creates the state
                continue
            for parameter in group["params"]:
                is_missing = parameter in parameters and not optimizer.state.get(parameter)
                if is_missing and (state := _build_zero_state(type(optimizer), group, parameter)):
                    optimizer.state[parameter] = state


def _build_zero_state(
    optimizer_class: Any, group: dict[str, Any], parameter: Tensor
) -> dict[str, Tensor]:
    """Step a temporary optimizer, so that keys, shapes and devices are the optimizer's own."""
    if nn.parameter.is_lazy(parameter):
        return {}
    placeholder = torch.zeros_like(parameter)
    placeholder.grad = torch.zeros_like(parameter)
    optimizer = optimizer_class([group | {"params": [placeholder]}])
    optimizer.step()
    return {key: torch.zeros_like(value) for key, value in optimizer.state[placeholder].items()}
