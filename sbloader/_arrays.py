"""The few operations that differ between numpy, JAX and torch arrays. Imports neither."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

type Indices = NDArray[np.integer]
type Floats = NDArray[np.floating]


class Array(Protocol):
    """A numpy array, a torch tensor or a JAX array."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __mul__(self, other: Any, /) -> Any: ...
    def mean(self) -> Any: ...


def is_tensor(value: object) -> TypeGuard["Tensor"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_host(array: Array) -> bool:
    """Return whether `to_numpy(array)` completes without waiting for a device."""
    return isinstance(array, np.ndarray) or (is_tensor(array) and array.is_cpu)


def to_array(values: object) -> Array:
    """Return an array of any library unchanged, and a list or a number as a numpy array."""
    if hasattr(values, "shape"):
        return cast(Array, values)
    if isinstance(values, Mapping):
        raise TypeError(
            f"Expected one value per example, got a dict with the keys {list(values)}. Add its "
            "terms up. Terms that are averages over the batch, as torchvision's detectors return, "
            "cannot score or weight single examples: call the model on one image at a time, "
            "torch.stack([sum(model([x], [y]).values()) for x, y in zip(images, targets)])."
        )
    return np.asarray(values, np.float32)


def to_numpy(values: object) -> NDArray[Any]:
    """Return `values` as a numpy array, waiting for their device."""
    if is_tensor(values):
        # numpy has no bfloat16.
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def copy_detached(array: Array) -> Array:
    """Return a copy on the same device, without an autograd graph."""
    if is_tensor(array):
        return array.detach().clone()
    return array.copy() if isinstance(array, np.ndarray) else array  # JAX's are immutable


def concatenate_on_device(arrays: list[Array]) -> list[Array]:
    """Concatenate tensors that share a device; return other arrays unchanged."""
    first = arrays[0]
    if is_tensor(first) and all(is_tensor(a) and a.device == first.device for a in arrays):
        return [sys.modules["torch"].cat(arrays)]
    return arrays


def copy_to_device_of(values: NDArray[Any], array: object) -> Any:
    """Return `values` as a tensor on `array.device` (non-blocking on CUDA), or unchanged if
    `array` is not a tensor."""
    if not is_tensor(array):
        return values
    tensor = sys.modules["torch"].from_numpy(values)
    if array.is_cuda:
        return tensor.pin_memory().to(array.device, non_blocking=True)
    return tensor.to(array.device)


def get_index_dtype(size: int) -> type[np.integer]:
    """Return the dtype in which indices below `size` are stored."""
    return np.uint32 if size < 2**32 else np.int64
