"""Finds the blocks that the user names, and checks that they can be skipped."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import cast

import torch
from torch import Tensor, nn

from sbloader.torch._scoring import eval_mode

Block = nn.Module | str

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find_blocks(model: nn.Module, blocks: Block | Iterable[Block]) -> dict[str, nn.Module]:
    """Return `blocks` by name. A ModuleList, which is never called, expands to its items."""
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    names = {id(module): name for name, module in reversed(modules.items())}
    # A slice of a Sequential or ModuleList is a new container, not part of the model.
    if isinstance(blocks, str) or id(blocks) in names or not isinstance(blocks, Iterable):
        items = [cast(Block, blocks)]
    else:
        items = list(blocks)
    found: dict[str, nn.Module] = {}
    for block in items:
        if isinstance(block, str) and block not in modules:
            suggestions = get_close_matches(block, modules)
            raise ValueError(
                f"The model has no block named {block!r}. Use a name from model.named_modules()"
                + (f", such as {', '.join(map(repr, suggestions))}." if suggestions else ".")
            )
        if not isinstance(block, str) and id(block) not in names:
            raise ValueError(
                f"This {type(block).__name__} is not in the model. Pass one of its own submodules, "
                "such as model.layer1[1], or a name from model.named_modules()."
            )
        name = block if isinstance(block, str) else names[id(block)]
        module = modules[name]
        found |= (
            find_blocks(model, list(module))
            if isinstance(module, nn.ModuleList)
            else {name: module}
        )
    if not found:
        raise ValueError("No block was given. Name at least one, such as 'layer1.1'.")
    return found


def is_sharded(module: nn.Module) -> bool:
    """Return whether `module` has DTensor parameters, as after FSDP2's `fully_shard`."""
    return any(hasattr(parameter, "device_mesh") for parameter in module.parameters())


def check_block_output(name: str, block_input: object, output: object) -> None:
    """Raise ValueError unless the block's first input could replace its first output."""
    first_output = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(block_input, Tensor) or not isinstance(first_output, Tensor):
        raise ValueError(
            f"Block {name!r} takes {type(block_input).__name__} and returns "
            f"{type(first_output).__name__}. "
            "Choose a block that takes a tensor first, and returns one, alone or first in a tuple."
        )
    if not block_input.is_nested and first_output.shape != block_input.shape:
        raise ValueError(
            f"Block {name!r} changes the shape of its input, from {tuple(block_input.shape)} to "
            f"{tuple(first_output.shape)}, so it cannot be skipped or repeated. "
            "Choose a block that keeps the shape, such as a later one of the same stage."
        )


def probe_block_output(name: str, block: nn.Module) -> object:
    """Return the block's validated output for an input shape inferred from its first layer.

    Return None if the block raises on that input, for instance because it needs more arguments.
    """
    if is_sharded(block) or any(map(nn.parameter.is_lazy, block.parameters())):
        return None  # the probe would communicate, or set the shapes of lazy parameters
    for layer in block.modules():
        if isinstance(layer, _CONVOLUTIONS):
            shape = (2, layer.in_channels, *[16] * len(layer.kernel_size))
        elif isinstance(layer, nn.Linear):
            shape = (2, 8, layer.in_features)
        elif isinstance(layer, nn.LayerNorm) and layer.elementwise_affine:
            shape = (2, 8, *layer.normalized_shape)
        else:
            continue
        try:
            block_input = layer.weight.new_zeros(shape)
            with eval_mode(block), torch.random.fork_rng(devices=[]):
                output = block.forward(block_input)
        except Exception:
            return None
        check_block_output(name, block_input, output)
        return output
    return None
