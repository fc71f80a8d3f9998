"""Removes torch.compile and DDP wrappers, and checks that they allow skipped blocks."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside torch.compile and DDP, checked for use with DepthScheduler.

    Raises ValueError if DDP would wait for the gradients of skipped blocks. Reentrant activation
    checkpointing is visible only in a forward pass, so DDP's first training step raises for it.
    """
    if isinstance(model, DistributedDataParallel):
        if not model.find_unused_parameters or model.static_graph:
            raise ValueError(
                "DDP would wait for the gradients of skipped blocks. Construct it with "
                "find_unused_parameters=True and static_graph=False."
            )
        _ReentrantCheckpointCheck(model)
        return unwrap_model(model.module)
    compiled_module = getattr(model, "_orig_mod", None)
    return model if compiled_module is None else unwrap_model(compiled_module)


class _ReentrantCheckpointCheck:
    """A forward hook that inspects one autograd graph and then removes itself."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._handle = model.register_forward_hook(self)

    def __call__(self, model: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
            return
        if any(node.name() == "CheckpointFunctionBackward" for node in _walk_graph(output)):
            raise ValueError(
                "DepthScheduler needs DDP's find_unused_parameters=True, which does not support "
                "reentrant activation checkpointing. Call checkpoint(..., use_reentrant=False); in "
                'transformers, set gradient_checkpointing_kwargs={"use_reentrant": False}.'
            )
        self._handle.remove()


def _walk_graph(output: object) -> Iterator[Node]:
    """Yield each autograd node behind the tensors in `output`, which may be nested."""
    pending, visited = [output], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            pending.append(item.grad_fn)
        elif isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, list | tuple):
            pending.extend(item)
        elif isinstance(item, Node) and item not in visited:
            visited.add(item)
            pending.extend(node for node, _ in item.next_functions)
            yield item
