"""The architecture, the loss and the training schedule of the focus network."""

import numpy as np

from isostain.color.pixels import Bytes
from isostain.errors import requires_extra
from isostain.network.training.export import to_onnx
from isostain.network.training.focus.crops import CROP_SIZE, MIN_CONTRAST
from isostain.network.training.loop import optimize_network
from isostain.tissue.focus import PATCH_SIZE

with requires_extra("torch"):
    import torch
    from torch import Tensor, nn

_LAYERS = (1, 16, 8, 4), (16, 32, 3, 2), (32, 32, 3, 2)
_PAIR_COUNT = 16  # per batch
_SHARP_WEIGHT = 2.0  # false blur discards tissue, which is the worse error
_SEAM_PROBABILITY = 0.2  # a stitching seam is a sharp edge, even in blurred tissue
_FEATURELESS_TARGET = 0.4  # nearly neutral, so that the neighboring patches decide


def compute_density(luma: Tensor) -> Tensor:
    """Convert `luma` (n, height, width) to optical density (n, 1, height, width), with a mean of 0 per patch."""
    density = -torch.log(luma[:, None] + 4)
    return density - density.mean(dim=(2, 3), keepdim=True)


class FocusNetwork(nn.Module):
    """Maps luma (n, height, width), in levels, to the log-odds (n,) that each patch is out of focus."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        for in_channels, out_channels, kernel_size, stride in _LAYERS:
            convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, bias=False)
            self.encoder.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.head = nn.Sequential(nn.Linear(2 * 32 + 1, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, luma: Tensor) -> Tensor:
        density = compute_density(luma)
        contrast = (density.square().mean(dim=(2, 3), keepdim=True) + MIN_CONTRAST**2).sqrt()
        features = self.encoder(density / contrast)
        pooled = [features.mean(dim=(2, 3)), features.amax(dim=(2, 3)), contrast.log().flatten(1) + 3]
        return self.head(torch.cat(pooled, dim=1))[:, 0]


def compute_losses(network: FocusNetwork, pairs: list[Bytes], rng: np.random.Generator) -> dict[str, Tensor]:
    """Return the loss on random patches of `pairs`, each a sharp and a defocused scan of one crop."""
    patches = []
    for index in rng.integers(len(pairs), size=_PAIR_COUNT):
        pair = pairs[index]
        if rng.random() < _SEAM_PROBABILITY:
            pair = np.roll(pair, rng.integers(CROP_SIZE, size=2), axis=(1, 2))
        y, x = rng.integers(CROP_SIZE - PATCH_SIZE + 1, size=2)
        patch = pair[:, y : y + PATCH_SIZE, x : x + PATCH_SIZE]
        patches.append(np.rot90(patch[:, :: rng.choice((1, -1))], int(rng.integers(4)), axes=(1, 2)))
    luma = torch.from_numpy(np.concatenate(patches)).float()
    is_sharp = torch.arange(len(luma)) % 2 == 0
    # Average pooling removes most of the noise, which is not structure.
    is_featureless = nn.functional.avg_pool2d(compute_density(luma), 3).std(dim=(1, 2, 3)) < MIN_CONTRAST
    targets = torch.where(is_featureless, _FEATURELESS_TARGET, (~is_sharp).float())
    weights = torch.where(is_sharp, _SHARP_WEIGHT, 1.0)
    return {"blur": nn.functional.binary_cross_entropy_with_logits(network(luma), targets, weights)}


def oversample_smooth_tissue(pairs: list[Bytes]) -> list[Bytes]:
    """Repeat the 5% of stained `pairs` with the least detail, such as colloid, which resemble blur most."""
    stained = [pair for pair in pairs if np.median(pair[0]) < 200]
    stained.sort(key=lambda pair: np.median(np.abs(np.diff(np.log(pair[0, ::4, ::4] + np.float32(4))))))
    return pairs + 5 * stained[: len(stained) // 20]


def train_network(pairs: list[Bytes], steps: int = 12_000) -> bytes:
    """Train a network on `pairs` from `make_pairs`, and return an ONNX file."""
    rng, pairs = np.random.default_rng(0), oversample_smooth_tissue(pairs)
    network = FocusNetwork().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    optimize_network(
        network, lambda: compute_losses(network, pairs, rng), [scheduler], steps, max_gradient_norm=2.0
    )
    return to_onnx(network, {"luma": (torch.zeros(2, PATCH_SIZE, PATCH_SIZE), [0])}, ["log_odds"])
