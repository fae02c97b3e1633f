import numpy as np
import pytest

from isostain.phantom import phantom
from isostain.simulation import RandomCanvas, artifacts, debris, stains
from isostain.simulation.random_fields import sample_key

TRUTH = phantom((64, 64), noise=0)
DENSITY = (TRUTH.concentrations @ TRUTH.vectors).astype(np.float32)


def make_canvas(seed):
    return RandomCanvas(np.random.default_rng(seed), (64, 64))


def test_keys_are_sampled_in_proportion_to_weights():
    rng = np.random.default_rng(0)
    keys = [sample_key(rng, {0: 0, 1: 3, 2: 1}) for _ in range(2000)]
    assert np.bincount(keys) / 2000 == pytest.approx([0, 0.75, 0.25], abs=0.03)


def test_unmixing_recovers_phantom_concentrations():
    np.testing.assert_allclose(
        np.moveaxis(stains.unmix_stains(DENSITY), 0, -1), TRUTH.concentrations, atol=1e-5
    )


@pytest.mark.parametrize("name", stains.RECIPES)
def test_recipe_stains_tissue_but_not_background(name):
    assert stains.apply_recipe(make_canvas(0), DENSITY, stains.RECIPES[name]).mean() > 0.02
    assert not stains.apply_recipe(make_canvas(0), 0 * DENSITY, stains.RECIPES[name]).any()


@pytest.mark.parametrize(
    "add_artifact",
    [
        artifacts.add_fold,
        artifacts.add_pen,
        artifacts.add_margin_ink,
        artifacts.add_dark_border,
        artifacts.add_figure_overlay,
    ],
)
def test_artifact_changes_pixels_inside_its_mask(add_artifact):
    takes_levels = add_artifact in (artifacts.add_dark_border, artifacts.add_figure_overlay)
    image = np.full((64, 64, 3), 150 if takes_levels else 0.6, np.float32)
    results, masks = map(
        np.array, zip(*(add_artifact(make_canvas(seed), image) for seed in range(20)), strict=True)
    )
    changes = np.abs(results / image - 1).max(axis=-1)
    assert changes[masks].min() > 0.05
    assert changes[~masks].mean() < 0.02


def test_debris_leaves_nuclei_unchanged():
    nuclei, layer = TRUTH.labels > 0, np.ones((128, 128, 4), np.float32)
    result = debris.add_debris(DENSITY, layer, nuclei.astype(np.float32), np.random.default_rng(0))
    np.testing.assert_allclose(result[nuclei], DENSITY[nuclei], atol=1e-5)
    assert np.median(result[~nuclei]) == pytest.approx(1)
