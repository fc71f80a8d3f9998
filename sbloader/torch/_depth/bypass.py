"""Makes a block return its input, without changing the model's code or parameter names."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from sbloader.torch._depth.blocks import check_block_output, probe_block_output
from sbloader.torch._scoring import eval_mode

_NOT_AN_ARGUMENT = -1


class MissingOutput:
    """Replaces an extra output of a skipped block, such as attention weights. Raises when used.

    None would be silent: many models treat None as an optional value that is absent.
    """

    def __init__(self, block_name: str) -> None:
        self.block_name = block_name

    def raise_error(self, *args: object) -> NoReturn:
        raise ValueError(
            f"The model uses an extra output of block {self.block_name!r}, which is skipped. Skip "
            "only blocks whose extra outputs are unused or are their own arguments."
        )

    __add__ = __radd__ = __mul__ = __rmul__ = __getitem__ = raise_error

    @classmethod
    def __torch_function__(
        cls,
        func: object,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> NoReturn:
        arguments = [*args, *(kwargs or {}).values()]
        next((value for value in arguments if isinstance(value, cls)), cls("?")).raise_error()


class OutputStructure(NamedTuple):
    container: Callable[..., object] | None
    """The type of the block's tuple or list; None if it returns a tensor."""
    extra_sources: list[int | str | None]
    """For each extra output: the position or name of the argument that it is, or None for None."""


class Bypass:
    """Replaces a block's `forward` while installed."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self.name, self.block = name, block
        self._forward = block.forward
        self._has_instance_forward = False
        self._first_parameter = next(iter(signature(block.forward).parameters), "")
        self._returns_tensor = isinstance(probe_block_output(name, block), Tensor)
        self._structure: OutputStructure | None = None

    def install(self) -> None:
        self._forward = self.block.forward
        self._has_instance_forward = "forward" in vars(self.block)  # accelerate's hooks set one
        self.block.forward = self

    def remove(self) -> None:
        if self._has_instance_forward:
            self.block.forward = self._forward
        else:
            del self.block.forward

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy or pickle of the model, such as a moving average, has full depth."""
        return self._forward.__reduce__()

    def __call__(self, *args: object, **kwargs: object) -> object:
        block_input = args[0] if args else kwargs.get(self._first_parameter)
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and self._returns_tensor:
            return block_input
        # While compiling, neither read nor write `_structure`: a change would compile a second
        # graph. The compiler eliminates the unused forward pass.
        structure = None if is_compiling else self._structure
        if structure is None:
            structure = self._infer_output_structure(block_input, args, kwargs)
            if not is_compiling:
                self._structure = structure
        container, sources = structure
        if container is None:
            return block_input
        arguments = _index_arguments(args, kwargs)
        missing = MissingOutput(self.name)
        outputs = [block_input]
        outputs += [None if key is None else arguments.get(key, missing) for key in sources]
        return container(*outputs) if hasattr(container, "_fields") else container(outputs)

    def _infer_output_structure(
        self, block_input: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> OutputStructure:
        """Run the block once without gradients, and validate its output."""
        with eval_mode(self.block):
            # The block may modify its input in place.
            input_copy = block_input.clone() if isinstance(block_input, Tensor) else block_input
            if args:
                output = self._forward(input_copy, *args[1:], **kwargs)
            else:
                output = self._forward(**{**kwargs, self._first_parameter: input_copy})
        check_block_output(self.name, block_input, output)
        if isinstance(output, Tensor):
            return OutputStructure(None, [])
        arguments = _index_arguments(args, kwargs).items()
        sources = [
            None
            if extra is None
            else next((key for key, value in arguments if value is extra), _NOT_AN_ARGUMENT)
            for extra in output[1:]
        ]
        return OutputStructure(type(output), sources)


def _index_arguments(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[int | str, object]:
    return dict([*enumerate(args), *kwargs.items()])
