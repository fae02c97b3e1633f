"""The Gibbs sampler for a Potts model.

Arrays have interleaved columns: site (y, x) is stored at [y, x % 2, x // 2]. No two sites of such a half row
are neighbors, so one vectorized loop updates them all. States are padded with absent sites, whose class is K.
"""

import math

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel

State = NDArray[np.uint8]
Floats = NDArray[np.float32]
Offsets = tuple[tuple[int, int], ...]

_AXES = ((-1, 0), (0, -1), (0, 1), (1, 0))
OFFSETS: dict[int, Offsets] = {4: _AXES, 8: (*_AXES, (-1, -1), (-1, 1), (1, -1), (1, 1))}
PADDING = 2

# A neighborhood code is a mixed-radix number: digit i counts the classes with i + 1 sites in the neighborhood.
CODE_BASES = (9, 5, 3, 3, 2, 2, 2, 2)
_DIGIT_WEIGHTS = np.array([0, *np.cumprod((1, *CODE_BASES[:-1]))])
CODE_COUNT = int(np.prod(CODE_BASES))


def interleave_columns(planes: NDArray[np.generic], fill: int) -> NDArray[np.generic]:
    """Rearrange (..., H, W) to (..., H, 2, ⌈W / 2⌉), padding an odd width with `fill`."""
    width = planes.shape[-1]
    interleaved = np.empty((*planes.shape[:-1], 2, (width + 1) // 2), planes.dtype)
    interleaved[..., -1] = fill
    interleaved[..., 0, :] = planes[..., ::2]
    interleaved[..., 1, : width // 2] = planes[..., 1::2]
    return interleaved


def deinterleave_columns(interleaved: Floats, planes: Floats) -> None:
    planes[..., ::2] = interleaved[..., 0, :]
    planes[..., 1::2] = interleaved[..., 1, : planes.shape[-1] // 2]


def make_empty_state(likelihood: Floats) -> State:
    """Return a state for the interleaved `likelihood`; every site is absent until first sampled."""
    class_count, height, _, width = likelihood.shape
    return np.full((height + 2 * PADDING, 2, width + 2 * PADDING), class_count, np.uint8)


def pad_state(interleaved: NDArray[np.generic], class_count: int) -> State:
    return np.pad(
        interleaved.astype(np.uint8), ((PADDING,) * 2, (0, 0), (PADDING,) * 2), constant_values=class_count
    )


@kernel
def _hash_uint32(bits: np.uint32) -> np.uint32:
    """Wellons's `lowbias32` integer hash (public domain)."""
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


def run_chain(
    state: State,
    likelihood: Floats,
    offsets: Offsets,
    beta: float,
    keys: NDArray[np.int64],
    origin: tuple[int, int],
    site_indices: NDArray[np.int64],
    width: int,
    marginalized_count: int,
) -> tuple[Floats, float, NDArray[np.float64]]:
    """Run one sweep per element of `keys`; the first samples from the likelihood alone.

    The last `len(site_indices)` sweeps are retained. Returns the sum of their conditional probabilities for
    classes 1 to K − 1, and the agreement and code histogram of `count_neighborhoods` over `site_indices`.
    """
    labels = tuple(range(len(likelihood)))
    totals, agreement, code_counts = np.zeros_like(likelihood[1:]), 0.0, np.zeros(CODE_COUNT)
    for sweep_index, key in enumerate(keys.tolist()):
        retained_index = sweep_index - len(keys) + len(site_indices)
        sweep_beta = beta if sweep_index else 0.0
        _run_sweep(state, likelihood, totals, labels, offsets, sweep_beta, key, origin, retained_index >= 0)
        if retained_index >= 0 and site_indices.size:
            indices = site_indices[retained_index]
            agreement += count_neighborhoods(
                state, likelihood, labels, offsets, beta, indices, width, marginalized_count, code_counts
            )
    return totals, agreement, code_counts


@kernel
def _run_sweep(
    state: State,
    likelihood: Floats,
    totals: Floats,
    labels: tuple[int, ...],
    offsets: Offsets,
    beta: float,
    key: int,
    origin: tuple[int, int],
    accumulate: bool,
) -> None:
    """Resample each site once; with `accumulate`, add its conditionals for classes 1 to K − 1 to `totals`.

    `labels` and `offsets` are tuples so that their lengths are compile-time constants. Each random number is
    a hash of `key` and the site's coordinates offset by `origin`, so overlapping tiles agree.
    """
    class_count = len(labels)
    _, height, _, width = likelihood.shape
    coupling, unity, epsilon = np.float32(math.exp(beta)), np.float32(1), np.float32(1e-30)
    sites, flat_likelihood, flat_totals = state.reshape(-1), likelihood.reshape(-1), totals.reshape(-1)
    stride, plane_size = state.shape[2], 2 * height * width

    def compute_weight(k: int, y: int, half: int, i: int) -> np.float32:
        """The compiler evaluates this once per site, which is faster than storing it."""
        product = flat_likelihood[np.uint64(k * plane_size + (2 * y + half) * width + i)]
        for j in range(len(offsets)):
            dy, dx = offsets[j]
            start = (2 * (y + PADDING + dy) + ((half + dx) & 1)) * stride + PADDING + ((half + dx) >> 1)
            product *= coupling if sites[np.uint64(start + i)] == np.uint8(k) else unity
        return product

    for parity in range(2):
        for y in range(height):
            half = (y + parity) & 1
            row_key = _hash_uint32(
                np.uint32(_hash_uint32(np.uint32(2 * (y + origin[0]) + half)) ^ np.uint32(key))
            )
            counter_start = np.uint32(row_key + origin[1] // 2)
            target = (2 * (y + PADDING) + half) * stride + PADDING
            for i in range(width):
                total = np.float32(0)
                for k in range(class_count):
                    total += compute_weight(k, y, half, i)
                bits = _hash_uint32(np.uint32(np.uint32(counter_start + np.uint32(i)) ^ np.uint32(key)))
                threshold = total * np.float32(np.int32(bits >> np.uint32(10))) * np.float32(2.0**-22)
                # Inverse CDF sampling. An absent site has zero weight, so it gets class K and stays absent.
                sampled_class, cumulative = np.uint8(0), np.float32(0)
                for k in range(class_count):
                    cumulative += compute_weight(k, y, half, i)
                    sampled_class = np.uint8(sampled_class + np.uint8(cumulative <= threshold))
                # `if accumulate` would compile to a masked store, 25 times slower on untouched pages.
                scale = np.float32(accumulate) / (total + epsilon)
                for k in range(1, class_count):
                    index = np.uint64((k - 1) * plane_size + (2 * y + half) * width + i)
                    flat_totals[index] += compute_weight(k, y, half, i) * scale
                sites[np.uint64(target + i)] = sampled_class


@kernel
def count_neighborhoods(
    state: State,
    likelihood: Floats,
    labels: tuple[int, ...],
    offsets: Offsets,
    beta: float,
    site_indices: NDArray[np.int64],
    width: int,
    marginalized_count: int,
    code_counts: NDArray[np.float64],
) -> float:
    """Count the neighborhood code of each site in `code_counts`; return the number of same-class neighbors.

    `site_indices` are y · `width` + x. The first `marginalized_count` of a site and its neighbors are
    marginalized instead of read from `state`: each joint labeling is weighted by its probability given the
    surrounding sites.
    """
    class_count, neighbor_count = len(labels), len(offsets)
    powers = np.empty(2 * neighbor_count + 1)
    window = np.empty(25, np.int64)  # the flattened 5 × 5 states around a site, which is at index 12
    window_offsets = np.empty(neighbor_count, np.int64)
    for j in range(len(powers)):
        powers[j] = math.exp(beta * (j - neighbor_count))
    for j in range(neighbor_count):
        window_offsets[j] = 5 * offsets[j][0] + offsets[j][1]
    window_indices = np.empty(neighbor_count + 1, np.int64)
    ratios = np.empty((neighbor_count + 1, class_count))  # likelihood of class k over that of class k − 1
    class_sizes = np.empty(class_count + 1, np.int64)
    weights = np.empty(class_count**marginalized_count)
    labeling_codes = np.empty(class_count**marginalized_count, np.int64)
    agreement = 0.0
    for site_index in site_indices:
        y, x = site_index // width, site_index % width
        for dy in range(-2, 3):
            for dx in range(-2, 3):
                window[12 + 5 * dy + dx] = state[y + dy + PADDING, (x + dx) & 1, ((x + dx) >> 1) + PADDING]
        if window[12] == class_count:
            continue
        count = 0
        for j in range(marginalized_count):
            dy, dx = offsets[j - 1] if j else (0, 0)
            if window[12 + 5 * dy + dx] < class_count:
                window_indices[count] = 12 + 5 * dy + dx
                window[window_indices[count]] = 0
                for k in range(class_count):
                    index = y + dy, (x + dx) & 1, (x + dx) >> 1
                    previous = likelihood[k - 1 if k else class_count - 1, index[0], index[1], index[2]]
                    ratios[count, k] = likelihood[k, index[0], index[1], index[2]] / np.float64(previous)
                count += 1
        for k in range(class_count + 1):
            class_sizes[k] = 0
        for j in range(neighbor_count):
            class_sizes[window[12 + window_offsets[j]]] += 1
        weight, total, agreeing, labeling_count = 1.0, 0.0, 0.0, class_count**count
        for labeling in range(labeling_count):
            code = 0
            for k in range(class_count):
                code += _DIGIT_WEIGHTS[class_sizes[k]]
            weights[labeling], labeling_codes[labeling] = weight, code
            total += weight
            agreeing += weight * class_sizes[window[12]]
            # Increment the labeling as a base-K counter, and update its weight incrementally.
            for digit in range(count):
                window_index = window_indices[digit]
                old_class = window[window_index]
                new_class = old_class + 1 if old_class + 1 < class_count else 0
                change = neighbor_count
                for j in range(neighbor_count):
                    neighbor_class = window[np.uint64(window_index + window_offsets[j])]
                    change += (neighbor_class == new_class) - (neighbor_class == old_class)
                weight *= powers[change] * ratios[digit, new_class]
                window[window_index] = new_class
                if digit:
                    class_sizes[old_class] -= 1
                    class_sizes[new_class] += 1
                if new_class:
                    break
        agreement += agreeing / total
        for labeling in range(labeling_count):
            code_counts[labeling_codes[labeling]] += weights[labeling] / total
    return agreement
