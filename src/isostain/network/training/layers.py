"""Layers that several networks share."""

from isostain.errors import requires_extra

with requires_extra("torch"):
    import torch
    from torch import Tensor, nn


def make_conv_relu(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Module:
    """Return a convolution that preserves the height and width, followed by a ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2), nn.ReLU()
    )


def upsample(features: Tensor) -> Tensor:
    """Double the height and width of `features`, by nearest-neighbor interpolation."""
    return nn.functional.interpolate(features, scale_factor=2.0)


def has_bfloat16() -> bool:
    """With hardware support, bfloat16 trains twice as fast. Emulated, it is far slower."""
    return bool(torch.cpu._is_avx512_bf16_supported())
