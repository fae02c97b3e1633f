"""Invariants of every method's map under its default options, for any measurement."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from skimage.color import rgb2lab

from isostain import Normalizer, StainMap
from isostain._shared.result import Result
from isostain.color.stains import TYPICAL_VECTORS
from isostain.io import read_image
from isostain.methods import METHODS
from isostain.methods.base import Measurement
from isostain.methods.dcgmm.method import Staining
from isostain.methods.dcgmm.spatial import SpatialMap
from isostain.phantom import phantom
from isostain.simulation import Laboratory

SEEDS = st.integers(0, 10**6)


@cache
def make_transmittance(kind):
    """Return one of four phantoms: ordinary tissue, crowded nuclei, stroma only, or mostly background."""
    truth = phantom((160, 160), seed=kind, density=(1, 4, 0, 1)[kind], glass=(0.1, 0, 0.1, 0.7)[kind])
    return truth.image / np.float32(truth.staining.white)


def make_random_image(rng):
    laboratory = Laboratory.random(rng, 1.3)._replace(white=np.float32(rng.uniform(200, 255)))
    return laboratory.scan(make_transmittance(rng.integers(4)) ** rng.uniform(0.5, 1.8))


def make_random_map(method, seed):
    """Return a map between two random stainings of random tissue, and the source's white point."""
    rng = np.random.default_rng(seed)
    normalizer = Normalizer(method.partition(":")[0], assume_stain="H&E")
    source, target = (normalizer.measure(make_random_image(rng)) for _ in range(2))
    if method.endswith(":random-anchors"):  # anchors outside the range that the network predicts
        source, target = (
            Measurement(
                Staining(
                    rng.uniform([[-2.5], [-1], [-0.3]], [[1], [0.5], [0.9]], (3, 6)), rng.random((3, 6))
                ),
                *(
                    measurement.white,
                    measurement.has_background,
                    measurement.stain,
                    measurement.color_statistics,
                ),
            )
            for measurement in (source, target)
        )
    return normalizer.method.build_map(Result(source), target), source.white


def get_lut_maps(mapping):
    """Return a map for each LUT. A `SpatialMap` blends them by context, so only each LUT preserves luma order."""
    return [StainMap(lut) for lut in mapping.luts] if isinstance(mapping, SpatialMap) else [mapping]


def mix_stains(white, hematoxylin, eosin):
    """Return RGB from 0 to 1 for these concentrations, which are broadcast to two axes."""
    density = np.stack(np.broadcast_arrays(hematoxylin, eosin), axis=-1) @ TYPICAL_VECTORS
    return np.atleast_3d(white / 255 * np.exp(-density))


def compute_hue_chroma(rgb):
    """Return CIELAB hue and chroma. Hue is in degrees: blue −70, purple −45, pink −15, red 20, yellow 90."""
    lab = rgb2lab(rgb)
    return np.degrees(np.arctan2(lab[..., 2], lab[..., 1])), np.hypot(lab[..., 1], lab[..., 2])


def compute_luma(rgb):
    return 255 * rgb @ (0.299, 0.587, 0.114)


for_each_method = pytest.mark.parametrize("method", [*METHODS, "dcgmm:random-anchors"])
FRACTIONS, CONCENTRATIONS = np.linspace(0, 1, 9)[:, None], np.linspace(0, 3.5, 60)


@for_each_method
@given(seed=SEEDS)
def test_luma_is_monotone_in_concentration(method, seed):
    mapping, white = make_random_map(method, seed)
    for lut_map in get_lut_maps(mapping):
        tones = compute_luma(
            lut_map(mix_stains(white, FRACTIONS * CONCENTRATIONS, (1 - FRACTIONS) * CONCENTRATIONS))
        )
        assert (tones - np.minimum.accumulate(tones, axis=1)).max() < 2


@for_each_method
@given(seed=SEEDS)
@example(seed=84296)
@example(seed=887)
@example(seed=1157)
def test_h_and_e_keeps_hue_range_and_chroma(method, seed):
    mapping, white = make_random_map(method, seed)
    concentrations = np.linspace(0.5, 2.5, 20)  # at lower concentrations the background's tint dominates
    colors = mix_stains(white, FRACTIONS * concentrations, (1 - FRACTIONS) * concentrations)
    out = mapping(colors)
    hue, chroma = compute_hue_chroma(out)
    assert hue[chroma > 6].min() > -110 and hue[chroma > 6].max() < 45
    midtones = (compute_luma(out) > 50) & (compute_luma(out) < 200)
    assert (chroma > np.minimum(0.4 * compute_hue_chroma(colors)[1], 5))[midtones].all()


@for_each_method
@given(seed=SEEDS)
def test_blood_stays_red(method, seed):
    mapping, white = make_random_map(method, seed)
    out = mapping(
        np.array([[(190, 40, 70), (200, 50, 55), (150, 25, 45), (215, 75, 75)]]) * white / 244 / 255
    )
    hue, chroma = compute_hue_chroma(out)
    assert hue.min() > -10 and hue.max() < 50 and chroma.min() > 10


@for_each_method
@given(seed=SEEDS)
def test_black_stays_black(method, seed):
    mapping, _ = make_random_map(method, seed)
    assert mapping(np.zeros((1, 1, 3), np.uint8)).max() == 0
    assert rgb2lab(mapping(np.full((1, 1, 3), 2, np.uint8)))[0, 0, 0] < 5


@for_each_method
@given(seed=SEEDS)
def test_mitosis_stays_darker_than_other_nuclei(method, seed):
    mapping, white = make_random_map(method, seed)
    neighbors = np.array([[0.6, 0.9, 1.3]])
    for lut_map in get_lut_maps(mapping):
        normal, mitotic = (
            compute_luma(lut_map(mix_stains(white, factor * neighbors, 0.3))) for factor in (1, 2)
        )
        assert (mitotic < 0.93 * normal).all()


@pytest.mark.parametrize("method", METHODS)
def test_clipped_nuclei_keep_luma_order_and_hue(method):
    truth = phantom((256, 256), seed=3, density=3, glass=0)
    clipped = (255 * (truth.image / 255) ** 2.2 - (4, 14, 4)).clip(0).astype(np.uint8)
    out = Normalizer(method).transform(clipped)
    nuclear = truth.labels > 0
    before, after = compute_luma(clipped[nuclear] / 255), compute_luma(out[nuclear] / 255)
    assert after[before < np.percentile(before, 20)].mean() < after[before > np.percentile(before, 60)].mean()
    hue, chroma = compute_hue_chroma(out)
    assert np.mean(((chroma > 60) & (hue > -42))[nuclear]) < 0.001
    assert np.mean((hue > 45) & (chroma > 6)) == 0


def test_pale_collagen_stays_lighter_than_nuclei():
    truth = phantom((96, 96), seed=4, density=0, glass=0)
    collagen = np.rint(244 * mix_stains(np.full(3, 255), 0.12, 0.5 * truth.concentrations[..., 1])).astype(
        np.uint8
    )
    template = phantom((256, 256), seed=1)
    out = Normalizer().fit(template.image).transform(collagen)
    assert (
        np.percentile(compute_luma(out / 255), 1)
        > np.median(compute_luma(template.image[template.labels > 0] / 255)) + 25
    )


@pytest.mark.parametrize("method", METHODS)
def test_difficult_real_tiles_keep_hue_and_structure(method, data):
    for path in [*(data / "reported" / "colour").iterdir(), *(data / "labs" / "center_1").iterdir()]:
        image = read_image(path)[:256, :256, :3]
        out = Normalizer(method).transform(image)
        (hue, chroma), (new_hue, new_chroma) = compute_hue_chroma(image), compute_hue_chroma(out)
        stained = (hue > -90) & (hue < 35) & (chroma > 8)
        assert np.mean(((new_hue < -110) | (new_hue > 55))[stained & (new_chroma > 8)]) < 0.002, path.name
        assert np.corrcoef(compute_luma(image).ravel(), compute_luma(out).ravel())[0, 1] > 0.65, path.name
