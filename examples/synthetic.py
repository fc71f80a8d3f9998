"""Datasets that need no download. Most images are clean, and a few are heavily distorted."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from examples.task import DataSplits, Split

_SIZE = 20
# Each segment's rows and columns: clockwise from the top, then the middle.
_SEGMENTS = [(3, 5, 6, 14), (3, 11, 12, 14), (9, 17, 12, 14), (15, 17, 6, 14)]
_SEGMENTS += [(9, 17, 6, 8), (3, 11, 6, 8), (9, 11, 6, 14)]
_DIGITS = ["012345", "12", "01346", "01236", "1256", "02356", "023456", "012", "0123456", "012356"]


def generate_synthetic_data(
    train_count: int = 24_000, test_count: int = 10_000, is_fitted: bool = False
) -> DataSplits:
    """Seven-segment digits. With `is_fitted` they are rotated more and warped less, and a CNN
    fits nearly all of them."""
    generator = torch.Generator().manual_seed(0)
    counts = train_count, test_count
    train, test = (_render_images(_draw_digits(), n, generator, is_fitted) for n in counts)
    return DataSplits(train, test, list("0123456789"))


def generate_pattern_data(class_count: int = 100) -> DataSplits:
    """Rotated random patterns of 4 by 4 cells, on which a small CNN keeps improving for long."""
    generator = torch.Generator().manual_seed(0)
    cells = torch.rand(class_count, 1, 4, 4, generator=generator).round()
    glyphs = F.pad(F.interpolate(cells, scale_factor=3), (4,) * 4)
    train, test = (_render_images(glyphs, n, generator, True) for n in (32_000, 20_000))
    return DataSplits(train, test, list(map(str, range(class_count))))


def generate_rare_class_data() -> DataSplits:
    """Two overlapping Gaussian classes at 100:1, as images of 3 by 3 pixels."""
    rng, splits = np.random.default_rng(0), []
    for count in (20_200, 202_000):
        labels = (np.arange(count) % 101 == 0).astype(np.int64)
        features = rng.normal(size=(count, 9)) + 1.75 * labels[:, None] * (np.arange(9) < 4)
        pixels = (110 + 22 * features).clip(0, 255).astype(np.uint8)
        splits.append(Split(pixels.reshape(-1, 3, 3, 1), labels))
    return DataSplits(splits[0], splits[1], ["common", "rare"])


SYNTHETIC_DATASETS: dict[str, Callable[[], DataSplits]] = {
    "synthetic": generate_synthetic_data,
    "synthetic-fitted": partial(generate_synthetic_data, is_fitted=True),
    "synthetic-patterns": generate_pattern_data,
    "synthetic-rare": generate_rare_class_data,
}


def _draw_digits() -> Tensor:
    glyphs = torch.zeros(10, 1, _SIZE, _SIZE)
    for glyph, segments in zip(glyphs, _DIGITS, strict=True):
        for top, bottom, left, right in (_SEGMENTS[int(segment)] for segment in segments):
            glyph[:, top:bottom, left:right] = 1
    return glyphs


def _render_images(
    glyphs: Tensor, count: int, generator: torch.Generator, is_rotated: bool
) -> Split:
    labels = torch.randint(len(glyphs), (count,), generator=generator)
    distortion = torch.rand(count, 1, 1, generator=generator) ** 3
    warp, warp_noise = torch.eye(2, 3), 0.05 + 0.22 * distortion
    if is_rotated:
        angle = 1.3 * distortion * (2 * torch.rand(count, 1, 1, generator=generator) - 1)
        quarter_turn = torch.tensor([[0.0, -1, 0], [1, 0, 0]])
        warp, warp_noise = angle.cos() * warp + angle.sin() * quarter_turn, 0.08 + 0.08 * distortion
    warp = warp + warp_noise * torch.randn(count, 2, 3, generator=generator)
    grid = F.affine_grid(warp, [count, 1, _SIZE, _SIZE], align_corners=False)
    images = F.grid_sample(glyphs[labels], grid, align_corners=False)[:, 0]
    images += (0.05 + 0.25 * distortion) * torch.randn(images.shape, generator=generator)
    pixels = (images.clamp(0, 1) * 255).numpy().astype(np.uint8)
    return Split(pixels[..., None], labels.numpy())
