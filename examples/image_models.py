"""Image classifiers. Each takes uint8 batches of shape [examples, height, width, channels]."""

import re
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.settings import InputError

# The last layers' width as a multiple of the first layer's, and the number of residual blocks.
_CNNS = {"cnn": (6, 2), "cnn-small": (4, 1), "cnn-shallow": (6, 0), "cnn-pooled": (4, 2)}


class Normalise(nn.Module):
    """Runs on the device, so that batches are transferred as uint8. The result is channels-last."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, images: Tensor) -> Tensor:
        images = images[..., : self.channels]  # a .beton file holds grey images as RGB
        return images.permute(0, 3, 1, 2).float().sub(110).div_(70)


class Flatten(nn.Module):
    """In channels-last order, which copies nothing and keeps the gradient in that layout."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.side:  # from a resized image
            x = F.interpolate(x, self.side, mode="bilinear")
        return x.permute(0, 2, 3, 1).flatten(1)


class SubsampledConvolution(nn.Conv2d):
    """A strided 1x1 convolution as a slice and an unstrided one.

    With AVX2, oneDNN's strided kernel corrupts the heap on channels-last inputs under 8 channels.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x[:, :, :: self.stride[0], :: self.stride[1]], self.weight)


def build_convolution(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Conv2d:
    layer_class = SubsampledConvolution if kernel_size == 1 and in_channels < 8 else nn.Conv2d
    return layer_class(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )


def build_conv_bn_relu(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Sequential:
    return nn.Sequential(
        build_convolution(in_channels, out_channels, stride, kernel_size),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    """One convolution with a skip connection. It starts close to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = build_conv_bn_relu(width, width)
        nn.init.constant_(self.branch.get_parameter("1.weight"), 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class BasicBlock(nn.Module):
    """ResNet v1's block (He et al. 2015). It starts as the identity where it keeps the shape."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        last = nn.BatchNorm2d(out_channels)
        self.branch = nn.Sequential(
            build_conv_bn_relu(in_channels, out_channels, stride),
            build_convolution(out_channels, out_channels),
            last,
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride == 1 and in_channels == out_channels:
            nn.init.zeros_(last.weight)
        else:
            self.shortcut = build_conv_bn_relu(in_channels, out_channels, stride, 1)[:2]

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class WideBlock(nn.Module):
    """Wide ResNet's pre-activation block (Zagoruyko and Komodakis 2016)."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.branch = nn.Sequential(
            build_conv_bn_relu(in_channels, out_channels, stride),
            build_convolution(out_channels, out_channels),
        )
        keeps_shape = stride == 1 and in_channels == out_channels
        self.shortcut = (
            None if keeps_shape else build_convolution(in_channels, out_channels, stride, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        activations = F.relu(self.norm(x))
        return self.branch(activations) + (self.shortcut(activations) if self.shortcut else x)


def build_image_model(
    name: str,
    shape: tuple[int, ...],
    class_count: int,
    width: int | None = None,
    stem_stride: int = 1,
) -> nn.Module:
    """`mlp`, a CNN, `resnet18`, `resnetD` for any other even D from 8, or `wrn-D-K`."""
    size, _, channels = shape
    resnet, wide = re.fullmatch(r"resnet(\d+)", name), re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", name)
    if name in _CNNS:
        layers = _build_cnn(name, channels, size, class_count, width or 16)
    elif name == "mlp":
        layers = _build_mlp(channels, size, class_count, width or 256)
    elif name == "resnet18":
        layers = _build_resnet(channels, class_count, width or 64, [2, 2, 2, 2], stem_stride)
    elif resnet and (depth := int(resnet[1])) >= 8 and depth % 2 == 0:
        blocks_per_stage, remainder = divmod(depth // 2 - 1, 3)
        layers = _build_resnet(
            channels,
            class_count,
            width or 16,
            [blocks_per_stage + remainder, blocks_per_stage, blocks_per_stage],
            stem_stride,
        )
    elif wide and (depth := int(wide[1])) >= 10 and depth % 6 == 4:
        base = (width or 16) * int(wide[2])
        layers = {"stem": build_convolution(channels, 16, stem_stride)}
        layers |= _build_stages(WideBlock, 16, base, [depth // 6] * 3)
        layers |= {
            "norm": nn.BatchNorm2d(4 * base),
            "relu": nn.ReLU(),
            **_build_head(4 * base, class_count),
        }
    else:
        raise InputError(
            f"Unknown model {name!r}. Use mlp, {', '.join(_CNNS)}, resnetD with an even D from 8, "
            "or wrn-D-K with D = 6n + 4."
        )
    model = nn.Sequential(OrderedDict(normalise=Normalise(channels), **layers))
    return model.to(memory_format=torch.channels_last)


def _build_mlp(channels: int, size: int, class_count: int, width: int) -> dict[str, nn.Module]:
    hidden = [
        nn.Sequential(nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.ReLU())
        for in_features in (channels * size * size, width)
    ]
    return {
        "flatten": Flatten(size),
        "hidden": nn.Sequential(*hidden),
        "head": nn.Linear(width, class_count),
    }


def _build_cnn(
    name: str, channels: int, size: int, class_count: int, width: int
) -> dict[str, nn.Module]:
    widening, block_count = _CNNS[name]
    final_width = width * widening
    layers: dict[str, nn.Module] = {
        "stem": build_conv_bn_relu(channels, width, 2, 4),
        "down1": build_conv_bn_relu(width, 2 * width, 2),
        "block1": Residual(2 * width),
        "down2": build_conv_bn_relu(2 * width, final_width, 2),
    }
    if block_count == 2:
        layers["block2"] = Residual(final_width)
    if block_count == 0:
        del layers["block1"]
    if name == "cnn-pooled":
        return layers | _build_head(final_width, class_count)
    side = -(-(size // 2) // 4)
    return layers | {
        "flatten": Flatten(side),
        "head": nn.Linear(final_width * side * side, class_count),
    }


def _build_resnet(
    channels: int, class_count: int, width: int, block_counts: list[int], stem_stride: int
) -> dict[str, nn.Module]:
    stem = build_conv_bn_relu(channels, width, stem_stride, 2 + stem_stride)
    final_width = width * 2 ** (len(block_counts) - 1)
    return {
        "stem": stem,
        **_build_stages(BasicBlock, width, width, block_counts),
        **_build_head(final_width, class_count),
    }


def _build_stages(
    block: type[BasicBlock | WideBlock], in_channels: int, width: int, block_counts: list[int]
) -> dict[str, nn.Module]:
    stages: dict[str, nn.Module] = {}
    for stage, count in enumerate(block_counts):
        out_channels = width * 2**stage
        first = block(in_channels, out_channels, 2 if stage else 1)
        rest = [block(out_channels, out_channels, 1) for _ in range(count - 1)]
        stages[f"layer{stage + 1}"], in_channels = nn.Sequential(first, *rest), out_channels
    return stages


def _build_head(in_channels: int, class_count: int) -> dict[str, nn.Module]:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return {"pool": pool, "head": nn.Linear(in_channels, class_count)}
