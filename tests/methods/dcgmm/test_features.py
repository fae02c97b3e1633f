import numpy as np
import pytest

from isostain.methods.dcgmm.anchors import OPPONENT, to_soft_density
from isostain.methods.dcgmm.features import PatchSet, compute_network_inputs


def make_patch_set(seed):
    rng = np.random.default_rng(seed)
    patches = rng.integers(30, 180, (3, 8, 12, 3), dtype=np.uint8)
    return PatchSet(patches, rng.random((3, 8, 12)) < 0.7, rng.uniform(220, 255, 3), True, 1e4, None)


def test_first_planes_are_whitened_over_tissue():
    patch_set = make_patch_set(0)
    whitened = compute_network_inputs([patch_set]).planes[:, :3].swapaxes(0, 1)[:, patch_set.tissue]
    assert whitened.mean(axis=1) == pytest.approx(0, abs=1e-3)
    assert np.cov(whitened, bias=True) == pytest.approx(
        np.eye(3), abs=0.06
    )  # apart from the floor on each deviation


def test_terms_sum_to_tissue_moments():
    patch_set = make_patch_set(1)
    colors = OPPONENT @ to_soft_density(patch_set.patches[patch_set.tissue] / patch_set.white, np).T
    _, (terms,), (scalars,) = compute_network_inputs([patch_set])
    covariance = np.cov(colors, bias=True)[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]] / scalars[3] ** 2
    assert scalars[:3] == pytest.approx(colors.mean(axis=1), abs=1e-5)
    assert terms.sum(axis=1) == pytest.approx([1, 0, 0, 0, *covariance], abs=1e-4)


def test_inputs_do_not_depend_on_batch():
    patch_sets = [make_patch_set(seed) for seed in range(3)]
    separate = zip(*(compute_network_inputs([patch_set]) for patch_set in patch_sets), strict=True)
    for batched, arrays in zip(compute_network_inputs(patch_sets), separate, strict=True):
        np.testing.assert_array_equal(batched, np.concatenate(arrays))
