"""The EM loop."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain.errors import InputError
from isostain.mrf.emissions import Emission, Floats
from isostain.mrf.priors import Potts, Proportions


@dataclass(frozen=True)
class Model[AnyEmission: Emission]:
    """A hidden Markov random field: an emission model and a prior on the classes. Immutable.

    Parameters
    ----------
    emission : Gaussian, VonMises or another Emission
        Initial parameters of 2 to 32 classes. EM finds a local optimum, so they determine the class order.
    prior : Potts or Proportions
        `Potts` favors equal classes at neighboring sites; `Proportions` gives plain EM.

    Examples
    --------
    >>> from isostain.mrf import Gaussian
    >>> image = np.random.default_rng(0).normal(np.indices((64, 64))[1] >= 32, 0.4)
    >>> fitted = Model(Gaussian(means=[-0.5, 1.5], covariances=[1, 1])).fit(image)
    >>> fitted.predict(image).argmax(axis=0)[32, [8, 56]].tolist()
    [0, 1]
    """

    emission: AnyEmission
    prior: Potts | Proportions = field(default_factory=Potts)

    @property
    def beta(self) -> float:
        """The strength of the spatial prior; 0 for plain EM."""
        return self.prior.beta if isinstance(self.prior, Potts) else 0.0

    def fit(
        self,
        observations: ArrayLike,
        *,
        iterations: int = 8,
        mask: NDArray[np.bool_] | None = None,
        seed: int = 0,
        workers: int | None = None,
    ) -> Model[AnyEmission]:
        """Fit the emission model and the prior by EM, starting from this model, and return a new model.

        Parameters
        ----------
        observations : (H, W) or (H, W, D) array
        iterations : int
            The number of EM iterations; there is no early stopping.
        mask : (H, W) array of bool, optional
            Sites where it is false are excluded, and may contain NaN.
        seed : int
            A seed gives the same result on any number of threads.
        workers : int, optional
            The number of threads. By default, the number of cores available to this process.

        Raises
        ------
        InputError
            If a shape is wrong, or an observation is not finite.
        """
        values = _validate_observations(observations, mask)
        emission, prior = self.emission, self.prior
        for iteration in range(iterations):
            posterior = prior.expect(
                emission.log_likelihood(values), mask=mask, learn=True, seed=seed + iteration, workers=workers
            )
            emission, prior = emission.refit(values, posterior.probabilities), prior.refit(posterior)
        return Model(emission, prior)

    def predict(
        self,
        observations: ArrayLike,
        *,
        mask: NDArray[np.bool_] | None = None,
        seed: int = 0,
        origin: tuple[int, int] = (0, 0),
        workers: int | None = None,
    ) -> Floats:
        """Return P(class | all observations) as a (K, H, W) array, which is zero outside `mask`.

        Parameters
        ----------
        observations, mask, seed, workers
            As for `fit`.
        origin : (int, int)
            For a tile of a larger image, the even (y, x) of its top-left pixel. Overlapping tiles then use the
            same random numbers.
        """
        log_likelihood = self.emission.log_likelihood(_validate_observations(observations, mask))
        return self.prior.expect(log_likelihood, mask=mask, seed=seed, origin=origin, workers=workers)[0]


def _validate_observations(observations: ArrayLike, mask: NDArray[np.bool_] | None) -> Floats:
    values = np.asarray(observations, np.float32)
    if values.ndim not in (2, 3) or values.size == 0:
        raise InputError(f"expected observations of shape (H, W) or (H, W, D), got {values.shape}")
    if mask is not None and (mask.dtype != bool or mask.shape != values.shape[:2]):
        raise InputError(
            f"expected a boolean mask of shape {values.shape[:2]}, got {mask.dtype} {mask.shape}"
        )
    if not np.isfinite(values).all():
        if mask is None or not np.isfinite(values[mask]).all():
            raise InputError("observations contain NaN or infinity; exclude those sites with mask=")
        values = np.nan_to_num(values, posinf=0, neginf=0)
    return values
