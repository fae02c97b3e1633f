"""Priors on the hidden classes, each with its own E-step and M-step."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain._shared.threads import count_workers, imap_in_threads
from isostain.errors import InputError
from isostain.mrf import gibbs
from isostain.mrf.gibbs import Floats

MAX_BETA = 8.0  # the estimate for a single-class image would be infinite
MAX_CLASSES = 32
_MIN_LOG_LIKELIHOOD = -50.0  # avoids subnormal float32 values, which are slow
_SAMPLED_SITE_COUNT = 128  # sampled for the pseudo-likelihood, per retained sweep and chain
_MAX_LABELINGS = 512  # enumerated per sampled site
_MIN_SITES_FOR_THREADS = 50_000


class NeighborhoodStatistics(NamedTuple):
    """Sufficient statistics of the pseudo-likelihood."""

    class_count: int
    agreement: float  #: the number of neighbors with the same class as their site
    code_counts: NDArray[np.float64]  #: histogram of neighborhood codes; see `gibbs.CODE_BASES`

    def log_pseudo_likelihood(self, beta: ArrayLike) -> NDArray[np.float64]:
        """Return the mean over sites of ln P(class | neighbors), for each `beta`."""
        observed_codes = np.flatnonzero(self.code_counts)
        digits = np.array(np.unravel_index(observed_codes, gibbs.CODE_BASES, order="F"))
        partition = self.class_count + np.expm1(np.multiply.outer(beta, np.arange(1, 9))) @ digits
        total = np.multiply(beta, self.agreement) - np.log(partition) @ self.code_counts[observed_codes]
        return total / self.code_counts.sum()

    def find_best_beta(self) -> float:
        low, high = 0.0, MAX_BETA
        for _ in range(3):  # the function is concave, so grid refinement converges to its maximum
            grid = np.linspace(low, high, 65)
            best_index = int(self.log_pseudo_likelihood(grid).argmax())
            low, high = grid[max(best_index - 1, 0)], grid[min(best_index + 1, 64)]
        return float(grid[best_index])


class Posterior(NamedTuple):
    """The result of an E-step."""

    probabilities: Floats  #: (K, H, W); all zero outside the mask
    neighborhoods: NeighborhoodStatistics | None = None


@dataclass(frozen=True)
class Potts:
    """A spatial prior: P(class | neighbors) ∝ exp(β · number of neighbors of that class).

    Parameters
    ----------
    beta : float
        The initial β, from 0 to 8. Fitting re-estimates it.
    neighbours : {4, 8}
    chains, burn_in, sweeps : int
        Each Gibbs chain is initialized from the likelihood, discards `burn_in` sweeps and keeps `sweeps`.

    Examples
    --------
    >>> Potts(neighbours=8).beta
    1.0
    """

    beta: float = 1.0
    neighbours: int = 4
    chains: int = 4
    burn_in: int = 5
    sweeps: int = 15

    def __post_init__(self) -> None:
        _get_offsets(self.neighbours)
        if not 0 <= self.beta <= MAX_BETA:
            raise InputError(f"beta must be from 0 to {MAX_BETA:g}, got {self.beta}")
        if self.chains < 1 or self.sweeps < 1 or self.burn_in < 0:
            raise InputError(
                "chains and sweeps must be 1 or more, and burn_in 0 or more; "
                f"got chains={self.chains}, sweeps={self.sweeps}, burn_in={self.burn_in}"
            )

    def expect(
        self,
        log_likelihood: NDArray[np.floating],
        *,
        mask: NDArray[np.bool_] | None = None,
        learn: bool = False,
        seed: int = 0,
        origin: tuple[int, int] = (0, 0),
        workers: int | None = None,
    ) -> Posterior:
        """Run the E-step: estimate Rao-Blackwellized marginals for a (K, H, W) `log_likelihood`.

        With `learn`, also collect the neighborhood statistics that `refit` needs.
        """
        class_count, height, width = log_likelihood.shape
        scaled = _scale_likelihood(log_likelihood, mask)
        likelihood = gibbs.interleave_columns(scaled, 0).astype(np.float32, copy=False)
        offsets = _get_offsets(self.neighbours)
        mask_indices = np.flatnonzero(mask) if learn and mask is not None and not mask.all() else None
        site_count = height * width * learn if mask_indices is None else len(mask_indices)
        marginalized_count = max(n for n in range(1, self.neighbours + 2) if class_count**n <= _MAX_LABELINGS)

        def sample_chain(chain: int) -> tuple[Floats, float, NDArray[np.float64]]:
            rng = np.random.default_rng([seed, chain])
            keys = rng.integers(1 << 32, size=1 + self.burn_in + self.sweeps)
            if site_count > _SAMPLED_SITE_COUNT:
                site_indices = rng.integers(site_count, size=(self.sweeps, _SAMPLED_SITE_COUNT))
            else:
                site_indices = np.tile(np.arange(site_count), (self.sweeps, 1))
            site_indices = site_indices if mask_indices is None else mask_indices[site_indices]
            state, beta = gibbs.make_empty_state(likelihood), float(self.beta)
            return gibbs.run_chain(
                state, likelihood, offsets, beta, keys, origin, site_indices, width, marginalized_count
            )

        thread_count = count_workers(workers) if height * width >= _MIN_SITES_FOR_THREADS else 1
        chains = imap_in_threads(sample_chain, range(self.chains), thread_count)
        totals, agreement, code_counts = next(chains)
        for chain_totals, chain_agreement, chain_code_counts in chains:
            totals += chain_totals
            agreement += chain_agreement
            code_counts += chain_code_counts
        totals *= np.float32(1 / (self.chains * self.sweeps))
        probabilities = scaled  # reuse the buffer
        gibbs.deinterleave_columns(np.minimum(totals, 1, out=totals), probabilities[1:])
        first_class = np.subtract(
            1 if mask is None else mask, probabilities[1:].sum(axis=0), out=probabilities[0]
        )
        np.maximum(first_class, 0, out=first_class)
        statistics = NeighborhoodStatistics(class_count, agreement, code_counts)
        return Posterior(probabilities, statistics if code_counts.any() else None)

    def refit(self, posterior: Posterior) -> Potts:
        """Run the M-step: return the prior whose β maximizes the expected pseudo-likelihood."""
        if posterior.neighborhoods is None:
            return self
        return replace(self, beta=posterior.neighborhoods.find_best_beta())


@dataclass(frozen=True)
class Proportions:
    """A prior with independent sites, which makes the model plain EM.

    Parameters
    ----------
    weights : tuple of float
        The initial fraction of each class. By default they are equal.

    Examples
    --------
    >>> Proportions((0.8, 0.2)).weights
    (0.8, 0.2)
    """

    weights: tuple[float, ...] = (1.0,)

    def expect(
        self, log_likelihood: NDArray[np.floating], *, mask: NDArray[np.bool_] | None = None, **_: object
    ) -> Posterior:
        """Run the E-step: compute exact marginals for a (K, H, W) `log_likelihood`."""
        if len(self.weights) not in (1, len(log_likelihood)) or min(self.weights) <= 0:
            raise InputError(f"expected {len(log_likelihood)} positive weights, got {self.weights}")
        joint = _scale_likelihood(
            log_likelihood + np.log(self.weights, dtype=np.float32)[:, None, None], mask
        )
        return Posterior(np.divide(joint, np.maximum(joint.sum(axis=0), 1), out=joint))

    def refit(self, posterior: Posterior) -> Proportions:
        """Run the M-step: return the prior with each class's fraction of the sites."""
        counts = posterior.probabilities.sum(axis=(1, 2), dtype=np.float64) + 1e-6
        return Proportions(tuple((counts / counts.sum()).tolist()))


def estimate_beta(labels: ArrayLike, *, neighbours: int = 4, classes: int | None = None) -> float:
    """Estimate the Potts β, from 0 to 8, of a known segmentation by maximum pseudo-likelihood.

    Parameters
    ----------
    labels : (H, W) array
        A mask, or the class of each site. For instance labels, pass `labels > 0`.
    neighbours : {4, 8}
    classes : int, optional
        The number of classes. By default the maximum label plus one, and at least 2.

    Raises
    ------
    InputError
        If `labels` is not such an array.

    Examples
    --------
    >>> estimate_beta(np.random.default_rng(0).random((200, 200)) < 0.5) < 0.05
    True
    """
    labels = np.asarray(labels)
    if labels.ndim != 2 or labels.size == 0 or labels.dtype.kind not in "biu":
        raise InputError(
            f"labels must be a 2-D boolean or integer array, got {labels.dtype} of shape {labels.shape}"
        )
    classes = classes or max(int(labels.max()) + 1, 2)
    if labels.min() < 0 or not labels.max() < classes <= MAX_CLASSES:
        raise InputError(
            f"expected labels from 0 to {min(classes, MAX_CLASSES) - 1}, got {labels.min()} to "
            f"{labels.max()}; for instances or a mask of 0 and 255, pass labels > 0"
        )
    empty_likelihood = np.empty((classes, 0, 0, 0), np.float32)
    code_counts = np.zeros(gibbs.CODE_COUNT)
    state = gibbs.pad_state(gibbs.interleave_columns(labels.astype(np.uint8), classes), classes)
    site_indices, width = np.arange(labels.size), labels.shape[1]
    class_labels, offsets = tuple(range(classes)), _get_offsets(neighbours)
    agreement = gibbs.count_neighborhoods(
        state, empty_likelihood, class_labels, offsets, 0.0, site_indices, width, 0, code_counts
    )
    return NeighborhoodStatistics(classes, agreement, code_counts).find_best_beta()


def _get_offsets(neighbours: int) -> gibbs.Offsets:
    if neighbours not in gibbs.OFFSETS:
        raise InputError(f"neighbours must be 4 or 8, got {neighbours}")
    return gibbs.OFFSETS[neighbours]


def _scale_likelihood(log_likelihood: NDArray[np.floating], mask: NDArray[np.bool_] | None) -> Floats:
    """Return the likelihood divided by its maximum at each site; zero outside `mask`."""
    if not 2 <= len(log_likelihood) <= MAX_CLASSES:
        raise InputError(f"expected 2 to {MAX_CLASSES} classes, got {len(log_likelihood)}")
    if mask is not None and mask.shape != log_likelihood.shape[1:]:
        raise InputError(f"expected a mask of shape {log_likelihood.shape[1:]}, got {mask.shape}")
    site_max = log_likelihood.max(axis=0)
    if not np.isfinite(site_max).all():
        raise InputError("log_likelihood contains NaN, or a site without a finite maximum over classes")
    scaled = (log_likelihood - site_max).astype(np.float32, copy=False)
    np.exp(np.maximum(scaled, _MIN_LOG_LIKELIHOOD, out=scaled), out=scaled)
    if mask is not None and not mask.all():
        scaled *= mask
    return scaled
