"""The paper's construction: a corrector made from a predictor by repeating one block."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from typing import Any

from torch import nn

from sbloader._validation import check_integer
from sbloader.torch._depth.blocks import Block, find_blocks, is_sharded, probe_block_output


class PredictorCorrector(nn.Module):
    """Holds both models and runs the active one."""

    def __init__(self, predictor: nn.Module, corrector: nn.Module) -> None:
        super().__init__()
        self.predictor, self.corrector = predictor, corrector
        self.is_predictor_active = False

    def __getstate__(self) -> dict[str, object]:
        """A copy, such as a moving average, has no scheduler, so it runs the corrector."""
        return super().__getstate__() | {"is_predictor_active": False}

    def forward(self, *args: object, **kwargs: object) -> Any:
        active = self.predictor if self.is_predictor_active else self.corrector
        return active(*args, **kwargs)


def build_corrector(
    predictor: nn.Module, input: Block | Iterable[Block], block: Block, copies: int
) -> nn.Module:
    """Return `predictor` with a separate `input` and `copies` more of `block`; the rest shared."""
    copies = check_integer("copies", copies, 1)
    if is_sharded(predictor):
        raise ValueError(
            "DepthScheduler.grow cannot copy sharded blocks. Call it on the unsharded model, and "
            "then apply fully_shard to the scheduler's `model`."
        )
    input_blocks = find_blocks(predictor, input)
    (name, lowest_block), *others = find_blocks(predictor, [block]).items()
    if others or any(f"{name}.".startswith(f"{input_name}.") for input_name in input_blocks):
        raise ValueError(
            f"block must be one block above the input block, got {name!r}. Name the lowest "
            "residual block, such as 'layer1.0'."
        )
    probe_block_output(name, lowest_block)

    # Whole modules are shared, not just their tensors: `.to()` replaces a module's buffers.
    shared: dict[int, object] = {}
    for path, module in predictor.named_modules():
        if any(f"{path}.".startswith(f"{input_name}.") for input_name in input_blocks):
            continue
        if path and not any(target.startswith(f"{path}.") for target in [*input_blocks, name]):
            shared[id(module)] = module
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            shared[id(tensor)] = tensor
    corrector = deepcopy(predictor, shared)

    added = [deepcopy(lowest_block) for _ in range(copies)]
    parent_name, _, key = name.rpartition(".")
    parent = corrector.get_submodule(parent_name)
    has_numbered_children = all(child.isdigit() for child in parent._modules)
    if isinstance(parent, nn.Sequential | nn.ModuleList) and has_numbered_children:
        for copy in added:
            parent.insert(int(key), copy)
    else:
        setattr(parent, key, nn.Sequential(*added, lowest_block))
    return corrector
