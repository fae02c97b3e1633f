"""The U-Net that classifies each pixel of an overview."""

from itertools import pairwise

from isostain.errors import requires_extra
from isostain.network.training.layers import upsample
from isostain.tissue.classes import PIXEL_CLASSES

with requires_extra("torch"):
    import torch
    from torch import Tensor, nn

_WIDTHS = (16, 32, 48, 64, 64)  # at strides of 2 to 32


def _make_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class MaskNetwork(nn.Module):
    """From `compress_density` (n, 3, h, w) to logits (n, 5, h, w). h and w are multiples of 32."""

    opponent_basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Hue is a small difference between the channels.
        basis = torch.tensor([[0.33, 0.33, 0.33], [3.0, -3.0, 0.0], [0.0, -3.0, 3.0]])
        self.register_buffer("opponent_basis", basis[..., None, None])
        self.stem = _make_block(3, _WIDTHS[0], 2)
        self.encoders = nn.ModuleList(
            nn.Sequential(_make_block(fine, coarse, 2), _make_block(coarse, coarse))
            for fine, coarse in pairwise(_WIDTHS)
        )
        self.projections = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(_WIDTHS))
        self.decoders = nn.ModuleList(_make_block(width, width) for width in _WIDTHS[:-1])
        self.classifier = nn.Sequential(nn.Conv2d(_WIDTHS[0], 4 * len(PIXEL_CLASSES), 1), nn.PixelShuffle(2))

    def forward(self, densities: Tensor) -> Tensor:
        levels = [self.stem(nn.functional.conv2d(densities, self.opponent_basis))]
        for encoder in self.encoders:
            levels.append(encoder(levels[-1]))
        features = levels.pop()
        for index in reversed(range(len(levels))):
            features = self.decoders[index](levels[index] + upsample(self.projections[index](features)))
        return self.classifier(features)
