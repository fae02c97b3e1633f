"""Emission models: the likelihood of each observation under each class."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from isostain.errors import InputError

Floats = NDArray[np.float32]
_MIN_CLASS_WEIGHT = 1e-3  # a class with less total weight keeps its previous parameters


class Emission(Protocol):
    """The interface of an emission model. Observations are (H, W) or (H, W, D)."""

    def log_likelihood(self, observations: Floats) -> Floats:
        """Return ln P(observation | class) as a (K, H, W) array."""

    def refit(self, observations: Floats, probabilities: Floats) -> Self:
        """Run the M-step: return a new model fitted with the (K, H, W) `probabilities` as weights."""


@dataclass(frozen=True, eq=False)
class VonMises:
    """One von Mises distribution per class, for (H, W) angles in radians.

    Parameters
    ----------
    means : (K,) array
        In radians.
    concentrations : (K,) array
        κ, which is about 1 / variance.

    Examples
    --------
    >>> VonMises(means=[0, 3], concentrations=[10, 10]).log_likelihood(np.zeros((4, 6), np.float32)).shape
    (2, 4, 6)
    """

    means: ArrayLike
    concentrations: ArrayLike

    def log_likelihood(self, observations: Floats) -> Floats:
        if observations.ndim != 2:
            raise InputError(f"observations must be angles of shape (H, W), got {observations.shape}")
        means = np.array(self.means, np.float32).reshape(-1, 1, 1)
        kappa = np.array(self.concentrations, np.float32).reshape(-1, 1, 1)
        result = observations - means
        np.cos(result, out=result)
        result *= kappa
        result -= kappa + np.log(2 * np.pi * special.i0e(kappa))  # ln 2πI₀(κ), without overflow
        return result

    def refit(self, observations: Floats, probabilities: Floats) -> Self:
        # Sum each row in float32 for speed, then sum the rows in float64 for accuracy.
        class_weights = np.einsum("kyx->ky", probabilities).sum(axis=1, dtype=np.float64)
        cosines, sines = (
            np.einsum("kyx,yx->ky", probabilities, function(observations)).sum(axis=1, dtype=np.float64)
            for function in (np.cos, np.sin)
        )
        resultant = cosines + 1j * sines
        # κ solves I₁(κ) / I₀(κ) = the mean resultant length.
        kappa_grid = np.geomspace(1e-3, 1e4, 2000)
        resultant_length = np.abs(resultant) / np.maximum(class_weights, _MIN_CLASS_WEIGHT)
        kappa = np.interp(resultant_length, special.i1e(kappa_grid) / special.i0e(kappa_grid), kappa_grid)
        has_weight = class_weights > _MIN_CLASS_WEIGHT
        return replace(
            self,
            means=np.where(has_weight, np.angle(resultant) % (2 * np.pi), self.means),
            concentrations=np.where(has_weight, kappa, self.concentrations),
        )


@dataclass(frozen=True, eq=False)
class Gaussian:
    """One Gaussian distribution per class, for (H, W) or (H, W, D) observations.

    Parameters
    ----------
    means : (K,) or (K, D) array
    covariances : (K,) or (K, D, D) array
    floor : float
        Added to each fitted variance, so that no class collapses to a single value.

    Examples
    --------
    >>> Gaussian(means=[0, 1], covariances=[1, 1]).log_likelihood(np.zeros((4, 6), np.float32)).shape
    (2, 4, 6)
    """

    means: ArrayLike
    covariances: ArrayLike
    floor: float = 1e-6

    def _reshape_inputs(
        self, observations: Floats
    ) -> tuple[Floats, NDArray[np.float64], NDArray[np.float64]]:
        """Return observations as (D, N), means as (K, D) and covariances as (K, D, D)."""
        planes = np.moveaxis(np.atleast_3d(observations), -1, 0)
        means, covariances = np.array(self.means, float, ndmin=1), np.array(self.covariances, float)
        class_count, dim = len(means), len(planes)
        if means.size != class_count * dim or covariances.size != class_count * dim**2:
            raise InputError(
                f"for {dim} values per site, expected means of shape (K, {dim}) and covariances of "
                f"shape (K, {dim}, {dim}), got {means.shape} and {covariances.shape}"
            )
        return planes.reshape(dim, -1), means.reshape(class_count, dim), covariances.reshape(-1, dim, dim)

    def log_likelihood(self, observations: Floats) -> Floats:
        values, means, covariances = self._reshape_inputs(observations)
        try:
            cholesky_factors = np.linalg.cholesky(covariances)
        except np.linalg.LinAlgError:
            raise InputError(
                f"covariances must be positive definite; if fitted, increase floor={self.floor:g}"
            ) from None
        values, result = np.ascontiguousarray(values), np.empty((len(means), values.shape[1]), np.float32)
        for plane, mean, cholesky in zip(result, means.astype(np.float32), cholesky_factors, strict=True):
            plane[:] = -np.log(np.sqrt(2 * np.pi) * np.diag(cholesky)).sum()
            centered = values - mean[:, None]
            whitening = (np.linalg.inv(cholesky) / np.sqrt(2)).astype(np.float32)  # lower triangular
            # Compute `whitening @ centered` without BLAS, whose summation order depends on its thread count.
            for row in range(len(whitening)):
                whitened = whitening[row, row] * centered[row]
                for column in range(row):
                    whitened += whitening[row, column] * centered[column]
                plane -= np.square(whitened, out=whitened)
        return result.reshape(-1, *observations.shape[:2])

    def refit(self, observations: Floats, probabilities: Floats) -> Self:
        values, means, covariances = self._reshape_inputs(observations)
        for k, weights in enumerate(probabilities.reshape(len(means), -1).astype(np.float64)):
            if (class_weight := weights.sum()) > _MIN_CLASS_WEIGHT:
                means[k] = np.einsum("in,n->i", values, weights) / class_weight
                centered = values - means[k][:, None]
                covariances[k] = np.einsum("in,jn->ij", centered * weights, centered) / class_weight
                covariances[k] += self.floor * np.eye(len(values))
        return replace(self, means=means, covariances=covariances)
