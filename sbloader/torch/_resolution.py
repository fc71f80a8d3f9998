"""Progressive resizing: early epochs train on smaller images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sbloader._validation import check_integer

_SIDE_MULTIPLE = 4


class ResolutionScheduler:
    """Lowers the resolution of training images in early epochs, and ends at the full one.

    Call `set_epoch(epoch)` before each epoch and `resize_images(images)` on each training batch.
    The scale depends on the epoch alone, so there is no state to checkpoint. The model must
    accept several input sizes, as one with global pooling does.

    Args:
        epochs: The length of the run.
        scales: The side lengths of the early stages, as fractions of the full one.
        full_fraction: The fraction of the epochs, rounded up, at full resolution. The stages in
            `scales` divide the epochs before them equally.
    """

    def __init__(
        self, *, epochs: int, scales: Sequence[float] = (0.5, 0.75), full_fraction: float = 0.3
    ) -> None:
        epochs = check_integer("epochs", epochs, 1)
        if not scales or not all(0 < scale <= 1 for scale in scales):
            raise ValueError(f"scales must be one or more fractions in (0, 1], got {scales!r}.")
        if not 0 < full_fraction <= 1:
            raise ValueError(f"full_fraction must be in (0, 1], got {full_fraction!r}.")
        reduced_count = min(int((1 - full_fraction) * epochs + 1e-9), epochs - 1)
        # Counted back from the end, so that a run too short for every stage omits the first ones.
        stages = (
            1 + remaining * len(scales) // reduced_count for remaining in range(reduced_count)
        )
        reduced = [float(scales[-stage]) for stage in stages][::-1]
        self.scales = (*reduced, *[1.0] * (epochs - reduced_count))
        """The scale of each epoch."""
        self.scale = 1.0
        """The current epoch's scale; 1 until `set_epoch` is called."""

    def set_epoch(self, epoch: int) -> None:
        """Enter `epoch`, counted from 0."""
        if check_integer("epoch", epoch, 0) >= len(self.scales):
            raise ValueError(
                f"Epoch {epoch} is out of range: count from 0 to {len(self.scales) - 1}, or build "
                "the ResolutionScheduler with more epochs."
            )
        self.scale = self.scales[epoch]

    def resize_images(self, images: Tensor) -> Tensor:
        """Return an NCHW batch at the current scale, in its own dtype and memory format."""
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[-1] <= 4:
            raise ValueError(
                "images must be a tensor of shape [examples, channels, height, width], got "
                f"{getattr(images, 'shape', type(images).__name__)}. For NHWC, pass "
                "images.permute(0, 3, 1, 2)."
            )
        if not images.is_floating_point() and images.dtype != torch.uint8:
            raise ValueError(
                f"images must be uint8 or floating point, got {images.dtype}. Interpolating a "
                "label map would mix its classes: resize the logits up to it instead."
            )
        size = [
            min(max(round(side * self.scale / _SIDE_MULTIPLE), 1) * _SIDE_MULTIPLE, side)
            for side in images.shape[2:]
        ]
        if self.scale == 1 or size == list(images.shape[2:]):
            return images
        # torch has antialiased kernels for float32, float64 and, on the CPU only, uint8.
        is_native = images.dtype == torch.float64 or (images.dtype == torch.uint8 and images.is_cpu)
        source = images if is_native else images.float()
        with torch.autocast(images.device.type, enabled=False):
            # From half the size up, the bilinear kernel reads every pixel, and is much faster.
            resized = F.interpolate(source, size, mode="bilinear", antialias=self.scale < 0.5)
        if images.dtype == torch.uint8 and not is_native:
            resized = resized.round_()
        is_channels_last = images.stride(1) < images.stride(3)
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        return resized.to(images.dtype).contiguous(memory_format=memory_format)
