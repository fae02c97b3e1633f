"""The relevance vector machines that classify pixels as hematoxylin, eosin or background for `khan`.

scripts/train_khan.py trains them. A pixel's features are its color and one number that describes its image.
"""

from functools import cache
from importlib import resources

import msgspec
import numpy as np

from isostain.color.pixels import Floats
from isostain.color.stains import Triple
from isostain.color.statistics import apply_matrix, subsample_columns

_HISTOGRAM_PIXELS = 1024


class Classifier(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    palette: tuple[Triple, ...]  #: colors, as transmittance
    loadings: tuple[float, ...]  #: the first principal component of images' histograms over the palette
    width: float  #: of the Gaussian kernel
    centres: tuple[tuple[float, float, float, float], ...]  #: the relevance vectors: R, G, B and descriptor
    weights: tuple[Triple, ...]  #: of each center, for each class
    biases: Triple

    def __post_init__(self) -> None:
        if not (len(self.palette) == len(self.loadings) > 0 and len(self.centres) == len(self.weights) > 0):
            raise ValueError(
                "palette and loadings, and centres and weights, must have equal, nonzero lengths"
            )

    def predict_probabilities(self, density: Floats) -> Floats:
        """Predict p(hematoxylin, eosin, background), (3, n), from the tissue `density` (3, n) of one image."""
        colors = np.exp(-density)
        descriptor = (compute_palette_histogram(colors, np.array(self.palette)) * self.loadings).sum()
        kernels = compute_rbf_kernel(colors, descriptor, np.array(self.centres), self.width)
        scores = np.einsum("kc,kn->cn", np.array(self.weights, np.float32), kernels)
        probabilities = 1 / (1 + np.exp(-(scores + np.array(self.biases, np.float32)[:, None]).clip(-30, 30)))
        return probabilities / probabilities.sum(axis=0)


def compute_palette_histogram(colors: Floats, palette: Floats) -> Floats:
    """Compute the fraction of `colors` (3, n) that is nearest to each row of `palette`."""
    similarity = apply_matrix(2 * palette, subsample_columns(colors, _HISTOGRAM_PIXELS))
    similarity -= (palette * palette).sum(axis=1, keepdims=True, dtype=np.float32)
    return np.bincount(similarity.argmax(axis=0), minlength=len(palette)) / similarity.shape[1]


def compute_rbf_kernel(colors: Floats, descriptor: float, centres: Floats, width: float) -> Floats:
    """Compute the Gaussian kernel (k, n) between `centres` (k, 4) and the `colors` (3, n) of one image."""
    scale = 1 / (2 * width**2)
    squared_norms = (centres[:, :3] ** 2).sum(axis=1) + (centres[:, 3] - descriptor) ** 2
    exponent = apply_matrix(2 * scale * centres[:, :3], colors)
    exponent -= (scale * squared_norms).astype(np.float32)[:, None]
    exponent -= scale * (colors * colors).sum(axis=0)
    return np.exp(exponent, out=exponent)


@cache
def load_shipped_classifier() -> Classifier:
    text = resources.files("isostain.methods").joinpath("khan.json").read_bytes()
    return msgspec.json.decode(text, type=Classifier)
