"""The network of Zanjani et al. (2018), which `dcgmm-spatial` uses, and their loss, which needs no labels."""

import math

from isostain.errors import requires_extra
from isostain.network.training.dcgmm.crops import Batch
from isostain.network.training.layers import make_conv_relu, upsample

with requires_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn import functional

_WIDTH = 16  # one AVX-512 register; ONNX Runtime pads narrower layers to it anyway
_VARIANCE_FLOOR = 1e-4


class ClassNetwork(nn.Module):
    """Maps standardized density (n, 1, h, w) to class logits (n, classes, h, w); h and w are multiples of 4."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.full = make_conv_relu(1, _WIDTH)
        self.half_size = make_conv_relu(_WIDTH, _WIDTH)
        self.quarter = nn.Sequential(make_conv_relu(_WIDTH, _WIDTH), make_conv_relu(_WIDTH, _WIDTH))
        self.merge = make_conv_relu(_WIDTH, _WIDTH, 1)
        self.head = nn.Conv2d(_WIDTH, classes, 1)

    def forward(self, density: Tensor) -> Tensor:
        full = self.full(density)
        half = self.half_size(functional.max_pool2d(full, 2))
        quarter = self.quarter(functional.max_pool2d(half, 2))
        return self.head(upsample(self.merge(upsample(quarter) + half)) + full)


def classify_batch(network: ClassNetwork, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the arguments of `compute_mixture_loss` for a batch."""
    density, colors, tissue = (torch.from_numpy(array).to(network.head.weight.device) for array in batch)
    logits = network(density).unflatten(0, (len(colors), -1)).transpose(1, 2).flatten(2)
    return logits.contiguous().softmax(dim=1), colors, tissue


@torch.no_grad()
def sort_classes(network: ClassNetwork, batch: Batch) -> None:
    """Order the classes by descending optical density, so that class 0 is the nuclei in every model."""
    gamma, colors, tissue = classify_batch(network, batch)
    means = compute_class_moments(gamma * tissue[:, None], colors)[1]
    order = means[..., 2].mean(dim=0).argsort(descending=True)
    for parameter in network.head.parameters():
        parameter.copy_(parameter[order])


def compute_class_moments(gamma: Tensor, colors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fractions (images, k), means (images, k, 3) and covariances (images, k, 3, 3).

    `gamma` is (images, k, pixels), zero for masked pixels, and `colors` is (images, 3, pixels).
    """
    counts = gamma.sum(dim=-1) + 1e-3
    means = gamma @ colors.mT / counts[..., None]
    squares = (gamma @ _compute_outer_products(colors).mT / counts[..., None]).unflatten(-1, (3, 3))
    floor = _VARIANCE_FLOOR * torch.eye(3, device=colors.device)
    covariances = squares - means[..., None] * means[..., None, :] + floor
    return counts / counts.sum(dim=1, keepdim=True), means, covariances


def compute_mixture_loss(gamma: Tensor, colors: Tensor, mask: Tensor) -> Tensor:
    """Return the negative log-likelihood per pixel, under the mixture that `gamma` gives each image.

    `mask` is (images, pixels): 1 for the pixels to include, else 0.
    """
    pixel_count = mask.sum(dim=-1).clamp(min=1)
    # Centered, so that the expanded quadratic form below keeps its precision in float32.
    colors = colors - ((colors * mask[:, None]).sum(dim=-1) / pixel_count[:, None])[..., None]
    fractions, means, covariances = compute_class_moments(gamma * mask[:, None], colors)
    precisions = torch.linalg.inv(covariances)
    natural_means = (precisions @ means[..., None])[..., 0]
    constant = (
        fractions.log()
        - (covariances.logdet() + (natural_means * means).sum(-1) + 3 * math.log(2 * math.pi)) / 2
    )
    log_joint = (
        constant[..., None]
        + natural_means @ colors
        - precisions.flatten(-2) @ _compute_outer_products(colors) / 2
    )
    return -((log_joint.logsumexp(dim=1) * mask).sum(dim=-1) / pixel_count).mean()


def _compute_outer_products(colors: Tensor) -> Tensor:
    return (colors[:, :, None] * colors[:, None]).flatten(1, 2)
