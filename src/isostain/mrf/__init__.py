"""Spatially constrained expectation maximization (Monaco et al. 2012), for any image and emission model."""

from isostain.mrf.emissions import Emission, Gaussian, VonMises
from isostain.mrf.model import Model
from isostain.mrf.priors import Posterior, Potts, Proportions, estimate_beta

__all__ = ["Emission", "Gaussian", "Model", "Posterior", "Potts", "Proportions", "VonMises", "estimate_beta"]
