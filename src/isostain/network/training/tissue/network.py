"""The architecture of the screening network."""

import numpy as np

from isostain.color.density import DEFAULT_WHITE_LEVEL
from isostain.color.pixels import Floats
from isostain.errors import requires_extra
from isostain.network.training.layers import upsample
from isostain.tissue.classes import PIXEL_CLASSES, STAIN_CLASSES
from isostain.tissue.features import FEATURE_COUNT, FLARE

with requires_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn import functional

_WIDTH, _STAIN_WIDTH = 32, 48


def to_feature_density(levels: Floats | float) -> Floats:
    """Convert `levels` to the optical density of the block features."""
    return np.log((255 + FLARE) / (np.asarray(levels) + FLARE))


class _WhitePointNetwork(nn.Module):
    """Predicts the white point as a weighted mean of the image's colors and the default white point."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(FEATURE_COUNT, 16, 1), nn.Conv2d(16, 16, 1)
        self.context, self.scores = nn.Conv2d(32, 16, 1), nn.Conv2d(16, 2, 1)
        self.brightness = nn.Conv2d(FEATURE_COUNT, 2, 1)
        self.default_score = nn.Conv2d(32, 1, 1)
        self.default_density = float(to_feature_density(DEFAULT_WHITE_LEVEL))
        with torch.no_grad():
            self.brightness.weight.zero_()
            self.brightness.weight[0, :3] = self.brightness.weight[1, 3:6] = -1

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features).relu()
        pooled = torch.cat(
            [functional.adaptive_avg_pool2d(hidden, 1), hidden.amax(dim=(2, 3), keepdim=True)], dim=1
        )
        scores = self.scores((self.second(hidden) + self.context(pooled)).relu()) + 2 * self.brightness(
            features
        )
        weights = (4 * torch.cat([scores.flatten(1), self.default_score(pooled).flatten(1)], dim=1)).softmax(
            1
        )
        count = features.shape[0]
        colors = features[:, :6].reshape(count, 2, 3, -1) @ weights[:, :-1].reshape(count, 2, -1, 1)
        return colors.sum(dim=1)[..., None] + weights[:, -1:, None, None] * self.default_density


class ScreeningNetwork(nn.Module):
    """Maps block features (n, 16, h, w), with h and w even, to class logits (n, 5, h, w) and one row per image.

    A row holds the white point's optical density (3), the logit that background is visible, and the logits of
    `STAIN_CLASSES`. In training mode, a third output is each block's probability of tissue.
    """

    opponent_basis: Tensor
    color_selector: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.white_point = _WhitePointNetwork()
        # The first layer mixes opponent colors, which are far smaller than the colors themselves.
        opponent = torch.tensor([[0.5, 0.5, 0.5], [4.0, -4.0, 0.0], [0.0, -4.0, 4.0]])
        basis = torch.block_diag(opponent, opponent, opponent / 1.5, 3 * torch.eye(7))
        self.register_buffer("opponent_basis", basis)
        self.register_buffer("color_selector", torch.cat([torch.eye(3)] * 3 + [torch.zeros(7, 3)]))
        self.first, self.second = nn.Conv2d(FEATURE_COUNT, _WIDTH, 1), nn.Conv2d(_WIDTH, _WIDTH, 1)
        self.encoder, self.neighborhood = (
            nn.Conv2d(_WIDTH, _WIDTH, 2, 2),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
        )
        self.context, self.decoder = nn.Conv2d(_WIDTH + 3, _WIDTH, 1), nn.Conv2d(_WIDTH, _WIDTH, 1)
        self.skip, self.classifier = nn.Conv2d(_WIDTH, _WIDTH, 1), nn.Conv2d(_WIDTH, len(PIXEL_CLASSES), 1)
        self.tissue = nn.Conv2d(_WIDTH, 1, 1)  # duplicates the classifier, as a softmax is slow
        self.stain_features = nn.Conv2d(_WIDTH, _STAIN_WIDTH, 1)
        self.head = nn.Sequential(
            nn.Linear(2 * _STAIN_WIDTH + _WIDTH + 4, 96),
            nn.ReLU(),
            nn.Linear(96, 64),
            nn.ReLU(),
            nn.Linear(64, 1 + len(STAIN_CLASSES)),
        )

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        white_point = self.white_point(features)
        fixed_white_point = white_point.detach() if self.training else white_point
        balanced = features - functional.conv2d(fixed_white_point, self.color_selector[..., None, None])
        first_weight = (self.first.weight[..., 0, 0] @ self.opponent_basis)[..., None, None]
        fine = self.second(functional.conv2d(balanced, first_weight, self.first.bias).relu()).relu()
        coarse = self.encoder(fine).relu()
        pooled = torch.cat([functional.adaptive_avg_pool2d(coarse, 1), 3 * fixed_white_point], dim=1)
        coarse = self.decoder((self.neighborhood(coarse) + self.context(pooled)).relu())
        merged = (self.skip(fine) + upsample(coarse)).relu()
        logits = self.classifier(merged)
        tissue = self.tissue(merged).flatten(1)[..., None].sigmoid()
        tissue_area = tissue.detach().sum(dim=1) + 0.1
        stain_features = self.stain_features(fine + merged).relu()
        # The maximum as well as the mean, since a few brown blocks are enough to indicate DAB.
        maxima = stain_features.amax(dim=(2, 3), keepdim=True).flatten(1)
        means = (stain_features.flatten(2) @ tissue.detach())[..., 0] / tissue_area
        head_inputs = torch.cat([means, maxima / 2, pooled.flatten(1), 3 / (tissue_area + 3).sqrt()], dim=1)
        rows = torch.cat([white_point.flatten(1), self.head(head_inputs)], dim=1)
        return (logits, rows, tissue) if self.training else (logits, rows)
