"""The `Method` contract, which every method must satisfy."""

import numpy as np
import pytest

from isostain.color.density import to_transmittance
from isostain.methods import METHODS, get_method_class
from isostain.phantom import LABORATORIES, phantom
from isostain.tissue.sampling import sample_tissue


@pytest.mark.parametrize("name", METHODS)
def test_method_satisfies_contract(name):
    method = get_method_class(name)()
    samples = [
        sample_tissue([phantom(shape, staining=LABORATORIES[laboratory]).image], method.grid)
        for shape, laboratory in (((256, 256), "faded"), ((192, 320), "classic"))
    ]

    # `measure` returns a profile of finite arrays of fixed shapes, and `measure_batch` agrees with it.
    source, target = profiles = [method.measure(sample) for sample in samples]
    assert list(map(np.shape, source)) == list(map(np.shape, target))
    for profile, result in zip(profiles, method.measure_batch(samples, 2), strict=True):
        assert type(profile) is method.profile_type
        assert all(np.isfinite(field).all() for field in profile)
        np.testing.assert_equal(result.get_value(), profile)

    # `match` returns a function of optical density: the identity for equal profiles, and otherwise toward the target.
    density = 3 * np.random.default_rng(0).random((3, 2000), np.float32)
    assert method.match(source, source)(density) == pytest.approx(density, abs=2e-3)
    before, expected = (sample.density for sample in samples)
    after = method.match(source, target)(before)
    assert (after.shape, after.dtype) == (before.shape, np.float32)
    assert abs(after.mean() - expected.mean()) < 0.5 * abs(before.mean() - expected.mean())

    # `match_transmittance` agrees with `match`.
    for profile, function in zip(profiles, method.match_transmittance(profiles, target), strict=True):
        expected = to_transmittance(method.match(profile, target)(before))
        np.testing.assert_allclose(function(to_transmittance(before)), expected, atol=1e-4)
