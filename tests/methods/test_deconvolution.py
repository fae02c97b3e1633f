"""Ruifrok, Macenko and Vahadane."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from isostain import Normalizer
from isostain.color.stains import MACENKO_VECTORS, as_h_and_e, normalize_vectors
from isostain.errors import InputError
from isostain.methods.macenko import Macenko
from isostain.methods.vahadane import Vahadane
from isostain.phantom import LABORATORIES, PROTOCOLS, Staining, phantom

STAININGS = LABORATORIES | PROTOCOLS


def compute_angle(vectors1, vectors2):
    return np.degrees(
        np.arccos((normalize_vectors(vectors1) * normalize_vectors(vectors2)).sum(axis=-1).clip(-1, 1))
    )


@pytest.mark.parametrize("name", STAININGS)
def test_stain_vectors_are_recovered(name):
    truth = phantom((384, 384), staining=STAININGS[name], seed=3)
    for method in ("macenko", "vahadane"):
        assert compute_angle(Normalizer(method).measure(truth.image).profile.vectors, truth.vectors).max() < 3


def test_ruifrok_recovers_maxima():
    truth = phantom((256, 256), glass=0, noise=0)
    profile = Normalizer("ruifrok", stains=truth.vectors, white=245).measure(truth.image).profile
    assert profile.maxima == pytest.approx(np.percentile(truth.concentrations, 99, axis=(0, 1)), rel=0.04)


def test_gain_is_clipped_to_max_gain():
    weak, strong = (phantom((256, 256), staining=Staining(eosin_strength=s)) for s in (0.4, 1.6))
    method = Normalizer("ruifrok", stains=weak.vectors, max_gain=2)
    source, target = (method.measure(truth.image).profile for truth in (weak, strong))
    eosin = weak.vectors[1][:, None].astype(np.float32)
    assert method.method.match(source, target)(eosin) == pytest.approx(2 * eosin, abs=0.03)


def test_output_without_residual_is_in_target_plane():
    image = phantom((256, 256)).image
    method = Normalizer("macenko", keep_residual=False)
    profile = method.measure(image).profile
    colors = np.random.default_rng(0).random((3, 50), np.float32)
    assert np.cross(*profile.vectors) @ method.method.match(profile, profile)(colors) == pytest.approx(
        0, abs=1e-5
    )


def test_vahadane_concentrations_solve_lasso():
    density = np.random.default_rng(0).random((3, 30), np.float32)
    for color, solution in zip(
        density.T, Vahadane().compute_concentrations(density, MACENKO_VECTORS).T, strict=True
    ):

        def compute_cost(concentrations, color=color):
            return ((color - concentrations @ MACENKO_VECTORS) ** 2).sum() / 2 + 0.1 * concentrations.sum()

        assert compute_cost(solution) <= minimize(compute_cost, [0.5, 0.5], bounds=[(0, None)] * 2).fun + 1e-6


@pytest.mark.parametrize("method", [Macenko(), Vahadane()])
@pytest.mark.parametrize("stain", [0, 1])
def test_single_stain_gives_two_distinct_vectors(method, stain):
    vector = Staining().vectors[stain]
    density = np.outer(vector, np.linspace(0.5, 2, 2000)).astype(np.float32)
    vectors = method.find_vectors(density)
    assert compute_angle(vectors[stain], vector) < 3
    assert compute_angle(*vectors) > 15


@given(st.lists(st.floats(0.05, 1), min_size=6, max_size=6), st.booleans())
def test_as_h_and_e_orders_and_separates_vectors(numbers, parallel):
    pair = np.reshape(numbers, (2, 3))[[0, 0] if parallel else [0, 1]]
    hematoxylin, eosin = as_h_and_e(pair)
    assert hematoxylin[0] / hematoxylin[1] >= eosin[0] / eosin[1] - 1e-9
    assert compute_angle(hematoxylin, eosin) >= 5 - 1e-6


def test_explicit_reference_is_reached_and_round_trips(tmp_path):
    vectors, maxima = LABORATORIES["blue"].vectors, (1.6, 0.9)
    normalizer = Normalizer("macenko", target_stains=vectors, target_maxima=maxima)
    image = phantom((384, 384), staining=LABORATORIES["red"]).image
    out = normalizer.transform(image)
    actual = normalizer.measure(out).profile
    assert compute_angle(actual.vectors, vectors).max() < 2
    assert actual.maxima == pytest.approx(maxima, rel=0.06)
    normalizer.save(tmp_path / "numbers.json")
    assert np.array_equal(Normalizer.load(tmp_path / "numbers.json").transform(image), out)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_stains": "H&E"}, "together"),
        ({"target_stains": "H&E-DAB", "target_maxima": (1, 1)}, "two stain vectors"),
        ({"target_stains": MACENKO_VECTORS[:, :2], "target_maxima": (1, 1)}, "R, G, B for each"),
        ({"target_stains": "H&E", "target_maxima": (0, 1)}, "target_maxima"),
        ({"stains": "purple"}, "cannot read the stains"),
        ({"percentile": 0.99}, "percentile"),
    ],
)
def test_invalid_option_error_names_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        Normalizer("ruifrok", **options)


def test_target_stains_accepts_columns():
    image = phantom((128, 128)).image
    rows, columns = (
        Normalizer("ruifrok", target_stains=stains, target_maxima=(1, 1))
        for stains in (MACENKO_VECTORS, MACENKO_VECTORS.T)
    )
    np.testing.assert_array_equal(columns.transform(image), rows.transform(image))
